"""Reads a CSV or TSV file into cells, and keeps the line number of each record."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator, Set
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from entangle.data.charsets import decode, encoding_notes
from entangle.data.limits import require_memory
from entangle.data.messages import counted, some
from entangle.data.tables.cells import Table, normalize_name
from entangle.data.tables.header import Row, find_header
from entangle.data.tables.numerals import is_number
from entangle.errors import UsageError

_SAMPLE_ROWS = 100
_SAMPLE_CHARACTERS = 2**17
_BATCH_ROWS = 1000
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*(?=[\r\n])', re.IGNORECASE)
_QUOTED = re.compile(r'(?<![^\t;|, \r\n])"(?:[^"]++|"")*+"?|["\']')
_SHRINK = "Keep fewer rows or columns in the file, or use a machine with more memory."


def read_delimited(
    path: Path,
    header: bool | None,
    expected_names: Set[str],
    text_column: str | None = None,
    charset: str | None = None,
) -> Table:
    """Reads a delimited text file. The arguments are as in `read_cells`, with names normalized."""
    # The text takes up to four bytes a character, next to the raw bytes and the cells.
    require_memory(8 * path.stat().st_size, "Reading the file", _SHRINK)
    text, assumed = decode(path.read_bytes(), charset)
    text = text.rstrip("\x1a")  # The DOS end-of-file mark.
    if hint := _EXCEL_HINT.match(text):
        text = text[hint.end() :]
    delimiter = hint[1] if hint else _sniff_delimiter(text[:_SAMPLE_CHARACTERS], text_column)
    require_memory(2 * len(text) + 24 * text.count(delimiter), "Parsing the file", _SHRINK)

    rows = _parse_rows(text, delimiter)
    sample = list(itertools.islice(rows, _SAMPLE_ROWS))
    if not sample:
        raise UsageError("The file is empty. Save the table again, with one record per line.")
    start, header = find_header(sample, header, expected_names)
    first = sample[start]
    # A delimiter at the end of a line does not make a column.
    while len(first.cells) > len(sample[-1].cells) and header and not first.cells[-1]:
        first.cells.pop()
    lines, cells = _to_columns(itertools.chain(sample[start + header :], rows), first)
    names = [cell.strip() if header else str(i) for i, cell in enumerate(first.cells)]
    while lines and not first.cells[len(cells) - 1].strip() and not any(cells[-1].to_pylist()):
        del names[-1], cells[-1]

    notes = encoding_notes(assumed)
    if titles := [row.cells[0] for row in sample[:start]]:
        notes.append(f"Skipped {counted(len(titles), 'line')} above the table: {some(titles)}.")
    return Table(names, cells, np.array(lines, np.int64), "line", delimiter, tuple(notes))


def _sniff_delimiter(sample: str, text_column: str | None) -> str:
    """Returns the delimiter that `csv.Sniffer` finds in the first run of lines that has one."""
    # The sniffer counts characters, so quoted text and padding would mislead it.
    lines = re.split(r"[\r\n]+", re.sub(" +", " ", _QUOTED.sub("x", sample)))
    lines = [line.strip(" ") for line in lines if line.strip()][:_SAMPLE_ROWS] or [""]
    if normalize_name(re.split(r"[\r\n]", sample, maxsplit=1)[0].strip('" ')) == text_column:
        return "\x1f"  # The only column's texts may hold any of the usual delimiters.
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


def _parse_rows(text: str, delimiter: str) -> Iterator[Row]:
    """Yields the rows that are not blank, each with the line on which it starts."""
    # Not pandas, which reports no line numbers and pads a row that was cut off.
    csv.field_size_limit(2**31 - 1)  # A cell may hold a whole document.
    source = io.StringIO(text, newline=None)
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield Row(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"Line {line} has a quote that does not close at the end of its cell ({error}). "
            'Close it, write a quote inside a cell as "", or restore the file if it was cut off.'
        ) from error


def _to_columns(rows: Iterator[Row], first: Row) -> tuple[list[int], list[pa.Array]]:
    """Returns the rows' line numbers and their columns. Each row must be as wide as `first`."""
    width = len(first.cells)
    lines, batches = [], []
    # In batches, because Python strings are many times larger than Arrow's.
    while batch := list(itertools.islice(rows, _BATCH_ROWS)):
        flat = []
        for line, cells in batch:
            if len(cells) < width or any(map(str.strip, cells[width:])):
                raise UsageError(
                    f"Line {line} has {counted(len(cells), 'cell')} ({some(cells)}), but line "
                    f"{first.line} has {width}. Complete or delete the line if it is cut off or "
                    "not a record, and put quotes around any value that contains the delimiter. "
                    "If it was split in the wrong places, add a first line such as sep=;"
                )
            lines.append(line)
            flat += cells[:width]
        batches.append(pa.array(flat, pa.large_string()))
    joined = pc.utf8_trim_whitespace(pa.chunked_array(batches, pa.large_string())).combine_chunks()
    return lines, [joined.take(np.arange(index, len(joined), width)) for index in range(width)]
