"""Finds the columns that identify records or people, and reads people and subgroups."""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from entangle.data.dataset import subgroup_names
from entangle.data.tables.cells import MISSING, Column
from entangle.data.tables.numbers import flag_words
from entangle.errors import UsageError
from entangle.messages import Notice, warning

_ID_NAME = re.compile(r"(?i:id|unnamed: 0(\.\d+)?|__index_level_\d+__)")
# Columns with these names can also be real features, so their values have to be unique too.
_MAYBE_ID_NAME = re.compile(r"(?i:index|.*[ _.-]id)|.*[a-z](Id|ID)")
#: In fewer rows than this, a measurement can count up too.
_FEW_ROWS = 20
#: Where this many ties are expected, the chance of none is below one in a million.
_MANY_TIES = 14


def is_identifier(column: Column) -> bool:
    """Whether a column is named as an identifier is."""
    is_pandas_index = column.index == 0 and not column.name
    if is_pandas_index or _ID_NAME.fullmatch(column.name):
        return True
    if not _MAYBE_ID_NAME.fullmatch(column.name):
        return False
    return len(column.texts) == len(column.codes) and not any("." in t for t in column.texts)


def is_counter(column: Column, values: np.ndarray) -> bool:
    """Whether a column counts the rows, even if they were since sorted or some were removed."""
    cells = values[column.codes]
    cells = cells[np.isfinite(cells)]
    if len(cells) < max(_FEW_ROWS, 0.9 * len(column.codes)) or (cells % 1).any():
        return False
    distinct = len(np.unique(cells))
    if distinct < 0.9 * len(cells):
        return False
    steps = np.diff(cells)
    if np.mean(steps == np.median(steps)) >= 0.9:
        return True
    # Measurements tie at least as often as numbers drawn evenly from their range.
    expected_ties = len(cells) * (len(cells) - 1) / 2 / (np.ptp(cells) + 1)
    return bool(distinct == len(cells) and expected_ties >= _MANY_TIES)


_MOST_SUBGROUPS = 200
_PERSON = r"patient|person|subject|user|customer|client|participant|respondent|student|household"
_PERSON_NAME = re.compile(
    rf"(?i:(.*[ _.-])?id|({_PERSON})([ _.-]?(id|no|nbr|num|number|key))?)|.*[a-z]I[dD]"
)
#: An id has at least this many different values.
_FEW_PEOPLE = 20


def people_in(column: Column) -> np.ndarray:
    """Returns each row's person. Ids are compared as text, so `007` is not `7`."""
    missing = np.array([text.lower() in MISSING for text in column.texts])
    if missing.any():
        raise UsageError(
            f"{column.locate(missing)}, so nothing says whose record that is. Fill in the person, "
            "or drop the row."
        )
    return np.array(column.categories)[column.codes]


def subgroups_in(column: Column, values: np.ndarray) -> np.ndarray:
    """Returns each row's `name` and any `number`, from which `subgroup_names` makes subgroups."""
    names = np.array([name or "missing" for name in column.categories])
    cells = np.empty(len(names), [("name", names.dtype), ("number", float)])
    cells["name"] = names
    cells["number"] = np.nan if flag_words(column, values).any() else values
    count = len(set(subgroup_names(cells[column.codes])))
    if count > _MOST_SUBGROUPS:
        raise UsageError(
            f"audit.by names {column.name!r}, which has {count:,} different values, and the limit "
            f"is {_MOST_SUBGROUPS}. Merge some. For a column that names people, use data.group."
        )
    return cells[column.codes]


def repeated_ids(columns: Sequence[Column]) -> list[Notice]:
    """Warns of the first column that seems to name people who have several rows."""
    for column in columns:
        people = len(column.texts)
        rows = len(column.codes)
        if not _FEW_PEOPLE <= people <= 0.98 * rows or any("." in t for t in column.texts[:100]):
            continue
        if column.counts.max() > rows / 4:  # Such as a column that is mostly zero or empty.
            continue
        others = itertools.islice((other for other in columns if other is not column), 50)
        is_fine = people >= max(rows / 20, 2 * _FEW_PEOPLE)
        if _PERSON_NAME.fullmatch(column.name) or (
            is_fine and any(_fixes(column, o) for o in others)
        ):
            text = (
                f"The column {column.name!r} looks like a repeated id: {rows:,} rows hold "
                f"{people:,} different values. If those are people, each one's rows were split "
                "between members and non-members, which understates leakage and flatters accuracy. "
                f"Set data.group to {column.name!r}."
            )
            return [warning("repeated_id", text, column=column.name, rows=rows, people=people)]
    return []


def _fixes(column: Column, other: Column) -> bool:
    """Whether rows with one value in `column` agree in `other`, as a person's rows do in sex."""
    order = np.argsort(column.codes, stable=True)
    same = np.diff(column.codes[order]) == 0
    agrees = np.diff(other.codes[order])[same] == 0
    by_chance = np.sum((other.counts / len(order)) ** 2)
    is_coarser = 2 * len(other.texts) < len(column.texts)
    return bool(is_coarser and by_chance < 0.8 and len(agrees) >= 30 and agrees.mean() > 0.995)
