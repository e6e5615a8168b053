"""Finds the rows that sum up other rows, which would otherwise be audited as records."""

import contextlib
import re
from collections.abc import Iterator

import numpy as np

from entangle.data.tables.cells import Column, Table
from entangle.data.tables.numbers import NO_NUMBER
from entangle.data.tables.units import read_quantities
from entangle.errors import UsageError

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


def find_totals(table: Table, label: int, mark: str | None) -> np.ndarray:
    """Flags the rows whose numbers are the sums of other rows.

    Raises:
        UsageError: If the table ends in a labeled row that is called a total or an average, and
            that does not add up.
    """
    indices = dict.fromkeys([*range(len(table.names))[:_MOST_COLUMNS], label])
    columns = [table.column(index) for index in indices]
    called = [rows for column in columns if (rows := _matching(column, _SUBTOTAL)).any()]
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
