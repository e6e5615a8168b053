"""Which model to ship for a table about people: a search that minds rare labels and subgroups.

    entangle run --config=table --workdir=runs/table --config.data.source=patients.csv \\
        --config.data.label=admitted --config.data.group=patient_id

A few minutes on 2 cores for some thousands of rows. For a quantity, add
`--config.data.task=regression`. `--config=table:forest` also tries random forests.
"""

from ml_collections import ConfigDict

import entangle
from entangle import arm


def get_config(others: str = "") -> ConfigDict:
    if others not in ("", "forest"):
        raise entangle.UsageError(f"The config is table or table:forest, and not table:{others}.")
    config = entangle.default_config()
    config.data.stratify, config.data.validation = True, 0.6
    config.train.epochs, config.train.batch_size, config.train.learning_rate = 60, 50, 0.02
    config.frontier.budget, config.frontier.goal, config.frontier.tolerance = 3.0, "auto", 3.0

    plain = {"defense": "none", "epochs": 30}
    config.arms = {
        "undefended": arm("base"),
        "early_stop": arm("scratch", defense="none", epochs=(2, 5, 12)),
        "decay": arm("scratch", **plain, weight_decay=(0.01, 0.03, 0.1)),
        "linear": arm("scratch", **plain, widths=(), weight_decay=(0.001, 0.1)),
        "private": arm("scratch", defense="dpsgd", epochs=20, epsilon=(2.0, 8.0)),
        "relaxloss": arm("scratch", defense="relaxloss", epochs=30, alpha=(0.3, 0.5)),
        "crossfit": arm("scratch", defense="crossfit", epochs=20),
        "spectral": arm("spectral", defense="none", epochs=5, directions=(12, 36)),
        "rewind": arm("rewind", defense="none", epochs=2, rate=(0.05, 0.3)),
    }
    if others:
        from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

        # The search passes over whichever of the two is for the other task.
        leaves = (1, 10, 50)
        config.arms.forest = arm(RandomForestClassifier(), min_samples_leaf=leaves)
        config.arms.regression_forest = arm(RandomForestRegressor(), min_samples_leaf=leaves)
    return config
