"""Reads an Excel workbook into cells, so that the same rules apply as to a text file."""

import contextlib
import dataclasses
import datetime
import io
import itertools
import warnings
import zipfile
from collections.abc import Iterator, Set
from typing import Any

import openpyxl

from entangle.data.archives import SHRINK
from entangle.data.limits import require_memory, require_unpacked
from entangle.data.tables.cells import Table, normalize_name
from entangle.data.tables.rows import SAMPLE_ROWS, Header, Row, find_header, from_rows
from entangle.errors import UsageError
from entangle.messages import some


def read_excel(content: bytes, header: Header, expected_names: Set[str]) -> Table:
    """Reads the sheet that holds the table. Its rows are counted from 1, as Excel does."""
    with _reading():
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            size = sum(member.file_size for member in archive.infolist())
        require_unpacked(size, len(content), "Save the sheet as CSV.")
        require_memory(4 * size, "Reading the workbook", SHRINK)
        book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
    samples = {
        sheet.title: sample
        for sheet in book.worksheets
        if sheet.sheet_state == "visible"
        and (sample := list(itertools.islice(_rows(sheet), SAMPLE_ROWS)))
    }
    if not samples:
        raise UsageError("Every visible sheet is empty. Save the workbook again with its table.")
    title = _choose_sheet(samples, expected_names)
    # A sheet does not store the empty cells at the end of a row, or have to start in column A.
    width = max(len(row.cells) for row in samples[title])
    margin = min(next(i for i, c in enumerate(row.cells) if c) for row in samples[title])
    rows = (
        Row(number, (cells + [""] * (width - len(cells)))[margin:])
        for number, cells in _rows(book[title])
    )
    remedy = "Clear the cells beside the table, or give their column a name."
    table = from_rows(rows, header, expected_names, "row", remedy)
    others = [name for name in samples if name != title]
    notes = [f"Read the sheet {title!r}, and skipped {some(others)}."] if others else []
    return dataclasses.replace(table, notes=(*notes, *table.notes))


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        # openpyxl warns of styles and extensions that saving would lose.
        with warnings.catch_warnings(action="ignore"):
            yield
    except (UsageError, MemoryError):
        raise
    except Exception as error:  # Each of zip, XML and openpyxl has its own errors.
        raise UsageError(
            f"The file is damaged, has a password, or is not an Excel workbook ({error}). "
            "Save it again as .xlsx without a password, or rename it to .csv if it is text."
        ) from error


def _rows(sheet: Any) -> Iterator[Row]:
    """Yields the rows that are not blank, without the empty cells at their ends."""
    sheet.reset_dimensions()  # Many programs state a wrong size.
    numbered = enumerate(sheet.iter_rows(values_only=True), start=1)
    while True:
        with _reading():
            batch = list(itertools.islice(numbered, SAMPLE_ROWS))
        if not batch:
            return
        for number, values in batch:
            cells = list(map(_as_text, values))
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Row(number, cells)


def _as_text(value: object) -> str:
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    return "" if value is None else str(value).strip()


def _choose_sheet(samples: dict[str, list[Row]], expected_names: Set[str]) -> str:
    def names_in(sample: list[Row]) -> int:
        start, _ = find_header(sample, True, expected_names)
        return len(expected_names & set(map(normalize_name, sample[start].cells)))

    # A sheet of notes has one column, and a table needs two.
    wide = [title for title, rows in samples.items() if any(len(r.cells) > 1 for r in rows)]
    found = {title: names_in(samples[title]) for title in wide or samples}
    best = [title for title, count in found.items() if count == max(found.values())]
    if len(best) > 1:
        raise UsageError(
            f"The sheets {some(best)} could each be the table. Hide the others, or save the one "
            "to read as a file of its own."
        )
    return best[0]
