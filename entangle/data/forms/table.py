"""Records that are rows of a table."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from entangle.data.arrays import read_inputs
from entangle.data.dataset import Layout
from entangle.data.forms import features
from entangle.data.forms.base import Chunk, Form, Notes, as_path
from entangle.data.forms.matching import find_features, find_header_like
from entangle.data.forms.numbers import Numbers
from entangle.data.messages import errors_naming
from entangle.data.tables.cells import MISSING, Column, Table, normalize_name
from entangle.data.tables.numerals import NO_NUMBER
from entangle.data.tables.pieces import Expected, Pieces, file_in_pieces, frame_in_pieces
from entangle.data.tables.units import without_unit
from entangle.errors import UsageError, running_users_code

if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(frozen=True)
class TableForm(Form):
    """Rows whose columns are encoded as in `Dataset.encoding`."""

    columns: tuple[dict[str, Any], ...]
    layout: Layout
    kind: Literal["table"] = "table"

    def __post_init__(self) -> None:
        for column, index in zip(self.columns, self.layout.features, strict=True):
            if not _is_whole(column) or not 0 <= index < len(self.layout.names):
                raise ValueError(f"the column {column.get('name')!r} is incomplete")

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return (sum(len(column.get("categories", [0])) for column in self.columns),)

    def read(self, rows: Any, notes: Notes, folder: Path) -> Iterator[Chunk]:
        path = as_path(rows)
        if path and path.suffix.lower() in (".npy", ".npz"):
            rows, path = read_inputs(path), None
        if path and path.is_dir():
            raise UsageError(f"{path} is a folder, and the model takes a table. Pass its file.")
        source = path or _as_frame(rows)
        numbers, indices = Numbers(self.layout, self._numeric_columns(source)), None
        with errors_naming(path) if path else contextlib.nullcontext():
            for table, share in self._pieces(source):
                if indices is None:
                    indices, matching = find_features(self.layout, table)
                    notes.add(*table.notes, *matching)
                yield Chunk(self._encode(table, indices, numbers, notes), share)

    def in_words(self) -> str:
        return (
            "Go through `inputs.columns` in order. Take the cell in the column of that `name`, "
            "which is its index from 0 if `inputs.layout.has_header` is false, and trim it. A cell "
            f"is missing if, in lower case, it is empty or one of {_listed(MISSING)}.\n\n"
            "- An entry with `categories` gives one number for each of them: 1 for the cell's "
            'category, and 0 for the others. A missing cell is the category `""`. A category that '
            "is not listed gives only zeros. Compare in Unicode's form NFC, with each run of "
            "spaces as one space.\n"
            "- Any other entry gives one number, `(value - mean) / scale`. The value is the cell's "
            "number without its `unit` or `symbol`, so `7%` is 7. `true` is 1 and `false` is 0. "
            f"It is `fill` if the cell is missing or one of {_listed(NO_NUMBER - MISSING)}. If "
            "the entry has a `limit`, cut the result off at that and at its negative.\n\n"
            "Compute in 64 bits. These numbers, in that order, are one row of the input."
        )

    def _encode(
        self, table: Table, indices: list[int], numbers: Numbers, notes: Notes
    ) -> np.ndarray:
        parts, is_blank = [], np.ones(len(table.rows), bool)
        for fitted, column in zip(self.columns, map(table.column, indices), strict=True):
            is_blank &= np.array([not text for text in column.texts])[column.codes]
            if "categories" in fitted:
                parts.append(features.one_hot(column, fitted["categories"], notes))
            else:
                values = numbers.read(column, fitted, table.delimiter)
                parts.append(features.scaled(column, values, fitted, notes))
        notes.count("Predicted {} with nothing in the model's columns.", "row", is_blank.sum())
        return np.concatenate(parts, axis=1, dtype=np.float32)

    def _pieces(self, source: Any) -> Pieces:
        if not isinstance(source, Path):
            return frame_in_pieces(source, self.chunk_size)
        names = [column["name"] for column in self.columns]
        has_numbers = any("categories" not in column for column in self.columns)
        expected = Expected(
            header=functools.partial(find_header_like, self.layout, has_numbers),
            names=names,
            only_column=None if names[1:] else normalize_name(names[0]),
            charset=self.layout.charset,
        )
        return file_in_pieces(source, expected, self.chunk_size)

    def _numeric_columns(self, source: Any) -> Iterator[list[Column]]:
        for table, _ in self._pieces(source):
            indices, _ = find_features(self.layout, table)
            yield [
                without_unit(table.column(index), fitted.get("unit"))
                for fitted, index in zip(self.columns, indices, strict=True)
                if "categories" not in fitted
            ]


def _is_whole(column: dict[str, Any]) -> bool:
    if not isinstance(column.get("name"), str):
        return False
    if "categories" in column:
        names = column["categories"]
        return isinstance(names, list) and all(isinstance(name, str) for name in names)
    numbers = [column.get(key) for key in ("fill", "mean", "scale")]
    return all(isinstance(number, int | float) for number in numbers) and bool(column["scale"])


def _as_frame(rows: Any) -> "pd.DataFrame":
    """Takes what pandas does, and also one row as a dictionary, a Series or a flat list."""
    import pandas as pd  # Slow to import, and only predictions need it.

    if isinstance(rows, pd.DataFrame):
        return rows
    remedy = "Pass a DataFrame, a path, or one list or dictionary for each row."
    with running_users_code(f"Reading the {type(rows).__name__} as a table", remedy):
        if hasattr(rows, "to_pandas"):  # Arrow and Polars.
            return rows.to_pandas()
        if hasattr(rows, "__array__") and not isinstance(rows, pd.Series):
            return pd.DataFrame(np.atleast_2d(rows))
        values = list(rows.values() if isinstance(rows, Mapping) else rows)
        is_one_row = bool(values) and all(map(pd.api.types.is_scalar, values))
        if len({len(row) for row in values if isinstance(row, list | tuple)}) > 1:
            raise UsageError("The lists differ in length. Write None for a missing value.")
        return pd.DataFrame([rows] if is_one_row else rows, dtype=object)


def _listed(words: frozenset[str]) -> str:
    return ", ".join(f"`{word}`" for word in sorted(words) if word)
