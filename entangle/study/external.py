"""Audits models that were trained anywhere, from their outputs alone."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from entangle.attacks import signal, suite
from entangle.attacks.shadows import Design
from entangle.attacks.signals import Signals
from entangle.audit.leakage import Auditor
from entangle.data.limits import require_memory
from entangle.data.outputs import Outputs, Predictions
from entangle.report.findings import Findings, Records
from entangle.study import measures, resources, workdir
from entangle.study.config import FIELDS
from entangle.study.measures import Measures
from entangle.study.progress import say

ARM = "model"


def audit(outputs: Outputs, source: str, folder: Path, asked: Sequence[str] | None) -> Findings:
    """Runs the attacks that are asked for, or all that the outputs support, and publishes."""
    rows = np.flatnonzero(~Design(outputs.membership).outside)
    outputs = outputs.only(rows)
    design, resamples = Design(outputs.membership), FIELDS["audit.resamples"][0]
    (models, records, classes), population = outputs.records.logits.shape, outputs.population
    what = f"Attacking {models:,} models on {records:,} records"
    require_memory(resources.attack_bytes(models, records), what, "Keep fewer records or models.")
    attacks, skipped = suite.select(asked, design, has_population=population is not None)
    with workdir.claim(folder):
        workdir.refuse_study(folder)
        say(
            f"Read {models:,} models' outputs on {records:,} records from {source}; "
            f"{len(design.targets):,} of them can be attacked."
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
        signals = Signals(_signals(outputs.records), outputs.records.labels, *others)
        data = {"source": source, "pool": records, "classes": classes, "canaries": 0}
        summary = {
            "data": {**data, "notes": list(outputs.notes), "warnings": list(outputs.notes)},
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
        measured = {ARM: Measures.take(auditor, attacks, signals, utility)}
        found = measures.assemble(summary, {ARM: {}}, measured, listed)
        workdir.publish(folder, found, {"outputs": source, "attacks": asked}, "cpu")
    return found


def _signals(predictions: Predictions) -> np.ndarray:
    # One model at a time, since the float64 copies of all logits would dominate the memory.
    return np.stack([signal(each, predictions.labels) for each in predictions.logits])[..., None]


def _right(predictions: Predictions) -> np.ndarray:
    return predictions.logits.argmax(-1) == predictions.labels
