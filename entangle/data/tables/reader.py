"""Reads a CSV, TSV or Parquet file as a data set."""

import collections
import re
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from entangle.data.dataset import Dataset
from entangle.data.limits import require_count, require_memory, require_shape
from entangle.data.messages import counted, errors_naming, some
from entangle.data.tables.cells import LABEL_NAMES, Column, Table, normalize_name
from entangle.data.tables.columns import (
    Categorical,
    Dropped,
    Numeric,
    apply_feature,
    fit_classes,
    fit_feature,
    fit_targets,
    is_identifier,
)
from entangle.data.tables.delimited import read_delimited
from entangle.data.tables.numerals import decimal_mark, is_number, read_numbers
from entangle.data.tables.parquet import read_parquet
from entangle.data.tables.people import people_in, repeated_ids, subgroups_in
from entangle.errors import UsageError, unknown

_INDEX = re.compile(r"-?\d+")


def read_table(
    path: Path,
    *,
    label: str | int | None = None,
    id_column: str | int | None = None,
    header: bool | None = None,
    standardize: bool = True,
    encoding: Sequence[dict[str, Any]] = (),
    charset: str | None = None,
    regression: bool = False,
    group: str | int | None = None,
    by: Sequence[str | int] = (),
) -> Dataset:
    """Reads a table with one record per row. The rules are in docs/reference/tables.md.

    Args:
        path: A Parquet file if it ends in .parquet, and delimited text otherwise.
        label: The name or index of the column with the classes. By default, the one column
            called label, target or class.
        id_column: The name or index of a column that names the records.
        header: Whether a text file names its columns. By default, detected.
        standardize: Whether to give numeric columns, other than 0/1, mean 0 and variance 1.
        encoding: Another table's `Dataset.encoding`, to apply in place of fitting one.
        charset: A text file's character encoding (`data.encoding`). By default, detected.
        regression: Whether the label is a quantity, and not a class.
        group: The column that says whose record a row is. It is not a feature.
        by: The columns by whose values leakage is to be reported. They stay features.

    Raises:
        UsageError: If the file is damaged, ambiguous or too large, or an option does not fit it.
    """
    with errors_naming(path):
        table = read_cells(path, header, [label, id_column, group, *by], charset=charset)
        if not len(table.rows):
            raise UsageError("The table has column names but no records. Export it with its rows.")
        roles = _find_roles(table, label, id_column, group, by)
        return _to_dataset(table, roles, standardize, encoding, regression)


def read_cells(
    path: Path,
    header: bool | None,
    wanted: Sequence[str | int | None],
    text_column: str | None = None,
    charset: str | None = None,
) -> Table:
    """Reads a table's cells as text, without giving the columns a type.

    Args:
        path: A Parquet file if it ends in .parquet, and delimited text otherwise.
        header: Whether a text file names its columns, or None to detect it.
        wanted: The columns that the user named. A first row that holds one is a header.
        text_column: The name of a column of free text, which may be the file's only column.
        charset: A text file's encoding, or None to detect it.
    """
    if path.suffix.lower() == ".parquet":
        return read_parquet(path)
    names = LABEL_NAMES | {normalize_name(key) for key in wanted if isinstance(key, str)}
    return read_delimited(path, header, names, text_column and normalize_name(text_column), charset)


class _Roles(NamedTuple):
    """The indices of the columns that the user gave a part to."""

    label: int
    id: int | None
    group: int | None
    by: list[int]


def _find_roles(
    table: Table,
    label: str | int | None,
    id_column: str | int | None,
    group: str | int | None,
    by: Sequence[str | int],
) -> _Roles:
    label = _default_label(table) if label is None else find_column(table, label, "data.label")
    named = {"data.id": id_column, "data.group": group}
    found = {o: None if key is None else find_column(table, key, o) for o, key in named.items()}
    for option, index in found.items():
        if index == label:
            raise UsageError(f"data.label and {option} are the same column. Change one of them.")
    subgroups = [find_column(table, key, "audit.by") for key in by]
    return _Roles(label, found["data.id"], found["data.group"], subgroups)


def _to_dataset(
    table: Table,
    roles: _Roles,
    standardize: bool,
    encoding: Sequence[dict[str, Any]],
    regression: bool,
) -> Dataset:
    mark, notes = _shared_decimal_mark(table), list(table.notes)

    def with_numbers(index: int) -> tuple[Column, np.ndarray]:
        column = table.column(index)
        return column, read_numbers(column, mark, table.delimiter)

    classes: tuple[str, ...] = ()
    if regression:
        labels = fit_targets(*with_numbers(roles.label))
        labeled = ~np.isnan(labels)
    else:
        classes, labels = fit_classes(*with_numbers(roles.label))
        labeled = labels >= 0
    require_count(len(classes), "classes", "Set data.label to another column, or merge classes.")
    if unlabeled := table.rows[~labeled].tolist():
        where = f"{table.unit} {some(unlabeled)}"
        notes.append(f"Dropped {counted(len(unlabeled), 'row')} with no label ({where}).")
        table, labels = table.keep(labeled), labels[labeled]
    notes += _doubtful_classes(classes, labels) if classes else []

    def encode(index: int, known: dict[str, Any] | None) -> Numeric | Categorical | Dropped:
        column = table.column(index)
        if not known and is_identifier(column):
            return Dropped(column, "of row numbers or identifiers")
        values = read_numbers(column, mark, table.delimiter)
        return (
            apply_feature(column, values, known)
            if known
            else fit_feature(column, values, standardize)
        )

    fitted = [
        encode(find_column(table, known["name"], "feature"), known) for known in encoding
    ] or [
        encode(index, None)
        for index in range(len(table.names))
        if index not in (roles.label, roles.id, roles.group)
    ]
    notes += _summarize(fitted)
    features = [feature for feature in fitted if not isinstance(feature, Dropped)]
    if not features:
        problem = "The table has no feature columns. Add a column of numbers or categories."
        raise UsageError(" ".join([problem, *notes]))
    suspects = [item.column for item in fitted] + [
        table.column(i) for i in {roles.id} if i is not None
    ]
    return Dataset(
        inputs=_encode(features, len(labels)),
        labels=labels,
        classes=classes,
        rows=table.rows,
        ids=None if roles.id is None else np.array(table.cells[roles.id].to_pylist(), str),
        notes=tuple(notes),
        encoding=tuple(feature.describe() for feature in features),
        people=None if roles.group is None else people_in(table.column(roles.group)),
        subgroups={table.names[index]: subgroups_in(*with_numbers(index)) for index in roles.by},
        warnings=tuple(repeated_ids(suspects) if roles.group is None else ()),
    )


def _doubtful_classes(classes: Sequence[str], labels: np.ndarray) -> Iterator[str]:
    if lone := [classes[index] for index in np.flatnonzero(np.bincount(labels) == 1).tolist()]:
        yield f"Some classes have only one row, so check for typos or totals: {some(lone)}."
    if alike := _similar_classes(classes):
        yield f"Some classes differ only in case or punctuation, so check: {some(alike)}."


def _similar_classes(classes: Sequence[str]) -> list[str]:
    keys = [unicodedata.normalize("NFKC", name).casefold().rstrip(".") for name in classes]
    counts = collections.Counter(keys)
    return [name for name, key in zip(classes, keys, strict=True) if counts[key] > 1]


def _default_label(table: Table) -> int:
    matches = [i for i, name in enumerate(table.names) if normalize_name(name) in LABEL_NAMES]
    if len(matches) != 1:
        raise UsageError(
            f"{'More than one' if matches else 'No'} column is called label, target or class. "
            "Set data.label to the name or 0-based index of the column with the classes "
            f"(-1 is the last). The columns are {some(table.names, limit=30)}."
        )
    return matches[0]


def find_column(table: Table, key: str | int, option: str) -> int:
    """Returns the index of the column that an option names."""
    if isinstance(key, str):
        exact = [index for index, name in enumerate(table.names) if name == key.strip()]
        normalized = [normalize_name(name) for name in table.names]
        matches = exact or [i for i, name in enumerate(normalized) if name == normalize_name(key)]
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


def _shared_decimal_mark(table: Table) -> str | None:
    """Returns the decimal mark of the columns whose first rows show one, if they all agree."""
    marks = {decimal_mark(cells[:100].to_pylist()) for cells in table.cells} - {None}
    return marks.pop() if len(marks) == 1 and table.delimiter else None


def _encode(features: Sequence[Numeric | Categorical], rows: int) -> np.ndarray:
    width = sum(feature.width for feature in features)
    widest = max(features, key=lambda feature: feature.width)
    remedy = "Keep fewer rows or columns in the file."
    if widest.width > 1:
        name = widest.column.name
        remedy = f"Remove column {name!r}, or merge some of its {widest.width:,} categories."
    require_shape((rows, width), remedy)
    require_memory(4 * rows * width, f"Encoding {rows:,} rows as {width:,} inputs", remedy)
    inputs = np.zeros((rows, width), np.float32)
    start = 0
    for feature in features:
        feature.write(inputs[:, start : start + feature.width])
        start += feature.width
    return inputs


def _summarize(fitted: Sequence[Numeric | Categorical | Dropped]) -> Iterator[str]:
    dropped = [item for item in fitted if isinstance(item, Dropped)]
    for reason in dict.fromkeys(item.reason for item in dropped):
        names = [item.column.name for item in dropped if item.reason == reason]
        yield f"Dropped {counted(len(names), 'column')} {reason}: {some(names)}."

    if filled := [item for item in fitted if isinstance(item, Numeric) and item.missing]:
        cells = counted(sum(item.missing for item in filled), "missing cell")
        yield f"Filled {cells} with the column's median, in {_names(filled)}."

    if one_hot := [item for item in fitted if isinstance(item, Categorical)]:
        inputs = counted(sum(item.width for item in one_hot), "input")
        yield f"One-hot encoded {counted(len(one_hot), 'column')} as {inputs}: {_names(one_hot)}."
    if gaps := [item for item in one_hot if "" in item.categories]:
        yield f"Missing cells are a category of their own in {_names(gaps)}."
    if mixed := [item for item in one_hot if any(map(is_number, item.categories))]:
        yield f"Numbers are mixed with text, and so read as categories, in {_names(mixed)}."


def _names(features: Sequence[Numeric | Categorical]) -> str:
    return some([feature.column.name for feature in features])
