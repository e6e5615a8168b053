"""The controls and the rate sweep on Location30 (Shokri et al. 2017): 5,010 rows, no header.

    python experiments/main.py --config=configs/location.py --workdir=runs/location \\
        --config.data.source=location.csv

A few minutes on 2 cores. This data leaks plenty without canaries.
"""

from entangle.configs import sweep
from ml_collections import ConfigDict

import entangle


def get_controls() -> ConfigDict:
    config = entangle.default_config()
    config.data.source = "location.csv"
    config.data.label = "0"
    # With 30 classes, CCL's defaults barely learn from scratch, which would be no fair control.
    config.finetune.defense = "relaxloss"
    return config


def get_config() -> ConfigDict:
    return sweep.add_sweep(get_controls(), rates=(0.001, 0.01, 0.03, 0.1, 0.3))
