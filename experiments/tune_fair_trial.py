"""Tries each method of `fair_trial` at seven settings, on one model that the trial never reports.

    python experiments/tune_fair_trial.py cifar10.tar.xz WORKDIR

An audit of each trial would take four models. Here a boosted classifier learns to tell one model's
members from its signal, beside those of an undefended model that saw the record and one that did
not. That is rough, and only serves to choose.
"""

import sys
from pathlib import Path

import numpy as np
from entangle.configs import fair_trial
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import cross_val_score

from entangle.plan.plan import Plan
from entangle.store import workdir
from entangle.store.blocks import Store
from entangle.store.executor import Executor
from entangle.study import resources
from entangle.study.run import checked_plan

TARGET = range(1)
#: A pair, so that one of them trained on each record. The target's own partner would give it away.
SHADOWS = range(2, 4)


def report(plan: Plan, store: Store) -> None:
    fleet = resources.build_fleet(plan, resources.Layout.fit(plan))

    def read(name: str, models: range) -> dict[str, np.ndarray]:
        return Executor(store, fleet, models).results(plan.stages_of(name)[0])

    [is_member] = plan.assignment.members(np.array(TARGET))
    was_seen = plan.assignment.members(np.array(SHADOWS))
    shadows = read("undefended", SHADOWS)["pool"][..., 0]
    calibration = (shadows * was_seen).sum(0), (shadows * ~was_seen).sum(0)
    print("trial | accuracy on the pool's non-members | AUC")
    for name in plan.arms:
        target = read(name, TARGET)
        features = np.column_stack([target["pool"][0], *calibration])
        attack = HistGradientBoostingClassifier(max_depth=4, random_state=0)
        auc = cross_val_score(attack, features, is_member, scoring="roc_auc", cv=3).mean()
        accuracy = target["pool_correct"][0, ~is_member].mean()
        print(f"{name} | {100 * accuracy:.1f} | {100 * auc:.1f}", flush=True)


def main(source: str, folder: str) -> None:
    config = fair_trial.get_config("tuning")
    config.data.source = source
    with workdir.claim(Path(folder)):
        report(checked_plan(config), Store(Path(folder) / "store"))


if __name__ == "__main__":
    main(*sys.argv[1:])
