"""What a workdir keeps of the erasures from its study's data.

Each leads from the data with one fingerprint to that with another. It leaves a receipt, the study
of what remains, and a mark on the records to skip for as long as the source still holds them.
"""

import dataclasses
import itertools
import json
from pathlib import Path

import numpy as np
import pydantic

from entangle import files
from entangle.errors import UsageError
from entangle.store import workdir

FOLDER = "erasures"
#: The version of a receipt and of its marks.
FORMAT = 1


@dataclasses.dataclass(frozen=True)
class Receipt:
    """The record of one erasure. It holds no id.

    Attributes:
        people: How many were erased, if records belong to people.
        model: The name of the model that was trained without them.
        earlier_models: The folders that were shipped before, as far as the workdir knew them.
        purged: Whether all that was computed from them has left the workdir and the cache.
    """

    format: int
    number: int
    date: str
    people: int | None
    rows: int
    fingerprint_before: str
    fingerprint_after: str
    arm: str
    model: str
    earlier_models: list[str]
    purged: bool = False


def receipts(folder: Path) -> list[Receipt]:
    """Returns a workdir's receipts, the oldest first."""
    listed = []
    for path in (folder / FOLDER).glob("receipt-[0-9]*.json"):
        try:
            listed.append(
                pydantic.TypeAdapter(Receipt).validate_python(json.loads(path.read_bytes()))
            )
        except ValueError:
            raise _damaged(path) from None
    return sorted(listed, key=lambda receipt: receipt.number)


def since(folder: Path, fingerprint: str | None) -> list[Receipt]:
    """Returns the erasures from the data with a fingerprint. Each starts where the last ended."""
    made = receipts(folder)
    return list(itertools.dropwhile(lambda each: each.fingerprint_before != fingerprint, made))


def current_study(folder: Path) -> Path:
    """Returns the workdir itself, or after an erasure with no purge, the study of what remains."""
    run = workdir.read_study(folder)
    if run.pooled_in and receipts(run.pooled_in):
        raise UsageError(
            f"{folder} is from before people were erased from {run.pooled_in}. Pass that instead."
        )
    chain = since(folder, run.results.data.fingerprint)
    return study_folder(folder, chain[-1].fingerprint_after) if chain else folder


def require_open(folder: Path, fingerprint: str) -> None:
    """Refuses a study that could bring erased people back, or hide them from a purge."""
    made = receipts(folder)
    if made and made[-1].fingerprint_after != fingerprint:
        raise UsageError(
            f"People were erased from the study in {folder}, and these are not just the records "
            "that remained. Delete their rows from the source. If its data or the way to read it "
            "has changed otherwise, choose another --workdir too."
        )
    if not all(receipt.purged for receipt in made):
        raise UsageError(
            f"{folder} still holds what was computed from erased people. Purge it with `entangle "
            "forget WORKDIR --purge`, or choose another --workdir."
        )


def study_folder(folder: Path, fingerprint: str) -> Path:
    """Where the study of the remaining records is."""
    return folder / FOLDER / f"study-{fingerprint}"


def studies(folder: Path) -> list[Path]:
    """Lists all such studies, finished or not."""
    return sorted((folder / FOLDER).glob(study_folder(folder, "[0-9a-f]" * 16).name))


def erased_from(folder: Path, fingerprint: str, records: int) -> np.ndarray:
    """Marks those of so many records that have been erased since the data had a fingerprint."""
    is_erased = np.zeros(records, bool)
    for receipt in since(folder, fingerprint):
        path = _marks(folder, receipt)
        try:
            is_erased[~is_erased] = np.load(path, allow_pickle=False)
        except (OSError, ValueError, EOFError):
            raise _damaged(path) from None
    return is_erased


def add(folder: Path, receipt: Receipt, is_erased: np.ndarray) -> None:
    """Records an erasure, which counts from the moment that its receipt is there."""
    with files.staged(_marks(folder, receipt), private=True) as draft:
        np.save(draft, is_erased)
    write(folder, receipt)


def write(folder: Path, receipt: Receipt) -> None:
    """Writes a receipt, or replaces it."""
    content = files.to_json(dataclasses.asdict(receipt))
    files.write_texts({path_of(folder, receipt): content}, private=True)


def path_of(folder: Path, receipt: Receipt) -> Path:
    """Where a receipt is."""
    return folder / FOLDER / f"receipt-{receipt.number}.json"


def _marks(folder: Path, receipt: Receipt) -> Path:
    return folder / FOLDER / f"skipped-{receipt.number}.npy"


def _damaged(path: Path) -> UsageError:
    return UsageError(
        f"{path} is missing or damaged, so nothing says which records were erased. Restore it, or "
        "delete those from the source and run the study in a new workdir."
    )
