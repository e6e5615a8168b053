"""Reads JSON and JSON Lines into cells, so that the same rules apply as to a text file."""

import collections
import io
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import Any

import numpy as np

from entangle.data.archives import SHRINK
from entangle.data.limits import require_memory
from entangle.data.tables.cells import BYTES_PER_CELL, Table, text_array
from entangle.data.tables.rows import Header, Row, from_rows, require_columns
from entangle.errors import UsageError
from entangle.messages import some

_BYTES_PER_VALUE = 200
_LAYOUTS = 'Save a list of records, [{"age": 61, ...}, ...], or columns, {"age": [61, ...], ...}.'


def read_json(text: str, header: Header, expected_names: Set[str]) -> Table:
    """Reads a list of records or of rows, or an object of columns. Rows are counted from 0."""
    _require_room(text)
    remedy = "Export it again, or rename it to .jsonl if it has one record on each line."
    found, notes = _parse(text, 1, remedy), []
    first = 0
    if isinstance(found, dict) and _is_list_of(found.get("data"), list) and "columns" in found:
        # pandas' orient="split". Its header is numbered so that the records count from 0.
        found, header, first = [found["columns"], *found["data"]], True, -1
    if isinstance(found, dict):
        lists = [key for key, value in found.items() if _is_list_of(value, dict)]
        if len(lists) != 1:
            return _from_columns(found)
        if others := [key for key in found if key != lists[0]]:
            notes.append(f"Read the records in {lists[0]!r}, and skipped {some(others)}.")
        found = found[lists[0]]
    if _is_list_of(found, list):
        rows = (
            Row(
                number, [_as_text(value, index, f"row {number}") for index, value in enumerate(row)]
            )
            for number, row in enumerate(found, first)
        )
        return from_rows(rows, header, expected_names, "row", "Give every row the same length.")
    if not _is_list_of(found, dict):
        raise UsageError(f"The file holds no table. {_LAYOUTS}")
    return _from_records(found, range(len(found)), "row", notes)


def read_json_lines(text: str) -> Table:
    """Reads one record from each line that is not blank."""
    _require_room(text)
    records = dict(_records_on(io.StringIO(text, newline=None)))
    return _from_records(list(records.values()), list(records), "line")


def json_lines_in_pieces(lines: Iterable[str], again: Iterable[str], size: int) -> Iterator[Table]:
    """Yields tables of `size` records. A first pass finds the fields, which a record may omit."""
    names = dict.fromkeys(name for _, record in _records_on(lines) for name in record)
    numbered = _records_on(again)
    while records := dict(itertools.islice(numbered, size)):
        yield _from_records([names | each for each in records.values()], list(records), "line")


def _records_on(lines: Iterable[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    remedy = "Write one object on each line, and check that the file is not cut short."
    for number, line in enumerate(lines, start=1):
        if line.strip():
            if not isinstance(record := _parse(line.rstrip(), number, remedy), dict):
                raise UsageError(f"Line {number} is not a JSON object. {remedy}")
            yield number, record


def _require_room(text: str) -> None:
    require_memory(_BYTES_PER_VALUE * text.count(","), "Parsing the file", SHRINK)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(record := dict(pairs)) < len(pairs):
        ((name, _),) = collections.Counter(key for key, _ in pairs).most_common(1)
        raise UsageError(f"An object has the field {name!r} twice. Rename or remove one.")
    return record


# Numbers keep their spelling, as in a CSV file, where 1.10 may be another code than 1.1.
_DECODER = json.JSONDecoder(
    parse_float=str, parse_int=str, parse_constant=str, object_pairs_hook=_unique
)


def _parse(text: str, first_line: int, remedy: str) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        where = f"Line {first_line + error.lineno - 1}, column {error.colno}"
        raise UsageError(f"{where} is not valid JSON ({error.msg}). {remedy}") from error
    except RecursionError as error:
        raise UsageError(f"The file is nested too deeply to be a table. {_LAYOUTS}") from error


def _is_list_of(value: object, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, kind) for v in value)


def _from_columns(columns: dict[str, Any]) -> Table:
    if _is_list_of(list(columns.values()), dict):  # pandas' default, and its orient="index".
        inner = dict.fromkeys(key for column in columns.values() for key in column)
        if all(map(str.isdecimal, columns)) and not all(map(str.isdecimal, inner)):
            return _from_records(list(columns.values()), range(len(columns)), "row")
        _require_cells(len(inner), len(columns))
        columns = {name: [column.get(key) for key in inner] for name, column in columns.items()}
    if not _is_list_of(list(columns.values()), list):
        raise UsageError(
            f"The object with the fields {some(list(columns))} is no table. {_LAYOUTS}"
        )
    lengths = {len(values): name for name, values in columns.items()}
    if len(lengths) > 1:
        found = " and ".join(f"{lengths[n]!r} has {n:,}" for n in (min(lengths), max(lengths)))
        raise UsageError(f"The columns differ in length: {found}. Write null for a missing value.")
    require_columns(len(columns))
    return _to_table(columns.items(), range(max(lengths)), "row")


def _from_records(
    records: list[dict[str, Any]], rows: Sequence[int], unit: str, notes: Sequence[str] = ()
) -> Table:
    names = dict.fromkeys(name for record in records for name in record)
    _require_cells(len(records), len(names))
    columns = ((name, [record.get(name) for record in records]) for name in names)
    return _to_table(columns, rows, unit, notes)


def _require_cells(rows: int, columns: int) -> None:
    require_columns(columns)
    what = f"Holding {rows:,} records with {columns:,} different fields"
    require_memory(BYTES_PER_CELL * rows * columns, what, SHRINK)


def _to_table(
    columns: Iterable[tuple[str, list[Any]]],
    rows: Sequence[int],
    unit: str,
    notes: Sequence[str] = (),
) -> Table:
    names, cells = [], []
    for name, values in columns:
        names.append(name.strip())
        texts = [
            value if isinstance(value, str) else _as_text(value, name, f"{unit} {row}")
            for value, row in zip(values, rows, strict=True)
        ]
        cells.append(text_array(texts))
    return Table(names, cells, np.array(rows, np.int64), unit, notes=tuple(notes))


def _as_text(value: object, column: str | int, where: str) -> str:
    if isinstance(value, list | dict):
        raise UsageError(
            f"Column {column!r} holds a list or an object on {where}, not one number or word. "
            "Remove it, or expand it into one column per value, as pandas.json_normalize does."
        )
    return "" if value is None else str(value)
