"""Reads numbers that carry a unit, such as 76.9 kg, and never puts two units on one scale."""

import collections
import dataclasses
import re
from typing import NamedTuple

import numpy as np

from entangle.data.tables.cells import Column
from entangle.data.tables.columns import flag_words
from entangle.data.tables.numbers import SYMBOL, is_number, read_numbers
from entangle.errors import UsageError

_CURRENCIES = "USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|PLN|BRL"
_NUMBER = r"[-+−]?[.,]?\d(?:[\d.,' \u00a0\u202f]*\d)?"
_QUANTITY = re.compile(
    rf"(?P<number>{_NUMBER})(?P<gap>\s*)(?P<unit>(?:[^\W\d_]|°)[\w°/^·]{{0,15}})\.?"
)
_PRICE = re.compile(rf"(?P<unit>{_CURRENCIES})(?P<gap>\s*)(?P<number>{_NUMBER})")
#: Single letters are mostly codes, as in seat 3A, so only a few count, and only in lower case.
_KNOWN = re.compile(
    r"(?P<unit>[gmlsh]|(?i:[kmµμun]g|mcg|lb|oz|[kcmµμn]m|in|inch|ft|mi|mile|[mdcµμu]l|cc|gal"
    r"|ms|sec|second|min|minute|hr|hour|day|wk|week|mo|month|yr|year|gram|kilo|pound|meter|metre"
    r"|°[cf]?|mmhg|bpm|[kh]?pa|bar|psi|k?cal|kj|[km]wh?|hp|[kmg]?hz|[kmgt]i?b|mph|kph|mpg|rpm"
    rf"|[mµμun]?mol|iu|ppm|k?m[23²³]|sqft|{_CURRENCIES}|\w+/[\w^]+))(?i:e?s)?"
)
#: A column with no more values than this, each repeated, works as categories whatever they say.
_FEW_LEVELS = 12


class Quantities(NamedTuple):
    """The value of each of a column's texts, NaN where it has none, and their unit, if any."""

    values: np.ndarray
    unit: str | None


def read_quantities(
    column: Column, table_mark: str | None, delimiter: str | None, expected: str | None = None
) -> Quantities:
    """Like `read_numbers`, but takes off a unit that the column's numbers share.

    Args:
        column: The column.
        table_mark: The decimal mark that the other columns agree on.
        delimiter: The file's delimiter, if it has one.
        expected: The column's unit in the training table, if it had one.
    """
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

    unit = expected or cells.most_common(1)[0][0]
    others = ~np.isnan(values) & (values != 0)  # Zero is zero in nearly any unit.
    others[[index for index, (_, its) in split.items() if its != unit]] = True
    is_few = len(column.texts) <= min(_FEW_LEVELS, len(column.codes) / 2)
    if _KNOWN.fullmatch(unit):
        are_words = is_few and (strays or others.any())  # Such as "6 months" and "1 year".
    else:
        are_words = len(split) <= _FEW_LEVELS or others.any()  # Such as "4 door", or addresses.
    if are_words and not expected:
        return Quantities(values, None)
    if others.any():
        whose = "the training data has it" if expected else "its other numbers are"
        raise UsageError(
            f"{column.locate(others)}, but {whose} in {unit}. Convert the column to one unit."
        )
    texts = [split[index][0] if index in split else t for index, t in enumerate(column.texts)]
    bare = dataclasses.replace(column, texts=texts)
    return Quantities(read_numbers(bare, table_mark, delimiter), unit)


def without_unit(column: Column, unit: str | None) -> Column:
    """Takes the training data's unit off each cell that has it, and refuses any other unit."""
    if not unit:
        return column
    split = [_split(text) or (text, unit) for text in column.texts]
    if (others := np.array([its != unit for _, its in split])).any():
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


def _refuse_mixed_symbols(column: Column, values: np.ndarray) -> None:
    """Raises if a column of numbers mixes currencies, or percentages with plain numbers."""
    if not SYMBOL.search("".join(column.texts)):
        return
    numbers = ~np.isnan(values) & (values != 0)
    if column.counts[flag_words(column, values)].sum() > column.counts[~np.isnan(values)].sum():
        return  # These are words, some of which happen to be amounts.
    symbols = np.array([found[0] if (found := SYMBOL.search(t)) else "" for t in column.texts])
    if not (used := symbols[numbers & (symbols != "")]).size:
        return
    # Accountants put the currency on a column's first amount only.
    others = numbers & (symbols != used[0]) & ((symbols != "") | (used[0] == "%"))
    if others.any():
        raise UsageError(
            f"{column.locate(others)}, but other numbers in it are in {used[0]}. "
            "Convert the column to one unit."
        )
