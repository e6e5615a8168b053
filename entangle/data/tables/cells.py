"""Holds a table as text, before its columns are converted to numbers or categories."""

import collections
import dataclasses
import functools
import re
import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from entangle.errors import UsageError, unknown
from entangle.messages import Notice, counted, some

if TYPE_CHECKING:
    import pandas as pd

MISSING = frozenset({"", "?", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n"})
LABEL_NAMES = frozenset({"label", "target", "class"})
BYTES_PER_CELL = 40
_INDEX = re.compile(r"-?\d+")


@dataclasses.dataclass(frozen=True)
class Column:
    """One column, stored as its distinct texts so that each is parsed only once.

    Attributes:
        name: The name in the header, or the index as text when there is none.
        index: The position in the file, from 0.
        texts: The distinct cells, trimmed, in order of appearance.
        codes: `[rows]` indices into `texts`.
        rows: `[rows]` where each cell is in the file.
        unit: What `rows` counts: "line" or "row".
    """

    name: str
    index: int
    texts: list[str]
    codes: np.ndarray
    rows: np.ndarray
    unit: str

    @functools.cached_property
    def counts(self) -> np.ndarray:
        """How many cells hold each text."""
        return np.bincount(self.codes, minlength=len(self.texts))

    @functools.cached_property
    def categories(self) -> list[str]:
        """The category of each text."""
        return category_names(self.texts)

    def locate(self, flagged: np.ndarray) -> str:
        """Starts an error message with the column, text and line of the first flagged cell."""
        first = flagged[self.codes].argmax()
        text = self.texts[self.codes[first]]
        return f"Column {self.name!r} holds {text[:60]!r} on {self.unit} {self.rows[first]}"


@dataclasses.dataclass(frozen=True)
class Table:
    """The trimmed cells of a file, as one array of strings per column.

    Attributes:
        typed: The same columns with their own types, if the source has any.
    """

    names: list[str]
    cells: list[pa.Array]
    rows: np.ndarray
    unit: str
    delimiter: str | None = None
    notices: tuple[Notice, ...] = ()
    has_header: bool = True
    typed: "pd.DataFrame | pa.Table | None" = None

    @functools.cached_property
    def indices_by_name(self) -> dict[str, list[int]]:
        """The columns that have each normalized name."""
        indices = collections.defaultdict(list)
        for index, name in enumerate(self.names):
            indices[normalize_name(name)].append(index)
        return dict(indices)

    def column(self, index: int) -> Column:
        """Returns the column at an index."""
        encoded = self.cells[index].dictionary_encode()
        texts = encoded.dictionary.to_pylist()
        codes = encoded.indices.to_numpy()
        return Column(self.names[index], index, texts, codes, self.rows, self.unit)

    def named(self, name: str) -> list[int]:
        """Returns the columns with exactly this name, or else with it in another case."""
        alike = self.indices_by_name.get(normalize_name(name), [])
        return [index for index in alike if self.names[index] == name.strip()] or alike

    def find(self, key: str | int, option: str) -> int:
        """Returns the index of the column that an option names."""
        if isinstance(key, str):
            matches = self.named(key)
            if len(matches) == 1:
                return matches[0]
            if matches:
                raise UsageError(
                    f"Columns {some(matches)} are all called {key!r}. Set {option} to one such "
                    "index."
                )
            if not _INDEX.fullmatch(key.strip()):
                raise unknown(f"{option} column", key, self.names)
        width = len(self.names)
        if not -width <= int(key) < width:
            raise UsageError(
                f"{option} is {key}, but the table has {counted(width, 'column')}. "
                f"Use a name, or an index from 0 to {width - 1}."
            )
        return int(key) % width

    def after(self, notices: Sequence[Notice]) -> "Table":
        """Returns the table with some notices before its own."""
        return dataclasses.replace(self, notices=(*notices, *self.notices))

    def keep(self, kept: np.ndarray) -> "Table":
        """Returns the table with only the rows where `kept` is true."""
        mask = pa.array(kept)
        cells = [column.filter(mask) for column in self.cells]
        typed = None if self.typed is None else self.typed.take(np.flatnonzero(kept))
        return dataclasses.replace(self, cells=cells, rows=self.rows[kept], typed=typed)


def text_array(texts: list[str]) -> pa.Array:
    """Returns the trimmed cells of one column."""
    # JSON can spell half a surrogate pair, which is no character.
    encoded = [text.encode(errors="replace") for text in texts]
    return pc.utf8_trim_whitespace(pa.array(encoded, pa.large_string()))


def normalize_name(name: str) -> str:
    """Returns a column name without case or outer spaces, for comparing it with another."""
    return name.strip().casefold()


def name_in_words(name: str) -> str:
    """Returns a column name such as `zipCode` or `birth_date` as words in lower case."""
    return re.sub("(?<=[a-z])(?=[A-Z])|_", " ", name).lower()


def category_names(texts: list[str]) -> list[str]:
    """Returns each text's category, ignoring how its spaces and accents were typed."""
    names = (" ".join(unicodedata.normalize("NFC", text).split()) for text in texts)
    return ["" if name.lower() in MISSING else name for name in names]
