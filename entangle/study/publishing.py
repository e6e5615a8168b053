"""Writes the files that a finished run leaves in its workdir."""

from pathlib import Path
from typing import Any

from entangle import files
from entangle.measure.findings import Findings
from entangle.report import records
from entangle.store import buckets, ownership, workdir


def publish(folder: Path, found: Findings, config: dict[str, Any], devices: str) -> None:
    """Replaces the workdir's results, once all the new ones are written."""
    from entangle.report import page, summary  # They import matplotlib, which is slow.

    provenance = {"format": 1, "config": config, "versions": workdir.versions(), "devices": devices}
    provenance["directory"] = str(Path.cwd())  # Relative paths in the config start from here.
    ownership.require_workdir(folder)  # A long run leaves time to save a file there.
    files.write_texts(
        {
            folder / "results.json": files.to_json(found.results.to_json()),
            folder / "config.json": files.to_json(provenance),
            folder / "records.csv": records.to_csv(found),
            folder / "report.html": page.render(found, provenance),
            folder / "summary.html": summary.render(found.results, provenance),
        },
        private=True,
    )
    buckets.upload(folder)
