"""Reads numbers as people write them: 1234.5, 1,234.5, 1.234,5, 1 234,5, $12, 7% or (3)."""

import contextlib
import math
import re
from collections.abc import Iterable

import numpy as np

from entangle.data.tables.cells import MISSING, Column
from entangle.errors import UsageError

# Among words these can be real categories, so they mean "missing" only among numbers.
NO_NUMBER = MISSING | {"none", "-", "--", "–", "—", "."}
#: The delimiters of the regions whose commas are decimal marks.
DECIMAL_COMMA_DELIMITERS = (";", "\t", "|")
SYMBOL = re.compile("[$€£¥%]")
#: The `symbol` of a column for which none is recorded.
ANY_SYMBOL = "any"

_SPELLING = str.maketrans("−’\u00a0\u202f．－", "-'  .-", "$€£¥%")
_ACCOUNTING_NEGATIVE = re.compile(r"\((.+)\)|(.+)-")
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


def is_number(text: str) -> bool:
    """Whether a cell is a number, with either a point or a comma as its decimal mark."""
    return not (math.isnan(_parse(text, ".")) and math.isnan(_parse(text, ",")))


def is_word(text: str) -> bool:
    """Whether a cell is neither a number nor a missing value."""
    return text.lower() not in NO_NUMBER and not is_number(text)


def decimal_mark(texts: Iterable[str]) -> str | None:
    """Returns "." or ",", from the first number that is valid with only one as decimal mark."""
    for text in texts:
        if "." in text or "," in text:
            marks = [mark for mark in ".," if not math.isnan(_parse(text, mark))]
            if len(marks) == 1:
                return marks[0]
    return None


def read_numbers(column: Column, table_mark: str | None, delimiter: str | None) -> np.ndarray:
    """Returns the value of each of the column's texts, NaN where it is not a number.

    Whether 1,234 is about one or about a thousand is settled by the other numbers in the column,
    then by `table_mark`, the decimal mark that the other columns agree on.
    """
    if mark := decimal_mark(column.texts) or table_mark:
        return parse_all(column.texts, mark)
    doubtful = {",", "."} if _may_group_with_points(column, delimiter) else {","}
    ambiguous = np.array([bool(doubtful & set(text)) and is_number(text) for text in column.texts])
    if ambiguous.any():
        raise UsageError(
            f"{column.locate(ambiguous)}, which could have decimals or a thousands separator. "
            "Save the file without thousands separators, or give that number one more decimal."
        )
    return parse_all(column.texts, ".")


def _may_group_with_points(column: Column, delimiter: str | None) -> bool:
    if delimiter in DECIMAL_COMMA_DELIMITERS:
        return True
    # A program that pads 7.73 to 7.730 would not write 850 without decimals.
    is_padded = any("." in text and text.endswith("0") for text in column.texts)
    return is_padded and any(text.isdecimal() and text != "0" for text in column.texts)


def parse_all(texts: list[str], mark: str) -> np.ndarray:
    """Returns each text's value with this decimal mark, or NaN."""
    # Plain numbers take a fast path. Python would also accept the code 1_2 as twelve.
    if mark == "." and not any("_" in text for text in texts):
        with contextlib.suppress(ValueError):
            return np.array([float(text or "nan") for text in texts])
    return np.array([_parse(text, mark) for text in texts])


def _parse(text: str, mark: str) -> float:
    text = text.translate(_SPELLING).strip()
    if negative := _ACCOUNTING_NEGATIVE.fullmatch(text):
        text = f"-{negative[1] or negative[2]}"
    return float(text.translate(_TO_PYTHON[mark])) if _NUMBER[mark].fullmatch(text) else math.nan
