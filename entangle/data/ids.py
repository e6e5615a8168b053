"""Reads a file of ids, and finds the records that it names."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from entangle.data.charsets import decode
from entangle.data.dataset import Dataset
from entangle.data.people import one_spelling
from entangle.data.tables.cells import name_in_words
from entangle.errors import UsageError
from entangle.messages import errors_naming, some


def named_in(path: Path, dataset: Dataset, headers: Collection[str | int] = ()) -> np.ndarray:
    """Marks the records that a file names, with one id on each line.

    The ids are people's if the data has those, else the records' own, and else their rows. The
    first line may be one of the `headers`. An id that names nothing is an error.
    """
    exact = set(_names(dataset)[0].tolist())
    with errors_naming(path):
        lines = (line.strip() for line in decode(path.read_bytes()).text.splitlines())
        # A spreadsheet can end each line with the separators of empty columns.
        cells = (line if line in exact else line.rstrip(",;") for line in lines)
        ids = [cell if cell in exact else cell.strip('"') for cell in cells if cell]
        roles = (use.name for use in dataset.column_uses if use.kind in ("id", "person"))
        titles = {
            name_in_words(str(header)) for header in (*headers, *roles, "person", "id", "row")
        }
        if ids and ids[0] not in exact and name_in_words(ids[0]) in titles:
            del ids[0]
        return named(ids, dataset)


def named(ids: Sequence[str], dataset: Dataset) -> np.ndarray:
    """Does the same for the ids themselves."""
    known, what = _names(dataset)
    if not ids:
        raise UsageError(f"It has no ids. Write one on each line: {what}.")
    # Two records' ids may differ only in case or in zeros, so an exact match comes first.
    is_named = np.isin(known, ids)
    others = np.array(ids)[~np.isin(ids, known)]
    if not others.size:
        return is_named
    both = one_spelling(np.concatenate([known, others]))
    ours, theirs = np.split(both, [len(known)])
    unknown = others[~np.isin(theirs, ours)].tolist()
    if unknown:
        raise UsageError(
            f"The data has no {some(unknown)}. Write one id on each line, and nothing else: {what}."
        )
    return is_named | np.isin(ours, theirs)


def _names(dataset: Dataset) -> tuple[np.ndarray, str]:
    if dataset.people is not None:
        return dataset.people, "a person, as in the column data.group"
    if dataset.ids is not None:
        return dataset.ids, "a record's id, as in records.csv"
    return dataset.rows.astype(str), "a record's row, as in records.csv, since data.id is not set"
