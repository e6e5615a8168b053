"""A calibrated attack: entangle run --config=examples/attack.py --workdir=runs/calibrated"""

import numpy as np

import entangle


def calibrated(given):
    """How much surer the target is of a record than the shadows that never saw it."""
    unseen = np.mean(given.shadows, axis=0, where=~given.is_in)
    return given.target - unseen


def get_config():
    config = entangle.default_config()
    config.audit.attacks = ("default", calibrated)
    return config
