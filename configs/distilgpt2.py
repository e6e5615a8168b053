"""Fine-tunes all 82 million weights of distilgpt2, at the size that 2 cores and 12 GB allow.

    pip install ".[text]"
    python experiments/main.py --config=configs/distilgpt2.py --workdir=runs/distilgpt2

About 10 minutes on 2 cores, and 12 GB of disk. The texts are chosen as in `language.py`. On an
accelerator, raise `data.sample`, `data.length` and `audit.models`.
"""

from entangle.configs import language
from ml_collections import ConfigDict


def get_config(source: str = language.FORTUNES) -> ConfigDict:
    config = language.on_texts(source)
    config.model.pretrained = "distilbert/distilgpt2"
    config.data.length = 16
    config.data.sample, config.data.pool, config.data.reference = 164, 96 / 164, 20 / 164
    config.train.epochs, config.train.batch_size, config.train.learning_rate = 3, 16, 2e-4
    config.finetune.epochs = 1
    config.score.steps, config.score.batch_size, config.score.learning_rate = 3, 16, 0.001
    config.audit.models, config.audit.canaries, config.audit.candidates = 4, 6 / 96, 15
    config.run.devices, config.run.models_per_device = 1, 1
    return config
