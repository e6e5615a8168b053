"""Builds a table from rows of cells, among which may be titles and a header."""

import itertools
from collections.abc import Iterator, Set

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from entangle.data.limits import require_count
from entangle.data.messages import counted, some
from entangle.data.tables.cells import Table
from entangle.data.tables.header import Header, Row, find_header
from entangle.errors import UsageError

SAMPLE_ROWS = 100
_BATCH_ROWS = 1000


def from_rows(
    rows: Iterator[Row], header: Header, expected_names: Set[str], unit: str, remedy: str
) -> Table:
    """Finds the header among rows that are not blank, and returns the columns below it.

    Args:
        rows: The rows, in order.
        header: Whether the table starts with a header, or None to detect it.
        expected_names: Normalized names. A first row that holds one is a header.
        unit: What the rows' numbers count: "line" or "row".
        remedy: What to do about a row that has too few or too many cells.
    """
    rows, first, header, notes = _start(rows, header, expected_names, unit)
    lines, cells = _to_columns(rows, first, unit, remedy)
    names = _names(first, header)
    while lines and not first.cells[len(cells) - 1].strip() and not any(cells[-1].to_pylist()):
        del names[-1], cells[-1]
    return Table(names, cells, np.array(lines, np.int64), unit, None, notes, header)


def in_pieces(rows: Iterator[Row], header: Header, remedy: str, size: int) -> Iterator[Table]:
    """Like `from_rows` for a text file, but yields tables of `size` rows, and keeps empty rows."""
    rows, first, header, notes = _start(rows, header, set(), "line")
    rows = (r for r in rows if len(r.cells) >= len(first.cells) or any(map(str.strip, r.cells)))
    while True:
        lines, cells = _to_columns(itertools.islice(rows, size), first, "line", remedy)
        if not lines:
            return
        yield Table(_names(first, header), cells, np.array(lines), "line", None, notes, header)


def _start(
    rows: Iterator[Row], header: Header, expected_names: Set[str], unit: str
) -> tuple[Iterator[Row], Row, bool, tuple[str, ...]]:
    """Returns the records, the table's first row, whether that is a header, and any notes."""
    sample = []
    for row in itertools.islice(rows, SAMPLE_ROWS):
        require_columns(len(row.cells))
        sample.append(row)
    if not sample:
        raise UsageError(f"The file is empty. Save the table again, with one record per {unit}.")
    start, header = find_header(sample, header, expected_names)
    first = sample[start]
    # A delimiter at the end of a line does not make a column.
    while len(first.cells) > len(sample[-1].cells) and header and not first.cells[-1]:
        first.cells.pop()
    titles = [next(filter(str.strip, row.cells), "") for row in sample[:start]]
    note = f"Skipped {counted(len(titles), unit)} above the table: {some(titles)}."
    return itertools.chain(sample[start + header :], rows), first, header, (note,) * bool(titles)


def _names(first: Row, is_header: bool) -> list[str]:
    return [cell.strip() if is_header else str(i) for i, cell in enumerate(first.cells)]


def require_columns(count: int) -> None:
    """Raises a `UsageError` if a table has too many columns."""
    remedy = "Put each record in a row of its own, or save so many features as an .npz."
    require_count(count, "columns", remedy)


def _to_columns(
    rows: Iterator[Row], first: Row, unit: str, remedy: str
) -> tuple[list[int], list[pa.Array]]:
    """Returns the rows' numbers and their columns. Each row must be as wide as `first`."""
    width = len(first.cells)
    lines, batches = [], []
    # In batches, because Python strings are many times larger than Arrow's.
    while batch := list(itertools.islice(rows, _BATCH_ROWS)):
        flat = []
        for line, cells in batch:
            if len(cells) < width or any(map(str.strip, cells[width:])):
                shown = some([cell[:60] for cell in cells])
                raise UsageError(
                    f"{unit.capitalize()} {line} has {counted(len(cells), 'cell')} ({shown}), "
                    f"but {unit} {first.line} has {width}. {remedy}"
                )
            lines.append(line)
            flat += cells[:width]
        batches.append(pa.array(flat, pa.large_string()))
    joined = pc.utf8_trim_whitespace(pa.chunked_array(batches, pa.large_string())).combine_chunks()
    return lines, [joined.take(np.arange(index, len(joined), width)) for index in range(width)]
