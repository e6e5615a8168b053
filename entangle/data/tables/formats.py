"""Reads a table in any format as cells of text, whole or piece by piece."""

import contextlib
import dataclasses
import io
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, NamedTuple

import arff
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from entangle.data.archives import (
    ARCHIVE_SUFFIXES,
    DECOMPRESSORS,
    JSON_LINES,
    SHRINK,
    format_of,
    unpack,
    unpacking,
)
from entangle.data.charsets import charset_of, decode, encoding_notes
from entangle.data.limits import require_memory, require_shape
from entangle.data.tables.cells import (
    BYTES_PER_CELL,
    LABEL_NAMES,
    Table,
    normalize_name,
    text_array,
)
from entangle.data.tables.delimited import delimited_in_pieces, read_delimited
from entangle.data.tables.json_records import json_lines_in_pieces, read_json, read_json_lines
from entangle.data.tables.rows import Header, require_columns
from entangle.errors import UsageError, unknown
from entangle.messages import counted, some


def read_parquet(content: bytes) -> Table:
    """Reads a Parquet file with every cell as text. Its rows are counted from 0."""
    with _reading():
        file = pq.ParquetFile(pa.BufferReader(content))
        rows, columns = file.metadata.num_rows, file.metadata.num_columns
        require_columns(columns)
        require_shape((rows, columns))
        require_memory(BYTES_PER_CELL * rows * columns, "Reading the file", SHRINK)
        return _to_cells(file.read(), 0)


def parquet_in_pieces(stream: IO[bytes], size: int) -> Iterator[tuple[Table, float]]:
    """Yields tables of `size` rows, each with the share of all rows that has been read."""
    with _reading():
        file, done = pq.ParquetFile(stream, pre_buffer=False), 0
        for batch in file.iter_batches(size):
            table = _to_cells(pa.Table.from_batches([batch]), done)
            done += len(batch)
            yield table, done / file.metadata.num_rows


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (pa.ArrowException, OSError) as error:
        raise UsageError(
            f"The file is damaged or is not Parquet ({error}). Copy or export it again, or "
            "rename it to .csv if it is text."
        ) from error


def _to_cells(table: pa.Table, first_row: int) -> Table:
    names = [name.strip() for name in table.column_names]
    cells = [_as_text(name, column) for name, column in zip(names, table.columns, strict=True)]
    return Table(names, cells, first_row + np.arange(table.num_rows, dtype=np.int64), "row")


def _as_text(name: str, column: pa.ChunkedArray) -> pa.Array:
    try:
        # Arrow prints a float with as many digits as it takes to read it back exactly.
        text = column.cast(pa.large_string())
    except pa.ArrowException as error:
        raise UsageError(
            f"Column {name!r} holds {column.type}, not one number or word per row. "
            "Remove it, or expand it into one column per value."
        ) from error
    return pc.utf8_trim_whitespace(text.fill_null("")).combine_chunks()


_BYTES_PER_VALUE = 100
# The library refuses dates, and rounds the numbers of an integer attribute.
_KEPT_AS_TEXT = re.compile(
    r"""^([ \t]*@attribute)[ \t]+('.*?'|".*?"|\S+)[ \t]+(?:numeric|real|integer|date)\b.*""",
    re.IGNORECASE | re.MULTILINE,
)
_KEYWORD = re.compile(r"^[ \t]*(@attribute|@relation)[ \t]+", re.IGNORECASE | re.MULTILINE)


def read_arff(text: str) -> Table:
    """Reads dense or sparse ARFF. Its rows are counted from 0."""
    text = io.StringIO(text, newline=None).read()
    text, keywords = _KEYWORD.subn(r"\1 ", _KEPT_AS_TEXT.sub(r"\1 \2 string", text))
    require_columns(keywords - 1)
    require_memory(_BYTES_PER_VALUE * keywords * text.count("\n"), "Parsing the file", SHRINK)
    try:
        found = arff.loads(text)
    except (arff.ArffException, ValueError) as error:
        # The library's own message can fail on a % in the line that it quotes.
        cause = re.sub("(?<=.)(?=[A-Z])", " ", type(error).__name__).lower()
        raise UsageError(
            f"Line {getattr(error, 'line', '?')} is not valid ARFF ({cause}). Give it one "
            "declared value for each attribute, or export the table as CSV."
        ) from error
    names, rows = [name.strip() for name, _ in found["attributes"]], found["data"]
    cells = [text_array([row[index] or "" for row in rows]) for index in range(len(names))]
    return Table(names, cells, np.arange(len(rows), dtype=np.int64), "row")


_INDEX = re.compile(r"-?\d+")


def read_cells(
    path: Path,
    header: Header,
    wanted: Sequence[str | int | None],
    text_column: str | None = None,
    charset: str | None = None,
) -> Table:
    """Reads a table's cells as text, without giving the columns a type.

    Args:
        path: The file. Its suffix gives the format, which is delimited text by default.
        header: Whether a text file or a sheet names its columns, or None to detect it.
        wanted: The columns that the user named. A first row that holds one is a header.
        text_column: The name of a column of free text, which may be the file's only column.
        charset: A text file's encoding, or None to detect it.
    """
    names = LABEL_NAMES | {normalize_name(key) for key in wanted if isinstance(key, str)}
    content, suffix, notes = unpack(path)
    if suffix == ".parquet":
        table = read_parquet(content)
    elif suffix in (".xlsx", ".xlsm"):
        from entangle.data.tables.excel import read_excel  # openpyxl is slow to import.

        table = read_excel(content, header, names)
    else:
        text, assumed = decode(content, charset)
        del content
        notes += tuple(encoding_notes(assumed))
        text = text.rstrip("\x1a")  # The DOS end-of-file mark.
        if not text or text.isspace():
            raise UsageError("The file is empty. Save the table again, with its records.")
        if suffix == ".json":
            table = read_json(text, header, names)
        elif suffix in JSON_LINES:
            table = read_json_lines(text)
        elif suffix == ".arff":
            table = read_arff(text)
        else:
            table = read_delimited(text, header, names, text_column and normalize_name(text_column))
    return dataclasses.replace(table, notes=notes + table.notes)


def find_column(table: Table, key: str | int, option: str) -> int:
    """Returns the index of the column that an option names."""
    if isinstance(key, str):
        alike = table.indices_by_name.get(normalize_name(key), [])
        matches = [index for index in alike if table.names[index] == key.strip()] or alike
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise UsageError(
                f"Columns {some(matches)} are all called {key!r}. Set {option} to one such index."
            )
        if not _INDEX.fullmatch(key.strip()):
            raise unknown(f"{option} column", key, table.names)
    width = len(table.names)
    if not -width <= int(key) < width:
        raise UsageError(
            f"{option} is {key}, but the table has {counted(width, 'column')}. "
            f"Use a name, or an index from 0 to {width - 1}."
        )
    return int(key) % width


if TYPE_CHECKING:
    import pandas as pd

_SHEETS = (".xlsx", ".xlsm")
#: The formats that have to be parsed whole.
_WHOLE = (*_SHEETS, ".json", ".arff")
#: Some rows, and the share of the source that has been read with them.
Pieces = Iterator[tuple[Table, float]]


class ExpectedTable(NamedTuple):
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


def file_in_pieces(path: Path, expected: ExpectedTable, size: int) -> Pieces:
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
        cells, rows = (
            [_series_as_text(column) for _, column in piece.items()],
            np.arange(len(piece)),
        )
        table = Table(names, cells, start + rows, "row", ",", (), has_header)
        yield table, (start + len(piece)) / len(frame)


def _series_as_text(column: Any) -> pa.Array:
    texts = column.astype(str)
    if column.dtype.kind == "M":  # pandas leaves midnight out only if no other row has a time.
        texts = texts.str.removesuffix(" 00:00:00")
    return text_array(texts.where(column.notna(), "").tolist())


def _text_in_pieces(
    opened: Callable[[], IO[bytes]], suffix: str, expected: ExpectedTable, size: int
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
