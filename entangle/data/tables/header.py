"""Finds a table's header, so that no record is lost as one and no title is audited as a record."""

import statistics
from collections.abc import Callable, Set
from typing import NamedTuple

from entangle.data.messages import some
from entangle.data.tables.cells import normalize_name
from entangle.data.tables.numerals import is_number, is_word
from entangle.errors import UsageError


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
