"""Writes the files that a finished run leaves, and the page that compares several runs."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from entangle import files, scenarios
from entangle.errors import UsageError
from entangle.measure.evidence import Evidence
from entangle.measure.findings import Findings, measure
from entangle.progress import say
from entangle.report import arms, comparison, figures, records
from entangle.report.comparison import Workdir
from entangle.results import Results, ShippedModel, as_json
from entangle.store import buckets, ownership, workdir
from entangle.study import curves
from entangle.types import Json

#: A folder with any of these holds an audit, or one that is under way.
_SIGNS_OF_A_WORKDIR = ("results.json", "store", ".lock")


def publish(folder: Path, findings: Findings, config: Json, devices: str) -> None:
    """Replaces the workdir's results, once all the new ones are written."""
    from entangle.report import page, summary  # They import matplotlib, which is slow.

    provenance = {"format": 1, "config": config, "versions": workdir.versions(), "devices": devices}
    provenance["directory"] = str(Path.cwd())  # Relative paths in the config start from here.
    additions = scenarios.additions(findings.results)
    ownership.require_workdir(folder)  # A long run leaves time to save a file there.
    gallery: figures.Gallery = {}
    texts = {
        folder / "results.json": files.to_json(findings.results.to_json()),
        folder / "config.json": files.to_json(provenance),
        folder / "records.csv": records.to_csv(findings),
        folder / "arms.csv": arms.to_csv(findings.results),
        folder / "report.html": page.render(findings, provenance, additions, gallery),
        folder / "summary.html": summary.render(findings.results, provenance, additions),
    }
    earlier = ownership.own_figures(folder / ownership.FIGURES)
    drawn = {
        _free_path(folder / ownership.FIGURES / name, earlier): content
        for name, content in figures.files(gallery).items()
    }
    with contextlib.ExitStack() as drafts:
        for path, content in drawn.items():
            draft = drafts.enter_context(files.staged(path, private=True))
            draft.write_bytes(ownership.sealed(path.name, content))
        files.write_texts(texts, private=True)
    for path in earlier - drawn.keys():
        path.unlink()
    curves.write(folder, findings.training)
    buckets.upload(folder)


def add_shipped(folder: Path, shipped: ShippedModel) -> None:
    """Puts a shipped model into the results and the summary of a workdir that is claimed."""
    from entangle.report import summary  # It imports matplotlib, which is slow.

    run = workdir.read(folder)
    results = dataclasses.replace(run.results, shipped=shipped)
    texts = {
        folder / "results.json": files.to_json(run.content | {"shipped": as_json(shipped)}),
        folder / "summary.html": summary.render(
            results, run.provenance, scenarios.additions(results)
        ),
    }
    files.write_texts(texts, private=True)
    buckets.upload(folder)


def audit(folder: Path, gather: Callable[[], Evidence], given: Json, devices: str) -> Results:
    """Measures models that were trained elsewhere, and publishes that in a workdir of its own."""
    with workdir.claim(folder):
        if (folder / "store").exists():
            raise UsageError(f"{folder} holds a study. Choose another --workdir.")
        findings = measure(gather())
        publish(folder, findings, given, devices)
    return findings.results


def compare(folders: Sequence[Path], output: Path) -> list[Workdir]:
    """Writes `report.html` in the folder `output`, and returns what was compared."""
    if len(folders) < 2:
        raise UsageError(
            "A comparison needs at least two workdirs. Run: entangle compare WORKDIR WORKDIR "
            "--output=DIR"
        )
    runs = [workdir.read(folder) for folder in folders]
    _require_distinct(folders)
    if any((output / sign).exists() for sign in _SIGNS_OF_A_WORKDIR):
        raise UsageError(
            f"{output} is a workdir, whose own report would be replaced. Choose another --output."
        )
    ownership.require_page(output / "report.html")
    workdirs = [
        Workdir(_name(run.folder), run.results, run.provenance, scenarios.additions(run.results))
        for run in runs
    ]
    files.write_texts({output / "report.html": comparison.render(workdirs)})
    return workdirs


def _free_path(wanted: Path, ours: set[Path]) -> Path:
    """Where a figure can go without replacing a user's file."""
    path = wanted
    while os.path.lexists(path) and path not in ours:
        path = path.with_stem(f"{path.stem}.new")
    if path != wanted:
        say(f"{wanted} is yours or was edited, so it stays. This run's figure is {path.name}.")
    return path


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
