"""Reads a Parquet file into cells, so that the same rules apply as to a text file."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from entangle.data.limits import require_memory, require_shape
from entangle.data.tables.cells import Table
from entangle.errors import UsageError

_BYTES_PER_CELL = 40


def read_parquet(path: Path) -> Table:
    """Reads a Parquet file with every cell as text. Its rows are counted from 0."""
    with path.open("rb") as stream:
        try:
            file = pq.ParquetFile(stream)
            require_shape((file.metadata.num_rows, file.metadata.num_columns))
            require_memory(
                _BYTES_PER_CELL * file.metadata.num_rows * file.metadata.num_columns,
                "Reading the file",
                "Keep fewer rows or columns in the file, or use a machine with more memory.",
            )
            table = file.read()
        except (pa.ArrowException, OSError) as error:
            raise UsageError(
                f"The file is damaged or is not Parquet ({error}). Copy or export it again, or "
                "rename it to .csv if it is text."
            ) from error
    names = [name.strip() for name in table.column_names]
    cells = [_as_text(name, column) for name, column in zip(names, table.columns, strict=True)]
    return Table(names, cells, np.arange(table.num_rows, dtype=np.int64), "row")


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
