"""Reads a table in any format as cells of text, and finds its columns by name."""

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path

from entangle.data.charsets import decode, encoding_notes
from entangle.data.messages import counted, some
from entangle.data.packed import JSON_LINES, unpack
from entangle.data.tables.cells import LABEL_NAMES, Table, normalize_name
from entangle.data.tables.delimited import read_delimited
from entangle.data.tables.header import Header
from entangle.data.tables.json_records import read_json, read_json_lines
from entangle.data.tables.parquet import read_parquet
from entangle.data.tables.weka import read_arff
from entangle.errors import UsageError, unknown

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
