"""Audits models that were trained anywhere, from their outputs alone."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from entangle.attacks import signal, suite, surrogates
from entangle.attacks.design import Membership
from entangle.attacks.signals import Signals
from entangle.audit import learning
from entangle.audit.leakage import Auditor
from entangle.audit.membership import membership_of, outside_the_design
from entangle.data.limits import require_memory
from entangle.data.messages import counted
from entangle.data.outputs.reader import Outputs, Predictions
from entangle.errors import UsageError
from entangle.report.findings import Findings, Records
from entangle.report.progress import say
from entangle.results import AUC, RECORDS, ArmResult, AuditSummary, DataSummary, Role
from entangle.settings.fields import AuditFields
from entangle.settings.reading import as_json
from entangle.stats.intervals import Estimate
from entangle.store import workdir
from entangle.study import comparisons, doubts, resources
from entangle.study.measures import Measures
from entangle.study.publishing import publish
from entangle.tasks.base import ACCURACY

ARM = "model"
#: The surrogates raise a logit to at most this far below its record's highest.
_DEEPEST = 1000


def audit(outputs: Outputs, source: str, folder: Path, asked: Sequence[Any] | None) -> Findings:
    """Runs the attacks that are asked for, or all that the outputs support, and publishes."""
    rows = np.flatnonzero(~outside_the_design(membership_of(outputs.membership)))
    outputs = outputs.only(rows)
    design, resamples = membership_of(outputs.membership), AuditFields.resamples.default
    (models, records, classes), population = outputs.records.logits.shape, outputs.population
    attacks, skipped = _attacks(outputs, design, asked)
    with workdir.claim(folder):
        workdir.refuse_study(folder)
        say(
            f"Read the outputs of {counted(models, 'model')} on {records:,} records from {source}; "
            f"{len(design.targets):,} can be attacked."
        )
        auditor = Auditor(design, {RECORDS: np.ones(records, bool)}, 0, resamples)
        probes = _surrogates(outputs) if suite.signals_for(attacks) else {}
        signals = Signals(_signals(outputs.records), outputs.records.labels, extras=probes)
        if population:
            others = _signals(population)
            signals = dataclasses.replace(
                signals, population=others, population_labels=population.labels
            )
        learned = _learned(auditor, outputs.records)
        ours = Measures.take(auditor, attacks, signals, _utility(outputs, auditor), learned)
        data = DataSummary(
            source=source,
            pool=records,
            classes=classes,
            canaries=0,
            notes=list(outputs.notes),
            warnings=[*_doubts(outputs, auditor, signals, ours), *outputs.notes],
        )
        how = AuditSummary(
            models=models,
            targets=len(design.targets),
            paired=design.paired,
            attacks=list(attacks),
            skipped=skipped,
            resamples=resamples,
        )
        no_record = np.zeros(records, bool)
        listed = Records(rows, None, signals.labels.astype(str), no_record, no_record)
        yardstick = comparisons.Yardstick("test_accuracy", ACCURACY.cost)
        arms = {ARM: ArmResult(Role.CONTROL)}
        found = comparisons.assemble(data, how, yardstick, arms, {ARM: ours}, listed)
        publish(folder, found, as_json({"outputs": source, "attacks": asked}), "cpu")
    return found


def _attacks(
    outputs: Outputs, design: Membership, asked: Sequence[Any] | None
) -> tuple[suite.Attacks, dict[str, str]]:
    """The attacks to run, and why the other default ones cannot."""
    models, records, classes = outputs.records.logits.shape
    extras = () if outputs.inputs is None else surrogates.SIGNALS
    too_large = surrogates.beyond_limits(records, classes) if extras else None
    if too_large and suite.signals_for(suite.named(asked)).intersection(extras):
        raise UsageError(f"{too_large} Keep fewer records.")
    attacks, skipped = suite.select(
        asked, design, has_population=bool(outputs.population), extras=() if too_large else extras
    )
    if too_large and suite.defaults(asked):
        skipped["surrogate"] = f"{too_large} Keep fewer records."
    what = f"Attacking {models:,} models on {records:,} records"
    needed = resources.attack_bytes(models, records, attacks)
    require_memory(needed, what, "Keep fewer records or models.")
    return attacks, skipped


def _utility(outputs: Outputs, auditor: Auditor) -> dict[str, Estimate]:
    right, is_member, others = _right(outputs.records), auditor.design.is_member, outputs.population
    test = auditor.mean(_right(others)) if others else auditor.mean(right, ~is_member)
    return {"test_accuracy": test, "train_accuracy": auditor.mean(right, is_member)}


def _learned(auditor: Auditor, given: Predictions) -> bool:
    """A useful model may never put a rare class first, so it is also tried without its bias."""
    if learning.classifier_learned(auditor, _right(given), given.labels):
        return True
    unbiased = [(each - each.mean(0)).argmax(-1) for each in map(_bounded, given.logits)]
    return learning.classifier_learned(auditor, np.stack(unbiased) == given.labels, given.labels)


def _doubts(outputs: Outputs, auditor: Auditor, signals: Signals, ours: Measures) -> list[str]:
    """Signs that the file's arrays do not belong together."""
    found = doubts.mismatched_columns("logits", outputs.records.logits, outputs.records.labels)
    if not found:  # Members fit the wrong labels worse too, which is no sign of an inversion.
        ran = ours.leakage if "loss" in ours.leakage[RECORDS].attacks else None
        auc = (ran or auditor.leakage(signals, suite.named(["loss"])))[RECORDS].attacks["loss"][AUC]
        found = doubts.inverted_membership(cast(Estimate, auc))
    if others := outputs.population:
        found += doubts.mismatched_columns("population_logits", others.logits, others.labels)
    return found


def _surrogates(outputs: Outputs) -> dict[str, np.ndarray]:
    fitted = surrogates.Surrogates(cast(np.ndarray, outputs.inputs), outputs.records.labels)
    each = [fitted.signals(_bounded(logits)) for logits in outputs.records.logits]
    return {name: np.stack([found[name] for found in each]) for name in surrogates.SIGNALS}


def _bounded(logits: np.ndarray) -> np.ndarray:
    """One model's logits, safe to average: a masked class's -1e9 would drown all the others."""
    return np.maximum(logits - logits.max(-1, keepdims=True).astype(float), -_DEEPEST)


def _signals(predictions: Predictions) -> np.ndarray:
    # One model at a time, since the float64 copies of all logits would dominate the memory.
    return np.stack([signal(each, predictions.labels) for each in predictions.logits])[..., None]


def _right(predictions: Predictions) -> np.ndarray:
    return predictions.logits.argmax(-1) == predictions.labels
