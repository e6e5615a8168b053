"""Reads a table as a data set: its records, without rows of totals, and each column in its role."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from entangle.data.arrays import Labels
from entangle.data.dataset import ColumnUse, Dataset, Layout, Original
from entangle.data.encoder import Notes
from entangle.data.statistics import Statistics
from entangle.data.tables.cells import Column, Table
from entangle.data.tables.columns import Fitted, Fitting, Numeric, rare_values
from entangle.data.tables.dates import read_dates
from entangle.data.tables.encoder import TableEncoder, find_by_name, find_features
from entangle.data.tables.formats import index_columns, is_frame, read_cells
from entangle.data.tables.frames import Labeled, frame_of, with_numbers
from entangle.data.tables.numbers import (
    NO_NUMBER,
    as_measurements,
    read_numbers,
    read_quantities,
    refuse_extremes,
    shared_decimal_mark,
)
from entangle.data.tables.roles import (
    Roles,
    cells_in,
    find_roles,
    fit_classes,
    fit_targets,
    label_column,
    people_in,
    repeated_ids,
    subgroups_in,
)
from entangle.data.tables.rows import ExpectedTable
from entangle.data.tables.summary import as_notices, use_of
from entangle.errors import UsageError
from entangle.messages import Notice, counted, errors_naming, note, some
from entangle.types import Json

if TYPE_CHECKING:
    import pandas as pd

_TOTAL = (
    r"(grand |sub-?)?totals?|totale|totaal|sum|summe|suma|gesamt|insgesamt|合计|总计|合計|итого"
)
_SUBTOTAL = re.compile(rf"(.{{1,60}} )?({_TOTAL})( .{{1,60}})?:?", re.IGNORECASE)
_SUMMARY = re.compile(rf"({_TOTAL}|average|avg|mean|median|mittelwert|std|count):?", re.IGNORECASE)
#: Enough columns to find a total in, at a cost that does not grow with a table's width.
_MOST_COLUMNS = 50
#: How many numbers a sum needs before it is no coincidence, in a row that no word marks.
_MANY_TERMS = 10
_LAST_ROWS = 5


def read_table(
    path: "Path | pd.DataFrame",
    *,
    label: str | int | None = None,
    id_column: str | int | None = None,
    header: bool | None = None,
    standardize: bool = True,
    encoding: Sequence[Json] = (),
    layout: Layout | None = None,
    charset: str | None = None,
    regression: bool = False,
    group: str | int | None = None,
    by: Sequence[str | int] = (),
    drop: Sequence[str | int] = (),
    categorical: Sequence[str | int] = (),
    sensitive: Sequence[str | int] = (),
    without: Collection[int] = (),
    infer_types: bool = True,
    statistics: Statistics | None = None,
    is_strict: bool = True,
) -> Dataset:
    """Reads a table with one record per row. The rules are in docs/reference/data.md.

    Args:
        path: A DataFrame, or a file. Its suffix gives the format, by default delimited text.
        label: The name or index of the column with the classes. By default, the one column
            called label, target or class.
        id_column: The name or index of a column that names the records.
        header: Whether a text file or a sheet names its columns. By default, detected.
        standardize: Whether to give numeric columns, other than 0/1, mean 0 and variance 1.
        encoding: Another table's `Dataset.encoding`, to apply in place of fitting one. The rows
            are then encoded as they would be for a prediction.
        layout: That table's `Dataset.layout`. It matches columns by position where a header is
            missing, and settles numbers such as 1,234.
        charset: A text file's character encoding (`data.encoding`). By default, detected.
        regression: Whether the label is a quantity, and not a class.
        group: The column that says whose record a row is. It is not a feature.
        by: The columns by whose values leakage is to be reported. They stay features.
        drop: The columns to leave out.
        categorical: The columns to read as categories, each value as it is written.
        sensitive: The columns that an attacker tries to infer.
        without: The `Dataset.rows` of records to leave out, before anything is fitted.
        infer_types: Whether to recognize dates, codes, limits, spellings and extreme values.
        statistics: How categories and scales are fitted. By default exactly, with none pooled.
        is_strict: Whether a column that cannot be encoded is refused, and not just left out.

    Raises:
        UsageError: If the file is damaged, ambiguous or too large, or an option does not fit it.
    """
    statistics = statistics or Statistics()
    named = [
        label,
        id_column,
        group,
        *by,
        *drop,
        *categorical,
        *sensitive,
        *(entry["name"] for entry in encoding),
    ]
    expected = ExpectedTable(header, named, charset=charset, is_further=bool(encoding))
    encoder = TableEncoder(tuple(encoding), layout) if encoding and layout else None
    if encoder:
        finder = encoder.expected.header if header is None else header
        expected = expected._replace(header=finder, delimiter=encoder.layout.delimiter)
    notes = Notes()
    with contextlib.nullcontext() if is_frame(path) else errors_naming(path):
        table = read_cells(path, expected)
        notes.add(*table.notices)
        if encoding:
            encoder = encoder or _encoder_for(table, encoding)
            indices, matching = find_features(encoder.layout, table)
            notes.add(*matching)
            if not table.has_header and len(table.names) == len(encoder.layout.names):
                table = dataclasses.replace(table, names=list(encoder.layout.names))
        roles = find_roles(table, label, id_column, group, by, drop, categorical, sensitive)
        if is_frame(path):  # Its index can name the records or their people, but is no feature.
            roles.drop.extend(range(len(index_columns(path))))
        mark = shared_decimal_mark(table)
        # A model that exists has its own classes and units, with which these are matched later.
        infers = infer_types and is_strict and not encoder and roles.label not in roles.categorical
        table, labels = _labeled_records(
            table,
            roles.label,
            mark,
            notes,
            without,
            regression=regression,
            is_further=bool(encoder),
            infers=infers,
        )
        people = None if roles.group is None else people_in(table.column(roles.group))
        rare: dict[str, frozenset[str]] = {}
        original = None
        uses: list[ColumnUse] = []
        if encoder:
            encoder.require_room(len(table.rows))
            columns = [table.column(index) for index in indices]
            numbers = encoder.numbers_in(lambda: iter([table]), table.delimiter, indices, notes)
            inputs = encoder.transform(columns, numbers, notes)
        else:
            persons = None if people is None else np.unique_inverse(people).inverse_indices
            fitting = Fitting(
                statistics,
                persons,
                standardize,
                mark,
                table.delimiter,
                is_strict,
                roles.categorical,
                infer_types,
            )
            encoder, inputs, fitted, rare = _fit(table, roles, fitting, charset, notes)
            columns = [item.column for item in fitted]
            original = _original(table, mark, roles, fitted)
            uses = list(map(use_of, fitted))
            notes.add(*as_notices(uses))
            parts = {roles.id: "id", roles.group: "person", roles.label: "label"}
            uses += [ColumnUse(table.names[i], part) for i, part in parts.items() if i is not None]
        if roles.group is None:
            ids = [] if roles.id is None else [table.column(roles.id)]
            notes.add(*repeated_ids(columns + ids))
        subgroups = {
            table.names[index]: subgroups_in(*_quantities(table, index, mark, roles))
            for index in roles.by
        }
        # A further table can have the model's columns in other places, and spelled otherwise.
        places = dict(zip(indices, encoder.layout.features, strict=True)) if encoding else {}
        names = {i: encoder.layout.names[place] for i, place in places.items()}
        sensitive_cells = {}
        sensitive_places = {}
        for index in roles.sensitive:
            name = names.get(index, table.names[index])
            column, values = _quantities(table, index, mark, roles)
            dates = read_dates(column) if infer_types and index not in roles.categorical else None
            sensitive_cells[name] = cells_in(column, dates.days if dates else values)
            sensitive_places[name] = places.get(index, -1) if encoding else index
    return Dataset(
        inputs=inputs,
        labels=labels.indices,
        classes=labels.classes,
        rows=table.rows,
        ids=None if roles.id is None else np.array(table.cells[roles.id].to_pylist(), str),
        notices=notes.notices,
        encoding=encoder.columns,
        people=people,
        rare=rare,
        subgroup_cells=subgroups,
        layout=encoder.layout,
        original=original,
        column_uses=tuple(uses),
        sensitive_cells=sensitive_cells,
        sensitive_places=sensitive_places,
    )


def read_labeled(
    source: "Path | pd.DataFrame",
    *,
    label: str | int | None = None,
    header: bool | None = None,
    charset: str | None = None,
    group: str | int | None = None,
) -> tuple[Labeled, np.ndarray]:
    """Reads a table as pandas would, with nothing encoded. It returns `Dataset.rows` too."""
    with contextlib.nullcontext() if is_frame(source) else errors_naming(source):
        table = read_cells(source, ExpectedTable(header, [label, group], charset=charset))
        frame = frame_of(table, shared_decimal_mark(table))
        person = None
        if group is not None:
            column = table.column(table.find(group, "data.group"))
            people_in(column)  # Once they are numbers, nothing shows that ids were rounded.
            person = frame.columns[column.index]
        labels = frame.columns[label_column(table, label)]
    levels = index_columns(source) if is_frame(source) else []
    index = tuple(str(name) for name in levels if name != labels)
    return Labeled(frame, labels, person, index), table.rows


def _quantities(
    table: Table, index: int, mark: str | None, roles: Roles
) -> tuple[Column, np.ndarray]:
    """Returns a column, and the number in each of its texts, or NaN."""
    column = table.column(index)
    if index in roles.categorical:
        return column, np.full(len(column.texts), np.nan)
    return column, read_quantities(as_measurements(column), mark, table.delimiter).values


def _original(table: Table, mark: str | None, roles: Roles, fitted: list[Fitted]) -> Original:
    kept = [item for item in fitted if item.column.index not in roles.drop]
    numbers = {
        item.column.index: item.values
        for item in kept
        if isinstance(item.feature, Numeric) and not item.feature.is_date
    }
    return Original(
        functools.partial(with_numbers, table, mark, numbers),
        features=tuple(item.column.index for item in kept),
        identifiers=tuple(item.column.index for item in kept if item.is_identifier),
        labels=table.typed.iloc[:, roles.label].to_numpy() if is_frame(table.typed) else None,
    )


def _encoder_for(table: Table, encoding: Sequence[Json]) -> TableEncoder:
    """Without the training table's layout, this table is taken to be laid out as that was."""
    names = [entry["name"] for entry in encoding]
    if all(map(str.isdecimal, names)):  # The training table had no header.
        indices = [table.find(name, "feature") for name in names]
    else:
        indices = find_by_name(names, table)
    layout = Layout(tuple(table.names), tuple(indices), None, table.has_header, table.delimiter)
    return TableEncoder(tuple(encoding), layout)


def _fit(
    table: Table, roles: Roles, fitting: Fitting, charset: str | None, notes: Notes
) -> tuple[TableEncoder, np.ndarray, list[Fitted], dict[str, frozenset[str]]]:
    """Returns the encoder, the inputs, the columns that were fitted, and `Dataset.rare`."""
    others = set(range(len(table.names))) - {roles.label, roles.id, roles.group}
    layout = Layout(
        names=tuple(table.names),
        features=tuple(sorted(others)),
        label=roles.label,
        has_header=table.has_header,
        delimiter=table.delimiter,
        decimal_mark=None if fitting.statistics.hides_spelling else fitting.mark,
        charset=charset,
    )
    encoder, fitted = TableEncoder.fit(table, layout, roles.drop, fitting, notes)
    encoder.require_room(len(table.rows))
    # The numbers were parsed for the fit, and what there is to say of these rows has been said.
    values = {item.column.index: item.values for item in fitted}
    features = [item.column for item in fitted if item.feature]
    inputs = encoder.transform(features, lambda column, _: values[column.index], Notes())
    rare = {
        item.column.name: rare_values(item.column, fitting.people, fitting.statistics.min_people)
        for item in fitted
        if fitting.statistics.is_published and not isinstance(item.feature, Numeric)
    }
    return encoder, inputs, fitted, rare


def _labeled_records(
    table: Table,
    label: int,
    mark: str | None,
    notes: Notes,
    without: Collection[int],
    *,
    regression: bool,
    is_further: bool,
    infers: bool,
) -> tuple[Table, Labels]:
    """Drops the rows of totals and those without a label. `infers` checks and tidies the labels."""
    totals = _find_totals(table, label, mark)
    if totals.any():
        notes.add(_dropped_rows("dropped_totals", table, totals, "of totals"))
        table = table.keep(~totals)
    if without:
        table = table.keep(~np.isin(table.rows, list(without)))
    column = table.column(label)
    if regression:
        values = read_quantities(column, mark, table.delimiter).values
        labels = fit_targets(column, values)
        if infers:
            refuse_extremes(column, values)
        unlabeled = np.isnan(labels.indices)
    else:
        values = read_numbers(column, mark, table.delimiter)
        labels = fit_classes(column, values, is_further=is_further, merges=infers)
        unlabeled = labels.indices < 0
    if unlabeled.all():
        raise UsageError(
            f"The label column {column.name!r} has no values. Set data.label to another column."
        )
    if unlabeled.any():
        notes.add(_dropped_rows("dropped_unlabeled", table, unlabeled, "with no label"))
        table = table.keep(~unlabeled)
    notes.add(*labels.notices)
    return table, labels._replace(indices=labels.indices[~unlabeled])


def _dropped_rows(code: str, table: Table, dropped: np.ndarray, reason: str) -> Notice:
    rows = table.rows[dropped].tolist()
    text = f"Dropped {counted(len(rows), 'row')} {reason} ({table.unit} {some(rows)})."
    return note(code, text, count=len(rows))


def _find_totals(table: Table, label: int, mark: str | None) -> np.ndarray:
    """Flags the rows whose numbers are the sums of other rows.

    Raises:
        UsageError: If the table ends in a labeled row that is called a total or an average, and
            that does not add up.
    """
    indices = dict.fromkeys([*range(len(table.names))[:_MOST_COLUMNS], label])
    columns = [table.column(index) for index in indices]
    matches = (_matching(column, _SUBTOTAL) for column in columns)
    called = [rows for rows in matches if rows.any()]
    totals = np.zeros(len(table.rows), bool)
    for values in _numbers(columns, mark, table.delimiter):
        for rows in called:
            totals |= rows & _add_up(values, rows)
        for end in (0, -1):
            others = np.delete(values, end)
            if np.count_nonzero(others) >= _MANY_TERMS and abs(values[end]) > abs(others).max():
                totals[end] |= _is_close(values[end], others.sum())

    labels = table.column(label)
    labeled = np.array([text.lower() not in NO_NUMBER for text in labels.texts])[labels.codes]
    for column in columns:
        _refuse_summaries(column, labeled & ~totals)
    return totals


def _matching(column: Column, pattern: re.Pattern[str]) -> np.ndarray:
    """Flags the rows whose cell matches."""
    return np.array([bool(pattern.fullmatch(text)) for text in column.texts])[column.codes]


def _numbers(
    columns: list[Column], mark: str | None, delimiter: str | None
) -> Iterator[np.ndarray]:
    for column in columns:
        # If the column is used, it is refused later. If not, its faults do not matter.
        with contextlib.suppress(UsageError):
            values = read_quantities(column, mark, delimiter).values
            yield np.where(abs(values) < np.finfo(np.float32).max, values, 0)[column.codes]


def _add_up(values: np.ndarray, called: np.ndarray) -> bool:
    """Whether each of some rows is the sum of all the others, or of those since the last one."""
    terms = np.where(called, 0, values)
    fits = _is_close(values[called], terms.sum())
    if called[-1]:  # Subtotals leave no records after them.
        fits |= _is_close(values[called], np.diff(np.cumsum(terms)[called], prepend=0))
    is_trivial = not values[called].all() or np.count_nonzero(terms) <= max(2, called.sum())
    return bool(fits.all() and not is_trivial)


def _is_close(shown: np.ndarray, exact: np.ndarray) -> np.ndarray:
    # A sheet adds the numbers before it rounds them for export.
    return np.isclose(shown, exact, rtol=1e-5, atol=0)


def _refuse_summaries(column: Column, records: np.ndarray) -> None:
    last = np.unique(column.codes[-_LAST_ROWS:])
    words = [code for code in last if _SUMMARY.fullmatch(column.texts[code])]
    # A word that other rows hold too is a category, such as an "average" rating.
    lone = np.isin(np.arange(len(column.texts)), words) & (column.counts == 1)
    lone[column.codes[~records]] = False
    if len(column.codes) > 2 * _LAST_ROWS and lone[column.codes[records][-1:]].any():
        raise UsageError(
            f"{column.locate(lone)}, so that row seems to sum up the others and not to be a "
            "record. Delete it. If it is a record, move it further up."
        )
