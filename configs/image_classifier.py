"""Fine-tunes an image model from the hub with LoRA, on a folder with a subfolder for each class.

    pip install ".[text]"
    entangle run --config=image_classifier:photos --workdir=runs/images

It is sized for 2 cores, with small images. On an accelerator, raise `data.sample` and
`audit.models`, and set `data.image_size` to the model's own, which is usually 224.
"""

from entangle.configs import decoder
from ml_collections import ConfigDict

import entangle


def get_config(source: str = "images") -> ConfigDict:
    config = decoder.with_adapters(entangle.default_config(), "timm/resnet18.a1_in1k")
    config.data.source, config.data.image_size = source, 64
    config.data.sample, config.data.pool, config.data.reference = 800, 0.5, 0.125
    config.train.epochs, config.train.batch_size, config.train.learning_rate = 6, 20, 0.003
    config.finetune.epochs, config.score.steps, config.score.batch_size = 2, 10, 20
    return config
