"""Splits delimited text into rows, and builds tables from rows that may have titles above them."""

import contextlib
import csv
import dataclasses
import io
import itertools
import re
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from entangle.data.limits import LIMITS, SHRINK, require_count, require_memory
from entangle.data.tables.cells import LABEL_NAMES, Table, normalize_name
from entangle.data.tables.numbers import is_number, is_word
from entangle.errors import UsageError
from entangle.messages import counted, note, some

SAMPLE_ROWS = 100
_BATCH_ROWS = 1000
_SAMPLE_CHARACTERS = 2**17
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*(?=[\r\n])', re.IGNORECASE)
_QUOTED = re.compile(r'(?<![^\t;|, \r\n])"(?:[^"]++|"")*+"?|["\']')
_RAGGED = (
    "Complete or delete the line if it is cut off or not a record, and put quotes around any "
    "value that contains the delimiter. If it was split in the wrong places, add a first line "
    "such as sep=;"
)
#: A character that no table holds, to split lines where no single character does.
_UNIT_SEPARATOR = "\x1f"
_SPACED_NUMBERS = re.compile(r"([-+]?\d++\.?\d*+ ){3,}[-+]?\d++\.?\d*+ ?")
_WIDE_GAP = re.compile(r"(?<=\S)[^\S\r\n]{2,}+(?=\S)")


class Row(NamedTuple):
    """The cells of one row, and the line of the file on which it starts."""

    line: int
    cells: list[str]

    @property
    def is_blank(self) -> bool:
        """Whether no cell holds anything."""
        return not any(map(str.strip, self.cells))


#: Whether a table has a header, None to detect it, or a function that does `find_header`'s job.
Header = bool | None | Callable[[list[Row]], tuple[int, bool]]


class ExpectedTable(NamedTuple):
    """What is known about a file before it is read.

    Attributes:
        header: Whether a text file or a sheet names its columns.
        columns: Some of its columns. They tell a header from a record, and its sheet from others.
        only_column: A column that may be its only one, and then may hold any delimiter.
        charset: The encoding that the user stated.
        is_further: Whether it has further rows for a model. `charset` is then the training table's.
        delimiter: The training table's delimiter.
    """

    header: Header = None
    columns: Sequence[str | int | None] = ()
    only_column: str | None = None
    charset: str | None = None
    is_further: bool = False
    delimiter: str | None = None

    @property
    def names(self) -> frozenset[str]:
        """The normalized names that its header may hold."""
        return LABEL_NAMES | {normalize_name(key) for key in self.columns if isinstance(key, str)}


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
    words_over_numbers = []
    new_words = []
    known_words = []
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


def from_rows(
    rows: Iterator[Row], expected: ExpectedTable, unit: str, remedy: str, size: int | None = None
) -> Iterator[Table]:
    """Finds the header among some rows, and yields the columns below it.

    Args:
        rows: The rows, in order.
        expected: What is known about them.
        unit: What the rows' numbers count: "line" or "row".
        remedy: What to do about a row that has too few or too many cells.
        size: How many rows a table has. With None, there is exactly one table.
    """
    sample = []
    for row in itertools.islice(rows, SAMPLE_ROWS):
        require_columns(len(row.cells))
        sample.append(row)
    if not sample:
        raise UsageError(f"The file is empty. Save the table again, with one record per {unit}.")
    start, has_header = find_header(sample, expected.header, expected.names)
    first = sample[start]
    # A delimiter at the end of a line does not make a column.
    while len(first.cells) > len(sample[-1].cells) and has_header and not first.cells[-1]:
        first.cells.pop()
    names = [cell.strip() if has_header else str(index) for index, cell in enumerate(first.cells)]
    notices = []
    if start:
        titles = [next(filter(str.strip, row.cells), "") for row in sample[:start]]
        text = f"Skipped {counted(start, unit)} above the table: {some(titles)}."
        notices.append(note("skipped_titles", text, count=start))

    below = itertools.chain(sample[start + has_header :], rows)
    records = (row for row in below if len(row.cells) >= len(names) or not row.is_blank)
    while True:
        lines, cells = _to_columns(itertools.islice(records, size), first, unit, remedy)
        if size and not lines:
            return
        # Only a whole table can show that a last column without a name is empty throughout.
        while not size and lines and _ends_in_nothing(first, cells):
            del names[-1], cells[-1]
        yield Table(names, cells, np.array(lines, np.int64), unit, None, tuple(notices), has_header)
        if not size:
            return


def _ends_in_nothing(first: Row, cells: list[pa.Array]) -> bool:
    return bool(cells) and not (first.cells[len(cells) - 1].strip() or any(cells[-1].to_pylist()))


def require_columns(count: int) -> None:
    """Raises a `UsageError` if a table has too many columns."""
    remedy = "Put each record in a row of its own, or save so many features as an .npz."
    require_count(count, "columns", remedy)


def _to_columns(
    rows: Iterator[Row], first: Row, unit: str, remedy: str
) -> tuple[list[int], list[pa.Array]]:
    """Returns the rows' numbers and their columns. Each row must be as wide as `first`."""
    width = len(first.cells)
    lines = []
    batches = []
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


def read_delimited(
    blocks: Iterator[str], expected: ExpectedTable, size: int | None
) -> Iterator[Table]:
    """Reads blocks of whole lines. Only with a `size` is a row of empty cells a record."""
    blocks = map(_without_long_lines, blocks)
    first, delimiter, split_at = _find_delimiter(next(blocks, ""), expected)
    first = _with_plain_gaps(first, delimiter, split_at)
    lines = max(first.count("\n"), first.count("\r"))
    require_count(lines - 1, "records", "Keep a sample of the records.")
    needed = 6 * len(first) + 24 * first.count(split_at) + 100 * lines
    require_memory(needed, "Parsing the file", SHRINK)

    texts = itertools.chain([first], (_with_plain_gaps(b, delimiter, split_at) for b in blocks))
    rows = _parse_rows((line for text in texts for line in io.StringIO(text, None)), split_at)
    if not size:
        rows = (row for row in rows if not row.is_blank)
    for table in from_rows(rows, expected, "line", _RAGGED, size):
        yield dataclasses.replace(table, delimiter=delimiter)


def _find_delimiter(text: str, expected: ExpectedTable) -> tuple[str, str, str]:
    """Returns the text without any hint, its delimiter, and the character to split it at."""
    hint = _EXCEL_HINT.match(text)
    if hint:
        return text[hint.end() :], hint[1], hint[1]
    sample = text[:_SAMPLE_CHARACTERS]
    delimiter = _sniff_delimiter(sample, expected)
    if _has_wide_gaps(sample, delimiter):
        return text, " ", _UNIT_SEPARATOR
    return text, delimiter, delimiter


def _with_plain_gaps(text: str, delimiter: str, split_at: str) -> str:
    if delimiter != " ":
        return text
    return text.replace("\t", " ") if split_at == " " else _WIDE_GAP.sub(split_at, text)


def _without_long_lines(text: str) -> str:
    start = 0
    limit = LIMITS["characters in a line"]
    while len(text) - start > limit:
        end = max(text.rfind(mark, start, start + limit + 1) for mark in "\r\n")
        if end < 0:
            raise UsageError(
                f"A line is longer than the limit of {limit:,} characters. Put each record on a "
                "line of its own, or save so many features as an .npz."
            )
        start = end + 1
    return text


def _has_wide_gaps(sample: str, delimiter: str) -> bool:
    """Whether runs of spaces separate the cells, and single spaces belong to them."""
    lines = [line.strip() for line in sample.splitlines() if line.strip()][:-1][:SAMPLE_ROWS]
    lines = lines[len(lines) // 10 :]  # Titles.
    if '"' in sample or (delimiter != " " and any(delimiter in line for line in lines)):
        return False
    widths = {len(_WIDE_GAP.split(line)) for line in lines}
    return len(widths) == 1 and widths != {1} and len({len(line.split()) for line in lines}) > 1


def _sniff_delimiter(sample: str, expected: ExpectedTable) -> str:
    """Returns the delimiter that `csv.Sniffer` finds in the first run of lines that has one."""
    # The sniffer counts characters, so quoted text and padding would mislead it.
    lines = re.split(r"[\r\n]+", re.sub(" +", " ", _QUOTED.sub("x", sample)))
    lines = [line.strip(" ") for line in lines if line.strip()][:SAMPLE_ROWS] or [""]
    heading = re.split(r"[\r\n]", sample, maxsplit=1)[0].strip('" ')
    if expected.only_column and normalize_name(heading) == normalize_name(expected.only_column):
        return _UNIT_SEPARATOR  # The only column's texts may hold any of the usual delimiters.
    first = lines[-1].split("\t")[0]
    if _SPACED_NUMBERS.fullmatch(first) and not is_number(first):
        return " "  # Aligned numbers, perhaps with a tab before the last column.
    sniffer = csv.Sniffer()
    # Where two fit, as in 1,5;2,5, the one that leaves more of the cells as numbers wins.
    sniffer.preferred = sorted(
        "\t;|,", key=lambda mark: -np.mean([is_number(c) for c in lines[-1].split(mark, 100)])
    )
    # Commas prove less, since a table with another delimiter may have them in its numbers.
    if expected.delimiter in ("\t", ";", "|"):
        sniffer.preferred.insert(0, expected.delimiter)
    # A title or a damaged line defeats the sniffer, and the header is its best evidence.
    run = min(10, (len(lines) + 1) // 2)
    for delimiters, start in itertools.product(("\t;|,", " "), range(len(lines) - run + 1)):
        with contextlib.suppress(csv.Error):
            return sniffer.sniff("\n".join(lines[start : start + run]), delimiters).delimiter
    return ","


def _parse_rows(lines: Iterable[str], delimiter: str) -> Iterator[Row]:
    """Yields the rows that have any cells, each with the line on which it starts."""
    # Not pandas, which reports no line numbers and pads a row that was cut off.
    csv.field_size_limit(2**31 - 1)  # A cell may hold a whole document.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if cells:
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"Line {line} has a quote that does not close at the end of its cell ({error}). "
            'Close it, write a quote inside a cell as "", or restore the file if it was cut off.'
        ) from error
