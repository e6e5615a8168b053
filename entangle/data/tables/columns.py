"""The types of a table's features: how each is fitted, and how its cells become inputs."""

import collections
import dataclasses
import itertools
import re
import unicodedata
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from entangle.data.encoder import Notes
from entangle.data.statistics import People, Scaling, Statistics, holders
from entangle.data.tables.cells import Column
from entangle.data.tables.codes import holds_codes
from entangle.data.tables.dates import Dates, read_dates
from entangle.data.tables.numbers import (
    ANY_SYMBOL,
    as_measurements,
    flag_words,
    is_number,
    read_quantities,
    refuse_extremes,
    refuse_infinite,
    symbol_in,
)
from entangle.errors import UsageError
from entangle.types import Json

_BOOLEANS = {"false": 0.0, "true": 1.0}
_IDENTIFIERS = "row numbers or identifiers"
_ID_NAME = re.compile(r"(?i:id|unnamed: 0(\.\d+)?|__index_level_\d+__)")
# Columns with these names can also be real features, so their values have to be unique too.
_MAYBE_ID_NAME = re.compile(r"(?i:index|.*[ _.-]id)|.*[a-z](Id|ID)")
#: In fewer rows than this, a measurement can count up too.
_FEW_ROWS = 20
#: Where this many ties are expected, the chance of none is below one in a million.
_MANY_TIES = 14
#: New dates mostly lie after all that a model has seen, where it would follow a trend without end.
_DATE_LIMIT = 3.0
#: New numbers are unusual if most of at least so many lie over so many scales from the center.
_MANY_CELLS = 10
_UNUSUAL_SCALES = 3
#: If their size differs by this factor too, they are in another unit.
_OTHER_UNIT = 10
#: A single number of a long tail can lie so many times a column's reach away.
_LONG_TAIL = 100
#: Short words in which case means nothing, as it may in `Aa` and `aa`.
_SHORT_WORDS = frozenset({"y", "n", "no", "ok", "t", "f", "m"})
#: The categories that `pandas.read_csv` turns into NaN, so that a DataFrame cannot tell them apart.
_NAN_IN_PANDAS = frozenset(
    {"", "None", "#NA", "#N/A N/A", "-NaN", "-nan", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"}
)


@dataclasses.dataclass(frozen=True)
class Numeric:
    """A column of numbers or dates, which becomes one input.

    Attributes:
        reach: How many scales from the center a new number may lie.
        is_date: Whether its cells are dates, whose value is the days since 1970.
        day_first: Whether the training table wrote the day before the month, if that is known.
    """

    name: str
    scaling: Scaling
    unit: str | None = None
    symbol: str | None = None
    reach: float | None = None
    is_date: bool = False
    day_first: bool | None = None
    width = 1

    def to_json(self) -> Json:
        """Returns its entry in `Dataset.encoding`."""
        entry = {"name": self.name, **self.scaling._asdict()}
        entry |= {"unit": self.unit, "symbol": self.symbol, "reach": self.reach}
        entry |= {"date": self.is_date or None, "day_first": self.day_first}
        return {key: value for key, value in entry.items() if value is not None}

    @staticmethod
    def checked(column: Column, values: np.ndarray) -> np.ndarray:
        """Returns the value of each of a column's texts, none of which may be a word."""
        values = _with_booleans(column, values)
        refuse_infinite(column, values)
        words = flag_words(column, values)
        if words.any():
            raise UsageError(
                f"{column.locate(words)}, unlike anything in the training data. Correct or drop "
                "the row."
            )
        return values

    def require_in_reach(self, column: Column, values: np.ndarray, notes: Notes) -> None:
        """Refuses new numbers that cannot be in the training data's unit, and counts odd ones."""
        if not self.reach:
            return
        _, mean, scale, _ = self.scaling
        distances = abs(values - mean) / scale
        # Only numbers that keep well away from zero have a usual size. Others can have a long tail.
        has_usual_size = abs(mean) > 2 * scale
        beyond = np.isfinite(values) & (distances > self.reach)
        far = beyond if has_usual_size else beyond & (distances > _LONG_TAIL * self.reach)
        unusual = distances > _UNUSUAL_SCALES
        cells = column.counts[unusual].sum()
        if cells >= _MANY_CELLS and 2 * cells > column.counts[~np.isnan(values)].sum():
            rescaled = beyond
            if has_usual_size:
                sizes = abs(values / mean)
                rescaled = (sizes > _OTHER_UNIT) | ((sizes > 0) & (sizes < 1 / _OTHER_UNIT))
                rescaled &= unusual
            if 2 * column.counts[rescaled].sum() > cells:
                far = far | rescaled
        else:
            cells = column.counts[beyond].sum()
        text = "Read {} far from the training data's, so check the unit of {where}."
        notes.count("unusual_numbers", text, "number", cells, column.name)
        if far.any():
            raise UsageError(
                f"{column.locate(far)}, but in the training data it is about {mean:.3g} ± "
                f"{scale:.2g}. Convert the column to that unit, or correct the cell. If the row "
                "is a total, delete it."
            )

    def write(self, column: Column, values: np.ndarray, out: np.ndarray, notes: Notes) -> None:
        """Fills `[rows, 1]` inputs, given the value of each of the column's texts."""
        values = self.checked(column, values)
        fill, mean, scale, limit = self.scaling
        missing = np.isnan(values)
        if missing.any() and np.isnan(fill):
            raise UsageError(f"{column.locate(missing)}, and the model needs a number. Fill it in.")
        encoded = (np.nan_to_num(values, nan=fill) - mean) / scale
        if limit:
            encoded = encoded.clip(-limit, limit)
        out[:, 0] = encoded[column.codes]
        text = "Filled {} with the training data's median, in {where}."
        notes.count("filled_cells", text, "missing cell", column.counts[missing].sum(), column.name)


@dataclasses.dataclass(frozen=True)
class Categorical:
    """A column of categories, one-hot encoded. Missing cells are the category "".

    All that are not among the `categories` are pooled, in that they share the inputs of all zeros.
    """

    name: str
    categories: list[str]

    @property
    def width(self) -> int:
        return len(self.categories)

    def to_json(self) -> Json:
        """Returns its entry in `Dataset.encoding`."""
        return {"name": self.name, "categories": self.categories}

    def positions(self, column: Column) -> np.ndarray:
        """Returns each text's input, or -1. A text can be another spelling of one category."""
        positions = positions_in(column.categories, self.categories)
        if (positions >= 0).all():
            return positions
        by_value = collections.defaultdict(list)
        for position, category in enumerate(self.categories):
            by_value[_value(category)].append(position)
        nan_like = [place for place, name in enumerate(self.categories) if name in _NAN_IN_PANDAS]
        for index in np.flatnonzero(positions < 0):
            name = column.categories[index]
            alike = by_value[_value(name)]
            if len(alike) == 1:
                positions[index] = alike[0]
            elif nan_like and name in _NAN_IN_PANDAS:
                positions[index] = nan_like[0]
        return positions

    def write(self, column: Column, out: np.ndarray, notes: Notes) -> None:
        """Sets one input in each row of `[rows, width]` zeros, or none for another category."""
        positions = self.positions(column)
        by_row = positions[column.codes]
        rows = np.flatnonzero(by_row >= 0)
        out[rows, by_row[rows]] = 1

        def count(code: str, text: str, noun: str, flagged: np.ndarray) -> None:
            cells = column.counts[flagged].sum()
            notes.count(code, text + ", in {where}.", noun, cells, column.name)

        empty = np.array([not name for name in column.categories])
        listed = positions >= 0
        respelled = listed & (positions_in(column.categories, self.categories) < 0)
        text = "Read {} as the training data's category for those"
        count("missing_as_category", text, "missing cell", empty & listed)
        text = "Read {} as no category, since the model has none for those"
        count("missing_as_no_category", text, "missing cell", empty & ~listed)
        text = "Read {} as the training data's category with nearly that spelling"
        count("respelled_categories", text, "cell", respelled & ~empty)
        text = "Read {} with an unseen category as no category"
        count("unseen_categories", text, "cell", ~listed & ~empty)


Feature = Numeric | Categorical


def feature_from(entry: Json) -> Feature:
    """Reads an entry of `Dataset.encoding`, or raises a `ValueError`."""
    name = entry.get("name")
    if isinstance(name, str) and "categories" in entry:
        categories = entry["categories"]
        if isinstance(categories, list) and all(isinstance(each, str) for each in categories):
            return Categorical(name, categories)
    elif isinstance(name, str):
        numbers = [entry.get(key) for key in ("fill", "mean", "scale")]
        if all(isinstance(number, int | float) for number in numbers) and entry["scale"]:
            scaling = Scaling(entry["fill"], entry["mean"], entry["scale"], entry.get("limit"))
            return Numeric(
                name,
                scaling,
                unit=entry.get("unit"),
                symbol=entry.get("symbol"),
                reach=entry.get("reach"),
                is_date=bool(entry.get("date")),
                day_first=entry.get("day_first"),
            )
    raise ValueError(f"the column {name!r} is incomplete")


class Fitting(NamedTuple):
    """How a table's features are fitted.

    Attributes:
        people: A number for each row's person.
        mark: The decimal mark that the table's columns agree on.
        is_strict: Whether a column that cannot be encoded is refused, and not just left out.
        categorical: The indices of the columns in `data.categorical`.
        infer_types: As `data.infer_types`.
    """

    statistics: Statistics
    people: People
    standardize: bool
    mark: str | None
    delimiter: str | None
    is_strict: bool = True
    categorical: Collection[int] = ()
    infer_types: bool = True


class Fitted(NamedTuple):
    """A column of the training table, with its feature, or else with why it was left out.

    Attributes:
        values: For numbers, the value of each of the column's texts.
    """

    column: Column
    feature: Feature | None = None
    values: np.ndarray = np.empty(0)
    reason: str = ""

    @property
    def is_identifier(self) -> bool:
        """Whether it only numbers or names the rows."""
        return self.reason == _IDENTIFIERS


def fit_column(column: Column, fitting: Fitting) -> Fitted:
    """Chooses how to encode a column."""
    try:
        return _fit_column(column, fitting)
    except UsageError:
        if fitting.is_strict:
            raise
        return Fitted(column, reason="only the estimator can read it")


def _fit_column(column: Column, fitting: Fitting) -> Fitted:
    if column.index in fitting.categorical:
        return _fit_categories(column, fitting)
    if _is_identifier(column):
        return Fitted(column, reason=_IDENTIFIERS)
    measured = column
    if fitting.infer_types:
        dates = read_dates(column)
        if dates:
            return _fit_dates(column, dates, fitting)
        if holds_codes(column):
            return _fit_categories(column, fitting)
        measured = as_measurements(column)
    values, unit = read_quantities(measured, fitting.mark, fitting.delimiter)
    if not unit and _is_counter(column, values):
        return Fitted(column, reason=_IDENTIFIERS)
    words = flag_words(column, values)
    if any(text.lower() not in _BOOLEANS for text in itertools.compress(column.texts, words)):
        _refuse_stray_words(column, values, words)
        return _fit_categories(column, fitting)
    values = _with_booleans(column, values)
    if np.isnan(values).all():
        return Fitted(column, reason="no values")
    refuse_infinite(column, values)
    scaling = fitting.statistics.scaling(values[column.codes], fitting.people, fitting.standardize)
    if scaling is None:
        return Fitted(column, reason=fitting.statistics.too_rare)
    if fitting.infer_types and not scaling.limit:
        refuse_extremes(column, values)
    symbol = symbol_in("".join(column.texts)) or None
    # A percent sign is on all of a column's numbers or on none.
    if fitting.statistics.hides_spelling and symbol != "%":
        symbol = ANY_SYMBOL
    reach = fitting.statistics.reach(scaling, len(column.codes)) if fitting.standardize else None
    return Fitted(column, Numeric(column.name, scaling, unit, symbol, reach), values)


def _fit_dates(column: Column, dates: Dates, fitting: Fitting) -> Fitted:
    # No user can scale dates beforehand, so they are standardized whatever the numbers are.
    scaling = fitting.statistics.scaling(dates.days[column.codes], fitting.people, standardize=True)
    if scaling is None:
        return Fitted(column, reason=fitting.statistics.too_rare)
    if not scaling.limit:
        refuse_extremes(column, dates.days)
        scaling = scaling._replace(limit=_DATE_LIMIT)
    day_first = None if fitting.statistics.hides_spelling else dates.day_first
    feature = Numeric(column.name, scaling, is_date=True, day_first=day_first)
    return Fitted(column, feature, dates.days)


def _is_identifier(column: Column) -> bool:
    """Whether a column is named as an identifier is."""
    is_pandas_index = column.index == 0 and not column.name
    if is_pandas_index or _ID_NAME.fullmatch(column.name):
        return True
    if not _MAYBE_ID_NAME.fullmatch(column.name):
        return False
    return len(column.texts) == len(column.codes) and not any("." in t for t in column.texts)


def _is_counter(column: Column, values: np.ndarray) -> bool:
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


def _fit_categories(column: Column, fitting: Fitting) -> Fitted:
    present = np.array([bool(name) for name in column.categories])
    is_as_written = column.index in fitting.categorical
    if not is_as_written and nearly_unique(int(present.sum()), int(column.counts[present].sum())):
        return Fitted(column, reason="free text or identifiers")
    categories = fitting.statistics.categories(*_distinct(column), fitting.people)
    if not any(categories):
        return Fitted(column, reason=fitting.statistics.too_rare)
    # These share the first one's input. Merged any earlier, one cell could rename a category.
    merged = [name for name in categories if name in _NAN_IN_PANDAS][1:]
    alike = look_alikes(categories) if fitting.infer_types and not is_as_written else []
    if not case_may_matter(alike):
        merged += [name for spellings in alike for name in spellings[1:]]
    kept = [name for name in categories if name not in merged]
    return Fitted(column, Categorical(column.name, kept))


def rare_values(column: Column, people: People, min_people: int) -> frozenset[str]:
    """Returns the column's texts that fewer than so many people hold."""
    names, codes = _distinct(column)
    is_rare = holders(codes, people, len(names)) < min_people
    return frozenset(itertools.compress(names, is_rare)) - {""}


def _with_booleans(column: Column, values: np.ndarray) -> np.ndarray:
    """Returns the values, with 1 for true and 0 for false."""
    values = values.copy()
    others = np.flatnonzero(np.isnan(values))
    values[others] = [_BOOLEANS.get(column.texts[index].lower(), np.nan) for index in others]
    return values


def _distinct(column: Column) -> tuple[list[str], np.ndarray]:
    """Sorts a column's categories, and returns each row's index among them too."""
    ordered = alphabetical(set(column.categories))
    return ordered, positions_in(column.categories, ordered)[column.codes]


def _value(name: str) -> float | str:
    """What is left of a category when it is typed or saved anew: 2 may be 2.0, and TRUE True."""
    try:
        return _loosely(name) if "_" in name else float(name)
    except ValueError:
        return _loosely(name)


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
            "to mark it missing. If the numbers are categories, list the column in "
            "data.categorical."
        )


def nearly_unique(distinct: int, count: int) -> bool:
    """Whether some cells hold too many different values to be categories."""
    # In a handful of rows, real categories have had no chance to repeat.
    return distinct > max(50, count / 2) or distinct >= max(10, 0.9 * count)


def _loosely(name: str) -> str:
    """Returns a name without its case, its letters' width and any final period."""
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".")


def look_alikes(names: Iterable[str]) -> list[list[str]]:
    """Returns the groups of names that differ only in case, width or a final period."""
    groups = collections.defaultdict(list)
    for name in names:
        groups[_loosely(name)].append(name)
    return [spellings for key, spellings in groups.items() if key and spellings[1:]]


def case_may_matter(groups: list[list[str]]) -> list[str]:
    """Returns the first group of look-alikes that are symbols such as `Aa` and `aa`, if any."""
    for spellings in groups:
        key = _loosely(spellings[0])
        is_short = len(key) <= 2 and key not in _SHORT_WORDS
        if is_short or re.search("[a-z][A-Z]", " ".join(spellings)):
            return spellings
    return []


def alphabetical(names: set[str]) -> list[str]:
    """Sorts names as a dictionary does, with case only breaking ties."""
    return sorted(names, key=lambda name: (name.casefold(), name))


def positions_in(names: list[str], ordered: list[str]) -> np.ndarray:
    """Returns each name's index in `ordered`, or -1 if it is not there."""
    position = {name: index for index, name in enumerate(ordered)}
    return np.array([position.get(name, -1) for name in names], np.int32)
