"""Reads the numbers of new rows, so that a cell's value does not depend on the cells near it."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from entangle.data.dataset import Layout
from entangle.data.tables.cells import Column
from entangle.data.tables.numerals import (
    ANY_SYMBOL,
    DECIMAL_COMMA_DELIMITERS,
    SYMBOL,
    decimal_mark,
    parse_all,
)
from entangle.data.tables.units import without_unit
from entangle.errors import UsageError

_THREE_DIGITS = re.compile(r"[.,．]\d{3}(?!\d)")


class Numbers:
    """Reads the numeric columns of one source.

    Most numbers can be read in only one way. One such as 1,234 takes the training table's decimal
    mark if both tables have the same delimiter, and else the mark that the whole source shows.
    """

    def __init__(self, layout: Layout, ahead: Iterator[list[Column]]):
        """`ahead` reads the source's numeric columns anew, and only as far as it is needed."""
        self._layout, self._ahead = layout, ahead
        self._marks: dict[int, str] = {}

    def read(self, column: Column, fitted: dict[str, Any], delimiter: str | None) -> np.ndarray:
        """Returns the value of each of the column's texts, or NaN where it is not a number."""
        bare = without_unit(column, fitted.get("unit"))
        texts = np.array(bare.texts, object)
        with_points = parse_all(bare.texts, ".")
        tried = np.isnan(with_points) | [bool(_THREE_DIGITS.search(text)) for text in texts]
        with_commas = np.full(len(texts), np.nan)
        with_commas[tried] = parse_all(texts[tried].tolist(), ",")
        values = np.where(np.isnan(with_points), with_commas, with_points)
        ambiguous = ~np.isnan(with_commas) & (values != with_commas)
        has_comma = np.array(["," in text for text in texts])
        for separator, cells in ((",", ambiguous & has_comma), (".", ambiguous & ~has_comma)):
            if cells.any() and self._mark(column, cells, separator, delimiter) == ",":
                values[cells] = with_commas[cells]
        _refuse_other_symbols(column, values, fitted.get("symbol"))
        return values

    def _mark(
        self, column: Column, cells: np.ndarray, separator: str, delimiter: str | None
    ) -> str:
        presumed = self._layout.decimal_mark if delimiter == self._layout.delimiter else None
        if separator == "." and delimiter not in DECIMAL_COMMA_DELIMITERS:
            presumed = "."
        marks = {presumed, self._shown(column.index)} - {None}
        if len(marks) != 1:
            raise UsageError(
                f"{column.locate(cells)}, which could have decimals or a thousands separator. "
                "Write the numbers as the training table did, or give that one another decimal."
            )
        return str(marks.pop())

    def _shown(self, index: int) -> str | None:
        """The first decimal mark in a column, or else the one that the other columns agree on."""
        while index not in self._marks and (columns := next(self._ahead, None)):
            for column in columns:
                if column.index not in self._marks and (mark := decimal_mark(column.texts)):
                    self._marks[column.index] = mark
        others = set(self._marks.values())
        return self._marks.get(index, others.pop() if len(others) == 1 else None)


def _refuse_other_symbols(column: Column, values: np.ndarray, trained: str | None) -> None:
    """Refuses another currency, and percentages in only one of the two tables."""
    if trained == ANY_SYMBOL or not (trained or SYMBOL.search("".join(column.texts))):
        return
    symbols = np.array([found[0] if (found := SYMBOL.search(t)) else "" for t in column.texts])
    others = (symbols == "%") != (trained == "%")
    if trained:
        others |= (symbols != "") & (symbols != trained)
    if (others := others & ~np.isnan(values) & (values != 0)).any():
        unit = f"in {trained}" if trained else "as plain numbers"
        raise UsageError(
            f"{column.locate(others)}, but the training data has it {unit}. Convert it."
        )
