"""Tells the files that Entangle wrote from a user's own files of the same name."""

import csv
import hashlib
import json
import os
import re
from collections.abc import Callable
from pathlib import Path

from entangle import files
from entangle.errors import UsageError

Row = list[str]
#: How the header of `records.csv` and that of a file of predictions go, with one name a line.
_RECORDS = re.compile(
    r"row\n(id\n)?label\ncanary\n(forgotten\n)?has_twin"
    r"(\n(exposure|worse):.*)*(\nperson)?(\nposition)?"
)
_ARMS = re.compile(
    r"arm\nseries\nrole\nfailed(\n.*)*\nlearned(\n(.*)\n\3_low\n\3_high)*(\nproven_.*)*\nerror"
)
_PREDICTIONS = re.compile(r"prediction((\nprobability:.*){2,}|\nloss\ntokens)?(\nfile)?")
_PROBABILITY = "probability:"
_NUMBER = re.compile(r"-?(\d+\.?\d*(e[-+]\d+)?|inf)")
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
_IN_A_STORE = re.compile(r"[a-z]+-[0-9a-f]{16}|frozen|programs|(gradients|widths)\.json|\..*")
#: The folder of a workdir with what `ship` kept out of a model's own folder.
SHIPPED = "shipped-figures"
#: The store of the shadows that an audit of one model trains.
SHADOWS = "shadows"
_STORES = "store", SHADOWS
#: The folder of the training curves.
CURVES = "curves"
_IN_CURVES = re.compile(r"curves\.csv|events\.out\.tfevents\.0\.entangle|\.DS_Store")
#: The folder of a workdir with the plots. A user's own files may lie among them.
FIGURES = "figures"
#: A figure holds this, until `sealed` puts a hash of its name and content in place of the zeros.
BLANK_SEAL = f"Entangle {0:032}"
_SEAL = re.compile(rb"Entangle [0-9a-f]{32}")
_TEXTS = *_KEYS, "records.csv", "arms.csv", "report.html", "summary.html"
#: All that a run can write in a workdir.
WORKDIR = ".lock", ".receipt", *_TEXTS, FIGURES, CURVES, *_STORES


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
    """Raises if a file is there, and holds anything but our predictions as they were written."""
    if path.exists() and not (path.is_file() and _is_table(path, _PREDICTIONS, _is_prediction)):
        raise UsageError(
            f"{path} exists, and is not an earlier file of predictions, or was edited since. "
            "Choose another --output."
        )


def sealed(name: str, content: bytes) -> bytes:
    """Marks a figure as ours. One that is edited or renamed afterward is the user's."""
    blank = _SEAL.sub(BLANK_SEAL.encode(), content)
    digest = hashlib.sha256(name.encode(errors="replace") + blank).hexdigest()[:32]
    return _SEAL.sub(f"Entangle {digest}".encode(), content)


def own_figures(folder: Path) -> set[Path]:
    """The figures in a folder that are just as we wrote them."""

    def is_sealed(path: Path) -> bool:
        if path.is_symlink() or not (path.is_file() and os.access(path, os.R_OK)):
            return False
        content = path.read_bytes()
        return bool(_SEAL.search(content)) and content == sealed(path.name, content)

    return set(filter(is_sealed, (*folder.glob("*.svg"), *folder.glob("*.pdf"))))


def is_all_ours(entry: Path) -> bool:
    """Whether an entry of a checked workdir holds nothing of the user's."""
    if entry.name == FIGURES:
        return not entry.is_symlink() and own_figures(entry) == set(entry.iterdir())
    return entry.name in (*WORKDIR, SHIPPED)


def _not_ours(path: Path, flag: str) -> UsageError:
    return UsageError(
        f"{path} exists, and is not as Entangle writes it. Choose another {flag}, or move that "
        "away. Nothing was changed."
    )


def _is_ours(path: Path) -> bool:
    if path.name in _STORES:
        return path.is_dir() and all(_IN_A_STORE.fullmatch(each.name) for each in path.iterdir())
    if path.name == FIGURES:
        return path.is_dir()
    if path.name == CURVES:
        names = (each.name for each in files.files_in(path))
        return not path.is_symlink() and all(map(_IN_CURVES.fullmatch, names))
    if not path.is_file():
        return False
    if path.name == "arms.csv":
        return _is_table(path, _ARMS, lambda _, row: row[3] in ("True", "False"))
    if path.suffix == ".csv":
        return _is_table(path, _RECORDS, lambda _, row: row[0].isdecimal())
    if path.suffix == ".json":
        return _has_keys(path)
    content = path.read_bytes()
    if path.suffix == ".html":
        is_whole = _PAGE.match(content[: 2**12]) and content.rstrip().endswith(b"</html>")
        return not content or bool(is_whole)
    return bool(re.fullmatch(rb"[0-9a-f]*\s*", content))


def _has_keys(path: Path) -> bool:
    content = path.read_bytes()
    try:
        return _KEYS[path.name] <= json.loads(content).keys()
    except AttributeError:
        return False
    except ValueError:  # One of ours that was damaged still begins as it did.
        return bool(re.match(rb'\Z|\{\s+"format": \d+,\s+"(data|config)": \{', content))


def _is_table(path: Path, pattern: re.Pattern[str], fits: Callable[[Row, Row], bool]) -> bool:
    """Whether a file is empty, or has such a header, and only rows that `fits(header, row)`."""
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        rows = csv.reader(file)
        try:
            header = next(rows, None)
            if header is None:
                return True
            if not pattern.fullmatch("\n".join(name.replace("\n", " ") for name in header)):
                return False
            return all(len(row) == len(header) and fits(header, row) for row in rows)
        except (csv.Error, ValueError):
            return False


def _is_prediction(header: Row, row: Row) -> bool:
    """Whether a row has the label of its highest probability, or else a number."""
    cells = zip(header, row, strict=True)
    shares = {name: float(cell) for name, cell in cells if name.startswith(_PROBABILITY)}
    if not shares:
        return not row[0] or _NUMBER.fullmatch(row[0]) is not None
    # A label that a spreadsheet would run has a leading quote.
    names = (_PROBABILITY + label for label in (row[0], row[0].removeprefix("'")))
    return any(shares.get(name) == max(shares.values()) for name in names)
