"""Fine-tunes an encoder from the hub with LoRA, on a table with the columns `text` and `label`.

    pip install ".[text]"
    entangle run --config=text_classifier:reviews.csv --workdir=runs/texts

Name other columns with `data.text` and `data.label`. It is sized for 2 cores. On an accelerator,
raise `data.sample` and `audit.models`. Texts are read whole, unless you set `data.length`.
"""

from entangle.configs import decoder
from ml_collections import ConfigDict

import entangle


def get_config(source: str = "texts.csv") -> ConfigDict:
    config = decoder.with_adapters(
        entangle.default_config(), "sentence-transformers/all-MiniLM-L6-v2"
    )
    config.data.source = source
    config.data.sample, config.data.pool, config.data.reference = 800, 0.5, 0.125
    config.train.epochs, config.train.batch_size, config.train.learning_rate = 6, 10, 0.01
    config.finetune.epochs, config.score.steps, config.score.batch_size = 2, 10, 20
    return config
