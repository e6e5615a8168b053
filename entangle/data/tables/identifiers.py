"""Finds the columns that only name or number the records, which would help a model memorize."""

import re

import numpy as np

from entangle.data.tables.cells import Column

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
