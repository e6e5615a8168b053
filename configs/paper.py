"""The claims at the paper's scale, for accelerators. Its run time is unmeasured.

    python experiments/main.py --config=configs/paper.py:resnet18,cifar10 --workdir=runs/paper

The model is `resnet18`, `resnet18_gn` or `vit`. DP-SGD cannot train BatchNorm, so only the last two
have its arms. The data is `cifar10` or `cifar100`, both from TFDS, or `cinic10`, a folder of that
name unless `--config.data.source` says otherwise.

We could not read the paper's training settings. These are those of its authors' earlier code, which
has no ViT, so that model's optimizer is our choice.
"""

from entangle.configs import claims
from ml_collections import ConfigDict

import entangle

MODELS = {
    "resnet18": {"name": "resnet18", "norm": "batch"},
    "resnet18_gn": {"name": "resnet18", "norm": "group"},
    "vit": {"name": "vit"},
}
SOURCES = {"cifar10": "tfds:cifar10", "cifar100": "tfds:cifar100", "cinic10": "cinic10"}


def follow_protocol(config: ConfigDict) -> ConfigDict:
    """Trains each model on 15,000 members, by SGD with two cuts and no augmentation."""
    config.data.pool, config.data.reference, config.data.test = 30_000, 10_000, 10_000
    config.train.epochs, config.finetune.epochs = 100, 40
    config.train.update(optimizer="sgd", momentum=0.9, weight_decay=5e-4, augment=False)
    config.train.update(batch_size=256, learning_rate=0.01, learning_rate_cuts=(0.5, 0.8))
    return config


def get_config(variant: str = "resnet18,cifar10") -> ConfigDict:
    model, _, data = variant.partition(",")
    if model not in MODELS or data not in SOURCES:
        raise entangle.UsageError(
            f"Write paper.py:MODEL,DATA with one of {list(MODELS)} and one of {list(SOURCES)}."
        )
    config = follow_protocol(entangle.default_config())
    config.data.source = SOURCES[data]
    config.model.update(MODELS[model], dtype="bfloat16")
    if model == "vit":
        config.train.optimizer = "adamw"
        config.train.learning_rate, config.train.weight_decay = 0.001, 0.05
    config.audit.models, config.audit.canaries = 16, 500
    classes = 100 if data == "cifar100" else 10
    claims.add_claims(config, private=model != "resnet18", classes=classes)
    for each in config.arms.values():
        if each.procedure in ("rewind", "remove", "prune"):
            each.learning_rate_cuts = None  # The paper fine-tunes on a cosine.
    return config
