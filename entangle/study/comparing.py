"""Reads finished workdirs, and writes one report that compares them. It changes none of them."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from entangle import files
from entangle.errors import UsageError
from entangle.report import comparison
from entangle.report.workdirs import Workdir
from entangle.results import Results
from entangle.store import ownership
from entangle.store.workdir import refuse_newer

#: A folder with any of these holds an audit, or one that is under way.
_SIGNS_OF_A_WORKDIR = ("results.json", "store", ".lock")


def compare(folders: Sequence[Path], output: Path) -> list[Workdir]:
    """Writes `report.html` in the folder `output`, and returns what was compared."""
    if len(folders) < 2:
        raise UsageError(
            "A comparison needs at least two workdirs. Run: entangle compare WORKDIR WORKDIR "
            "--output=DIR"
        )
    workdirs = [_read(folder) for folder in folders]
    _require_distinct(folders)
    if any((output / sign).exists() for sign in _SIGNS_OF_A_WORKDIR):
        raise UsageError(
            f"{output} is a workdir, whose own report would be replaced. Choose another --output."
        )
    ownership.require_page(output / "report.html")
    files.write_texts({output / "report.html": comparison.render(workdirs)})
    return workdirs


def _read(folder: Path) -> Workdir:
    if not folder.is_dir():
        problem = "is a file" if folder.exists() else "does not exist"
        raise UsageError(f"{folder} {problem}. Pass the --workdir of a finished run or audit.")
    refuse_newer(folder / "results.json")
    try:
        results = Results.from_json(json.loads((folder / "results.json").read_bytes()))
        stored = json.loads((folder / "config.json").read_bytes())
        provenance = {part: dict(stored[part]) for part in ("config", "versions")}
    except FileNotFoundError as error:
        raise UsageError(
            f"{folder} is not a finished workdir, since it has no {Path(error.filename).name}. "
            "Pass the --workdir of a run or an audit, and if that was stopped, finish it first."
        ) from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(
            f"The results.json or config.json in {folder} is damaged, or is not Entangle's. Run "
            "the audit again in that workdir, which writes both anew."
        ) from error
    return Workdir(_name(folder), results, provenance)


def _name(folder: Path) -> str:
    """The last part of the path. A link keeps its own name, and `.` gets that of its folder."""
    return Path(os.path.normpath(folder.absolute())).name


def _require_distinct(folders: Sequence[Path]) -> None:
    for position, folder in enumerate(folders):
        for earlier in folders[:position]:
            if folder.samefile(earlier):
                raise UsageError(f"{earlier} and {folder} are the same workdir. Pass it once.")
            if _name(folder) == _name(earlier):
                raise UsageError(
                    f"{earlier} and {folder} are both named {_name(folder)!r}, so the report could "
                    "not tell them apart. Rename one, or pass a link to it with another name."
                )
