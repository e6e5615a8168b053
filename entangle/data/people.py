"""Tells people apart by their ids, however a spreadsheet has spelled those."""

import decimal
import re
import unicodedata
from collections.abc import Iterable

import numpy as np

from entangle.errors import UsageError

_WHOLE = re.compile(r"\+?(\d+)([.,]0{1,2})?")
_GROUPED = re.compile(r"[1-9]\d{0,2}([,'’]\d{3})+(\.0{1,2})?")
_SCIENTIFIC = re.compile(r"\d([.,]\d+)?[eE]\+\d{1,2}")
#: A spreadsheet keeps so many digits of a number, and turns any further ones into zeros.
_DIGITS_KEPT = 15
#: So many long ids that all end in zeros are no coincidence.
_MANY_IDS = 6
#: R and Arrow write a round number as 1e+05. So many zeros in a row mean lost digits.
_MANY_ZEROS = 7
_REMEDY = (
    "so different people may have the same id. Export the data again from its source, with the ids "
    "as text."
)


def one_spelling(ids: np.ndarray) -> np.ndarray:
    """Returns `[records]` strings in which each person's id is spelled as it first is.

    Case, spaces, leading zeros and the way in which a whole number is written do not count.

    >>> one_spelling(np.array(["P1", "007", "p 1", "7.0", "70"])).tolist()
    ['P1', '007', 'P1', '007', '70']

    Raises:
        UsageError: If the ids are numbers that have been rounded.
    """
    spellings, first, codes = np.unique(ids, return_index=True, return_inverse=True)
    for text in map(_bare, spellings.tolist()):
        if _SCIENTIFIC.fullmatch(text) and _is_rounded(text):
            raise UsageError(
                f"The id {text!r} is a number that a spreadsheet has rounded, {_REMEDY}"
            )
    keys = [_key(text) for text in spellings.tolist()]
    long = sorted({key for key in keys if key.isdecimal() and len(key) > _DIGITS_KEPT})
    if len(long) >= _MANY_IDS and not any(key[_DIGITS_KEPT:].strip("0") for key in long):
        raise UsageError(
            f"The people's ids, such as {long[0]!r}, have only zeros after their {_DIGITS_KEPT}th "
            f"digit. A spreadsheet has rounded them, {_REMEDY}"
        )
    earliest: dict[str, int] = {}
    for index in np.argsort(first).tolist():
        earliest.setdefault(keys[index], index)
    return spellings[[earliest[key] for key in keys]][codes]


def spelled_like(ids: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Returns further records' ids, with each person who is among `known` spelled as there."""
    return one_spelling(np.concatenate([known, ids]))[len(known) :]


def count_people(spellings: Iterable[str]) -> int:
    """Returns how many people have these ids."""
    return len(set(map(_key, spellings)))


def _bare(text: str) -> str:
    visible = (c for c in unicodedata.normalize("NFKC", text) if unicodedata.category(c) != "Cf")
    # These marks keep a spreadsheet from taking an id for a number.
    return "".join("".join(visible).split()).removeprefix("=").strip("'\"")


def _key(text: str) -> str:
    """What is the same in all spellings of an id."""
    bare = _bare(text)
    if _SCIENTIFIC.fullmatch(bare):
        return f"{decimal.Decimal(bare.replace(',', '.')).normalize():f}"
    if _GROUPED.fullmatch(bare):
        bare = re.sub("[,'’]", "", bare)
    whole = _WHOLE.fullmatch(bare)
    return whole[1].lstrip("0") or "0" if whole else bare.casefold()


def _is_rounded(text: str) -> bool:
    number = decimal.Decimal(text.replace(",", "."))
    unwritten = number.adjusted() + 1 - len(number.as_tuple().digits)
    return unwritten >= (1 if "E" in text else _MANY_ZEROS) or number > 2**53
