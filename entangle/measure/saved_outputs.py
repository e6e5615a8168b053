"""Audits models that were trained anywhere, from their outputs alone."""

import functools
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from entangle.attacks import suite, surrogates
from entangle.attacks.design import Membership, membership_of, outside_the_design
from entangle.attacks.signals import Signals
from entangle.audit import learning
from entangle.audit.leakage import Auditor
from entangle.audit.splits import numbered
from entangle.data.limits import require_memory
from entangle.data.outputs.reader import Outputs, Predictions
from entangle.errors import UsageError
from entangle.measure import comparisons, doubts
from entangle.measure.findings import Findings, Records
from entangle.measure.measures import Measures
from entangle.messages import counted
from entangle.progress import say
from entangle.results import AUC, RECORDS, AuditSummary, DataSummary
from entangle.settings.config import as_json
from entangle.settings.fields import AuditFields
from entangle.stats.intervals import Estimate
from entangle.store import workdir
from entangle.study import resources
from entangle.study.publishing import publish
from entangle.tasks import task_of_outputs
from entangle.tasks.base import Found
from entangle.tasks.prediction import Prediction
from entangle.tasks.utility import Sample

#: The surrogates raise a logit to at most this far below its record's highest.
_DEEPEST = 1000


def audit(outputs: Outputs, source: str, folder: Path, asked: Sequence[Any] | None) -> Findings:
    """Runs the attacks that are asked for, or all that the outputs support, and publishes."""
    rows = np.flatnonzero(~outside_the_design(membership_of(outputs.membership)))
    outputs = outputs.only(rows)
    task, outputs = task_of_outputs(outputs)
    people = None if outputs.people is None else numbered(outputs.people)
    design, resamples = (
        membership_of(outputs.membership, None, people),
        AuditFields.resamples.default,
    )
    models, records, classes = outputs.records.logits.shape
    own = _read(task, outputs.records)
    attacks, skipped = _attacks(task, outputs, design, asked, task.further_signals(own))
    with workdir.claim(folder):
        workdir.refuse_study(folder)
        say(
            f"Read the outputs of {counted(models, 'model')} on {records:,} records from {source}; "
            f"{len(design.targets):,} can be attacked."
        )
        auditor = Auditor(design, {RECORDS: np.ones(records, bool)}, 0, resamples, task.subgroups)
        others = _read(task, outputs.population) if outputs.population else None
        signals = _signals(task, outputs, own, others, attacks)
        test, train = _samples(task, outputs, own, others, auditor)
        utility = task.measure("test", test) | task.measure("train", train, task.basic_utilities)
        constant = task.constant(outputs.records.labels, test)
        learned = _learned(task, outputs, own, auditor)
        del own, others, test, train  # They are as large as the logits, and the attacks need room.
        ours = Measures.take(auditor, attacks, signals, utility, learned)
        data = DataSummary(
            source=source,
            pool=records,
            classes=classes,
            canaries=0,
            notes=list(outputs.notes),
            warnings=[*_doubts(outputs, auditor, signals, ours), *outputs.notes],
            people=None if people is None else int(people.max()) + 1,
            fingerprint=task.fingerprint,
        )
        how = AuditSummary(
            models=models,
            targets=len(design.targets),
            paired=design.paired,
            attacks=list(attacks),
            skipped=skipped,
            resamples=resamples,
        )
        no_record, labels = np.zeros(records, bool), task.captions(np.arange(records))
        listed = Records(rows, None, labels, no_record, no_record, outputs.people)
        sizes = auditor.subgroup_sizes()
        found = comparisons.of_one_arm(task, data, how, ours, listed, sizes, constant)
        publish(folder, found, as_json({"outputs": source, "attacks": asked}), "cpu")
    return found


def _attacks(
    task: Prediction,
    outputs: Outputs,
    design: Membership,
    asked: Sequence[Any] | None,
    further: Collection[str],
) -> tuple[suite.Attacks, dict[str, str]]:
    """The attacks to run, and why the other default ones cannot."""
    models, records, classes = outputs.records.logits.shape
    extras = () if outputs.inputs is None else task.surrogate.names
    too_large = surrogates.beyond_limits(records, classes) if extras else None
    if too_large and suite.signals_for(suite.named(asked)).intersection(extras):
        raise UsageError(f"{too_large} Keep fewer records.")
    attacks, skipped = suite.select(
        asked,
        design,
        has_population=bool(outputs.population),
        extras=[*further, *(() if too_large else extras)],
    )
    if too_large and suite.defaults(asked):
        skipped["surrogate"] = f"{too_large} Keep fewer records."
    what = f"Attacking {models:,} models on {records:,} records"
    needed = resources.attack_bytes(models, records, attacks)
    require_memory(needed, what, "Keep fewer records or models.")
    return attacks, skipped


def _read(task: Prediction, given: Predictions) -> Found:
    # One model at a time, since the float64 copies of all logits would dominate the memory.
    found: Found = {}
    for model, logits in enumerate(given.logits):
        for suffix, values in task.read_outputs(logits, given.labels).items():
            if not model:
                found[suffix] = np.empty((len(given.logits), *values.shape), values.dtype)
            found[suffix][model] = values
    return found


def _signals(
    task: Prediction, outputs: Outputs, own: Found, others: Found | None, attacks: suite.Attacks
) -> Signals:
    extras, labels = task.further_signals(own), outputs.records.labels
    if outputs.inputs is not None and suite.signals_for(attacks) & {*task.surrogate.names}:
        fitted = task.surrogate(outputs.inputs, labels)
        each = [fitted.signals(_bounded(logits)) for logits in outputs.records.logits]
        extras |= {name: np.stack([found[name] for found in each]) for name in fitted.names}
    if not (others and outputs.population):
        return Signals(own[""], task.classes(labels), extras=extras)
    population = others[""], task.classes(outputs.population.labels)
    return Signals(own[""], task.classes(labels), *population, extras)


def _samples(
    task: Prediction, outputs: Outputs, own: Found, others: Found | None, auditor: Auditor
) -> tuple[Sample, Sample]:
    """The population, or else the non-members; and the members."""
    labels, design = outputs.records.labels, auditor.design
    average = functools.partial(auditor.mean, people=design.people)
    members = Sample(task.completed(own, labels), labels, design.is_member, average)
    if not (others and outputs.population):
        return members._replace(where=~design.is_member), members
    labels = outputs.population.labels
    everyone = np.ones(others[""].shape[:2], bool)
    return Sample(task.completed(others, labels), labels, everyone, auditor.mean), members


def _learned(task: Prediction, outputs: Outputs, own: Found, auditor: Auditor) -> bool:
    """A useful model may never put a rare class first, so it is also tried without its bias."""
    labels = outputs.records.labels
    if (learned := task.learned(own, labels, auditor)) or not task.class_names:
        return learned
    unbiased = [(each - each.mean(0)).argmax(-1) for each in map(_bounded, outputs.records.logits)]
    return learning.classifier_learned(auditor, np.stack(unbiased) == labels, labels)


def _doubts(outputs: Outputs, auditor: Auditor, signals: Signals, ours: Measures) -> list[str]:
    """Signs that the file's arrays do not belong together."""
    found = doubts.mismatched_columns("logits", outputs.records.logits, outputs.records.labels)
    if not found:  # Members fit the wrong labels worse too, which is no sign of an inversion.
        ran = ours.leakage if "loss" in ours.leakage[RECORDS].attacks else None
        auc = (ran or auditor.leakage(signals, suite.named(["loss"]), subgroups=False))[
            RECORDS
        ].attacks["loss"][AUC]
        found = doubts.inverted_membership(cast(Estimate, auc))
    if others := outputs.population:
        found += doubts.mismatched_columns("population_logits", others.logits, others.labels)
    if outputs.people is not None and not auditor.design.keeps_people_whole:
        found.append(doubts.PEOPLE_ON_BOTH_SIDES)
    return found


def _bounded(logits: np.ndarray) -> np.ndarray:
    """One model's logits, safe to average: a masked class's -1e9 would drown all the others."""
    if logits.shape[-1] == 1:
        return logits
    return np.maximum(logits - logits.max(-1, keepdims=True).astype(float), -_DEEPEST)
