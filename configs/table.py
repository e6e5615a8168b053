"""Which model to ship for a table about people: one that leaks little, and is nearly the best.

    entangle run --config=table --workdir=runs/table --config.data.source=patients.csv \\
        --config.data.label=admitted --config.data.group=patient_id

About a minute on 2 cores for some thousands of rows. For a quantity, add
`--config.data.task=regression`. `--config=table:forest` also tries random forests.
"""

from ml_collections import ConfigDict

import entangle
from entangle import arm


def get_config(others: str = "") -> ConfigDict:
    if others not in ("", "forest"):
        raise entangle.UsageError(f"The config is table or table:forest, and not table:{others}.")
    config = entangle.default_config()
    config.data.update(stratify=True, sample=40_000, pool=0.7, reference=0.15, validation=0.8)
    config.model.update(name="squashed_mlp", widths=())
    config.train.weight_decay = 0.0
    config.audit.utility = "strict"
    config.frontier.update(budget=3.0, max_auc=60.0, goal="worst_group", tolerance=3.0)

    # DP-SGD does best with large batches, and a clip that nearly every gradient reaches.
    dpsgd = {"defense": "dpsgd", "batch_size": 2048, "clip": 0.3, "learning_rate": 2.0}
    # With no baseline among them, the search takes the most useful.
    config.arms = {
        "linear": arm("linear", squash=(False, True)),
        "sparse_linear": arm("linear", penalty="l1", squash=True, strength=(2.0, 5.0)),
        "boosting": arm("boosting", max_depth=(1, 3)),
        "deep_boosting": arm("boosting", max_depth=6, rounds=150),
        "short_boosting": arm("boosting", strength=(2.0, 3.0)),
        "coarse_boosting": arm("boosting", bins=16, min_leaf=50, strength=2.0),
        "private_linear": arm("calibrated", **dpsgd, epochs=60, epsilon=(2.0, 8.0)),
        "private_boosting": arm("private_boosting", epsilon=(2.0, 8.0)),
    }
    if others:
        from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor

        # The search passes over whichever of the two is for the other task.
        leaves = (1, 10, 50)
        config.arms.forest = arm(RandomForestClassifier(), min_samples_leaf=leaves)
        config.arms.regression_forest = arm(RandomForestRegressor(), min_samples_leaf=leaves)
    return config
