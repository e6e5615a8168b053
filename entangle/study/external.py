"""Audits models that were trained anywhere, from their outputs alone."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np

from entangle.attacks import signal, suite, surrogates
from entangle.attacks.shadows import Design
from entangle.attacks.signals import Signals
from entangle.audit import learning
from entangle.audit.leakage import Auditor
from entangle.data.limits import require_memory
from entangle.data.messages import counted
from entangle.data.outputs.reader import Outputs, Predictions
from entangle.errors import UsageError
from entangle.report.findings import Findings, Records
from entangle.report.progress import say
from entangle.settings.fields import FIELDS
from entangle.stats.intervals import Estimate
from entangle.store import workdir
from entangle.study import doubts, measures, resources
from entangle.study.measures import Measures

ARM = "model"
#: The surrogates raise a logit to at most this far below its record's highest.
_DEEPEST = 1000


def audit(outputs: Outputs, source: str, folder: Path, asked: Sequence[str] | None) -> Findings:
    """Runs the attacks that are asked for, or all that the outputs support, and publishes."""
    rows = np.flatnonzero(~Design(outputs.membership).outside)
    outputs = outputs.only(rows)
    design, resamples = Design(outputs.membership), FIELDS["audit.resamples"][0]
    (models, records, classes), population = outputs.records.logits.shape, outputs.population
    extras = () if outputs.inputs is None else surrogates.SIGNALS
    too_large = surrogates.beyond_limits(records, classes) if extras else None
    if too_large and asked and suite.signals_for(asked).intersection(extras):
        raise UsageError(f"{too_large} Keep fewer records.")
    attacks, skipped = suite.select(
        asked, design, has_population=bool(population), extras=() if too_large else extras
    )
    if too_large and not asked:
        skipped["surrogate"] = f"{too_large} Keep fewer records."
    what = f"Attacking {models:,} models on {records:,} records"
    needed = resources.attack_bytes(models, records, attacks)
    require_memory(needed, what, "Keep fewer records or models.")
    with workdir.claim(folder):
        workdir.refuse_study(folder)
        say(
            f"Read the outputs of {counted(models, 'model')} on {records:,} records from {source}; "
            f"{len(design.targets):,} can be attacked."
        )
        auditor = Auditor(design, {"records": np.ones(records, bool)}, 0, resamples)
        right = _right(outputs.records)
        utility = {
            "test_accuracy": auditor.mean(_right(population))
            if population
            else auditor.mean(right, ~design.membership),
            "train_accuracy": auditor.mean(right, design.membership),
        }
        others = (_signals(population), population.labels) if population else (None, None)
        probes = _surrogates(outputs) if suite.signals_for(attacks) else {}
        signals = Signals(_signals(outputs.records), outputs.records.labels, *others)
        signals = dataclasses.replace(signals, extras=probes)
        learned = _learned(auditor, outputs.records)
        ours = Measures.take(auditor, attacks, signals, utility, learned)
        warnings = [*_doubts(outputs, auditor, signals, ours), *outputs.notes]
        data = {"source": source, "pool": records, "classes": classes, "canaries": 0}
        summary = {
            "data": {**data, "notes": list(outputs.notes), "warnings": warnings},
            "audit": {
                "models": models,
                "targets": len(design.targets),
                "paired": design.paired,
                "attacks": attacks,
                "skipped": skipped,
                "resamples": resamples,
            },
            "utility": "test_accuracy",
        }
        no_record = np.zeros(records, bool)
        listed = Records(rows, None, signals.labels.astype(str), no_record, no_record)
        found = measures.assemble(summary, {ARM: {}}, {ARM: ours}, listed)
        workdir.publish(folder, found, {"outputs": source, "attacks": asked}, "cpu")
    return found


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
        ran = ours.leakage if "loss" in ours.leakage["records"].attacks else None
        auc = (ran or auditor.leakage(signals, ["loss"]))["records"].attacks["loss"]["auc"]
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
