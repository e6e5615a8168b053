"""Compares the audit of a fitted estimator with a LiRA that shares no code with it.

    python experiments/estimator_strength.py TABLE.csv LABEL [boosting] [forest] [mlp]

Each model is fitted on 2,400 rows of the table, and 600 others are its non-members. The separate
attack has 64 shadows of the model's own size, and gets the better of LiRA's two variances.
"""

import copy
import runpy
import sys
import time
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from scipy import special, stats
from sklearn import ensemble, metrics

import entangle

MEMBERS = 2400
RECORDS = 3000
SHADOWS = 64
MODELS = {
    "boosting": ensemble.HistGradientBoostingClassifier,
    "forest": lambda: ensemble.RandomForestClassifier(min_samples_leaf=3),
    "mlp": lambda: runpy.run_path(Path(__file__).parents[1] / "examples/pytorch.py")["TorchMLP"](),
}


def confidence(model: object, inputs: np.ndarray, labels: np.ndarray) -> np.ndarray:
    shares = model.predict_proba(inputs)[np.arange(len(labels)), labels]
    return special.logit(shares.clip(1e-12, 1 - 1e-12))


def separate_lira(blank: object, target: object, inputs: np.ndarray, labels: np.ndarray) -> tuple:
    """Returns the best AUC, and the best TPR at 1% FPR."""

    def shadow(rows: np.ndarray) -> np.ndarray:
        model = copy.deepcopy(blank)
        model.fit(inputs[rows], labels[rows])
        return confidence(model, inputs, labels)

    rng = np.random.default_rng(0)
    is_in = np.stack([rng.permutation(RECORDS) < MEMBERS for _ in range(SHADOWS)])
    values = np.stack(joblib.Parallel(-1)(map(joblib.delayed(shadow), is_in)))
    own = confidence(target, inputs, labels)
    sides = np.where(is_in, values, np.nan), np.where(is_in, np.nan, values)
    is_member = np.arange(RECORDS) < MEMBERS
    aucs = []
    tprs = []
    for pool in (lambda spread: spread, np.mean):
        inside, outside = (
            stats.norm.logpdf(own, np.nanmean(side, 0), pool(np.nanstd(side, 0)) + 1e-6)
            for side in sides
        )
        fpr, tpr, _ = metrics.roc_curve(is_member, inside - outside)
        aucs.append(metrics.auc(fpr, tpr))
        tprs.append(tpr[fpr <= 0.01].max())
    return max(aucs), max(tprs)


def main(path: str, label: str, *names: str) -> None:
    table = pd.read_csv(path).dropna().sample(RECORDS, random_state=0)
    labels = pd.factorize(table.pop(label), sort=True)[0]
    numbers = pd.get_dummies(table).astype(float)
    inputs = ((numbers - numbers.mean()) / (numbers.std() + 1e-9)).to_numpy(np.float32)
    members = inputs[:MEMBERS], labels[:MEMBERS]
    others = inputs[MEMBERS:], labels[MEMBERS:]
    for name in names or MODELS:
        blank = MODELS[name]()
        model = copy.deepcopy(blank)
        model.fit(*members)
        started = time.perf_counter()
        results = entangle.audit_model(model, members=members, non_members=others)
        seconds = time.perf_counter() - started
        ours = results["arms"]["model"]["worst"]["records"]["auc"]
        auc, tpr = separate_lira(blank, model, inputs, labels)
        print(
            f"{name}: AUC {ours['value']:.1%} [{ours['low']:.1%}, {ours['high']:.1%}] in "
            f"{seconds:.0f} s. The separate LiRA: {auc:.1%}, and a TPR of {tpr:.1%} at 1% FPR. "
            f"Warnings: {results['data']['warnings']}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
