"""Erasure: ships a study's recipe again without some people, and purges what was made from them.

The recipe is first audited anew on the remaining records, with no search. The new model is shipped
from that small study, so that neither it nor its figures rest on anyone who was erased.
"""

import dataclasses
import datetime
import math
import shlex
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
from entangle.report import wording
from entangle.settings.config import KEPT_ARMS
from entangle.settings.fields import AuditFields, DataFields, FrontierFields
from entangle.store import erasures, ownership, workdir
from entangle.store.erasures import Receipt
from entangle.study import run, seeds
from entangle.study.finished import FinishedStudy, reopen
from entangle.study.stored import StoredStudy
from entangle.types import PathLike, Source

BOTH_MODELS = (
    "Whoever holds both this model and an earlier one can compare them, and may tell who was "
    "erased. Withdraw the earlier ones."
)
#: A workdir counts as purged once the last of these is replaced.
_REPLACED_LAST = "config.json", "results.json"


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
        note for folder in _folders_of_notes(study.home) for _, note in disclosure.notes_in(folder)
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


def _folders_of_notes(folder: Path) -> list[Path]:
    """A model can also be shipped from one seed's folder."""
    return [folder / ownership.SHIPPED, *folder.glob(f"{workdir.SEEDS}/*/{ownership.SHIPPED}")]


def purge(folder: Path) -> list[str]:
    """Removes all that was computed from erased people, and lists what is the user's to delete.

    The study of the remaining records takes the place of the first. It is removed from its own
    folder only after that, so a purge that was stopped can be run again.
    """
    with workdir.claim(folder):
        current = workdir.read_study(erasures.current_study(folder))
        receipts = erasures.receipts(folder)
        if not receipts:
            raise UsageError(
                f"Nobody has been erased from {folder}, so there is nothing to purge. Pass --ids "
                "and --output too."
            )
        stale = {receipt.fingerprint_before for receipt in receipts}
        for notes in (*_folders_of_notes(folder), disclosure.cached_notes()):
            for path, note in disclosure.notes_in(notes):
                if note.get("fingerprint") in stale:
                    path.unlink()
        # Nothing tells whose records a decoded data set or a compiled program holds.
        cache.clear()
        for program in files.cache_folder().glob("xla/*-cache"):
            program.unlink(missing_ok=True)
        if current.folder != folder:
            _replace_study(folder, current.folder)
        for study in erasures.studies(folder):
            shutil.rmtree(study)
        for receipt in receipts:
            erasures.write(folder, dataclasses.replace(receipt, purged=True))
        return list(_left_to_delete(workdir.read_study(folder), receipts))


def _replace_study(folder: Path, other: Path) -> None:
    for notes in _folders_of_notes(folder)[1:]:
        notes.with_name("summary.html").unlink(missing_ok=True)
        notes.with_name(".lock").unlink(missing_ok=True)
        shutil.rmtree(notes)
    seeds.keep(folder, {}, workdir.read(folder).results.audit.seeds)
    for figure in ownership.own_figures(folder / ownership.FIGURES):
        figure.unlink()
    for figure in ownership.own_figures(other / ownership.FIGURES):
        if not (folder / figure.relative_to(other)).exists():  # An edited one is the user's.
            _copy(figure, folder / figure.relative_to(other))
    kept = ".lock", ownership.FIGURES, *_REPLACED_LAST
    for name in (name for name in ownership.WORKDIR if name not in kept):
        if (folder / name).is_file():
            (folder / name).unlink()
        _empty(folder / name)
        if (other / name).is_dir():
            shutil.copytree(other / name, folder / name, dirs_exist_ok=True)
        elif (other / name).exists():
            _copy(other / name, folder / name)
    for name in _REPLACED_LAST:
        _copy(other / name, folder / name)


def _copy(source: Path, destination: Path) -> None:
    with files.staged(destination, private=True) as draft:
        shutil.copyfile(source, draft)


def _empty(folder: Path) -> None:
    """Removes what a folder holds, even through a link. Unlike `files.remove`, it fails aloud."""
    for entry in folder.iterdir() if folder.is_dir() else ():
        if entry.is_dir() and not entry.is_symlink():
            shutil.rmtree(entry)
        else:
            entry.unlink(missing_ok=True)


def _left_to_delete(study: workdir.FinishedRun, receipts: list[Receipt]) -> Iterator[str]:
    yield f"their rows in {study.results.data.source}, and the list of their ids"
    models = (Path(path) for receipt in receipts for path in receipt.earlier_models)
    yield from (f"{path}, an earlier model" for path in dict.fromkeys(models) if path.exists())
    figures = study.folder / ownership.FIGURES
    ours = {
        study.folder / name for name in (*ownership.WORKDIR, ownership.SHIPPED, erasures.FOLDER)
    }
    ours |= ownership.own_figures(figures)
    for path in sorted({*study.folder.iterdir(), *figures.glob("*")} - ours):
        yield f"{path}, if it holds anything of theirs"
    yield "any other copy: models, exports, predictions, reports, workdirs and backups"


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
