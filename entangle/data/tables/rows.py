"""Builds a table from rows of cells, among which may be titles and a header."""

import itertools
import statistics
from collections.abc import Callable, Iterator, Set
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from entangle.data.limits import require_count
from entangle.data.tables.cells import Table, normalize_name
from entangle.data.tables.numbers import is_number, is_word
from entangle.errors import UsageError
from entangle.messages import counted, some


class Row(NamedTuple):
    """The cells of one row, and the line of the file on which it starts."""

    line: int
    cells: list[str]


#: Whether a table has a header, None to detect it, or a function that does `find_header`'s job.
Header = bool | None | Callable[[list[Row]], tuple[int, bool]]


def find_header(sample: list[Row], header: Header, expected_names: Set[str]) -> tuple[int, bool]:
    """Returns how many title rows come before the table, and whether it starts with a header."""
    if callable(header):
        return header(sample)
    rows = [Row(line, [cell.strip() for cell in cells]) for line, cells in sample]
    filled = [[cell for cell in row.cells if cell] for row in rows]
    usual = statistics.median_high(map(len, filled))
    start = next(
        index
        for index, row in enumerate(rows)
        if len(row.cells) >= usual and 2 * len(filled[index]) > usual
    )
    if header is None:
        header = _is_header(rows[start], rows[start + 1 :], expected_names)
    # A short row may be a damaged record or header. Those must reach the checks, not be skipped.
    for index, cells in enumerate(filled[:start]):
        is_title = is_word(cells[0]) and (header or len(cells) == 1)
        if not is_title:
            return index, header
    return start, header


def _is_header(first: Row, below: list[Row], expected_names: Set[str]) -> bool:
    """Whether a row names the label or id column, or is unlike the rows below it."""
    numbers = [cell for cell in first.cells if is_number(cell)]
    words_over_numbers, new_words, known_words = [], [], []
    for index, cell in enumerate(first.cells):
        if not is_word(cell):
            continue
        column = [row.cells[index] for row in below if index < len(row.cells)]
        if cell in column and not all(map(is_number, set(column) - {cell})):
            known_words.append(cell)
        elif normalize_name(cell) in expected_names:
            return True
        elif sum(map(is_number, column)) > sum(map(is_word, column)):
            words_over_numbers.append(cell)
        elif len(set(column)) < len(column):
            new_words.append(cell)

    if not numbers:
        return bool(words_over_numbers) or len(new_words) >= len(known_words)
    if len(words_over_numbers) > len(numbers):
        return True
    # pandas calls unnamed columns 0, 1, 2, ..., but a short record can start like that too.
    counts_up = not known_words and numbers == [str(index) for index in range(len(numbers))]
    evidence = len(numbers) + bool(new_words or words_over_numbers) if counts_up else 0
    if evidence > 3:
        return True
    if evidence == 3 or words_over_numbers:
        raise UsageError(
            f"Line {first.line} ({some(words_over_numbers or first.cells)}) could be a header or "
            "a record. Set data.header to true if it names the columns, or to false if not."
        )
    return False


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
