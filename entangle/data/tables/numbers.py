"""Reads numbers as people write them: 1234.5, 1,234.5, 1.234,5, 1 234,5, $12, 7% or (3).

A number may carry a unit, as in 76.9 kg. Two units are never put on one scale.
"""

import collections
import contextlib
import dataclasses
import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from entangle.data import extremes
from entangle.data.dataset import Layout
from entangle.data.tables.cells import MISSING, Column, Table
from entangle.errors import UsageError

# Among words these can be real categories, so they mean "missing" only among numbers.
NO_NUMBER = MISSING | {"none", "-", "--", "–", "—", "."}
#: The delimiters of the regions whose commas are decimal marks.
_DECIMAL_COMMA_DELIMITERS = (";", "\t", "|")
_SYMBOL = re.compile("[$€£¥%]")
#: The `symbol` of a column for which none is recorded.
ANY_SYMBOL = "any"

_SPELLING = str.maketrans("−’\u00a0\u202f．－", "-'  .-", "$€£¥%")
_ACCOUNTING_NEGATIVE = re.compile(r"\((.+)\)|(.+)-")
_THREE_DIGITS = re.compile(r"[.,．]\d{3}(?!\d)")
_GROUPING = {".": ", '", ",": ". '"}
_TO_PYTHON = {mark: str.maketrans(mark, ".", grouping) for mark, grouping in _GROUPING.items()}
_NUMBER = {
    mark: re.compile(
        rf"[+-]? ?(([1-9]\d{{0,2}}([{grouping}]\d{{3}})+|\d+)([{mark}]\d*)?|[{mark}]\d+)"
        r"(e[+-]?\d+)?|[+-]?inf(inity)?",
        re.IGNORECASE,
    )
    for mark, grouping in _GROUPING.items()
}


def as_number(text: str) -> float | None:
    """Returns a cell's value with a point as its decimal mark, or else with a comma, if any."""
    values = (_parse(text, mark) for mark in ".,")
    return next((value for value in values if not math.isnan(value)), None)


def is_number(text: str) -> bool:
    """Whether a cell is a number, with either a point or a comma as its decimal mark."""
    return as_number(text) is not None


def is_word(text: str) -> bool:
    """Whether a cell is neither a number nor a missing value."""
    return text.lower() not in NO_NUMBER and not is_number(text)


def flag_words(column: Column, values: np.ndarray) -> np.ndarray:
    """Flags the texts that are neither numbers nor missing."""
    words = np.isnan(values)
    words[words] = [column.texts[i].lower() not in NO_NUMBER for i in np.flatnonzero(words)]
    return words


def refuse_infinite(column: Column, values: np.ndarray) -> None:
    """Raises a `UsageError` if a value does not fit in a float32."""
    infinite = np.abs(values) > np.finfo(np.float32).max
    if infinite.any():
        raise UsageError(
            f"{column.locate(infinite)}, which is infinite or too large for float32. "
            "Replace it with a finite number, or leave the cell empty to mark it missing."
        )


def refuse_extremes(column: Column, values: np.ndarray) -> None:
    """Raises a `UsageError` if a few values dwarf the others."""
    rows = extremes.flag_extremes(values[column.codes])
    if rows.any():
        flagged = np.isin(np.arange(len(values)), column.codes[rows])
        raise UsageError(f"{column.locate(flagged)}, {extremes.REMEDY}")


def decimal_mark(texts: Iterable[str]) -> str | None:
    """Returns "." or ",", from the first number that is valid with only one as decimal mark."""
    for text in texts:
        if "." in text or "," in text:
            marks = [mark for mark in ".," if not math.isnan(_parse(text, mark))]
            if len(marks) == 1:
                return marks[0]
    return None


def shared_decimal_mark(table: Table) -> str | None:
    """Returns the decimal mark of the columns whose first rows show one, if they all agree."""
    marks = {decimal_mark(cells[:100].to_pylist()) for cells in table.cells} - {None}
    return marks.pop() if len(marks) == 1 and table.delimiter else None


def read_numbers(column: Column, table_mark: str | None, delimiter: str | None) -> np.ndarray:
    """Returns the value of each of the column's texts, NaN where it is not a number.

    Whether 1,234 is about one or about a thousand is settled by the other numbers in the column,
    then by `table_mark`, the decimal mark that the other columns agree on.
    """
    mark = decimal_mark(column.texts) or table_mark
    if mark:
        return _parse_all(column.texts, mark)
    doubtful = {",", "."} if _may_group_with_points(column, delimiter) else {","}
    ambiguous = np.array([bool(doubtful & set(text)) and is_number(text) for text in column.texts])
    if ambiguous.any():
        raise UsageError(
            f"{column.locate(ambiguous)}, which could have decimals or a thousands separator. "
            "Save the file without thousands separators, or give that number one more decimal."
        )
    return _parse_all(column.texts, ".")


def _may_group_with_points(column: Column, delimiter: str | None) -> bool:
    if delimiter in _DECIMAL_COMMA_DELIMITERS:
        return True
    # A program that pads 7.73 to 7.730 would not write 850 without decimals.
    is_padded = any("." in text and text.endswith("0") for text in column.texts)
    return is_padded and any(text.isdecimal() and text != "0" for text in column.texts)


def _parse_all(texts: list[str], mark: str) -> np.ndarray:
    """Returns each text's value with this decimal mark, or NaN."""
    # Plain numbers take a fast path. Python would also accept the code 1_2 as twelve.
    if mark == "." and not any("_" in text for text in texts):
        with contextlib.suppress(ValueError):
            return np.array([float(text or "nan") for text in texts])
    return np.array([_parse(text, mark) for text in texts])


def _parse(text: str, mark: str) -> float:
    text = text.translate(_SPELLING).strip()
    negative = _ACCOUNTING_NEGATIVE.fullmatch(text)
    if negative:
        text = f"-{negative[1] or negative[2]}"
    return float(text.translate(_TO_PYTHON[mark])) if _NUMBER[mark].fullmatch(text) else math.nan


_CURRENCIES = "USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|PLN|BRL"
_AMOUNT = r"[-+−]?[.,]?\d(?:[\d.,' \u00a0\u202f]*\d)?"
_QUANTITY = re.compile(
    rf"(?P<number>{_AMOUNT})(?P<gap>\s*)(?P<unit>(?:[^\W\d_]|°)[\w°/^·]{{0,15}})\.?"
)
_PRICE = re.compile(rf"(?P<unit>{_CURRENCIES})(?P<gap>\s*)(?P<number>{_AMOUNT})")
#: Single letters are mostly codes, as in seat 3A, so only a few count, and only in lower case.
_KNOWN = re.compile(
    r"(?P<unit>[gmlsh]|(?i:[kmµμun]g|mcg|lb|oz|[kcmµμn]m|in|inch|ft|mi|mile|[mdcµμu]l|cc|gal"
    r"|ms|sec|second|min|minute|hr|hour|day|wk|week|mo|month|yr|year|gram|kilo|pound|meter|metre"
    r"|°[cf]?|mmhg|bpm|[kh]?pa|bar|psi|k?cal|kj|[km]wh?|hp|[kmg]?hz|[kmgt]i?b|mph|kph|mpg|rpm"
    rf"|[mµμun]?mol|iu|ppm|k?m[23²³]|sqft|{_CURRENCIES}|\w+/[\w^]+))(?i:e?s)?"
)
#: A column with no more values than this, each repeated, works as categories whatever they say.
_FEW_LEVELS = 12
_LIMIT = re.compile(r"(?:[<>]=?|[≤≥])\s*(.*\d.*)|(.*\d)\+")


class Quantities(NamedTuple):
    """The value of each of a column's texts, NaN where it has none, and their unit, if any."""

    values: np.ndarray
    unit: str | None


def read_quantities(column: Column, table_mark: str | None, delimiter: str | None) -> Quantities:
    """Like `read_numbers`, but takes off a unit that the column's numbers share."""
    values = read_numbers(column, table_mark, delimiter)
    _refuse_mixed_symbols(column, values)
    words: list[int] = np.flatnonzero(flag_words(column, values)).tolist()
    split = {index: parts for index in words if (parts := _split(column.texts[index]))}
    cells: collections.Counter[str] = collections.Counter()
    for index, (_, unit) in split.items():
        cells[unit] += column.counts[index]
    strays = column.counts[words].sum() - cells.total()
    if cells.total() <= strays:
        return Quantities(values, None)

    unit = cells.most_common(1)[0][0]
    others = ~np.isnan(values) & (values != 0)  # Zero is zero in nearly any unit.
    others[[index for index, (_, its) in split.items() if its != unit]] = True
    is_few = len(column.texts) <= min(_FEW_LEVELS, len(column.codes) / 2)
    if _KNOWN.fullmatch(unit):
        are_words = is_few and (strays or others.any())  # Such as "6 months" and "1 year".
    else:
        are_words = len(split) <= _FEW_LEVELS or others.any()  # Such as "4 door", or addresses.
    if are_words:
        return Quantities(values, None)
    if others.any():
        raise UsageError(
            f"{column.locate(others)}, but its other numbers are in {unit}. Convert the column to "
            "one unit."
        )
    texts = [split[index][0] if index in split else t for index, t in enumerate(column.texts)]
    bare = dataclasses.replace(column, texts=texts)
    return Quantities(read_numbers(bare, table_mark, delimiter), unit)


def without_limits(column: Column) -> Column:
    """Reads cells such as <60 or 90+ as their limit. It returns a column with none as it is."""
    if not re.search("[<>≤≥+]", "".join(column.texts)):
        return column
    matches = zip(map(_LIMIT.fullmatch, column.texts), column.texts, strict=True)
    texts = [match[1] or match[2] if match else text for match, text in matches]
    return column if texts == column.texts else dataclasses.replace(column, texts=texts)


def as_measurements(column: Column) -> Column:
    """Like `without_limits`, but a few levels such as 0, 1, 2 and 3+ stay as they are."""
    return without_limits(column) if len(column.texts) > _FEW_LEVELS else column


def without_unit(column: Column, unit: str | None) -> Column:
    """Takes the training data's unit off each cell that has it, and refuses any other unit."""
    if not unit:
        return column
    split = [_split(text) or (text, unit) for text in column.texts]
    others = np.array([its != unit for _, its in split])
    if others.any():
        raise UsageError(
            f"{column.locate(others)}, but the training data has it in {unit}. Convert it."
        )
    return dataclasses.replace(column, texts=[number for number, _ in split])


def _split(text: str) -> tuple[str, str] | None:
    """Returns a cell's number, and its unit in one spelling."""
    match = _QUANTITY.fullmatch(text) or _PRICE.fullmatch(text)
    if not match or not is_number(match["number"]):
        return None
    known = _KNOWN.fullmatch(match["unit"])
    if not known:
        return (match["number"], match["unit"]) if match["gap"] else None
    unit = known["unit"]
    # Case tells a milliwatt from a megawatt, and otherwise only who typed it.
    return match["number"], unit if unit.startswith(("MW", "MHz")) else unit.lower()


def symbol_in(text: str) -> str:
    """Returns the first currency or percent sign, or nothing."""
    match = _SYMBOL.search(text)
    return match[0] if match else ""


def _refuse_mixed_symbols(column: Column, values: np.ndarray) -> None:
    """Raises if a column of numbers mixes currencies, or percentages with plain numbers."""
    if not symbol_in("".join(column.texts)):
        return
    numbers = ~np.isnan(values) & (values != 0)
    if column.counts[flag_words(column, values)].sum() > column.counts[~np.isnan(values)].sum():
        return  # These are words, some of which happen to be amounts.
    symbols = np.array([symbol_in(text) for text in column.texts])
    used = symbols[numbers & (symbols != "")]
    if not used.size:
        return
    # Accountants put the currency on a column's first amount only.
    others = numbers & (symbols != used[0]) & ((symbols != "") | (used[0] == "%"))
    if others.any():
        raise UsageError(
            f"{column.locate(others)}, but other numbers in it are in {used[0]}. "
            "Convert the column to one unit."
        )


class FurtherNumbers:
    """Reads the numbers in further rows, each alike whatever other rows come with it.

    Most numbers can be read in only one way. One such as 1,234 takes the training table's decimal
    mark if both tables have the same delimiter, and else the mark that the whole source shows.
    """

    def __init__(self, layout: Layout, delimiter: str | None, ahead: Iterator[list[Column]]):
        """`ahead` reads the source's numeric columns anew, and only as far as it is needed."""
        self._trained_mark = layout.decimal_mark if delimiter == layout.delimiter else None
        self._delimiter = delimiter
        self._ahead = ahead
        self._marks: dict[int, str] = {}

    def read(self, column: Column, unit: str | None, symbol: str | None) -> np.ndarray:
        """Returns the value of each of the column's texts, or NaN where it is not a number."""
        bare = without_unit(without_limits(column), unit)
        texts = np.array(bare.texts, object)
        with_points = _parse_all(bare.texts, ".")
        tried = np.isnan(with_points) | [bool(_THREE_DIGITS.search(text)) for text in texts]
        with_commas = np.full(len(texts), np.nan)
        with_commas[tried] = _parse_all(texts[tried].tolist(), ",")
        values = np.where(np.isnan(with_points), with_commas, with_points)
        ambiguous = ~np.isnan(with_commas) & (values != with_commas)
        has_comma = np.array(["," in text for text in texts])
        for separator, cells in ((",", ambiguous & has_comma), (".", ambiguous & ~has_comma)):
            if cells.any() and self._mark(column, cells, separator) == ",":
                values[cells] = with_commas[cells]
        _refuse_other_symbols(column, values, symbol)
        return values

    def _mark(self, column: Column, cells: np.ndarray, separator: str) -> str:
        presumed = self._trained_mark
        if separator == "." and self._delimiter not in _DECIMAL_COMMA_DELIMITERS:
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
        while index not in self._marks:
            columns = next(self._ahead, None)
            if columns is None:
                break
            for column in columns:
                mark = self._marks.get(column.index) or decimal_mark(column.texts)
                if mark:
                    self._marks[column.index] = mark
        others = set(self._marks.values())
        return self._marks.get(index, others.pop() if len(others) == 1 else None)


def _refuse_other_symbols(column: Column, values: np.ndarray, trained: str | None) -> None:
    """Refuses another currency, and percentages in only one of the two tables."""
    if trained == ANY_SYMBOL or not (trained or symbol_in("".join(column.texts))):
        return
    symbols = np.array([symbol_in(text) for text in column.texts])
    others = (symbols == "%") != (trained == "%")
    if trained:
        others |= (symbols != "") & (symbols != trained)
    others &= ~np.isnan(values) & (values != 0)
    if others.any():
        unit = f"in {trained}" if trained else "as plain numbers"
        raise UsageError(
            f"{column.locate(others)}, but the training data has it {unit}. Convert it."
        )
