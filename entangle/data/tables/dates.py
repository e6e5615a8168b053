"""Reads dates as days since 1970: 2024-01-03, 3/1/2024, 3 Jan 2024 or 20240103, with any time."""

import functools
import re
import unicodedata
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from entangle.data.tables.cells import Column
from entangle.data.tables.numbers import flag_words
from entangle.errors import UsageError

_MONTH = (
    "jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    "|oct(ober)?|(nov|dec)(ember)?"
)
_ORDINAL = r"\d\d?(st|nd|rd|th)?"
_YEAR = r"(\d{4}|\d\d)"
_GAP = "[-/., ]{0,2}"
#: Amounts and seasons look like this too, so these are dates only if a whole column is.
_DOUBTFUL = re.compile(r"(19|20)\d{6}(\.0)?|(19|20)\d\d[-/]\d\d")
#: pandas would find a date in nearly any numbers, so only these shapes are shown to it.
_DAYS = (
    r"\d{4}[-/.年] ?\d\d?[-/.月] ?\d\d?[.日]?",
    rf"\d\d?[-/]\d\d?[-/]{_YEAR}|\d\d?\. ?\d\d?\. ?\d{{4}}|\d\d\.\d\d\.\d\d|\d\d?/\d{{4}}",
    rf"{_ORDINAL}{_GAP}({_MONTH}){_GAP}{_YEAR}|\d{{4}}{_GAP}({_MONTH}){_GAP}\d\d?",
    rf"({_MONTH}){_GAP}({_ORDINAL}[-/, ]{{1,2}}{_YEAR}|\d{{4}})",
    _DOUBTFUL.pattern,
)
_TIME = r"\d\d?:\d\d(:\d\d(\.\d+)?)?( ?[ap]m)?( ?[+-]\d\d(:?\d\d)?)?"
_DATE = re.compile(
    rf"((mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?(?P<day>{'|'.join(_DAYS)})"
    rf"((t|:|,? (at )?)(?P<time>{_TIME}) ?[a-z]{{0,4}})?"
)
_PARTS = re.compile(r"\d+|(?<![a-z])[a-z]{3}")
_EITHER_WAY = (
    *("%Y %m %d", "%d %b %Y", "%b %d %Y", "%Y %b %d", "%d %b %y", "%b %d %y"),
    *("%Y %m", "%m %Y", "%b %Y", "%Y%m%d"),
)
#: A year of two digits is read as one up to 2068, and in this range is as likely a past one.
_UNCLEAR_CENTURY = re.compile(r"\w{1,3} \w{1,3} ([45]\d|6[0-8])")
_SAMPLE = 20
_AS_ISO = "Write the dates with the year first, as in 2024-12-31."


class _Readings(NamedTuple):
    """The value of each of a column's texts if the day comes first, and if the month does."""

    day_first: np.ndarray
    month_first: np.ndarray
    lacks_century: np.ndarray

    @property
    def either(self) -> np.ndarray:
        return np.fmin(self.day_first, self.month_first)

    @property
    def shown(self) -> bool | None:
        """Whether the day comes first, by the first date that is valid in only one order."""
        telling = np.isnan(self.day_first) != np.isnan(self.month_first)
        return bool(np.isnan(self.month_first[telling][0])) if telling.any() else None

    def in_order(self, column: Column, order: Callable[[], bool | None]) -> np.ndarray:
        """`order` is asked only if it matters whether the day comes first."""
        strays = flag_words(column, self.either)
        if strays.any():
            raise UsageError(
                f"{column.locate(strays)}, which is no date, in a column of dates. Write it as in "
                "2024-12-31, or leave it empty to mark it missing. In a spreadsheet, format the "
                "column as dates."
            )
        if self.lacks_century.any():
            raise UsageError(
                f"{column.locate(self.lacks_century)}, which could be in either century. {_AS_ISO}"
            )
        if np.array_equal(self.day_first, self.month_first, equal_nan=True):
            return self.day_first
        is_day_first = order()
        if is_day_first is None:
            ambiguous = abs(self.day_first - self.month_first) > 0
            raise UsageError(
                f"{column.locate(ambiguous)}, and none of its dates shows whether the day or the "
                f"month comes first. {_AS_ISO}"
            )
        days = self.day_first if is_day_first else self.month_first
        others = flag_words(column, days)
        if others.any():
            first = "day" if is_day_first else "month"
            raise UsageError(
                f"{column.locate(others)}, but its other dates have the {first} first. {_AS_ISO}"
            )
        return days


class Dates(NamedTuple):
    """The days since 1970 of each of a column's texts, and whether it showed the day first."""

    days: np.ndarray
    day_first: bool | None


def looks_like_date(text: str) -> bool:
    """Whether a cell has the shape of a date."""
    return _match(text) is not None


def read_dates(column: Column) -> Dates | None:
    """Reads a column of the training table, if most of its filled cells are dates."""
    if not any(map(looks_like_date, column.texts[:_SAMPLE])):
        return None
    readings = _read(column)
    is_date = ~np.isnan(readings.either)
    strays = column.counts[flag_words(column, readings.either)].sum()
    is_certain = is_date & [not _DOUBTFUL.fullmatch(text) for text in column.texts]
    if not is_date.any() or (strays and strays >= column.counts[is_certain].sum()):
        return None
    return Dates(readings.in_order(column, lambda: readings.shown), readings.shown)


class FurtherDates:
    """Reads the dates in further rows, in the order that their source shows, or else as trained."""

    def __init__(self, pieces_of: Callable[[int], Iterator[Column]]):
        """`pieces_of` reads the source's column at an index anew."""
        self._pieces_of = pieces_of
        self._order = functools.cache(self._find_order)

    def read(self, column: Column, day_first: bool | None) -> np.ndarray:
        """Returns the days since 1970 of each of the column's texts, or NaN for a missing one."""
        return _read(column).in_order(column, lambda: self._order(column.index, day_first))

    def _find_order(self, index: int, trained: bool | None) -> bool | None:
        orders = (_read(piece).shown for piece in self._pieces_of(index))
        return next((order for order in orders if order is not None), trained)


def _match(text: str) -> re.Match[str] | None:
    return _DATE.fullmatch(" ".join(unicodedata.normalize("NFKC", text).lower().split()))


def _read(column: Column) -> _Readings:
    import pandas as pd  # It is slow to import, and most tables have no dates.

    def parsed(texts: list[str], *formats: str) -> np.ndarray:
        codes, distinct = pd.factorize(np.array(texts, object))
        days = np.full(len(distinct), np.nan)
        for each in formats:
            left = np.isnan(days) & (distinct != "")
            if left.any():
                moments = pd.to_datetime(distinct[left], format=each, errors="coerce", utc=True)
                since = moments.tz_localize(None).to_numpy("datetime64[s]") - np.datetime64("1970")
                days[left] = since / np.timedelta64(1, "D")
        return days[codes]

    matches = list(map(_match, column.texts))
    # Each day and each time is parsed only once, without its punctuation and its month's ending.
    written = (match["day"].removesuffix(".0") if match else "" for match in matches)
    days = [" ".join(_PARTS.findall(day)) for day in written]
    times = [f"1970-01-01 {(match and match['time']) or '00:00'}" for match in matches]
    time_of_day = parsed(times, "mixed")
    return _Readings(
        parsed(days, *_EITHER_WAY, "%d %m %Y", "%d %m %y") + time_of_day,
        parsed(days, *_EITHER_WAY, "%m %d %Y", "%m %d %y") + time_of_day,
        np.array([bool(_UNCLEAR_CENTURY.fullmatch(day)) for day in days], bool),
    )
