"""Says what became of each of a table's columns, as a short table or as notices."""

import collections
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from entangle.data.dataset import ColumnUse
from entangle.data.tables.cells import Column
from entangle.data.tables.columns import Categorical, Fitted, Numeric
from entangle.data.tables.numbers import is_number, without_limits
from entangle.messages import Notice, counted, note, some

#: The code of the notices that repeat the table, for reports.
COLUMN_USE = "column_use"
_NUMBER = "number"
_MOST_LINES = 20
_NAMES_WIDTH = 44
#: What stands for each kind's details where those would take more lines.
_IN_GENERAL = {
    _NUMBER: "without any units or limits, and with any missing cells as the median",
    "date": "with any missing cells as the median",
    "categories": "an input for each common value",
}


def use_of(fitted: Fitted) -> ColumnUse:
    """Describes a column of the training table. Of its cells, it quotes only a unit."""
    column, feature, values, reason = fitted
    if feature is None:
        return ColumnUse(column.name, "left out", reason)
    if isinstance(feature, Categorical):
        return ColumnUse(column.name, "categories", ", ".join(_of_categories(column, feature)))
    kind = "date" if feature.is_date else _NUMBER
    return ColumnUse(column.name, kind, ", ".join(_of_numbers(column, feature, values)))


def as_table(uses: Sequence[ColumnUse]) -> list[str]:
    """Returns the lines of a table in which columns that were read alike share a line."""
    if not uses:
        return []
    rows = [("Columns", "Read as", "")]
    rows += [(_listed(names), kind, details) for (kind, details), names in _grouped(uses).items()]
    width = max(len(names) for names, _, _ in rows)
    return [f"  {names:{width}}  {kind:10}  {details}".rstrip() for names, kind, details in rows]


def as_notices(uses: Sequence[ColumnUse]) -> Iterator[Notice]:
    """Yields a notice for each of the table's lines, except that of the plain numbers."""
    for (kind, details), names in _grouped(uses).items():
        if details or kind != _NUMBER:
            text = f"{'Columns' if names[1:] else 'Column'} {some(names)}: {kind}"
            text += f" ({details})." if details else "."
            yield note(COLUMN_USE, text, columns=names, read_as=kind)


def _grouped(uses: Sequence[ColumnUse]) -> dict[tuple[str, str], list[str]]:
    is_long = len({(use.kind, use.details) for use in uses}) > _MOST_LINES
    groups = collections.defaultdict(list)
    for use in uses:
        details = _IN_GENERAL.get(use.kind, use.details) if is_long and use.details else use.details
        groups[use.kind, details].append(use.name)
    return groups


def _listed(names: list[str]) -> str:
    """As many names as fit, and at least the start of one."""
    short = [name[:_NAMES_WIDTH] for name in names]
    lists = (some(short, limit) for limit in range(min(len(names), _NAMES_WIDTH), 0, -1))
    return next((text for text in lists if len(text) <= _NAMES_WIDTH), some(short, 1))


def _of_numbers(column: Column, feature: Numeric, values: np.ndarray) -> Iterator[str]:
    if feature.day_first is not None:
        yield "day first" if feature.day_first else "month first"
    if feature.unit:
        yield f"in {feature.unit}"
    bare = without_limits(column)
    if bare is not column:
        limits = column.counts[np.array(bare.texts) != np.array(column.texts)].sum()
        yield f"{counted(limits, 'cell')} beyond a limit read as that limit"
    missing = column.counts[np.isnan(values)].sum()
    if missing:
        yield f"{counted(missing, 'missing cell')} filled with the median"


def _of_categories(column: Column, feature: Categorical) -> Iterator[str]:
    yield counted(feature.width, "input")
    if any(map(is_number, feature.categories)):
        yield "numbers read as codes"
    if "" in feature.categories:
        yield "one for missing cells"
    is_pooled = feature.positions(column) < 0
    merged = set(itertools.compress(column.categories, ~is_pooled)) - set(feature.categories)
    if merged:
        yield f"{counted(len(merged), 'other spelling')} merged"
    pooled = set(itertools.compress(column.categories, is_pooled))
    if pooled:
        yield f"{counted(len(pooled), 'rare value')} pooled as none"
