"""The quick start, with rewind rates from 0.1% to 30% before and after fine-tuning.

    python experiments/main.py --config=configs/sweep.py --workdir=runs/quickstart

A few minutes on 2 cores. In the quick start's workdir, it reuses the models there.
"""

from entangle.configs import quickstart
from ml_collections import ConfigDict

import entangle

RATES = (0.001, 0.003, 0.01, 0.03, 0.05, 0.1, 0.2, 0.3)


def add_sweep(config: ConfigDict, rates: tuple[float, ...] = RATES) -> ConfigDict:
    config.arms.critical_tuned = entangle.arm("rewind", rate=rates)
    config.arms.critical_untuned = entangle.arm("rewind", rate=rates, epochs=0)
    config.arms.random_tuned = entangle.arm("rewind", rate=rates, score="random")
    config.arms.random_untuned = entangle.arm("rewind", rate=rates, score="random", epochs=0)
    return config


def get_config() -> ConfigDict:
    return add_sweep(quickstart.get_config())
