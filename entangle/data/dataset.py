"""Defines `Dataset`, the labeled records that an audit trains on, and words its notices."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from entangle.messages import Notice, counted, note, notes_among, some, warnings_among
from entangle.types import Inputs, Json

if TYPE_CHECKING:  # Only images need Pillow.
    from entangle.data.images.encoder import Resizing

#: How many subgroups one column may have.
MOST_SUBGROUPS = 200
#: A column of numbers with more different values than this is cut into quartiles.
_MOST_NUMBERS = 12


class Tokenizer(Protocol):
    """Converts between texts and token ids, with a vocabulary that is fixed in advance.

    Attributes:
        size: The number of tokens in the vocabulary.
        start: The id of the token that is put before every text.
    """

    size: int
    start: int

    def encode(self, texts: Sequence[str]) -> list[list[int]]: ...

    def decode(self, tokens: Sequence[int]) -> str: ...


@dataclasses.dataclass(frozen=True)
class Layout:
    """How a table was saved, which tells how to read further rows of it.

    Attributes:
        names: The name of every column, or its index as text if there was no header.
        features: The index of each column that is in `Dataset.encoding`.
        label: The index of the label column, if it is known.
        has_header: Whether the table named its columns.
        delimiter: What separated the cells of a text file.
        decimal_mark: The decimal mark, if the numbers showed one and agreed on it.
        charset: The character encoding, if the user stated it.
    """

    names: tuple[str, ...]
    features: tuple[int, ...]
    label: int | None
    has_header: bool
    delimiter: str | None = None
    decimal_mark: str | None = None
    charset: str | None = None


class ColumnUse(NamedTuple):
    """What became of a table's column, in words."""

    name: str
    kind: str
    details: str = ""


@dataclasses.dataclass(frozen=True)
class Original:
    """The records as their user holds them, for an estimator that does its own preprocessing.

    Attributes:
        read: Returns their array, or a DataFrame of all of a table's columns.
        features: The indices of the table's columns that have no role, and that were not dropped.
        identifiers: Those among them that only number or name the rows.
        labels: Each record's label, if those came with a type of their own.
    """

    read: Callable[[], Inputs]
    features: tuple[int, ...] = ()
    identifiers: tuple[int, ...] = ()
    labels: np.ndarray | None = None

    @functools.cached_property
    def inputs(self) -> Inputs:
        """What `read` returns. Only estimators need it."""
        return self.read()

    def take(self, rows: np.ndarray) -> "Original":
        """Keeps only some of the records."""
        labels = None if self.labels is None else self.labels[rows]
        return dataclasses.replace(self, read=lambda: self.inputs.take(rows, axis=0), labels=labels)


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Labeled records, in the order of their source.

    Attributes:
        inputs: `[records, ...]`; float32 features, uint8 images `[records, H, W, C]`, or tokens.
        labels: `[records]` int32 indices into `classes`; for texts, each position's next token;
            for a regression, float targets.
        classes: The name of each label. A regression has none.
        rows: `[records]` int64, where a person finds each record in the source: its line in a
            text file, counted from 1 as editors and spreadsheets do, or else its index from 0.
        ids: `[records]` strings, when the source names its records.
        notices: What was dropped, filled or converted, and what would make an audit misleading.
        encoding: JSON-ready description of how the source's columns became `inputs`.
        tokenizer: For texts, the tokenizer that made `inputs` and `labels`.
        people: `[records]` strings that say whose record each is, if the user named such a column.
        subgroup_cells: By column name, the cells that `subgroups` are made from.
        layout: For a table, how it was saved.
        resizing: For images, how they were brought to a pretrained model's size, if they were.
        rare: For a table that was read for publishing, by column, the texts that few people hold.
        original: For a table, or for an estimator that is fitted already, the records as given.
        column_uses: For a table whose encoding was fitted, what became of each of its columns.
        sensitive_cells: Like `subgroup_cells`, for the columns that an attacker tries to infer.
        sensitive_places: The index of each of those among the columns of `layout` or `inputs`.
    """

    inputs: np.ndarray
    labels: np.ndarray
    classes: tuple[str, ...]
    rows: np.ndarray
    ids: np.ndarray | None = None
    notices: tuple[Notice, ...] = ()
    encoding: tuple[Json, ...] = ()
    tokenizer: Tokenizer | None = None
    people: np.ndarray | None = None
    subgroup_cells: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    layout: Layout | None = None
    resizing: "Resizing | None" = None
    rare: dict[str, frozenset[str]] = dataclasses.field(default_factory=dict)
    original: Original | None = None
    column_uses: tuple[ColumnUse, ...] = ()
    sensitive_cells: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    sensitive_places: dict[str, int] = dataclasses.field(default_factory=dict)

    def after(self, notices: Sequence[Notice]) -> "Dataset":
        """Returns the data set with some notices before its own."""
        return dataclasses.replace(self, notices=(*notices, *self.notices))

    def without(self, is_left_out: np.ndarray) -> "Dataset":
        """Leaves out some records, and any class that only they have. It fits nothing anew."""
        kept = np.flatnonzero(~is_left_out)
        labels = self.labels[kept]
        classes = self.classes
        if classes and labels.ndim == 1:
            remains = ~np.isin(np.arange(len(classes)), np.setdiff1d(self.labels, labels))
            classes = tuple(itertools.compress(classes, remains))
            labels = (np.cumsum(remains) - 1)[labels].astype(labels.dtype)
        return dataclasses.replace(
            self,
            inputs=self.inputs[kept],
            labels=labels,
            classes=classes,
            rows=self.rows[kept],
            ids=None if self.ids is None else self.ids[kept],
            people=None if self.people is None else self.people[kept],
            subgroup_cells={name: cells[kept] for name, cells in self.subgroup_cells.items()},
            original=self.original and self.original.take(kept),
        )

    def inputs_of(self, column: int) -> tuple[int, int]:
        """Returns where the inputs that come from one of the source's columns start and end."""
        if not self.layout:
            return column, column + 1
        if column not in self.layout.features:
            return 0, 0
        widths = [len(entry.get("categories", [None])) for entry in self.encoding]
        feature = self.layout.features.index(column)
        return sum(widths[:feature]), sum(widths[: feature + 1])

    @property
    def notes(self) -> list[str]:
        """The sentences of the notices that are no warnings."""
        return notes_among(self.notices)

    @property
    def warnings(self) -> list[str]:
        """The sentences of the warnings."""
        return warnings_among(self.notices)

    @property
    def subgroups(self) -> dict[str, np.ndarray]:
        """By column name, `[records]` strings by which leakage is reported apart."""
        return {name: subgroup_names(cells) for name, cells in self.subgroup_cells.items()}

    @property
    def kind(self) -> str:
        """The kind of records: `texts`, `images` or `features`."""
        if self.tokenizer:
            return "texts"
        return "images" if self.inputs.ndim == 4 else "features"

    @property
    def persons(self) -> np.ndarray | None:
        """Like `people`, with a number in place of each name."""
        return None if self.people is None else np.unique_inverse(self.people).inverse_indices


def as_cells(names: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Joins each cell's `name` and its `number` or NaN, for `subgroup_names`."""
    cells = np.empty(len(names), [("name", names.dtype), ("number", float)])
    cells["name"] = names
    cells["number"] = numbers
    return cells


def subgroup_names(cells: np.ndarray) -> np.ndarray:
    """Returns each row's category, or its quartile in a column of many numbers.

    Rows of several tables are joined first, so that they share their quartiles. Names that are
    already made stay as they are.
    """
    if not cells.dtype.names:
        return cells
    values = cells["number"]
    known = ~np.isnan(values)
    if len(set(cells["name"][known])) <= _MOST_NUMBERS:
        return cells["name"]
    names = np.full(len(cells), "missing", object)
    quartile = np.searchsorted(np.quantile(values[known], [0.25, 0.5, 0.75]), values)
    for part in (known & (quartile == number) for number in np.unique(quartile[known])):
        low = values[part].min()
        high = values[part].max()
        names[part] = f"{low:g}" if low == high else f"{low:g} to {high:g}"
    return names.astype(str)


def naming(code: str, lead: str, field: str, names: list[str], **counts: int) -> list[Notice]:
    """Returns a notice that ends in some names and keeps them in `field`, if there are any."""
    return [note(code, f"{lead} {some(names)}.", **{field: names}, **counts)] if names else []


def counting(code: str, template: str, noun: str, names: list[str]) -> list[Notice]:
    """Returns a notice that counts some names at the template's `{}`, if there are any."""
    text = f"{template.format(counted(len(names), noun))}: {some(names)}."
    return [note(code, text, count=len(names))] if names else []
