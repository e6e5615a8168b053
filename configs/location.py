"""The controls and the rate sweep on Location30 (Shokri et al. 2017): 5,010 rows, no header.

    python experiments/main.py --config=configs/location.py --workdir=runs/location \\
        --config.data.source=location.csv

A few minutes on 2 cores. This data leaks plenty without canaries.
"""

from entangle.configs import sweep
from ml_collections import ConfigDict

import entangle
from entangle import arm


def get_controls() -> ConfigDict:
    config = entangle.default_config()
    config.data.source = "location.csv"
    config.data.label = "0"
    # With 30 classes, CCL's defaults barely learn from scratch, which would be no fair control.
    config.finetune.defense = "relaxloss"
    return config


def on_the_weights() -> ConfigDict:
    """Arms whose outputs and weights leak very differently."""
    config = get_controls()
    config.arms = {
        "undefended": arm("base"),
        "cwrf": arm("rewind"),
        "early_stop": arm("scratch", defense="none", epochs=8),
        "crossfit": arm(
            "scratch",
            defense="crossfit",
            folds=20,
            teacher_epochs=16,
            epochs=16,
            share=0.04,
            temperature=2.0,
        ),
        "public_labels": arm(
            "scratch",
            defense="ensemble",
            folds=3,
            public_labels=True,
            teacher_epochs=15,
            epochs=40,
            share=0.3,
            temperature=2.0,
        ),
    }
    return config


def get_config(study: str = "sweep") -> ConfigDict:
    if study not in ("sweep", "weights"):
        raise entangle.UsageError(
            f"The config is location or location:weights, and not location:{study}."
        )
    if study == "weights":
        return on_the_weights()
    return sweep.add_sweep(get_controls(), rates=(0.001, 0.01, 0.03, 0.1, 0.3))
