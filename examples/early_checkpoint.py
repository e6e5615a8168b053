"""Rewinds to early epochs: entangle run --config=examples/early_checkpoint.py --workdir=runs/k"""

import entangle


def get_config():
    config = entangle.default_config()
    config.arms.early = entangle.arm("rewind", to_epoch=(1, 3))
    return config
