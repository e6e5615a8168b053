"""Holds a table as text, before its columns are converted to numbers or categories."""

import collections
import dataclasses
import functools

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

MISSING = frozenset({"", "?", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n"})
LABEL_NAMES = frozenset({"label", "target", "class"})
BYTES_PER_CELL = 40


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

    def locate(self, flagged: np.ndarray) -> str:
        """Starts an error message with the column, text and line of the first flagged cell."""
        first = flagged[self.codes].argmax()
        text = self.texts[self.codes[first]]
        return f"Column {self.name!r} holds {text[:60]!r} on {self.unit} {self.rows[first]}"


@dataclasses.dataclass(frozen=True)
class Table:
    """The trimmed cells of a file, as one array of strings per column."""

    names: list[str]
    cells: list[pa.Array]
    rows: np.ndarray
    unit: str
    delimiter: str | None = None
    notes: tuple[str, ...] = ()
    has_header: bool = True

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
        texts, codes = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
        return Column(self.names[index], index, texts, codes, self.rows, self.unit)

    def keep(self, kept: np.ndarray) -> "Table":
        """Returns the table with only the rows where `kept` is true."""
        mask = pa.array(kept)
        cells = [column.filter(mask) for column in self.cells]
        return dataclasses.replace(self, cells=cells, rows=self.rows[kept])


def text_array(texts: list[str]) -> pa.Array:
    """Returns the trimmed cells of one column."""
    # JSON can spell half a surrogate pair, which is no character.
    encoded = [text.encode(errors="replace") for text in texts]
    return pc.utf8_trim_whitespace(pa.array(encoded, pa.large_string()))


def normalize_name(name: str) -> str:
    """Returns a column name without case or outer spaces, for comparing it with another."""
    return name.strip().casefold()
