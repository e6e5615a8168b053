"""Federated averaging, with noise on every coordinate, on the critical ones, or on random ones.

    python experiments/main.py --config=configs/federated.py --workdir=runs/federated \\
        --config.data.source=location.csv --config.data.label=0

A few minutes on 2 cores for Location30. The clients get few classes each, or with
`--config.data.group=COLUMN`, whole people. Only noise on every coordinate has a finite ε.
"""

from ml_collections import ConfigDict

import entangle
from entangle import arm


def get_config() -> ConfigDict:
    config = entangle.default_config()
    config.audit.models = 8
    config.rewind.rate = 0.05
    shared = {"clients": 5, "rounds": 20, "batch_size": 50}
    noised = {**shared, "clip": 1.0, "noise": (0.003, 0.03, 0.3)}
    config.arms = {
        "no_noise": arm("federated", **shared, role="baseline"),
        "central": arm("base"),
        "everywhere": arm("federated", **noised),
        "critical": arm("federated", **noised, coordinates="chosen", role="candidate"),
        "random": arm("federated", **noised, coordinates="chosen", score="random"),
    }
    return config
