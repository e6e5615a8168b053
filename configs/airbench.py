"""An audit of a strong CIFAR-10 model with 256 shadows, for a GPU.

    python experiments/main.py --config=configs/airbench.py --workdir=runs/airbench

Its goal is 256 models of 92% accuracy in 10 minutes on an H100. That is unmeasured: the config has
not run on an accelerator, and its rates were tuned on a narrower network without augmentation.
"""

from ml_collections import ConfigDict

import entangle


def with_muon(config: ConfigDict) -> ConfigDict:
    """Trains the fast network by Muon, on a cosine schedule."""
    config.model.name = "airbench"
    config.train.update(optimizer="muon", momentum=0.7, weight_decay=0.15)
    config.train.update(batch_size=125, learning_rate=0.14, learning_rate_cuts=None)
    return config


def get_config() -> ConfigDict:
    config = with_muon(entangle.default_config())
    config.data.source = "tfds:cifar10"
    config.data.pool, config.data.reference, config.data.test = 50_000, 2000, 8000
    config.model.update(widths=(64, 256, 256), dtype="bfloat16")
    config.train.update(epochs=16, batch_size=500, augment=True)
    config.audit.models = 256
    config.arms = {"undefended": entangle.arm("base")}
    return config
