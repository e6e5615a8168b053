"""Finds the header of a table of new rows, and the columns that a model was trained on."""

import difflib
import statistics

from entangle.data.dataset import Layout
from entangle.data.messages import counted, some
from entangle.data.tables.cells import Table, normalize_name
from entangle.data.tables.header import Row
from entangle.data.tables.numerals import is_number, is_word
from entangle.errors import UsageError

#: A shorter row of the numbers 0, 1, 2, ... could well be a record.
_FEWEST_NUMBERED_COLUMNS = 4


def find_header_like(layout: Layout, has_numbers: bool, sample: list[Row]) -> tuple[int, bool]:
    """Returns how many title rows a table has, and whether a header follows them.

    Training guesses this from the rows below. Here the columns are known, so one row is enough.
    `has_numbers` says whether any of them is numeric.
    """
    rows = [[cell.strip() for cell in row.cells] for row in sample]
    wanted = {normalize_name(layout.names[index]) for index in layout.features}
    if layout.has_header:
        matches = [len(wanted.intersection(map(normalize_name, row))) for row in rows]
        if 2 * max(matches) > len(wanted):
            return matches.index(max(matches)), True
    usual = statistics.median_high(map(len, rows))
    start = next(i for i, row in enumerate(rows) if len(row) >= usual or sum(map(bool, row)) > 1)
    first = rows[start]
    if layout.has_header:
        # Only numbers can show that these are records, and not the names of other columns.
        return start, not any(map(is_number, first))
    numbered = [cell for cell in first if cell]  # pandas leaves its index without a name.
    if numbered == [str(index) for index in range(len(numbered))]:
        return start, len(numbered) >= max(_FEWEST_NUMBERED_COLUMNS, len(wanted))
    return start, has_numbers and all(map(is_word, first))


def find_features(layout: Layout, table: Table) -> tuple[list[int], list[str]]:
    """Returns the index in `table` of each column that the model takes, and any notes."""
    if tuple(table.names) == layout.names and table.has_header == layout.has_header:
        return list(layout.features), []
    wanted = [layout.names[index] for index in layout.features]
    is_named = [normalize_name(name) in table.indices_by_name for name in wanted]
    if (table.has_header and (layout.has_header or any(is_named))) or (
        layout.has_header and all(is_named)
    ):
        return _by_name(wanted, table), []
    note = "The columns were matched by position, since one of the two tables has no header."
    return _by_position(layout, table), [note] * (layout.has_header or table.has_header)


def _by_name(wanted: list[str], table: Table) -> list[int]:
    if missing := [name for name in wanted if normalize_name(name) not in table.indices_by_name]:
        others = [name for name in table.names if name not in wanted]
        close = difflib.get_close_matches(missing[0], others, n=1)
        remedy = f"If {close[0]!r} is {missing[0]!r}, rename it. " if close else ""
        raise UsageError(
            f"The table lacks {counted(len(missing), 'column')} that the model needs: "
            f"{some(missing, limit=30)}. {remedy}Add what is missing, with empty cells where a "
            f"value is unknown. Its columns are {some(table.names, limit=30)}."
        )
    found = []
    for name in wanted:
        alike = table.indices_by_name[normalize_name(name)]
        found += (matches := [index for index in alike if table.names[index] == name] or alike)
        if len(matches) > 1:
            raise UsageError(f"Columns {some(matches)} are all called {name!r}. Keep one of them.")
    return found


def _by_position(layout: Layout, table: Table) -> list[int]:
    """The table has the training table's columns, or those but the label, or only the features."""
    by_width = {len(layout.features): list(range(len(layout.features)))}
    if (label := layout.label) is not None:
        by_width[len(layout.names) - 1] = [index - (index > label) for index in layout.features]
    by_width[len(layout.names)] = list(layout.features)
    width = len(table.names)
    if width - 1 in by_width and width not in by_width and not any(table.cells[-1].to_pylist()):
        width -= 1  # The lines end in a delimiter.
    if width not in by_width:
        names = [layout.names[index] for index in layout.features]
        remedy = f" Or add a header with {some(names, limit=30)}." * layout.has_header
        raise UsageError(
            f"The rows have {counted(width, 'column')} to match by position, and the model needs "
            f"{' or '.join(map(str, sorted(by_width)))}. Give the training table's columns in "
            f"their order, with or without the label.{remedy}"
        )
    return by_width[width]
