"""Reads ARFF, the format of Weka and OpenML, so that the same rules apply as to a text file."""

import io
import re

import arff
import numpy as np

from entangle.data.limits import require_memory
from entangle.data.packed import SHRINK
from entangle.data.tables.cells import Table, text_array
from entangle.data.tables.rows import require_columns
from entangle.errors import UsageError

_BYTES_PER_VALUE = 100
# The library refuses dates, and rounds the numbers of an integer attribute.
_KEPT_AS_TEXT = re.compile(
    r"""^([ \t]*@attribute)[ \t]+('.*?'|".*?"|\S+)[ \t]+(?:numeric|real|integer|date)\b.*""",
    re.IGNORECASE | re.MULTILINE,
)
_KEYWORD = re.compile(r"^[ \t]*(@attribute|@relation)[ \t]+", re.IGNORECASE | re.MULTILINE)


def read_arff(text: str) -> Table:
    """Reads dense or sparse ARFF. Its rows are counted from 0."""
    text = io.StringIO(text, newline=None).read()
    text, keywords = _KEYWORD.subn(r"\1 ", _KEPT_AS_TEXT.sub(r"\1 \2 string", text))
    require_columns(keywords - 1)
    require_memory(_BYTES_PER_VALUE * keywords * text.count("\n"), "Parsing the file", SHRINK)
    try:
        found = arff.loads(text)
    except (arff.ArffException, ValueError) as error:
        # The library's own message can fail on a % in the line that it quotes.
        cause = re.sub("(?<=.)(?=[A-Z])", " ", type(error).__name__).lower()
        raise UsageError(
            f"Line {getattr(error, 'line', '?')} is not valid ARFF ({cause}). Give it one "
            "declared value for each attribute, or export the table as CSV."
        ) from error
    names, rows = [name.strip() for name, _ in found["attributes"]], found["data"]
    cells = [text_array([row[index] or "" for row in rows]) for index in range(len(names))]
    return Table(names, cells, np.arange(len(rows), dtype=np.int64), "row")
