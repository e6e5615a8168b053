"""Removes from a workdir and the cache all that was computed from people who were erased."""

import dataclasses
import shutil
from collections.abc import Iterator
from pathlib import Path

from entangle import files
from entangle.data import cache
from entangle.errors import UsageError
from entangle.release import disclosure
from entangle.store import erasures, ownership, workdir
from entangle.store.erasures import Receipt
from entangle.study import seeds

#: A workdir counts as purged once the last of these is replaced.
_REPLACED_LAST = "config.json", "results.json"


def folders_of_notes(folder: Path) -> list[Path]:
    """Where a workdir has its notes on shipped models. A seed's folder can have some too."""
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
        for notes in (*folders_of_notes(folder), disclosure.cached_notes()):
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
    for notes in folders_of_notes(folder)[1:]:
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
