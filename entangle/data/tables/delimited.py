"""Splits a CSV or TSV file into cells, whatever program or region saved it."""

import collections
import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Set
from pathlib import Path

import charset_normalizer
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from entangle.data.limits import require_memory
from entangle.data.messages import counted, some
from entangle.data.tables.cells import Table, fold
from entangle.data.tables.layout import Row, find_layout
from entangle.data.tables.numerals import is_number
from entangle.errors import UsageError

_SAMPLE_ROWS = 100
_BATCH_ROWS = 1000
_EXCEL_HINT = re.compile(r'"?sep=(.)"?[,;\t]*(?=[\r\n])', re.IGNORECASE)
_WINDOWS_CODE_PAGES = (874, 932, 949, 950, *range(1250, 1259))
_ENCODINGS = ["utf_16", "utf_16_le", "utf_16_be", "gbk", *(f"cp{n}" for n in _WINDOWS_CODE_PAGES)]
_SHRINK = "Keep fewer rows or columns in the file, or use a machine with more memory."


def read_delimited(
    path: Path, header: bool | None, expected_names: Set[str], texts: str | None = None
) -> Table:
    """Reads the cells. A first row that holds one of `expected_names` is a header.

    `texts` names a column of texts, which may be the only one.
    """
    # The text takes up to four bytes a character, next to the raw bytes and the cells.
    require_memory(8 * path.stat().st_size, "Reading the file", _SHRINK)
    text = _decode(path.read_bytes()).rstrip("\x1a")  # The DOS end-of-file mark.
    if hint := _EXCEL_HINT.match(text):
        text = text[hint.end() :]
    source = io.StringIO(text, newline=None)
    csv.field_size_limit(2**31 - 1)  # A cell may hold a whole document.
    delimiter = hint[1] if hint else _find_delimiter(source)
    if not hint and texts and fold(source.getvalue().partition("\n")[0].strip('" ')) == texts:
        delimiter = "\x1f"  # The only column's texts may hold any of the usual delimiters.
    require_memory(2 * len(text) + 24 * text.count(delimiter), "Parsing the file", _SHRINK)

    rows = _split(source, delimiter)
    sample = list(itertools.islice(rows, _SAMPLE_ROWS))
    if not sample:
        raise UsageError("The file is empty. Save the table again, with one record per line.")
    layout = find_layout(sample, header, expected_names)
    titles, sample = sample[: layout.titles], sample[layout.titles :]
    first = sample[0]
    # A delimiter at the end of a line does not make a column.
    while len(first.cells) > len(sample[-1].cells) and layout.header and not first.cells[-1]:
        first.cells.pop()
    lines, cells = _gather(itertools.chain(sample[layout.header :], rows), first)

    names = [cell.strip() if layout.header else str(i) for i, cell in enumerate(first.cells)]
    while lines and not first.cells[len(cells) - 1].strip() and _is_blank(cells[-1]):
        del names[-1], cells[-1]
    skipped = f"Skipped {counted(len(titles), 'line')} above the table"
    notes = (f"{skipped}: {some([row.cells[0] for row in titles])}.",) if titles else ()
    return Table(names, cells, np.array(lines, np.int64), "line", delimiter, notes)


def _decode(raw: bytes) -> str:
    # Digits and delimiters look like noise to the detector, so its limit on noise is lifted,
    # and the usual encodings win when they fit: a few accents fit many code pages equally well.
    if b"\0" not in raw:
        with contextlib.suppress(UnicodeDecodeError):
            return raw.decode("utf-8-sig")
    matches = charset_normalizer.from_bytes(raw, threshold=1, cp_isolation=_ENCODINGS)
    plausible = (m for m in matches if "cp1252" in m.could_be_from_charset and m.chaos < 0.2)
    match = next(plausible, matches.best())
    if match is None or "\0" in str(match):
        raise UsageError("The file is not text. Export the table as CSV in UTF-8, or as Parquet.")
    return str(match)


def _find_delimiter(source: io.StringIO) -> str:
    """Picks the delimiter that gives the most rows of one width, then the most numbers."""
    scores: dict[str, tuple[int, float]] = {}
    for delimiter in "\t;|, ":
        if delimiter == " " and scores:
            break
        rows: list[list[str]] = []
        with contextlib.suppress(UsageError):  # The wrong delimiter makes quotes look broken.
            for row in itertools.islice(_split(source, delimiter), _SAMPLE_ROWS):
                rows.append(row.cells)
        widths = collections.Counter(len(cells) for cells in rows if len(cells) > 1)
        if 2 * widths.total() >= min(len(rows), 10) > 0:
            numeric = sum(map(is_number, rows[-1])) / len(rows[-1])
            scores[delimiter] = (max(widths.values()), numeric)
    return max(scores, key=scores.__getitem__, default=",")


def _split(source: io.StringIO, delimiter: str) -> Iterator[Row]:
    """Yields the rows that are not blank, each with the line on which it starts."""
    source.seek(0)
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


def _gather(rows: Iterator[Row], first: Row) -> tuple[list[int], list[pa.Array]]:
    """Turns rows into columns, in batches because Python strings are many times larger."""
    width = len(first.cells)
    lines: list[int] = []
    batches = []
    while batch := list(itertools.islice(rows, _BATCH_ROWS)):
        lines += [row.line for row in batch]
        batches.append(pa.array(_flatten(batch, first), pa.large_string()))
    cells = pc.utf8_trim_whitespace(pa.chunked_array(batches, pa.large_string())).combine_chunks()
    return lines, [cells.take(np.arange(index, len(cells), width)) for index in range(width)]


def _flatten(rows: Iterable[Row], first: Row) -> list[str]:
    width = len(first.cells)
    flat = []
    for line, cells in rows:
        if len(cells) < width or any(map(str.strip, cells[width:])):
            raise UsageError(
                f"Line {line} has {counted(len(cells), 'cell')} ({some(cells)}), but line "
                f"{first.line} has {width}. Complete or delete the line if it is cut off or not "
                "a record, and put quotes around any value that contains the delimiter."
            )
        flat += cells[:width]
    return flat


def _is_blank(cells: pa.Array) -> bool:
    return pc.all(pc.equal(cells, "")).as_py()
