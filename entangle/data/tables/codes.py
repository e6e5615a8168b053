"""Recognizes codes, which look like numbers and are no quantities: ZIP codes, or ICD-9's 250.01."""

import itertools
import re

from entangle.data.tables.cells import Column, name_in_words
from entangle.data.tables.numbers import NO_NUMBER

_CODE_NAME = re.compile(
    r"\b(code|zip|postal|postcode|plz|fips|icd|cpt|ndc|drg|naics)( ?(code|cm|\d+))*$"
)
#: As in `lines_of_code` or `income_by_zip`.
_QUANTITY_NAME = re.compile(r"\b(of|by|per|in|n|num|count)\b")
#: What all of a column's cells look like, and what only a code among them does.
_SHAPES = (
    (re.compile(r"[A-Z]{0,2}\d[\d.]*"), re.compile("[A-Z]")),
    (re.compile(r"\d{5}(-\d{4})?"), re.compile("0|.*-")),
    (re.compile(r"\d{3}(\.\d\d?)?"), re.compile("0")),
)
#: So many cells can be typos, and so many values work as well as numbers.
_FEW = 2


def holds_codes(column: Column) -> bool:
    """Whether a column's name or its spelling shows that its numbers are codes."""
    is_filled = [text.lower() not in NO_NUMBER for text in column.texts]
    texts = list(itertools.compress(column.texts, is_filled))
    name = name_in_words(column.name)
    if len(texts) > _FEW and _CODE_NAME.search(name) and not _QUANTITY_NAME.search(name):
        return True
    counts = column.counts[is_filled]
    for shape, telltale in _SHAPES:
        if all(map(shape.fullmatch, texts)):
            telling = counts[[bool(telltale.match(text)) for text in texts]].sum()
            # Amounts that are padded to one width mostly start with a zero.
            if _FEW < telling < counts.sum() / 2:
                return True
    return False
