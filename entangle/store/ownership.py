"""Tells the files that Entangle wrote from a user's own files of the same name."""

import csv
import json
import re
from pathlib import Path

from entangle.errors import UsageError

#: How the header of `records.csv` and that of a file of predictions go, with one name a line.
_RECORDS = re.compile(
    r"row\n(id\n)?label\ncanary\nhas_twin(\n(exposure|worse):.*)*(\nperson)?(\nposition)?"
)
_PREDICTIONS = re.compile(r"prediction((\nprobability:.*){2,}|\nloss\ntokens)?(\nfile)?")
_PAGE = re.compile(
    rb"<!doctype html>.*<title>((Membership|Privacy) audit of .*|Comparison of \d+ membership "
    rb"audits)</title>\s*<style>",
    re.DOTALL,
)
#: Keys that each JSON file has had in every release.
_KEYS = {
    "results.json": {"format", "data", "audit", "arms"},
    "config.json": {"format", "config", "versions"},
}
_IN_A_STORE = re.compile(r"[a-z]+-[0-9a-f]{16}|frozen|gradients\.json|\..*")
#: The folder of a workdir with what `ship` kept out of a model's own folder.
SHIPPED = "shipped-figures"
#: All that a run can write in a workdir.
WORKDIR = ".lock", ".receipt", *_KEYS, "records.csv", "report.html", "summary.html", "store"


def require_workdir(folder: Path) -> None:
    """Raises if a run in this folder would replace or change anything that is not ours."""
    if (folder / "serving.json").exists():
        raise UsageError(
            f"{folder} is a model's folder, which is for publishing, and a workdir is private. "
            "Choose another --workdir."
        )
    for path in (folder / name for name in WORKDIR):
        if path.exists() and not _is_ours(path):
            raise _not_ours(path, "--workdir")


def require_page(path: Path) -> None:
    """Raises if a file is there, and is not one of our pages."""
    if path.exists() and not _is_ours(path):
        raise _not_ours(path, "--output")


def require_predictions(path: Path) -> None:
    """Raises if a file is there, and holds anything but our predictions."""
    if path.exists() and not (path.is_file() and _has_header(path, _PREDICTIONS)):
        raise UsageError(
            f"{path} exists, and is not an earlier file of predictions. Choose another --output."
        )


def _not_ours(path: Path, flag: str) -> UsageError:
    return UsageError(
        f"{path} exists, and is not as Entangle writes it. Choose another {flag}, or move that "
        "away. Nothing was changed."
    )


def _is_ours(path: Path) -> bool:
    if path.name == "store":
        return path.is_dir() and all(_IN_A_STORE.fullmatch(each.name) for each in path.iterdir())
    if not path.is_file():
        return False
    if path.suffix == ".csv":
        return _has_header(path, _RECORDS)
    if path.suffix == ".json":
        return _has_keys(path)
    with path.open("rb") as file:
        start = file.read(2**12)
    if path.suffix == ".html":
        return not start or bool(_PAGE.match(start))
    return bool(re.fullmatch(rb"[0-9a-f]*\s*", start))


def _has_keys(path: Path) -> bool:
    content = path.read_bytes()
    try:
        return _KEYS[path.name] <= json.loads(content).keys()
    except AttributeError:
        return False
    except ValueError:  # One of ours that was damaged still begins as it did.
        return bool(re.match(rb'\Z|\{\s+"format": \d+,\s+"(data|config)": \{', content))


def _has_header(path: Path, pattern: re.Pattern[str]) -> bool:
    """Whether a table is empty, or has such a header and no cell beyond it."""
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        rows = csv.reader(file)
        try:
            header = next(rows, None)
            if header is None:
                return True
            names = "\n".join(name.replace("\n", " ") for name in header)
            return bool(pattern.fullmatch(names)) and all(len(row) <= len(header) for row in rows)
        except csv.Error:
            return False
