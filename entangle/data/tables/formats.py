"""Reads a table in any format as cells of text, whole or piece by piece."""

import contextlib
import dataclasses
import datetime
import io
import itertools
import re
import sys
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping, Set
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeGuard

import arff
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from entangle.data import archives
from entangle.data.charsets import TextFile, encoding_notices
from entangle.data.dataset import naming
from entangle.data.limits import LIMITS, SHRINK, require_memory, require_shape, require_unpacked
from entangle.data.tables.cells import BYTES_PER_CELL, Table, normalize_name, text_array
from entangle.data.tables.json_records import read_json, read_json_lines
from entangle.data.tables.rows import (
    SAMPLE_ROWS,
    ExpectedTable,
    Row,
    find_header,
    from_rows,
    read_delimited,
    require_columns,
)
from entangle.errors import UsageError, running_users_code
from entangle.messages import Notice, some

if TYPE_CHECKING:  # These are slow to import, and few tables need them.
    import pandas as pd
    from openpyxl.worksheet._read_only import ReadOnlyWorksheet

#: Some rows, and the share of the source that has been read with them.
Pieces = Iterator[tuple[Table, float]]

_SHEETS = (".xlsx", ".xlsm")
#: The formats that have to be parsed whole.
_WHOLE = (*_SHEETS, ".json", ".arff")
_BYTES_PER_VALUE = 100
# The library refuses dates, and rounds the numbers of an integer attribute.
_KEPT_AS_TEXT = re.compile(
    r"""^([ \t]*@attribute)[ \t]+('.*?'|".*?"|\S+)[ \t]+(?:numeric|real|integer|date)\b.*""",
    re.IGNORECASE | re.MULTILINE,
)
_KEYWORD = re.compile(r"^[ \t]*(@attribute|@relation)[ \t]+", re.IGNORECASE | re.MULTILINE)


def is_frame(given: object) -> TypeGuard["pd.DataFrame"]:
    """Whether something is a pandas DataFrame. It does not import pandas."""
    return isinstance(given, getattr(sys.modules.get("pandas"), "DataFrame", ()))


def read_cells(source: "Path | pd.DataFrame", expected: ExpectedTable) -> Table:
    """Reads all of a table's cells. The suffix gives the format, by default delimited text."""
    if is_frame(source):
        if source.empty:
            raise UsageError("The DataFrame is empty. Pass one with a row for each record.")
        require_shape(source.shape)
        require_memory(BYTES_PER_CELL * source.size, "Reading the DataFrame", SHRINK)
        ((table, _),) = frame_in_pieces(source, len(source))
    else:
        ((table, _),) = file_in_pieces(source, expected, None)
    if not len(table.rows):
        raise UsageError("The table has column names but no records. Export it with its rows.")
    return table


def file_in_pieces(path: Path, expected: ExpectedTable, size: int | None) -> Pieces:
    """Yields a file's rows, `size` at a time, or with None, all at once.

    With a `size`, blank rows within the table are kept, so that predictions line up with it.
    """
    suffix = archives.format_of(path.name)
    notices: tuple[Notice, ...] = ()
    with contextlib.ExitStack() as stack:
        stored: IO[bytes]
        stream: IO[bytes]  # What is stored, without any compression.
        is_archive = path.name.lower().endswith(archives.ARCHIVE_SUFFIXES)
        if not size or suffix in _WHOLE or is_archive:
            content, suffix, notices = archives.unpack(path)
            stream = stored = io.BytesIO(content)
            total = len(content)
        else:
            stream = stored = stack.enter_context(path.open("rb"))
            total = path.stat().st_size
            if path.suffix.lower() in archives.DECOMPRESSORS:
                stack.enter_context(archives.unpacking())
                stream = stack.enter_context(archives.DECOMPRESSORS[path.suffix.lower()](stored))

        if suffix == ".parquet":
            pieces = _read_parquet(stream, size)
        elif suffix in _SHEETS:
            table = _read_excel(stream, total, expected)
            pieces = _cut(_with_blank_rows(table) if size else table, size)
        else:
            file = TextFile(stream, expected.charset, is_certain=not expected.is_further)
            stack.callback(file.close)
            pieces = _read_text(file, suffix, expected, size, lambda: stored.tell() / total)
        for table, share in pieces:
            yield table.after(notices), share


def _read_text(
    file: TextFile,
    suffix: str,
    expected: ExpectedTable,
    size: int | None,
    share: Callable[[], float],
) -> Pieces:
    def blocks(longest_line: int = -1) -> Iterator[str]:
        # A file from DOS ends in a mark.
        texts = (block.rstrip("\x1a") for block in file.blocks(longest_line))
        return texts if size else iter(["".join(texts)])

    if not any(block.strip("\x1a").strip() for block in file.blocks(0)):
        raise UsageError("The file is empty. Save the table again, with its records.")
    if suffix == ".json":
        pieces = _cut(read_json("".join(blocks()), expected), size)
    elif suffix == ".arff":
        pieces = _cut(_read_arff("".join(blocks())), size)
    elif suffix in archives.JSON_LINES:
        pieces = ((table, share()) for table in read_json_lines(blocks, size))
    else:
        tables = read_delimited(blocks(LIMITS["characters in a line"] + 1), expected, size)
        pieces = ((table, share()) for table in tables)
    notices = encoding_notices(file.assumed, can_be_set=not expected.is_further)
    for table, done in pieces:
        yield table.after(notices), done


def _cut(table: Table, size: int | None) -> Pieces:
    if not size:
        yield table, 1.0
        return
    for start in range(0, len(table.rows), size):
        part = slice(start, start + size)
        cells = [column[part] for column in table.cells]
        share = min(part.stop / len(table.rows), 1)
        yield dataclasses.replace(table, cells=cells, rows=table.rows[part]), share


def _read_parquet(stream: IO[bytes], size: int | None) -> Pieces:
    """Reads every cell as text. The rows are counted from 0."""
    try:
        file = pq.ParquetFile(stream, pre_buffer=False)
        rows = file.metadata.num_rows
        columns = file.metadata.num_columns
        require_columns(columns)
        if not size:
            require_shape((rows, columns))
            require_memory(BYTES_PER_CELL * rows * columns, "Reading the file", SHRINK)
            yield _to_cells(file.read(), 0), 1.0
            return
        done = 0
        for batch in file.iter_batches(size):
            table = _to_cells(pa.Table.from_batches([batch]), done)
            done += len(batch)
            yield table, done / rows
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
    rows = first_row + np.arange(table.num_rows, dtype=np.int64)
    return Table(names, cells, rows, "row", typed=table)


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


def _read_arff(text: str) -> Table:
    """Reads dense or sparse ARFF. Its rows are counted from 0."""
    text = io.StringIO(text, newline=None).read()
    text, keywords = _KEYWORD.subn(r"\1 ", _KEPT_AS_TEXT.sub(r"\1 \2 string", text))
    require_columns(keywords - 1)
    require_memory(_BYTES_PER_VALUE * keywords * text.count("\n"), "Parsing the file", SHRINK)
    try:
        parsed = arff.loads(text)
    except (arff.ArffException, ValueError) as error:
        # The library's own message can fail on a % in the line that it quotes.
        cause = re.sub("(?<=.)(?=[A-Z])", " ", type(error).__name__).lower()
        raise UsageError(
            f"Line {getattr(error, 'line', '?')} is not valid ARFF ({cause}). Give it one "
            "declared value for each attribute, or export the table as CSV."
        ) from error
    names = [name.strip() for name, _ in parsed["attributes"]]
    rows = parsed["data"]
    cells = [text_array([row[index] or "" for row in rows]) for index in range(len(names))]
    return Table(names, cells, np.arange(len(rows), dtype=np.int64), "row")


def _read_excel(stream: IO[bytes], packed: int, expected: ExpectedTable) -> Table:
    """Reads the sheet that holds the table. Its rows are counted from 1, as Excel does."""
    import openpyxl

    with _reading_excel():
        with zipfile.ZipFile(stream) as archive:
            size = sum(member.file_size for member in archive.infolist())
        require_unpacked(size, packed, "Save the sheet as CSV.")
        require_memory(4 * size, "Reading the workbook", SHRINK)
        book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
    visible = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
    tops = {
        sheet.title: list(itertools.islice(_sheet_rows(sheet), SAMPLE_ROWS)) for sheet in visible
    }
    samples = {title: rows for title, rows in tops.items() if rows}
    if not samples:
        raise UsageError("Every visible sheet is empty. Save the workbook again with its table.")
    title = _choose_sheet(samples, expected.names)
    # A sheet does not store the empty cells at the end of a row, or have to start in column A.
    width = max(len(row.cells) for row in samples[title])
    margin = min(next(i for i, c in enumerate(row.cells) if c) for row in samples[title])
    rows = (
        Row(number, (cells + [""] * (width - len(cells)))[margin:])
        for number, cells in _sheet_rows(book[title])
    )
    remedy = "Clear the cells beside the table, or give their column a name."
    table = next(from_rows(rows, expected, "row", remedy))
    others = [name for name in samples if name != title]
    lead = f"Read the sheet {title!r}, and skipped"
    return table.after(naming("skipped_sheets", lead, "sheets", others))


@contextlib.contextmanager
def _reading_excel() -> Iterator[None]:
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


def _sheet_rows(sheet: "ReadOnlyWorksheet") -> Iterator[Row]:
    """Yields the rows that are not blank, without the empty cells at their ends."""
    sheet.reset_dimensions()  # Many programs state a wrong size.
    numbered = enumerate(sheet.iter_rows(values_only=True), start=1)
    while True:
        with _reading_excel():
            batch = list(itertools.islice(numbered, SAMPLE_ROWS))
        if not batch:
            return
        for number, values in batch:
            cells = list(map(_cell_as_text, values))
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield Row(number, cells)


def _cell_as_text(value: object) -> str:
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    return "" if value is None else str(value).strip()


def _choose_sheet(samples: dict[str, list[Row]], expected_names: Set[str]) -> str:
    def names_in(sample: list[Row]) -> int:
        start, _ = find_header(sample, True, expected_names)
        return len(expected_names & set(map(normalize_name, sample[start].cells)))

    # A sheet of notes has one column, and a table needs two.
    wide = [title for title, rows in samples.items() if any(len(r.cells) > 1 for r in rows)]
    counts = {title: names_in(samples[title]) for title in wide or samples}
    best = [title for title, count in counts.items() if count == max(counts.values())]
    if len(best) > 1:
        raise UsageError(
            f"The sheets {some(best)} could each be the table. Hide the others, or save the one "
            "to read as a file of its own."
        )
    return best[0]


def _with_blank_rows(table: Table) -> Table:
    """Puts back the blank rows within a sheet, so that the predictions line up with it."""
    if not len(table.rows):
        return table
    rows = np.arange(table.rows[0], table.rows[-1] + 1)
    places = pa.array(np.searchsorted(table.rows, rows), mask=~np.isin(rows, table.rows))
    cells = [column.take(places).fill_null("") for column in table.cells]
    return dataclasses.replace(table, cells=cells, rows=rows)


def as_frame(rows: Any) -> "pd.DataFrame":
    """Takes what pandas does, and also one row as a dictionary, a Series or a flat list."""
    import pandas as pd

    if isinstance(rows, pd.DataFrame):
        return rows
    remedy = "Pass a DataFrame, a path, or one list or dictionary for each row."
    with running_users_code(f"Reading the {type(rows).__name__} as a table", remedy):
        if hasattr(rows, "to_pandas"):  # Arrow and Polars.
            return rows.to_pandas()
        if hasattr(rows, "__array__") and not isinstance(rows, pd.Series):
            return pd.DataFrame(np.atleast_2d(rows))
        values = list(rows.values() if isinstance(rows, Mapping) else rows)
        is_one_row = bool(values) and all(map(pd.api.types.is_scalar, values))
        if len({len(row) for row in values if isinstance(row, list | tuple)}) > 1:
            raise UsageError("The lists differ in length. Write None for a missing value.")
        return pd.DataFrame([rows] if is_one_row else rows, dtype=object)


def index_columns(frame: "pd.DataFrame") -> list[object]:
    """Names the levels of a DataFrame's index that count as its first columns."""
    return [name for name in frame.index.names if name is not None and name not in frame]


def frame_in_pieces(frame: "pd.DataFrame", size: int) -> Pieces:
    """Yields a DataFrame's rows as the cells that its CSV file would have."""
    levels = index_columns(frame)
    if levels:
        frame = frame.reset_index(levels)
    names = [str(name).strip() for name in frame.columns]
    has_header = list(frame.columns) != list(range(len(names)))
    for start in range(0, len(frame), size):
        piece = frame.iloc[start : start + size]
        cells = [_series_as_text(column) for _, column in piece.items()]
        rows = start + np.arange(len(piece))
        table = Table(names, cells, rows, "row", ",", (), has_header, piece)
        yield table, (rows[-1] + 1) / len(frame)


def _series_as_text(column: "pd.Series") -> pa.Array:
    texts = column.astype(str)
    if column.dtype.kind == "M":  # pandas leaves midnight out only if no other row has a time.
        texts = texts.str.removesuffix(" 00:00:00")
    return text_array(texts.where(column.notna(), "").tolist())
