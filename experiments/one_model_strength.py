"""Measures how much the audit of one model misses, on the models of a finished study.

    python experiments/one_model_strength.py WORKDIR ARM [ARM ...]

Some of the arm's models are each audited as if they were the only one: with no shadows, with the
study's other models as shadows on records that those never saw, and with them on the pool.
"""

import dataclasses
import sys
from pathlib import Path

import numpy as np

from entangle.measure import one_model
from entangle.measure.findings import measure
from entangle.results import RECORDS, ArmResult, Role
from entangle.study.finished import FinishedStudy, reopen

MODELS = 4


def rates(study: FinishedStudy, position: int) -> dict[str, list[float]]:
    """One model's AUC and TPR at 1% FPR, under each attack without shadows and each audit."""
    rows = np.flatnonzero(~study.plan.splits.is_canary)
    is_member, reading = study.plan.design(study.models).is_member, study.reading_of(study.task)
    records = study.pool_records(study.task, is_member[position], rows)
    variables, examples = study.variables(study.models[position]), records.examples
    responses, shadows = study.shadows.beside({"variables": variables}, rows)
    offline = study.shadows_elsewhere(reading, variables, examples, examples)
    of_weights = one_model.read_weights(study.arm.model.workload, None, variables, examples)
    # The first row of the signals is the target's, and the target is in one of the pairs too.
    others = np.delete(np.arange(len(offline.is_member) + 1), position // 2 + 1)
    offline = offline._replace(
        is_member=offline.is_member[1:],
        signals=dataclasses.replace(
            offline.signals,
            records=offline.signals.records[others],
            population=offline.signals.population[others],
        ),
    )
    options = one_model.Options.of(study.plan.settings)._replace(attacks=None)
    measured = {}
    for name, given in {"no shadows": None, "offline": offline, "shadows": shadows}.items():
        target = one_model.Target(
            ArmResult(Role.CONTROL), responses, {} if given is shadows else of_weights, given
        )
        evidence = one_model.evidence_of(study.task, records, {name: target}, options, source=name)
        leakage = measure(evidence).measured[name].leakage[RECORDS]
        measured |= leakage.attacks if given is None else {}
        measured[name] = leakage.worst
    blind = {"blind": [evidence.audit.one_model.blind.value, np.nan]}
    return blind | {
        name: [each[m].value if each[m] else np.nan for m in ("auc", "tpr@0.01")]
        for name, each in measured.items()
    }


def main(folder: Path, arms: list[str]) -> None:
    for arm in arms:
        study = reopen(folder, arm=arm)
        each = [rates(study, 2 * pair) for pair in range(min(MODELS, len(study.models) // 2))]
        print(f"\n{arm}: the mean and the range over {len(each)} models, in percent")
        for name in each[0]:
            values = 100 * np.array([found[name] for found in each]).T
            auc, tpr = (f"{v.mean():5.1f} ({v.min():.1f} to {v.max():.1f})" for v in values)
            print(f"{name:16} AUC {auc}   TPR at 1% FPR {tpr}")
        full = study.result.worst[RECORDS]
        print(f"{'the study':16} AUC {100 * full.auc.value:5.1f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
