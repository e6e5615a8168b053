"""Parses JSON and JSON Lines, and reads them as cells, so that the rules of a text file apply."""

import collections
import io
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeGuard, TypeVar

import numpy as np

from entangle.data.dataset import naming
from entangle.data.limits import SHRINK, require_memory
from entangle.data.tables.cells import BYTES_PER_CELL, Table, text_array
from entangle.data.tables.rows import ExpectedTable, Row, from_rows, require_columns
from entangle.errors import UsageError
from entangle.messages import some
from entangle.types import Json

T = TypeVar("T")
_BYTES_PER_VALUE = 200
_LAYOUTS = 'Save a list of records, [{"age": 61, ...}, ...], or columns, {"age": [61, ...], ...}.'


class Number(str):
    """A number as it is spelled. As in a CSV file, 1.10 may be another code than 1.1."""

    __slots__ = ()


def _unique(pairs: list[tuple[str, object]]) -> Json:
    record = dict(pairs)
    if len(record) < len(pairs):
        ((name, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
        raise UsageError(f"An object has the field {name!r} twice. Rename or remove one.")
    return record


_DECODER = json.JSONDecoder(
    parse_float=Number, parse_int=Number, parse_constant=Number, object_pairs_hook=_unique
)


def parse(text: str, remedy: str, line: int | None = None) -> object:
    """Parses a whole file, or the one line with this number."""
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        where = f"Line {line or error.lineno}, column {error.colno}"
        raise UsageError(f"{where} is not valid JSON ({error.msg}). {remedy}") from error
    except RecursionError as error:
        raise UsageError(f"The file is nested too deeply to hold records. {remedy}") from error
    except UsageError as error:
        if line is None:
            raise
        raise UsageError(f"On line {line}: {error}") from error


def parse_lines(blocks: Iterable[str]) -> Iterator[tuple[int, Json]]:
    """Yields the record on each line that is not blank, after the line's number."""
    remedy = "Write one object on each line, and check that the file is not cut short."
    # Not splitlines, which would also split at separators that JSON allows inside a string.
    lines = (line for block in blocks for line in io.StringIO(block, newline=None))
    for number, line in enumerate(lines, start=1):
        if line.strip():
            record = parse(line.rstrip(), remedy, number)
            if not isinstance(record, dict):
                raise UsageError(f"Line {number} is not a JSON object. {remedy}")
            yield number, record


def read_json_lines(blocks: Callable[[], Iterable[str]], size: int | None) -> Iterator[Table]:
    """Yields tables of `size` records, or one of all. `blocks` reads the file from its start."""
    # A record may omit a field, so that only the whole file tells which there are.
    names: Json = {}
    if size:
        names = dict.fromkeys(name for _, record in parse_lines(blocks()) for name in record)
    numbered = parse_lines(map(_with_room, blocks()))
    while records := dict(itertools.islice(numbered, size)):
        yield _from_records(list(records.values()), list(records), "line", names)


def read_json(text: str, expected: ExpectedTable) -> Table:
    """Reads a list of records or of rows, or an object of columns. Rows are counted from 0."""
    remedy = "Export it again, or rename it to .jsonl if it has one record on each line."
    content = parse(_with_room(text), remedy)
    notices = []
    if isinstance(content, dict):
        if is_list_of(content.get("data"), list) and "columns" in content:
            # pandas' orient="split". Its header is numbered so that the records count from 0.
            rows = [content["columns"], *content["data"]]
            if is_list_of(rows, list):
                return _from_lists(rows, -1, expected._replace(header=True))
        keys = [key for key, value in content.items() if is_list_of(value, dict)]
        if len(keys) != 1:
            return _from_columns(content)
        others = [key for key in content if key != keys[0]]
        lead = f"Read the records in {keys[0]!r}, and skipped"
        notices = naming("skipped_fields", lead, "fields", others)
        content = content[keys[0]]
    if is_list_of(content, list):
        return _from_lists(content, 0, expected)
    if not is_list_of(content, dict):
        raise UsageError(f"The file holds no table. {_LAYOUTS}")
    return _from_records(content, range(len(content)), "row").after(notices)


def is_list_of(value: object, kind: type[T]) -> TypeGuard[list[T]]:
    """Whether a value is a list of one or more items of a type."""
    return isinstance(value, list) and bool(value) and all(isinstance(v, kind) for v in value)


def _with_room(text: str) -> str:
    require_memory(_BYTES_PER_VALUE * text.count(","), "Parsing the file", SHRINK)
    return text


def _from_lists(lists: list[list[object]], first: int, expected: ExpectedTable) -> Table:
    rows = (
        Row(number, [_as_text(value, index, f"row {number}") for index, value in enumerate(row)])
        for number, row in enumerate(lists, first)
    )
    return next(from_rows(rows, expected, "row", "Give every row the same length."))


def _from_columns(columns: Json) -> Table:
    if is_list_of(list(columns.values()), dict):  # pandas' default, and its orient="index".
        inner = dict.fromkeys(key for column in columns.values() for key in column)
        if all(map(str.isdecimal, columns)) and not all(map(str.isdecimal, inner)):
            return _from_records(list(columns.values()), range(len(columns)), "row")
        _require_cells(len(inner), len(columns))
        columns = {name: [column.get(key) for key in inner] for name, column in columns.items()}
    if not is_list_of(list(columns.values()), list):
        raise UsageError(
            f"The object with the fields {some(list(columns))} is no table. {_LAYOUTS}"
        )
    lengths = {len(values): name for name, values in columns.items()}
    if len(lengths) > 1:
        extremes = " and ".join(f"{lengths[n]!r} has {n:,}" for n in (min(lengths), max(lengths)))
        raise UsageError(
            f"The columns differ in length: {extremes}. Write null for a missing value."
        )
    require_columns(len(columns))
    return _to_table(columns.items(), range(max(lengths)), "row")


def _from_records(
    records: list[Json], rows: Sequence[int], unit: str, known: Iterable[str] = ()
) -> Table:
    names = dict.fromkeys(itertools.chain(known, *records))
    _require_cells(len(records), len(names))
    columns = ((name, [record.get(name) for record in records]) for name in names)
    return _to_table(columns, rows, unit)


def _require_cells(rows: int, columns: int) -> None:
    require_columns(columns)
    what = f"Holding {rows:,} records with {columns:,} different fields"
    require_memory(BYTES_PER_CELL * rows * columns, what, SHRINK)


def _to_table(columns: Iterable[tuple[str, list[object]]], rows: Sequence[int], unit: str) -> Table:
    names = []
    cells = []
    for name, values in columns:
        names.append(name.strip())
        texts = [
            value if isinstance(value, str) else _as_text(value, name, f"{unit} {row}")
            for value, row in zip(values, rows, strict=True)
        ]
        cells.append(text_array(texts))
    return Table(names, cells, np.array(rows, np.int64), unit)


def _as_text(value: object, column: str | int, where: str) -> str:
    if isinstance(value, list | dict):
        raise UsageError(
            f"Column {column!r} holds a list or an object on {where}, not one number or word. "
            "Remove it, or expand it into one column per value, as pandas.json_normalize does."
        )
    return "" if value is None else str(value)
