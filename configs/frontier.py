"""The least leaky model within a budget of accuracy, confirmed on fresh models.

    python experiments/main.py --config=configs/frontier.py --workdir=runs/frontier \\
        --config.data.source=location.csv --config.data.label=0 --config.frontier.budget=3
    entangle protect --choice=runs/frontier --output=defended

Up to 25 minutes on 2 cores for Location30. Every arm is a candidate.
"""

from ml_collections import ConfigDict

import entangle
from entangle import arm


def get_config() -> ConfigDict:
    config = entangle.default_config()
    config.frontier.budget = 3.0
    config.data.validation = 0.6
    config.audit.white_box = True
    config.audit.clean_utility = True  # With canaries, the budget is still about the real data.

    # Long and hot training hides a member in its own output, though not in the outputs around it.
    student = {"defense": "crossfit", "epochs": 60, "temperature": 6.0}
    longer = {"epochs": 160, "temperature": (2.0, 4.0, 8.0)}
    candidates = {
        "early_stop": arm("scratch", defense="none", epochs=(8, 12, 20)),
        "ccl": arm("scratch", defense="ccl", alpha=(0.25, 0.5), epochs=30),
        "relaxloss": arm("scratch", defense="relaxloss", alpha=(0.2, 0.6), epochs=30),
        "hamp": arm("scratch", defense="hamp", gamma=(0.5, 0.8), epochs=30),
        "clipped": arm("scratch", defense="dpsgd", noise=(0.0,), clip=3.0, epochs=30),
        "past": arm("scratch", defense="past", strength=(3e-5, 1e-4), epochs=20),
        "distill": arm("scratch", defense="distill", temperature=(1.0, 4.0), epochs=60),
        "crossfit": arm("scratch", **student, folds=20, share=(0.0, 0.02, 0.08)),
        "crossfit_long": arm("scratch", **{**student, **longer}, folds=20),
        "rewind_ccl": arm("rewind", defense="ccl", alpha=0.25, rate=(0.01, 0.1)),
        "rewind_relaxloss": arm("rewind", defense="relaxloss", alpha=0.6, rate=(0.01, 0.1)),
        "rewind_past": arm("rewind", defense="past", rate=(0.05,)),
        "rewind_distill": arm("rewind", defense="distill", epochs=30, rate=(0.05,)),
        "rewind_crossfit": arm("rewind", **student, folds=20, rate=(0.001, 0.05)),
        "pruned": arm("prune", defense="none", rate=(0.9,)),
    }
    config.arms = {"undefended": arm("base"), **candidates}
    return config
