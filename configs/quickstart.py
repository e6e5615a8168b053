"""Rewinding and its controls on scikit-learn's digits, with canaries. No download.

    python experiments/main.py --config=configs/quickstart.py --workdir=runs/quickstart

A minute or so on 2 cores. For your own table, add
`--config.data.source=FILE --config.data.label=COLUMN`.
"""

from ml_collections import ConfigDict

import entangle


def get_config() -> ConfigDict:
    config = entangle.default_config()
    config.data.pool = 0.67
    config.data.reference = 0.11
    # 132 canaries, each outside 8 models, put 10 false positives behind the 1% rate.
    config.audit.canaries = 0.11
    config.audit.clean_utility = True
    config.train.epochs = 60
    config.train.batch_size = 50
    config.rewind.rate = 0.2
    config.arms.spectral = entangle.arm("spectral")
    return config
