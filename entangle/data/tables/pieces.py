"""Reads a table piece by piece, so that its size does not matter, and keeps every row."""

import contextlib
import dataclasses
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pyarrow as pa

from entangle.data.charsets import charset_of
from entangle.data.listing import ARCHIVE_SUFFIXES, unpacking
from entangle.data.packed import DECOMPRESSORS, JSON_LINES, format_of, unpack
from entangle.data.tables.cells import Table, text_array
from entangle.data.tables.delimited import delimited_in_pieces
from entangle.data.tables.formats import read_cells
from entangle.data.tables.header import Header
from entangle.data.tables.json_records import json_lines_in_pieces
from entangle.data.tables.parquet import parquet_in_pieces
from entangle.errors import UsageError

if TYPE_CHECKING:
    import pandas as pd

_SHEETS = (".xlsx", ".xlsm")
#: The formats that have to be parsed whole.
_WHOLE = (*_SHEETS, ".json", ".arff")
#: Some rows, and the share of the source that has been read with them.
Pieces = Iterator[tuple[Table, float]]


class Expected(NamedTuple):
    """What is known about a file before it is read.

    Attributes:
        header: Finds its header.
        names: Columns that it should have, which tell its sheet from the others in a workbook.
        only_column: The normalized name of the column that may be its only one.
        charset: Its encoding if it is not Unicode, or None to detect that.
    """

    header: Header
    names: list[str]
    only_column: str | None
    charset: str | None


def file_in_pieces(path: Path, expected: Expected, size: int) -> Pieces:
    """Yields a file's rows, `size` at a time."""
    content, suffix, notes = b"", format_of(path.name), tuple[str, ...]()
    if path.name.lower().endswith(ARCHIVE_SUFFIXES):
        content, suffix, notes = unpack(path)
    decompress = None if content else DECOMPRESSORS.get(path.suffix.lower())
    with contextlib.ExitStack() as stack:
        stored: list[IO[bytes]] = []

        def opened() -> IO[bytes]:
            stored.append(stack.enter_context(io.BytesIO(content) if content else path.open("rb")))
            if not decompress:
                return stored[-1]
            stack.enter_context(unpacking())
            return stack.enter_context(decompress(stored[-1]))

        if suffix == ".parquet":
            yield from parquet_in_pieces(opened(), size)
            return
        charset, assumed = (
            (None, []) if suffix in _SHEETS else charset_of(opened(), expected.charset)
        )
        if suffix in _WHOLE:
            table = read_cells(path, expected.header, expected.names, charset=charset)
            table = dataclasses.replace(table, notes=(*assumed, *table.notes))
            yield from _cut(_with_blank_rows(table) if suffix in _SHEETS else table, size)
            return
        total = len(content) or path.stat().st_size
        for table in _text_in_pieces(opened, suffix, expected._replace(charset=charset), size):
            share = stored[-1].tell() / total
            yield dataclasses.replace(table, notes=(*notes, *assumed, *table.notes)), share


def frame_in_pieces(frame: "pd.DataFrame", size: int) -> Pieces:
    """Yields a DataFrame's rows as the cells that its CSV file would have."""
    if levels := [name for name in frame.index.names if name is not None and name not in frame]:
        frame = frame.reset_index(levels)
    names = [str(name).strip() for name in frame.columns]
    has_header = list(frame.columns) != list(range(len(names)))
    for start in range(0, len(frame), size):
        piece = frame.iloc[start : start + size]
        cells, rows = [_as_text(column) for _, column in piece.items()], np.arange(len(piece))
        table = Table(names, cells, start + rows, "row", ",", (), has_header)
        yield table, (start + len(piece)) / len(frame)


def _as_text(column: Any) -> pa.Array:
    texts = column.astype(str)
    if column.dtype.kind == "M":  # pandas leaves midnight out only if no other row has a time.
        texts = texts.str.removesuffix(" 00:00:00")
    return text_array(texts.where(column.notna(), "").tolist())


def _text_in_pieces(
    opened: Callable[[], IO[bytes]], suffix: str, expected: Expected, size: int
) -> Iterator[Table]:
    files = [
        io.TextIOWrapper(opened(), expected.charset) for _ in range(1 + (suffix in JSON_LINES))
    ]
    try:
        if suffix in JSON_LINES:
            yield from json_lines_in_pieces(files[0], files[1], size)
        else:
            yield from delimited_in_pieces(files[0], expected.header, expected.only_column, size)
    except UnicodeError as error:
        raise UsageError(
            f"The file starts in the encoding {expected.charset}, and goes on in another or is "
            "damaged. Save all of it as UTF-8."
        ) from error


def _with_blank_rows(table: Table) -> Table:
    """Puts back the blank rows within a sheet, so that the predictions line up with it."""
    if not len(table.rows):
        return table
    rows = np.arange(table.rows[0], table.rows[-1] + 1)
    found = pa.array(np.searchsorted(table.rows, rows), mask=~np.isin(rows, table.rows))
    cells = [column.take(found).fill_null("") for column in table.cells]
    return dataclasses.replace(table, cells=cells, rows=rows)


def _cut(table: Table, size: int) -> Pieces:
    for start in range(0, len(table.rows), size):
        part = slice(start, start + size)
        cells, share = [cells[part] for cells in table.cells], min(part.stop / len(table.rows), 1)
        yield dataclasses.replace(table, cells=cells, rows=table.rows[part]), share
