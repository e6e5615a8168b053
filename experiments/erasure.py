"""How well someone who holds the models from before and after an erasure can tell who was erased.

    python experiments/erasure.py TABLE.csv OTHER_PEOPLE.csv LABEL PERSON

For each recipe, it ships a model, erases 100 people, and sets them against people who were never in
the data. The attacker's score for a person is the mean fall in φ, the log-odds of their labels,
from the old model to the new one. The controls are φ in each model alone. No shadow models are
used, so a stronger attacker would do better.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import entangle

ERASED = 100
RECIPES = {
    "linear": entangle.arm("linear"),
    "deep boosting": entangle.arm("boosting", max_depth=6, rounds=150),
    "undefended MLP": entangle.arm("base"),
}


def auc(scores: np.ndarray, is_erased: np.ndarray) -> str:
    """An AUC, with the interval from resampling people."""
    drawn = np.random.RandomState(0).randint(len(scores), size=(500, len(scores)))
    aucs = [entangle.metrics.auc(scores[rows], is_erased[rows]) for rows in drawn]
    low, high = 100 * np.quantile(aucs, [0.025, 0.975])
    return f"{100 * entangle.metrics.auc(scores, is_erased):.1f} [{low:.1f}, {high:.1f}]"


def main(table: str, others: str, label: str, person: str) -> None:
    """Prints the three AUCs for each recipe."""
    frame = pd.read_csv(table)
    erased = np.random.RandomState(0).choice(frame[person].unique(), ERASED, replace=False)
    tested = pd.concat([frame[frame[person].isin(erased)], pd.read_csv(others)])
    config = entangle.default_config()
    config.data.update(source=table, label=label, group=person)
    config.audit.update(models=4, attacks=("loss",))
    for name, recipe in RECIPES.items():
        config.arms = {"undefended": recipe}
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            entangle.run_study(config, workdir=folder / "run")
            models = [entangle.ship(folder / "run", folder / "old", held_out=0)]
            models.append(entangle.forget(folder / "run", erased, folder / "new"))
            labels = pd.Index(models[0].classes).get_indexer(tested[label])
            logits = [np.log(model.predict_proba(tested).clip(1e-30)) for model in models]
        signals = pd.DataFrame(entangle.attacks.signal(logits, labels).T, tested[person])
        by_person = signals.groupby(level=0).mean()
        is_erased = by_person.index.isin(erased)
        old, new = by_person.to_numpy().T
        scores = {"old alone": old, "new alone": new, "both": old - new}
        print(name, *(f"{key} {auc(own, is_erased)}" for key, own in scores.items()), sep="; ")


if __name__ == "__main__":
    main(*sys.argv[1:])
