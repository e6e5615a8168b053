"""Reads a Parquet file into cells, so that the same rules apply as to a text file."""

import contextlib
from collections.abc import Iterator
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from entangle.data.limits import require_memory, require_shape
from entangle.data.packed import SHRINK
from entangle.data.tables.cells import BYTES_PER_CELL, Table
from entangle.data.tables.rows import require_columns
from entangle.errors import UsageError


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
