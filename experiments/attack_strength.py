"""The combined attack against the others, on the stored signals of a study of 16 models.

    python experiments/attack_strength.py WORKDIR ARM [ARM ...]

"Public" is the better of LiRA as in tensorflow/privacy and offline RMIA as in ML Privacy Meter.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from entangle import attacks, metrics
from entangle.attacks import suite
from entangle.attacks.design import Membership
from entangle.attacks.signals import Signals
from entangle.audit.leakage import worst_of
from entangle.measure.trial import Trial
from entangle.plan.plan import Plan
from entangle.report import wording
from entangle.store import workdir
from entangle.store.blocks import Store
from entangle.study import resources
from entangle.study.run import checked_plan

SINGLE = ("loss", "lira", "lira_offline", "lira_record", "lira_global", "rmia", "rmia_offline")


def public_attacks(signals: Signals, design: Membership) -> Iterator[np.ndarray]:
    """`[2, records]` scores for each target."""
    for target in design.targets:
        others = design.shadows(np.array([target]))
        given = signals.records[target], signals.records[others], design.is_member[others]
        population = signals.population[target], signals.population[others]
        lira = attacks.lira(*given, center="median", variance="record")
        yield np.stack([lira, attacks.rmia(*given, *population, online=False, break_ties=False)])


def row(study: Plan, trial: Trial, name: str) -> list[str]:
    arm, design, records = study.arms[name], trial.auditor.design, trial.auditor.groups["records"]
    read = study.readings.read(arm.model, trial.executor.results)
    signals = study.readings.signals(arm.model, read, selecting=False)
    found = trial.auditor.leakage(signals, suite.named([*SINGLE, "combined"]))["records"].attacks
    ours, best = found.pop("combined"), worst_of(list(found.values()))
    scores = np.stack(list(public_attacks(signals, design)), axis=1)[..., records]
    public = max(metrics.tpr_at_fpr(each, design.is_member[:, records], 0.01) for each in scores)
    gains = (wording.points((ours[key] - best[key]).interval()) for key in ("auc", "tpr@0.01"))
    tpr = ours["tpr@0.01"].value
    return [*gains, f"{100 * tpr:.1f}", f"{100 * public:.1f}", f"{tpr / public:.2f}"]


def main(folder: str, *names: str) -> None:
    study = checked_plan(workdir.read(Path(folder)).config)
    store = Store(Path(folder) / "store", read_only=True)
    fleet = resources.build_fleet(study, resources.Layout.fit(study))
    print("arm | models | Δ AUC on the best single | Δ TPR | TPR % | public TPR % | ratio")
    for name in names:
        for models in (6, 16):
            trial = Trial(study, store, fleet, range(models), selecting=False)
            print(name, models, *row(study, trial, name), sep=" | ")


if __name__ == "__main__":
    main(*sys.argv[1:])
