"""Converts a table's columns to numeric or one-hot features."""

import collections
import dataclasses
import functools
import itertools
import re
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from entangle.data.statistics import People, Scaling, Statistics, holders
from entangle.data.tables.cells import MISSING, Column
from entangle.data.tables.numbers import ANY_SYMBOL, NO_NUMBER, SYMBOL, is_number
from entangle.errors import UsageError

_BOOLEANS = {"false": 0.0, "true": 1.0}


@dataclasses.dataclass(frozen=True)
class Numeric:
    """A column of numbers, with the value of each of its texts."""

    column: Column
    values: np.ndarray
    scaling: Scaling
    unit: str | None = None
    symbol: str | None = None
    width = 1

    @property
    def missing(self) -> int:
        return int(self.column.counts[np.isnan(self.values)].sum())

    def write(self, out: np.ndarray) -> None:
        fill, mean, scale, limit = self.scaling
        encoded = (np.nan_to_num(self.values, nan=fill) - mean) / scale
        if limit:
            encoded = encoded.clip(-limit, limit)
        out[:, 0] = encoded[self.column.codes]

    def describe(self) -> dict[str, Any]:
        described = {**self.scaling._asdict(), "unit": self.unit, "symbol": self.symbol}
        return {"name": self.column.name} | {k: v for k, v in described.items() if v is not None}


@dataclasses.dataclass(frozen=True)
class Categorical:
    """A column of categories, one-hot encoded. Missing cells are the category "".

    All that are not among the `categories` are pooled, in that they share the inputs of all zeros.
    """

    column: Column
    categories: list[str]

    @property
    def width(self) -> int:
        return len(self.categories)

    @functools.cached_property
    def names(self) -> list[str]:
        """The category of each of the column's texts."""
        return category_names(self.column.texts)

    @functools.cached_property
    def positions(self) -> np.ndarray:
        """Each text's input, or -1. A text can be another spelling of one category."""
        positions = positions_in(self.names, self.categories)
        if (positions < 0).any():
            by_value = collections.defaultdict(list)
            for position, category in enumerate(self.categories):
                by_value[_value(category)].append(position)
            for index in np.flatnonzero(positions < 0):
                alike = by_value[_value(self.names[index])]
                if len(alike) == 1:
                    positions[index] = alike[0]
        return positions

    @property
    def pooled(self) -> set[str]:
        """The column's categories that have no input of their own."""
        return {self.names[index] for index in np.flatnonzero(self.positions < 0)}

    def write(self, out: np.ndarray) -> None:
        positions = self.positions[self.column.codes]
        rows = np.flatnonzero(positions >= 0)
        out[rows, positions[rows]] = 1

    def describe(self) -> dict[str, Any]:
        return {"name": self.column.name, "categories": self.categories}


@dataclasses.dataclass(frozen=True)
class Dropped:
    """A column that is not used as a feature, with the reason to give the user."""

    column: Column
    reason: str


class Fitting(NamedTuple):
    """How a table's features are fitted. `people` has a number for each row's person."""

    statistics: Statistics
    people: People
    standardize: bool


def fit_feature(
    column: Column, values: np.ndarray, unit: str | None, fitting: Fitting
) -> Numeric | Categorical | Dropped:
    """Chooses how to encode a column, given the numeric value of each of its texts."""
    words = flag_words(column, values)
    if words.any() and all(t.lower() in _BOOLEANS for t in np.array(column.texts, object)[words]):
        values = np.where(words, _as_booleans(column), values)
    elif words.any():
        _refuse_stray_words(column, values, words)
        return _fit_categories(column, fitting)
    if np.isnan(values).all():
        return Dropped(column, "with no values")
    refuse_infinite(column, values)
    scaling = fitting.statistics.scaling(values[column.codes], fitting.people, fitting.standardize)
    if scaling is None:
        return Dropped(column, fitting.statistics.too_rare)
    found = SYMBOL.search("".join(column.texts))
    symbol = found[0] if found else None
    # A percent sign is on all of a column's numbers or on none.
    if fitting.statistics.hides_spelling and symbol != "%":
        symbol = ANY_SYMBOL
    return Numeric(column, values, scaling, unit, symbol)


def apply_feature(
    column: Column, values: np.ndarray, fitted: dict[str, Any]
) -> Numeric | Categorical:
    """Encodes a column the way it was in the training table. `fitted` is from `describe()`."""
    if "categories" in fitted:
        return Categorical(column, fitted["categories"])
    values = np.where(np.isnan(values), _as_booleans(column), values)
    refuse_infinite(column, values)
    if (words := flag_words(column, values)).any():
        raise UsageError(
            f"{column.locate(words)}, unlike anything in the training data. Correct or drop the "
            "row."
        )
    scaling = Scaling(*map(fitted.get, Scaling._fields))  # type: ignore[arg-type]
    return Numeric(column, values, scaling, fitted.get("unit"), fitted.get("symbol"))


def rare_values(column: Column, people: People, min_people: int) -> frozenset[str]:
    """Returns the column's texts that fewer than so many people hold."""
    names, codes = _distinct(category_names(column.texts), column)
    is_rare = holders(codes, people, len(names)) < min_people
    return frozenset(itertools.compress(names, is_rare)) - {""}


def _as_booleans(column: Column) -> list[float]:
    return [_BOOLEANS.get(text.lower(), np.nan) for text in column.texts]


def _fit_categories(column: Column, fitting: Fitting) -> Categorical | Dropped:
    names = category_names(column.texts)
    present = np.array([bool(name) for name in names])
    if nearly_unique(int(present.sum()), int(column.counts[present].sum())):
        return Dropped(column, "of free text or identifiers")
    categories = fitting.statistics.categories(*_distinct(names, column), fitting.people)
    return (
        Categorical(column, categories)
        if any(categories)
        else Dropped(column, fitting.statistics.too_rare)
    )


def _distinct(names: list[str], column: Column) -> tuple[list[str], np.ndarray]:
    """Sorts the names of a column's texts, and returns each row's index among them too."""
    ordered = alphabetical(set(names))
    return ordered, positions_in(names, ordered)[column.codes]


def _value(name: str) -> float | str:
    """What is left of a category when it is typed or saved anew: 2 may be 2.0, and TRUE True."""
    try:
        return loosely(name) if "_" in name else float(name)
    except ValueError:
        return loosely(name)


def _refuse_stray_words(column: Column, values: np.ndarray, words: np.ndarray) -> None:
    texts = [column.texts[index] for index in np.flatnonzero(words)]
    if all(map(is_number, texts)):
        raise UsageError(
            f"{column.locate(words)}, but its other numbers use another decimal mark. "
            "Use either points or commas throughout."
        )
    word_cells = column.counts[words].sum()
    number_cells = column.counts[~np.isnan(values)].sum()
    # Frequent codes among numbers, like "3+" children or ticket "PC 175", are not typos.
    codes = word_cells > max(2, number_cells / 20) and all(re.search(r"\d", t) for t in texts)
    if number_cells >= word_cells and not codes:
        raise UsageError(
            f"{column.locate(words)}, but is mostly numbers. Correct the cell, or leave it empty "
            "to mark it missing. If the numbers are categories, put a letter before each."
        )


def refuse_infinite(column: Column, values: np.ndarray) -> None:
    """Raises a `UsageError` if a value does not fit in a float32."""
    infinite = np.abs(values) > np.finfo(np.float32).max
    if infinite.any():
        raise UsageError(
            f"{column.locate(infinite)}, which is infinite or too large for float32. "
            "Replace it with a finite number, or leave the cell empty to mark it missing."
        )


def flag_words(column: Column, values: np.ndarray) -> np.ndarray:
    """Flags the texts that are neither numbers nor missing."""
    words = np.isnan(values)
    words[words] = [column.texts[i].lower() not in NO_NUMBER for i in np.flatnonzero(words)]
    return words


def nearly_unique(distinct: int, count: int) -> bool:
    """Whether some cells hold too many different values to be categories."""
    # In a handful of rows, real categories have had no chance to repeat.
    return distinct > max(50, count / 2) or distinct >= max(10, 0.9 * count)


def category_names(texts: list[str]) -> list[str]:
    """Returns each text's category, ignoring how its spaces and accents were typed."""
    names = (" ".join(unicodedata.normalize("NFC", text).split()) for text in texts)
    return ["" if name.lower() in MISSING else name for name in names]


def loosely(name: str) -> str:
    """Returns a name without its case, its letters' width and any final period."""
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".")


def look_alikes(names: Sequence[str]) -> list[str]:
    """Returns the names that differ from another only in case, width or a final period."""
    keys = list(map(loosely, names))
    counts = collections.Counter(keys)
    return [name for name, key in zip(names, keys, strict=True) if counts[key] > 1]


def alphabetical(names: set[str]) -> list[str]:
    """Sorts names as a dictionary does, with case only breaking ties."""
    return sorted(names, key=lambda name: (name.casefold(), name))


def positions_in(names: list[str], ordered: list[str]) -> np.ndarray:
    """Returns each name's index in `ordered`, or -1 if it is not there."""
    position = {name: index for index, name in enumerate(ordered)}
    return np.array([position.get(name, -1) for name in names], np.int32)
