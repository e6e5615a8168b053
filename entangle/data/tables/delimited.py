"""Reads a CSV or TSV file into cells, and keeps the line number of each record."""

import contextlib
import csv
import dataclasses
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Set
from typing import TextIO

import numpy as np

from entangle.data.archives import SHRINK
from entangle.data.limits import LIMITS, require_count, require_memory
from entangle.data.tables.cells import Table, normalize_name
from entangle.data.tables.numbers import is_number
from entangle.data.tables.rows import SAMPLE_ROWS, Header, Row, from_rows, in_pieces
from entangle.errors import UsageError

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


def read_delimited(
    text: str, header: Header, expected_names: Set[str], text_column: str | None = None
) -> Table:
    """Reads delimited text. The arguments are as in `read_cells`, with names normalized."""
    _refuse_long_lines(text)
    lines = max(text.count("\n"), text.count("\r"))
    require_count(lines - 1, "records", "Keep a sample of the records.")
    text, delimiter, split_at = _find_delimiter(text, text_column)
    text = _with_plain_gaps(text, delimiter, split_at)
    needed = 6 * len(text) + 24 * text.count(split_at) + 100 * lines
    require_memory(needed, "Parsing the file", SHRINK)
    rows = _parse_rows(io.StringIO(text, newline=None), split_at)
    filled = (row for row in rows if any(map(str.strip, row.cells)))
    table = from_rows(filled, header, expected_names, "line", _RAGGED)
    return dataclasses.replace(table, delimiter=delimiter)


def delimited_in_pieces(
    file: TextIO, header: Header, text_column: str | None, size: int
) -> Iterator[Table]:
    """Reads delimited text as tables of `size` rows, and keeps the rows whose cells are empty."""
    blocks = _blocks_of_lines(file)
    first, delimiter, split_at = _find_delimiter(next(blocks, ""), text_column)
    texts = (_with_plain_gaps(b, delimiter, split_at) for b in itertools.chain([first], blocks))
    rows = _parse_rows(itertools.chain.from_iterable(map(io.StringIO, texts)), split_at)
    for table in in_pieces(rows, header, _RAGGED, size):
        yield dataclasses.replace(table, delimiter=delimiter)


def _blocks_of_lines(file: TextIO) -> Iterator[str]:
    while block := file.read(_SAMPLE_CHARACTERS):
        block += file.readline(LIMITS["characters in a line"] + 1)
        _refuse_long_lines(block)
        yield block.rstrip("\x1a")  # The DOS end-of-file mark.


def _find_delimiter(text: str, text_column: str | None) -> tuple[str, str, str]:
    """Returns the text without any hint, its delimiter, and the character to split it at."""
    if hint := _EXCEL_HINT.match(text):
        return text[hint.end() :], hint[1], hint[1]
    sample = text[:_SAMPLE_CHARACTERS]
    delimiter = _sniff_delimiter(sample, text_column)
    if _has_wide_gaps(sample, delimiter):
        return text, " ", _UNIT_SEPARATOR
    return text, delimiter, delimiter


def _with_plain_gaps(text: str, delimiter: str, split_at: str) -> str:
    if delimiter != " ":
        return text
    return text.replace("\t", " ") if split_at == " " else _WIDE_GAP.sub(split_at, text)


def _refuse_long_lines(text: str) -> None:
    start, limit = 0, LIMITS["characters in a line"]
    while len(text) - start > limit:
        end = max(text.rfind(mark, start, start + limit + 1) for mark in "\r\n")
        if end < 0:
            raise UsageError(
                f"A line is longer than the limit of {limit:,} characters. Put each record on a "
                "line of its own, or save so many features as an .npz."
            )
        start = end + 1


def _has_wide_gaps(sample: str, delimiter: str) -> bool:
    """Whether runs of spaces separate the cells, and single spaces belong to them."""
    lines = [line.strip() for line in sample.splitlines() if line.strip()][:-1][:SAMPLE_ROWS]
    lines = lines[len(lines) // 10 :]  # Titles.
    if '"' in sample or (delimiter != " " and any(delimiter in line for line in lines)):
        return False
    widths = {len(_WIDE_GAP.split(line)) for line in lines}
    return len(widths) == 1 and widths != {1} and len({len(line.split()) for line in lines}) > 1


def _sniff_delimiter(sample: str, text_column: str | None) -> str:
    """Returns the delimiter that `csv.Sniffer` finds in the first run of lines that has one."""
    # The sniffer counts characters, so quoted text and padding would mislead it.
    lines = re.split(r"[\r\n]+", re.sub(" +", " ", _QUOTED.sub("x", sample)))
    lines = [line.strip(" ") for line in lines if line.strip()][:SAMPLE_ROWS] or [""]
    if normalize_name(re.split(r"[\r\n]", sample, maxsplit=1)[0].strip('" ')) == text_column:
        return _UNIT_SEPARATOR  # The only column's texts may hold any of the usual delimiters.
    first = lines[-1].split("\t")[0]
    if _SPACED_NUMBERS.fullmatch(first) and not is_number(first):
        return " "  # Aligned numbers, perhaps with a tab before the last column.
    sniffer = csv.Sniffer()
    # Where two fit, as in 1,5;2,5, the one that leaves more of the cells as numbers wins.
    sniffer.preferred = sorted(
        "\t;|,", key=lambda mark: -np.mean([is_number(c) for c in lines[-1].split(mark, 100)])
    )
    run = min(10, (len(lines) + 1) // 2)
    for delimiters, start in itertools.product(("\t;|,", " "), range(len(lines) - run + 1)):
        with contextlib.suppress(csv.Error):  # The run holds a title or a damaged line.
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
