"""Turns the rows of a table into a model's inputs."""

import contextlib
import dataclasses
import difflib
import functools
import re
import statistics
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np

from entangle.data.arrays import read_inputs
from entangle.data.dataset import Layout
from entangle.data.encoder import Chunk, Encoder, Notes, as_path
from entangle.data.tables.cells import MISSING, Column, Table, normalize_name
from entangle.data.tables.columns import Categorical, Numeric, apply_feature, positions_in
from entangle.data.tables.formats import ExpectedTable, Pieces, file_in_pieces, frame_in_pieces
from entangle.data.tables.numbers import (
    ANY_SYMBOL,
    DECIMAL_COMMA_DELIMITERS,
    NO_NUMBER,
    SYMBOL,
    decimal_mark,
    is_number,
    is_word,
    parse_all,
)
from entangle.data.tables.rows import Row
from entangle.data.tables.units import without_unit
from entangle.errors import UsageError, running_users_code
from entangle.messages import counted, errors_naming, some

_THREE_DIGITS = re.compile(r"[.,．]\d{3}(?!\d)")


class Numbers:
    """Reads the numeric columns of one source.

    Most numbers can be read in only one way. One such as 1,234 takes the training table's decimal
    mark if both tables have the same delimiter, and else the mark that the whole source shows.
    """

    def __init__(self, layout: Layout, ahead: Iterator[list[Column]]):
        """`ahead` reads the source's numeric columns anew, and only as far as it is needed."""
        self._layout, self._ahead = layout, ahead
        self._marks: dict[int, str] = {}

    def read(self, column: Column, fitted: dict[str, Any], delimiter: str | None) -> np.ndarray:
        """Returns the value of each of the column's texts, or NaN where it is not a number."""
        bare = without_unit(column, fitted.get("unit"))
        texts = np.array(bare.texts, object)
        with_points = parse_all(bare.texts, ".")
        tried = np.isnan(with_points) | [bool(_THREE_DIGITS.search(text)) for text in texts]
        with_commas = np.full(len(texts), np.nan)
        with_commas[tried] = parse_all(texts[tried].tolist(), ",")
        values = np.where(np.isnan(with_points), with_commas, with_points)
        ambiguous = ~np.isnan(with_commas) & (values != with_commas)
        has_comma = np.array(["," in text for text in texts])
        for separator, cells in ((",", ambiguous & has_comma), (".", ambiguous & ~has_comma)):
            if cells.any() and self._mark(column, cells, separator, delimiter) == ",":
                values[cells] = with_commas[cells]
        _refuse_other_symbols(column, values, fitted.get("symbol"))
        return values

    def _mark(
        self, column: Column, cells: np.ndarray, separator: str, delimiter: str | None
    ) -> str:
        presumed = self._layout.decimal_mark if delimiter == self._layout.delimiter else None
        if separator == "." and delimiter not in DECIMAL_COMMA_DELIMITERS:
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
        while index not in self._marks and (columns := next(self._ahead, None)):
            for column in columns:
                if column.index not in self._marks and (mark := decimal_mark(column.texts)):
                    self._marks[column.index] = mark
        others = set(self._marks.values())
        return self._marks.get(index, others.pop() if len(others) == 1 else None)


def _refuse_other_symbols(column: Column, values: np.ndarray, trained: str | None) -> None:
    """Refuses another currency, and percentages in only one of the two tables."""
    if trained == ANY_SYMBOL or not (trained or SYMBOL.search("".join(column.texts))):
        return
    symbols = np.array([found[0] if (found := SYMBOL.search(t)) else "" for t in column.texts])
    others = (symbols == "%") != (trained == "%")
    if trained:
        others |= (symbols != "") & (symbols != trained)
    if (others := others & ~np.isnan(values) & (values != 0)).any():
        unit = f"in {trained}" if trained else "as plain numbers"
        raise UsageError(
            f"{column.locate(others)}, but the training data has it {unit}. Convert it."
        )


_FILLED = "Filled {} with the training data's median, in {where}."
_EMPTY = "Read {} as the training data's category for those, in {where}."
_NEVER_EMPTY = "Read {} as no category, since the model has none for those, in {where}."
_RESPELLED = "Read {} as the training data's category with nearly that spelling, in {where}."
_UNSEEN = "Read {} with an unseen category as no category, in {where}."


def scaled(column: Column, values: np.ndarray, fitted: dict[str, Any], notes: Notes) -> np.ndarray:
    """Returns the `[rows, 1]` inputs for a column of numbers, given the value of each text."""
    feature = cast(Numeric, apply_feature(column, values, fitted))
    inputs = np.empty((len(column.codes), 1))
    feature.write(inputs)
    if (missing := np.isnan(feature.values)).any() and np.isnan(fitted["fill"]):
        raise UsageError(f"{column.locate(missing)}, and the model needs a number. Fill it in.")
    notes.count(_FILLED, "missing cell", column.counts[missing].sum(), column.name)
    return inputs


def one_hot(column: Column, categories: list[str], notes: Notes) -> np.ndarray:
    """Returns the `[rows, categories]` inputs. They are all zero for an unlisted category."""
    feature = Categorical(column, categories)
    inputs = np.zeros((len(column.codes), feature.width), bool)
    feature.write(inputs)
    empty = np.array([not name for name in feature.names])
    unlisted = feature.positions < 0
    respelled = (positions_in(feature.names, categories) < 0) & ~unlisted
    about_empty = _EMPTY if "" in categories else _NEVER_EMPTY
    notes.count(about_empty, "missing cell", column.counts[empty].sum(), column.name)
    notes.count(_RESPELLED, "cell", column.counts[respelled].sum(), column.name)
    notes.count(_UNSEEN, "cell", column.counts[unlisted & ~empty].sum(), column.name)
    return inputs


#: A shorter row of the numbers 0, 1, 2, ... could well be a record.
_FEWEST_NUMBERED_COLUMNS = 4


def find_header_like(layout: Layout, has_numbers: bool, sample: list[Row]) -> tuple[int, bool]:
    """Returns how many title rows a table has, and whether a header follows them.

    Training guesses this from the rows below. Here the columns are known, so one row is enough.
    `has_numbers` says whether any of them is numeric.
    """
    rows = [[cell.strip() for cell in row.cells] for row in sample]
    wanted = {normalize_name(layout.names[index]) for index in layout.features}
    if layout.has_header:
        matches = [len(wanted.intersection(map(normalize_name, row))) for row in rows]
        if 2 * max(matches) > len(wanted):
            return matches.index(max(matches)), True
    usual = statistics.median_high(map(len, rows))
    start = next(i for i, row in enumerate(rows) if len(row) >= usual or sum(map(bool, row)) > 1)
    first = rows[start]
    if layout.has_header:
        # Only numbers can show that these are records, and not the names of other columns.
        return start, not any(map(is_number, first))
    numbered = [cell for cell in first if cell]  # pandas leaves its index without a name.
    if numbered == [str(index) for index in range(len(numbered))]:
        return start, len(numbered) >= max(_FEWEST_NUMBERED_COLUMNS, len(wanted))
    return start, has_numbers and all(map(is_word, first))


def find_features(layout: Layout, table: Table) -> tuple[list[int], list[str]]:
    """Returns the index in `table` of each column that the model takes, and any notes."""
    if tuple(table.names) == layout.names and table.has_header == layout.has_header:
        return list(layout.features), []
    wanted = [layout.names[index] for index in layout.features]
    is_named = [normalize_name(name) in table.indices_by_name for name in wanted]
    if (table.has_header and (layout.has_header or any(is_named))) or (
        layout.has_header and all(is_named)
    ):
        return _by_name(wanted, table), []
    note = "The columns were matched by position, since one of the two tables has no header."
    return _by_position(layout, table), [note] * (layout.has_header or table.has_header)


def _by_name(wanted: list[str], table: Table) -> list[int]:
    if missing := [name for name in wanted if normalize_name(name) not in table.indices_by_name]:
        others = [name for name in table.names if name not in wanted]
        close = difflib.get_close_matches(missing[0], others, n=1)
        remedy = f"If {close[0]!r} is {missing[0]!r}, rename it. " if close else ""
        raise UsageError(
            f"The table lacks {counted(len(missing), 'column')} that the model needs: "
            f"{some(missing, limit=30)}. {remedy}Add what is missing, with empty cells where a "
            f"value is unknown. Its columns are {some(table.names, limit=30)}."
        )
    found = []
    for name in wanted:
        alike = table.indices_by_name[normalize_name(name)]
        found += (matches := [index for index in alike if table.names[index] == name] or alike)
        if len(matches) > 1:
            raise UsageError(f"Columns {some(matches)} are all called {name!r}. Keep one of them.")
    return found


def _by_position(layout: Layout, table: Table) -> list[int]:
    """The table has the training table's columns, or those but the label, or only the features."""
    by_width = {len(layout.features): list(range(len(layout.features)))}
    if (label := layout.label) is not None:
        by_width[len(layout.names) - 1] = [index - (index > label) for index in layout.features]
    by_width[len(layout.names)] = list(layout.features)
    width = len(table.names)
    if width - 1 in by_width and width not in by_width and not any(table.cells[-1].to_pylist()):
        width -= 1  # The lines end in a delimiter.
    if width not in by_width:
        names = [layout.names[index] for index in layout.features]
        remedy = f" Or add a header with {some(names, limit=30)}." * layout.has_header
        raise UsageError(
            f"The rows have {counted(width, 'column')} to match by position, and the model needs "
            f"{' or '.join(map(str, sorted(by_width)))}. Give the training table's columns in "
            f"their order, with or without the label.{remedy}"
        )
    return by_width[width]


if TYPE_CHECKING:
    import pandas as pd


@dataclasses.dataclass(frozen=True)
class TableEncoder(Encoder):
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
                parts.append(one_hot(column, fitted["categories"], notes))
            else:
                values = numbers.read(column, fitted, table.delimiter)
                parts.append(scaled(column, values, fitted, notes))
        notes.count("Predicted {} with nothing in the model's columns.", "row", is_blank.sum())
        return np.concatenate(parts, axis=1, dtype=np.float32)

    def _pieces(self, source: Any) -> Pieces:
        if not isinstance(source, Path):
            return frame_in_pieces(source, self.chunk_size)
        names = [column["name"] for column in self.columns]
        has_numbers = any("categories" not in column for column in self.columns)
        expected = ExpectedTable(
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
