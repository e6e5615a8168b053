"""Reads a table as a data set."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from entangle.data.dataset import Dataset, Layout
from entangle.data.limits import require_memory, require_shape
from entangle.data.statistics import Statistics
from entangle.data.tables.cells import LABEL_NAMES, Table, normalize_name
from entangle.data.tables.classes import fit_classes, fit_targets
from entangle.data.tables.columns import (
    Categorical,
    Dropped,
    Fitting,
    Numeric,
    apply_feature,
    fit_feature,
    look_alikes,
    rare_values,
)
from entangle.data.tables.formats import find_column, read_cells
from entangle.data.tables.numbers import decimal_mark, is_number, read_numbers
from entangle.data.tables.people import (
    is_counter,
    is_identifier,
    people_in,
    repeated_ids,
    subgroups_in,
)
from entangle.data.tables.totals import find_totals
from entangle.data.tables.units import read_quantities
from entangle.errors import UsageError
from entangle.messages import counted, errors_naming, some

_IDENTIFIERS = "of row numbers or identifiers"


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
    drop: Sequence[str | int] = (),
    statistics: Statistics | None = None,
) -> Dataset:
    """Reads a table with one record per row. The rules are in docs/reference/tables.md.

    Args:
        path: The file. Its suffix gives the format, which is delimited text by default.
        label: The name or index of the column with the classes. By default, the one column
            called label, target or class.
        id_column: The name or index of a column that names the records.
        header: Whether a text file or a sheet names its columns. By default, detected.
        standardize: Whether to give numeric columns, other than 0/1, mean 0 and variance 1.
        encoding: Another table's `Dataset.encoding`, to apply in place of fitting one.
        charset: A text file's character encoding (`data.encoding`). By default, detected.
        regression: Whether the label is a quantity, and not a class.
        group: The column that says whose record a row is. It is not a feature.
        by: The columns by whose values leakage is to be reported. They stay features.
        drop: The columns to leave out.
        statistics: How categories and scales are fitted. By default exactly, with none pooled.

    Raises:
        UsageError: If the file is damaged, ambiguous or too large, or an option does not fit it.
    """
    with errors_naming(path):
        table = read_cells(path, header, [label, id_column, group, *by, *drop], charset=charset)
        if not len(table.rows):
            raise UsageError("The table has column names but no records. Export it with its rows.")
        roles = _find_roles(table, label, id_column, group, by, drop)
        fitting = Fitting(statistics or Statistics(), None, standardize)
        return _to_dataset(table, roles, fitting, encoding, regression, charset)


class _Roles(NamedTuple):
    """The indices of the columns that the user gave a part to."""

    label: int
    id: int | None
    group: int | None
    by: list[int]
    drop: list[int]


def _find_roles(
    table: Table,
    label: str | int | None,
    id_column: str | int | None,
    group: str | int | None,
    by: Sequence[str | int],
    drop: Sequence[str | int],
) -> _Roles:
    label = label_column(table, label)
    named = {"data.id": id_column, "data.group": group}
    found = {o: None if key is None else find_column(table, key, o) for o, key in named.items()}
    for option, index in found.items():
        if index == label:
            raise UsageError(f"data.label and {option} are the same column. Change one of them.")
    subgroups = [find_column(table, key, "audit.by") for key in by]
    dropped = [find_column(table, key, "data.drop") for key in drop]
    if label in dropped:
        raise UsageError("data.drop names the column of data.label. Change one of them.")
    return _Roles(label, found["data.id"], found["data.group"], subgroups, dropped)


def _to_dataset(
    table: Table,
    roles: _Roles,
    fitting: Fitting,
    encoding: Sequence[dict[str, Any]],
    regression: bool,
    charset: str | None,
) -> Dataset:
    mark, notes = _shared_decimal_mark(table), list(table.notes)

    if (totals := find_totals(table, roles.label, mark)).any():
        notes.append(_dropped_rows(table, totals, "of totals"))
        table = table.keep(~totals)

    column = table.column(roles.label)
    if regression:
        values = read_quantities(column, mark, table.delimiter).values
        labels, classes, doubts = fit_targets(column, values)
    else:
        labels, classes, doubts = fit_classes(column, read_numbers(column, mark, table.delimiter))
    if (unlabeled := np.isnan(labels) if regression else labels < 0).all():
        raise UsageError(
            f"The label column {column.name!r} has no values. Set data.label to another column."
        )
    if unlabeled.any():
        notes.append(_dropped_rows(table, unlabeled, "with no label"))
        table, labels = table.keep(~unlabeled), labels[~unlabeled]
    notes += doubts
    people = None if roles.group is None else people_in(table.column(roles.group))
    if people is not None:
        fitting = fitting._replace(people=np.unique_inverse(people).inverse_indices)

    def encode(index: int, known: dict[str, Any] | None) -> Numeric | Categorical | Dropped:
        column = table.column(index)
        if known and "unit" in known:
            values = read_quantities(column, mark, table.delimiter, known["unit"]).values
            return apply_feature(column, values, known)
        if known:
            return apply_feature(column, read_numbers(column, mark, table.delimiter), known)
        if index in roles.drop:
            return Dropped(column, "named in data.drop")
        if is_identifier(column):
            return Dropped(column, _IDENTIFIERS)
        values, unit = read_quantities(column, mark, table.delimiter)
        if not unit and is_counter(column, values):
            return Dropped(column, _IDENTIFIERS)
        return fit_feature(column, values, unit, fitting)

    def subgroups(index: int) -> np.ndarray:
        column = table.column(index)
        return subgroups_in(column, read_quantities(column, mark, table.delimiter).values)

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
        people=people,
        rare=_rare(fitted, fitting) if fitting.statistics.is_published else {},
        subgroups={table.names[index]: subgroups(index) for index in roles.by},
        warnings=tuple(repeated_ids(suspects) if roles.group is None else ()),
        layout=Layout(
            names=tuple(table.names),
            features=tuple(feature.column.index for feature in features),
            label=roles.label,
            has_header=table.has_header,
            delimiter=table.delimiter,
            decimal_mark=None if fitting.statistics.hides_spelling else mark,
            charset=charset,
        ),
    )


def _rare(
    fitted: Sequence[Numeric | Categorical | Dropped], fitting: Fitting
) -> dict[str, frozenset[str]]:
    """Lists the rare values of the columns that are not read as numbers."""
    columns = [item.column for item in fitted if not isinstance(item, Numeric)]
    fewest = fitting.statistics.min_people
    return {column.name: rare_values(column, fitting.people, fewest) for column in columns}


def _dropped_rows(table: Table, dropped: np.ndarray, reason: str) -> str:
    rows = table.rows[dropped].tolist()
    return f"Dropped {counted(len(rows), 'row')} {reason} ({table.unit} {some(rows)})."


def label_column(table: Table, label: str | int | None) -> int:
    """Returns the index of the named column, or else of the one that is called like a label."""
    if label is not None:
        return find_column(table, label, "data.label")
    matches = [i for i, name in enumerate(table.names) if normalize_name(name) in LABEL_NAMES]
    if len(matches) != 1:
        raise UsageError(
            f"{'More than one' if matches else 'No'} column is called label, target or class. "
            "Set data.label to the name or 0-based index of the column with the classes "
            f"(-1 is the last). The columns are {some(table.names, limit=30)}."
        )
    return matches[0]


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

    if measured := [item for item in fitted if isinstance(item, Numeric) and item.unit]:
        units = some([f"{item.column.name} ({item.unit})" for item in measured])
        yield f"Read the numbers without their units in {units}."
    if filled := [item for item in fitted if isinstance(item, Numeric) and item.missing]:
        cells = counted(sum(item.missing for item in filled), "missing cell")
        yield f"Filled {cells} with the column's median, in {_names(filled)}."

    if one_hot := [item for item in fitted if isinstance(item, Categorical)]:
        inputs = counted(sum(item.width for item in one_hot), "input")
        yield f"One-hot encoded {counted(len(one_hot), 'column')} as {inputs}: {_names(one_hot)}."
    if pooling := [item for item in one_hot if item.pooled]:
        count = sum(len(item.pooled) for item in pooling)
        yield f"Pooled {counted(count, 'rare value')} as no category, in {_names(pooling)}."
    if alike := [name for item in one_hot for name in look_alikes(item.categories)]:
        yield f"Some categories differ only in case or punctuation, so check: {some(alike)}."
    if gaps := [item for item in one_hot if "" in item.categories]:
        yield f"Missing cells are a category of their own in {_names(gaps)}."
    if mixed := [item for item in one_hot if any(map(is_number, item.categories))]:
        yield f"Numbers are mixed with text, and so read as categories, in {_names(mixed)}."


def _names(features: Sequence[Numeric | Categorical]) -> str:
    return some([feature.column.name for feature in features])
