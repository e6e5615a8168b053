"""The evidence of models that were trained anywhere, from their outputs alone."""

import dataclasses
import functools
import numbers
from collections.abc import Collection, Sequence

import numpy as np

from entangle.attacks import suite, surrogates
from entangle.attacks.design import Membership, OneTarget, membership_of, outside_the_design
from entangle.attacks.signals import Signals
from entangle.audit import learning
from entangle.audit.leakage import Auditor
from entangle.audit.splits import numbered
from entangle.data.limits import require_memory
from entangle.data.outputs import Outputs, Predictions
from entangle.errors import UsageError
from entangle.measure import doubts
from entangle.measure.evidence import (
    OUTSIDE_ARMS,
    ArmEvidence,
    Evidence,
    Records,
    Viewpoint,
    attack_bytes,
    summarize,
)
from entangle.messages import counted, note
from entangle.numerics.threads import side_by_side
from entangle.progress import say
from entangle.results import RECORDS, AuditSummary
from entangle.settings.fields import AuditFields
from entangle.tasks import task_of_outputs
from entangle.tasks.prediction import Prediction
from entangle.tasks.utility import Responses, Sample

#: The surrogates raise a logit to at most this far below its record's highest.
_DEEPEST = 1000


def evidence_of(
    outputs: Outputs, source: str, asked: Sequence[object] | None, target: int | None = None
) -> Evidence:
    """Prepares the attacks that are asked for, or all that the outputs support.

    With a `target`, only that model is attacked, and the others are its shadows.
    """
    if target is not None:
        outputs = _target_first(outputs, target)
    rows = np.flatnonzero(~outside_the_design(membership_of(outputs.membership)))
    task, outputs = task_of_outputs(outputs.only(rows))
    logits = outputs.records.logits
    labels = outputs.records.labels
    people = None if outputs.people is None else numbered(outputs.people)
    design = (membership_of if target is None else OneTarget)(outputs.membership, None, people)
    resamples = AuditFields.resamples.default
    with side_by_side(2) as pool:
        groups = {RECORDS: np.ones(len(rows), bool)}
        resampling = pool.submit(Auditor, design, groups, 0, resamples, task.subgroups)
        audited = _read(task, outputs.records)
        auditor = resampling.result()
    further = task.further_signals(audited, labels)
    attacks, skipped = _attacks(task, outputs, design, asked, further)
    say(
        f"Read the outputs of {counted(len(logits), 'model')} on {len(rows):,} records from "
        f"{source}; {len(design.targets):,} can be attacked."
    )
    extras = further | _surrogate_signals(task, outputs, attacks)
    signals = Signals(audited.signal, task.classes(labels), extras=extras)
    members = Sample(
        audited, labels, design.is_member, functools.partial(auditor.mean, people=people)
    )
    test = members._replace(where=~design.is_member)
    mismatched = doubts.mismatched_columns("logits", logits, labels)
    notices = list(mismatched)
    if outputs.population:
        others = _read(task, outputs.population)
        everyone = np.ones(others.signal.shape[:2], bool)
        test = Sample(others, outputs.population.labels, everyone, auditor.mean)
        signals = dataclasses.replace(
            signals, population=others.signal, population_labels=task.classes(test.targets)
        )
        notices += doubts.mismatched_columns(
            "population_logits", outputs.population.logits, test.targets
        )
    notices += doubts.people_on_both_sides(design)
    # Whatever was converted casts doubt here, since the arrays are all that the audit sees.
    notices += [dataclasses.replace(notice, is_warning=True) for notice in outputs.notices]
    with side_by_side(2) as pool:
        judging = pool.submit(_learned, task, outputs, audited, auditor)
        utility = task.utility({"test": test, "train": members})
        learned = judging.result()
    # The responses are as large as the logits, so only their figures are kept for the attacks.
    arm = ArmEvidence(
        attacker=Viewpoint(auditor, signals, attacks),
        utility=utility,
        learned=learned,
        is_stated=not mismatched,  # Members fit the wrong labels worse too, which is no inversion.
    )
    if target is not None:
        text = f"The figures are those of model {target} alone. The others served as its shadows."
        notices.append(note("one_target", text, target=int(target)))
    elif len(design.targets) > 1:
        say("The figures pool those models. For one model's own, pass its index as --target.")
    constant = task.constant_responses(labels, test.targets).repeated(len(logits))
    data = summarize(task, source, auditor, notices)
    return Evidence(
        data=dataclasses.replace(
            data, notes=[*(each.text for each in outputs.notices), *data.notes]
        ),
        audit=AuditSummary(
            models=len(logits),
            targets=len(design.targets),
            paired=design.paired,
            attacks=list(attacks),
            skipped=skipped,
            resamples=resamples,
        ),
        records=Records.ordinary(rows, None, task.captions(np.arange(len(rows))), outputs.people),
        auditor=auditor,
        arms=OUTSIDE_ARMS,
        observe=lambda _: arm,
        judged=[utility.on("test") for utility in task.judged_by(None)],
        constant=task.utility({"test": test._replace(responses=constant)}),
    )


def _target_first(outputs: Outputs, target: int) -> Outputs:
    count = len(outputs.membership)
    if not (isinstance(target, numbers.Integral) and 0 <= target < count):
        raise UsageError(f"There is no model {target!r}. Choose a target from 0 to {count - 1}.")
    if not 0 < outputs.membership[target].mean() < 1:
        raise UsageError(
            f"Model {target} has only members or only non-members among the records, so it cannot "
            "be attacked. Choose another target, or add records of the other kind."
        )
    order = np.r_[target, np.delete(np.arange(count), target)]

    def reordered(given: Predictions) -> Predictions:
        return dataclasses.replace(given, logits=given.logits[order])

    return dataclasses.replace(
        outputs,
        records=reordered(outputs.records),
        membership=outputs.membership[order],
        population=outputs.population and reordered(outputs.population),
    )


def _attacks(
    task: Prediction,
    outputs: Outputs,
    design: Membership,
    asked: Sequence[object] | None,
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
    require_memory(attack_bytes(models, records, attacks), what, "Keep fewer records or models.")
    return attacks, skipped


def _read(task: Prediction, given: Predictions) -> Responses:
    # One model at a time, since the float64 copies of all logits would dominate the memory.
    first = task.read_outputs(given.logits[0], given.labels)
    stacked = first.map(lambda array: np.empty((len(given.logits), *array.shape), array.dtype))

    def read(model: int) -> None:
        responses = task.read_outputs(given.logits[model], given.labels)
        for array, values in zip(stacked, responses, strict=True):
            if values.size:
                array[model] = values

    with side_by_side(2) as pool:
        list(pool.map(read, range(len(given.logits))))
    return stacked


def _surrogate_signals(
    task: Prediction, outputs: Outputs, attacks: suite.Attacks
) -> dict[str, np.ndarray]:
    if outputs.inputs is None or suite.signals_for(attacks).isdisjoint(task.surrogate.names):
        return {}
    fitted = task.surrogate(outputs.inputs, outputs.records.labels)
    by_model = [fitted.signals(_bounded(logits)) for logits in outputs.records.logits]
    return {name: np.stack([signals[name] for signals in by_model]) for name in fitted.names}


def _learned(task: Prediction, outputs: Outputs, responses: Responses, auditor: Auditor) -> bool:
    """A useful model may never put a rare class first, so it is also tried without its bias."""
    logits = outputs.records.logits
    labels = outputs.records.labels
    if task.learned(responses, labels, auditor):
        return True
    if not task.class_names:
        return False
    unbiased = [(own - own.mean(0)).argmax(-1) for own in map(_bounded, logits)]
    return learning.classifier_learned(auditor, np.stack(unbiased) == labels, labels)


def _bounded(logits: np.ndarray) -> np.ndarray:
    """One model's logits, safe to average: a masked class's -1e9 would drown all the others."""
    if logits.shape[-1] == 1:
        return logits
    return np.maximum(logits - logits.max(-1, keepdims=True).astype(float), -_DEEPEST)
