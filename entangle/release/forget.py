"""Erasure: ships a study's recipe again without some people.

The recipe is first audited anew on the remaining records, with no search. The new model is shipped
from that small study, so that neither it nor its figures rest on anyone who was erased.
"""

import datetime
import math
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from flax.traverse_util import unflatten_dict
from ml_collections import ConfigDict

from entangle import files, scenarios
from entangle.audit.attributes import TooRareError
from entangle.data import cache, ids
from entangle.errors import UsageError
from entangle.messages import counted
from entangle.plan import loading
from entangle.plan.plan import plan_study
from entangle.progress import say
from entangle.release import disclosure, ship
from entangle.release.purge import folders_of_notes
from entangle.report import wording
from entangle.settings.config import KEPT_ARMS
from entangle.settings.fields import AuditFields, DataFields, FrontierFields
from entangle.store import erasures, workdir
from entangle.store.erasures import Receipt
from entangle.study import run
from entangle.study.finished import FinishedStudy, reopen
from entangle.study.stored import StoredStudy
from entangle.types import PathLike, Source

BOTH_MODELS = (
    "Whoever holds both this model and an earlier one can compare them, and may tell who was "
    "erased. Withdraw the earlier ones."
)


def local_workdir(given: PathLike) -> Path:
    """Returns the path of a finished study, from which nothing in a bucket could be deleted."""
    if files.url_in(given):
        raise UsageError(
            "Erasure needs a workdir on this machine. Copy it here, and afterward delete the "
            "bucket's copy."
        )
    finished = workdir.read_study(files.local_path(given))
    if finished.pooled_in:
        raise UsageError(f"{finished.folder} is only one seed's folder. Pass {finished.pooled_in}.")
    return finished.folder


def forget(
    folder: Path,
    named: Path | Sequence[object],
    output: Path,
    code: ConfigDict | None = None,
    flags: Mapping[str, object] | None = None,
    *,
    data: Source | None = None,
    arm: str | None = None,
    takes_estimator: bool = False,
) -> ship.Shipment:
    """`named` is a file of ids, or the ids. The four after `output` are as in `reopen`.

    `takes_estimator` says whether the caller can hand a fitted estimator to the user.
    """
    last = workdir.read_study(erasures.current_study(folder)).results.shipped
    arm = arm or (last.arm if last else None)
    with cache.read_only():
        study = reopen(folder, code, flags, data=data, arm=arm, changeable=[DataFields.id.path])
        if not (study.arm.has_weights or takes_estimator):
            raise UsageError(
                f"The arm {study.arm.settings.name} is an outside estimator, which only Python can "
                "hand back. Use: entangle.forget(workdir, ids, output, config).estimator"
            )
        remaining, is_erased = _remaining(study, named)
        if output.resolve().is_relative_to(folder.resolve() / erasures.FOLDER):
            raise UsageError(f"{output} is among the workdir's own files. Choose another --output.")
        files.require_new(output, "--output")
        with workdir.claim(folder):
            if study.run.folder != erasures.current_study(folder):
                raise UsageError(f"Another erasure has just changed {folder}. Run this one again.")
            rest = _study_of(remaining, study, is_erased.mean()) if is_erased.any() else study
            shipment = ship.ship(rest, output, last.held_out if last else ship.DEFAULT_HELD_OUT)
            if is_erased.any():
                erasures.add(folder, _receipt(study, is_erased, shipment), is_erased)
            ship.record(rest, shipment)
    return shipment


def _remaining(
    study: FinishedStudy, named: Path | Sequence[object]
) -> tuple[loading.Remaining, np.ndarray]:
    """Returns the source without everyone erased so far, and marks the study's records that go."""
    settings = study.plan.settings
    earlier = study.data if isinstance(study.data, loading.Remaining) else None
    source = earlier.source if earlier else study.data
    # An id may be named again, if its rows are still in the source.
    whole = loading.load_task(settings, source).dataset if earlier else study.task.dataset
    was_erased = earlier.is_left_out if earlier else np.zeros(len(whole.rows), bool)
    if whole.people is None and whole.ids is None:
        _require_plain_rows(study)
    try:
        if isinstance(named, Path):
            is_named = ids.named_in(named, whole, [settings.values[DataFields.group.path]])
        else:
            is_named = ids.named([str(name) for name in named], whole)
    except UsageError as error:
        raise UsageError(f"{error} Leave out anyone whose rows are already deleted.") from None
    return loading.Remaining.of(source, whole, was_erased | is_named), is_named[~was_erased]


def _require_plain_rows(study: FinishedStudy) -> None:
    """Refuses to take ids for rows where they could mean other records than the user thinks."""
    dataset = study.task.dataset
    if dataset.layout and dataset.original and dataset.original.identifiers:
        column = dataset.layout.names[dataset.original.identifiers[0]]
        raise UsageError(
            "The study has no data.id or data.group, so the ids could be rows or values of "
            f"{column!r}. Pass --config.data.id={shlex.quote(column)}, or from Python, id_column."
        )
    if {*StoredStudy(study.run.folder).rows} != {*dataset.rows[study.plan.splits.pool]}:
        raise UsageError(
            "The source's rows have moved since records.csv was written, so a row could mean "
            "either. Purge any earlier erasure, and run the study again, which numbers them anew."
        )


def _study_of(remaining: loading.Remaining, study: FinishedStudy, lost: float) -> FinishedStudy:
    """Audits a study's arm alone on the remaining records. `lost` is the share that went."""
    arm = study.arm.settings
    values = dict(arm.shared.values)
    for field in (*FrontierFields.fields(), AuditFields.claims, AuditFields.entanglement):
        if field is not FrontierFields.max_auc:  # The recipe is still held to that.
            values[field.path] = field.default
    for field in (DataFields.pool, DataFields.reference, DataFields.test):
        if (values[field.path] or 0) >= 1:  # Counts that used up the data would no longer fit.
            values[field.path] = math.floor(values[field.path] * (1 - lost))
    arms = {"arms": arm.shared.arms | {arm.series: arm.alone}, KEPT_ARMS: [arm.series]}
    sensitive = list(study.task.dataset.sensitive_cells)
    while True:
        config = ConfigDict(unflatten_dict(values, sep=".") | arms, type_safe=False)
        try:
            plan = plan_study(config, remaining, scenarios.HOOKS)
            break
        except TooRareError as error:  # It must not stand in the way of an erasure.
            say(f"Too few people are left to infer {error.column!r}, so that is no longer tried.")
            sensitive.remove(error.column)
            values[AuditFields.sensitive.path] = tuple(sensitive) or None
    [planned] = plan.arms.values()
    folder = erasures.study_folder(study.home, plan.task.fingerprint)
    folder.parent.mkdir(mode=0o700, exist_ok=True)
    say("Auditing the recipe again on the remaining records, with no search.")
    result = run.run(plan, folder).results.arms[planned.settings.name]
    if result.error:
        raise UsageError(result.error)
    finished = workdir.read_study(folder)
    return FinishedStudy(study.home, finished, remaining, plan, planned, result)


def _receipt(study: FinishedStudy, is_erased: np.ndarray, shipment: ship.Shipment) -> Receipt:
    people = study.task.dataset.people
    earlier = erasures.receipts(study.home)
    notes = (
        note for folder in folders_of_notes(study.home) for _, note in disclosure.notes_in(folder)
    )
    models = (path for note in notes for path in note.get("folders", ()))
    return Receipt(
        format=erasures.FORMAT,
        number=earlier[-1].number + 1 if earlier else 1,
        date=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        people=None if people is None else len(set(people[is_erased])),
        rows=int(is_erased.sum()),
        fingerprint_before=study.task.fingerprint,
        fingerprint_after=shipment.summary.fingerprint,
        arm=study.arm.settings.name,
        model=shipment.model.name,
        earlier_models=[path for path in models if path != str(shipment.folder)],
    )


def receipt_text(folder: Path, left: Iterable[str] | None) -> str:
    """Says what the latest erasure did. `left` is what `purge` listed, if it has just run."""
    receipt = erasures.receipts(folder)[-1]
    whom = counted(receipt.rows, "row")
    if receipt.people:
        whom = f"{wording.people(receipt.people)} with {whom}"
    lines = [
        f"The latest erasure was of {whom}. The receipt is {erasures.path_of(folder, receipt)}",
        BOTH_MODELS,
    ]
    if left is not None:
        lines.append(
            "The workdir now holds only the study of the remaining records. Yours to delete:"
        )
        lines += [f"  {item}" for item in left]
    elif not receipt.purged:
        lines.append(
            "The workdir still holds their ids, and models that trained on them. To remove those, "
            f"run: entangle forget {shlex.quote(str(folder))} --purge"
        )
    return "\n".join(lines)
