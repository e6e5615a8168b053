"""Converts a table's columns to numeric or one-hot features."""

import collections
import dataclasses
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from entangle.data.tables.cells import MISSING, Column
from entangle.data.tables.numerals import NO_NUMBER, SYMBOL, is_number
from entangle.errors import UsageError

_BOOLEANS = {"false": 0.0, "true": 1.0}


@dataclasses.dataclass(frozen=True)
class Numeric:
    """A column of numbers, encoded as `(value - mean) / scale`. A missing value is `fill`."""

    column: Column
    values: np.ndarray
    fill: float
    mean: float
    scale: float
    unit: str | None = None
    width = 1

    @property
    def missing(self) -> int:
        return int(self.column.counts[np.isnan(self.values)].sum())

    def write(self, out: np.ndarray) -> None:
        encoded = (np.nan_to_num(self.values, nan=self.fill) - self.mean) / self.scale
        out[:, 0] = encoded[self.column.codes]

    def describe(self) -> dict[str, Any]:
        scaling = {"fill": self.fill, "mean": self.mean, "scale": self.scale}
        symbol = SYMBOL.search("".join(self.column.texts))
        written = {"unit": self.unit, "symbol": symbol and symbol[0]}
        return {"name": self.column.name, **scaling, **{k: v for k, v in written.items() if v}}


@dataclasses.dataclass(frozen=True)
class Categorical:
    """A column of categories, one-hot encoded. Missing cells are the category ""."""

    column: Column
    categories: list[str]
    positions: np.ndarray

    @property
    def width(self) -> int:
        return len(self.categories)

    def write(self, out: np.ndarray) -> None:
        out[np.arange(len(out)), self.positions[self.column.codes]] = 1

    def describe(self) -> dict[str, Any]:
        return {"name": self.column.name, "categories": self.categories}


@dataclasses.dataclass(frozen=True)
class Dropped:
    """A column that is not used as a feature, with the reason to give the user."""

    column: Column
    reason: str


def fit_feature(
    column: Column, values: np.ndarray, unit: str | None, standardize: bool
) -> Numeric | Categorical | Dropped:
    """Chooses how to encode a column, given the numeric value of each of its texts."""
    words = flag_words(column, values)
    if words.any() and all(t.lower() in _BOOLEANS for t in np.array(column.texts, object)[words]):
        values = np.where(words, _as_booleans(column), values)
    elif words.any():
        _refuse_stray_words(column, values, words)
        return _fit_categories(column)
    if np.isnan(values).all():
        return Dropped(column, "with no values")
    return dataclasses.replace(_fit_numbers(column, values, standardize), unit=unit)


def apply_feature(
    column: Column, values: np.ndarray, fitted: dict[str, Any]
) -> Numeric | Categorical:
    """Encodes a column the way it was in the training table. `fitted` is from `describe()`."""
    encoded: Numeric | Categorical
    if "categories" in fitted:
        positions = positions_in(category_names(column.texts), fitted["categories"])
        new, encoded = positions < 0, Categorical(column, fitted["categories"], positions)
    else:
        values = np.where(np.isnan(values), _as_booleans(column), values)
        refuse_infinite(column, values)
        new = flag_words(column, values)
        scaling = fitted["fill"], fitted["mean"], fitted["scale"]
        encoded = Numeric(column, values, *scaling, fitted.get("unit"))
    if new.any():
        raise UsageError(
            f"{column.locate(new)}, unlike anything in the training data. Correct or drop the row."
        )
    return encoded


def _as_booleans(column: Column) -> list[float]:
    return [_BOOLEANS.get(text.lower(), np.nan) for text in column.texts]


def _fit_numbers(column: Column, values: np.ndarray, standardize: bool) -> Numeric:
    refuse_infinite(column, values)
    known = ~np.isnan(values)
    fill = float(np.median(np.repeat(values[known], column.counts[known])))
    if not standardize or set(values[known]) <= {0, 1}:
        return Numeric(column, values, fill, mean=0.0, scale=1.0)
    if np.ptp(values[known]) == 0:  # Rounding can leave a constant with a tiny deviation.
        return Numeric(column, values, fill, mean=fill, scale=1.0)
    filled = np.where(known, values, fill)[column.codes]
    return Numeric(column, values, fill, float(filled.mean()), float(filled.std()) or 1.0)


def _fit_categories(column: Column) -> Categorical | Dropped:
    names = category_names(column.texts)
    present = np.array([bool(name) for name in names])
    if nearly_unique(int(present.sum()), int(column.counts[present].sum())):
        return Dropped(column, "of free text or identifiers")
    categories = alphabetical(set(names))
    return Categorical(column, categories, positions_in(names, categories))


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
