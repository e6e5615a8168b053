"""Turns the rows of a table into a model's inputs: for training, held-out files and prediction."""

import contextlib
import dataclasses
import difflib
import functools
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal, Self

import numpy as np

from entangle.data.arrays import read_inputs
from entangle.data.dataset import Layout
from entangle.data.encoder import Chunk, Encoder, Notes, as_path
from entangle.data.limits import require_memory, require_shape
from entangle.data.statistics import Scaling
from entangle.data.tables.cells import MISSING, Column, Table, normalize_name
from entangle.data.tables.columns import (
    Feature,
    Fitted,
    Fitting,
    Numeric,
    feature_from,
    fit_column,
)
from entangle.data.tables.dates import FurtherDates
from entangle.data.tables.formats import Pieces, as_frame, file_in_pieces, frame_in_pieces
from entangle.data.tables.frames import frame_of
from entangle.data.tables.numbers import (
    ANY_SYMBOL,
    NO_NUMBER,
    FurtherNumbers,
    is_number,
    is_word,
    without_limits,
    without_unit,
)
from entangle.data.tables.rows import ExpectedTable, Row
from entangle.data.tables.summary import as_notices, use_of
from entangle.errors import UsageError, running_users_code
from entangle.messages import Notice, counted, errors_naming, note, some
from entangle.types import Inputs, Json

#: Returns the value of each of a column's texts, or NaN where it is not a number.
ReadNumbers = Callable[[Column, Numeric], np.ndarray]
#: A shorter row of the numbers 0, 1, 2, ... could well be a record.
_FEWEST_NUMBERED_COLUMNS = 4
#: A study holds about so many copies of its inputs. They count for a column of many categories,
#: which a small file can have, so that the message can still name it.
_COPIES = 8
_MANY_CATEGORIES = 100
_NUMBERS = re.compile("u?int|float|bool", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class TableEncoder(Encoder):
    """Rows whose columns are encoded as in `Dataset.encoding`."""

    columns: tuple[Json, ...]
    layout: Layout
    kind: Literal["table"] = "table"

    def __post_init__(self) -> None:
        for feature, index in zip(self.features, self.layout.features, strict=True):
            if not 0 <= index < len(self.layout.names):
                raise ValueError(f"the column {feature.name!r} is incomplete")

    @functools.cached_property
    def features(self) -> list[Feature]:
        """The `columns`, each with its type."""
        return [feature_from(entry) for entry in self.columns]

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        return (sum(feature.width for feature in self.features),)

    @classmethod
    def fit(
        cls, table: Table, layout: Layout, dropped: Sequence[int], fitting: Fitting, notes: Notes
    ) -> tuple[Self, list[Fitted]]:
        """Fits the columns in `layout.features`, and keeps those that can be features."""
        fitted = [
            Fitted(column, reason="named in data.drop")
            if column.index in dropped
            else fit_column(column, fitting)
            for column in map(table.column, layout.features)
        ]
        features = {item.column.index: item.feature.to_json() for item in fitted if item.feature}
        if not features:
            problem = "The table has no feature columns. Add a column of numbers or categories."
            notes.add(*as_notices(list(map(use_of, fitted))))
            raise UsageError(" ".join([problem, *notes]))
        layout = dataclasses.replace(layout, features=tuple(features))
        return cls(tuple(features.values()), layout), fitted

    def transform(
        self, columns: Sequence[Column], numbers: ReadNumbers, notes: Notes
    ) -> np.ndarray:
        """Returns the inputs of some rows, given a column for each feature."""
        rows = len(columns[0].codes)
        inputs = np.zeros((rows, *self.shape), np.float32)
        start = 0
        for feature, column in zip(self.features, columns, strict=True):
            out = inputs[:, start : start + feature.width]
            if isinstance(feature, Numeric):
                feature.write(column, numbers(column, feature), out, notes)
            else:
                feature.write(column, out, notes)
            start += feature.width
        return inputs

    def require_room(self, rows: int) -> None:
        """Raises a `UsageError` if the inputs of so many rows cannot be held at once."""
        (width,) = self.shape
        widest = max(self.features, key=lambda feature: feature.width)
        remedy = "Keep fewer rows or columns in the file."
        if widest.width > 1:
            remedy = (
                f"Leave out column {widest.name!r} with data.drop, or raise data.min_people to "
                f"pool more of its {widest.width:,} categories."
            )
        require_shape((rows, width), remedy)
        wide = sum(feature.width for feature in self.features if feature.width > _MANY_CATEGORIES)
        needed = 4 * rows * (width + (_COPIES - 1) * wide)
        require_memory(needed, f"Working with {rows:,} rows as {width:,} inputs", remedy)

    def numbers_in(
        self,
        tables: Callable[[], Iterator[Table]],
        delimiter: str | None,
        indices: Sequence[int],
        notes: Notes,
    ) -> ReadNumbers:
        """Returns the reader of the numbers in further rows, which may look ahead in `tables`."""
        ahead = (
            [
                without_unit(without_limits(table.column(index)), feature.unit)
                for feature, index in zip(self.features, indices, strict=True)
                if isinstance(feature, Numeric) and not feature.is_date
            ]
            for table in tables()
        )
        numbers = FurtherNumbers(self.layout, delimiter, ahead)
        dates = FurtherDates(lambda index: (table.column(index) for table in tables()))

        def read(column: Column, feature: Numeric) -> np.ndarray:
            if feature.is_date:
                return dates.read(column, feature.day_first)
            values = numbers.read(column, feature.unit, feature.symbol)
            feature.require_in_reach(column, values, notes)
            return values

        return read

    @property
    def expected(self) -> ExpectedTable:
        """What is known about a file of further rows."""
        names = [feature.name for feature in self.features]
        has_numbers = any(isinstance(feature, Numeric) for feature in self.features)
        return ExpectedTable(
            header=functools.partial(_find_header_like, self.layout, has_numbers),
            columns=names,
            only_column=None if names[1:] else names[0],
            charset=self.layout.charset,
            is_further=True,
            delimiter=self.layout.delimiter,
        )

    def read(self, rows: object, notes: Notes, folder: Path) -> Iterator[Chunk]:
        path = as_path(rows)
        if path and path.suffix.lower() in (".npy", ".npz"):
            rows = read_inputs(path)
            path = None
        if path and path.is_dir():
            raise UsageError(f"{path} is a folder, and the model takes a table. Pass its file.")
        pieces: Callable[[], Pieces]
        if path:
            pieces = functools.partial(file_in_pieces, path, self.expected, self.chunk_size)
        else:
            pieces = functools.partial(frame_in_pieces, as_frame(rows), self.chunk_size)
        with errors_naming(path) if path else contextlib.nullcontext():
            for count, (table, share) in enumerate(pieces()):
                if not count:
                    indices, matching = find_features(self.layout, table)
                    notes.add(*table.notices, *matching)
                    numbers = self.numbers_in(
                        lambda: (piece for piece, _ in pieces()), table.delimiter, indices, notes
                    )
                yield Chunk(self._inputs(table, indices, numbers, notes), share)

    def _inputs(
        self, table: Table, indices: list[int], numbers: ReadNumbers, notes: Notes
    ) -> Inputs:
        columns = [table.column(index) for index in indices]
        inputs = self.transform(columns, numbers, notes)
        text = "Predicted {} with nothing in the model's columns."
        notes.count("blank_rows", text, "row", _count_blank_rows(columns))
        return inputs

    def in_words(self) -> str:
        return (
            "Go through `inputs.columns` in order. Take the cell in the column of that `name`, "
            "which is its index from 0 if `inputs.layout.has_header` is false, and trim it. A cell "
            f"is missing if, in lower case, it is empty or one of {_listed(MISSING)}.\n\n"
            "- An entry with `categories` gives one number for each of them: 1 for the cell's "
            'category, and 0 for the others. A missing cell is the category `""`. A category that '
            'is not listed gives only zeros. If only one of `""` and `"None"` is listed, it '
            "stands for both. Compare in Unicode's form NFC, with each run of spaces as one "
            "space. A cell that differs from only one category in its case, a final period or the "
            "spelling of its number is that category.\n"
            "- Any other entry gives one number, `(value - mean) / scale`. The value is the cell's "
            "number without its `unit` or `symbol`, so `7%` is 7. `true` is 1 and `false` is 0. "
            "A limit such as `<60` or `90+` is its number. If the entry has `date`, the value is "
            "the days since 1970-01-01 00:00 UTC, with a time as a fraction, and `day_first` says "
            "whether the training table wrote 3 January as `3/1`. "
            f"It is `fill` if the cell is missing or one of {_listed(NO_NUMBER - MISSING)}. If "
            "the entry has a `limit`, cut the result off at that and at its negative. If it has "
            "a `reach`, a result farther from 0 than that is likely a mistake, such as another "
            "unit.\n\n"
            "Compute in 64 bits. These numbers, in that order, are one row of the input."
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class FrameEncoder(TableEncoder):
    """Rows for an estimator that takes the table's own columns. Each chunk is a DataFrame.

    Attributes:
        dtypes: Each column's type in pandas, by its name there.
    """

    dtypes: dict[str | int, str]

    @classmethod
    def of(cls, layout: Layout, dtypes: dict[str | int, str], encoding: Sequence[Json]) -> Self:
        """`layout.features` has the place of each of these columns, and `encoding` any units."""
        known = {
            entry["name"]: entry for entry in encoding if not {"categories", "date"} & {*entry}
        }
        columns = []
        for index, dtype in zip(layout.features, dtypes.values(), strict=True):
            name = layout.names[index]
            number = Numeric(name, Scaling(0.0, 0.0, 1.0), symbol=ANY_SYMBOL).to_json()
            text = {"name": name, "categories": [""]}
            columns.append(known.get(name, number) if _NUMBERS.match(dtype) else text)
        return cls(tuple(columns), layout, dtypes=dtypes)

    def _inputs(
        self, table: Table, indices: list[int], numbers: ReadNumbers, notes: Notes
    ) -> Inputs:
        frame = frame_of(table, as_text=True).iloc[:, indices]
        for place, dtype in enumerate(self.dtypes.values()):
            feature = self.features[place]
            given = frame.iloc[:, place]
            if dtype == "category" and given.dtype != "category":
                raise UsageError(  # Few people may hold its categories, so no folder lists them.
                    f"The estimator was fitted with {feature.name!r} as a pandas category. Pass a "
                    "DataFrame in which that column has the same type."
                )
            if given.dtype.kind != "O" or dtype == "category":  # It came with a type of its own.
                continue
            if isinstance(feature, Numeric):
                column = table.column(indices[place])
                values = feature.checked(column, numbers(column, feature))[column.codes]
                frame.isetitem(place, values)
                # As in pandas, a gap makes floats of whole numbers.
                if "float" not in dtype.lower() and (values % 1 != 0).any():
                    continue
            with running_users_code(f"Reading {feature.name!r} as {dtype}", "Correct its cells."):
                frame.isetitem(place, frame.iloc[:, place].astype(dtype))
        return frame.set_axis(list(self.dtypes), axis=1)


def _listed(words: frozenset[str]) -> str:
    return ", ".join(f"`{word}`" for word in sorted(words) if word)


def _count_blank_rows(columns: Sequence[Column]) -> int:
    empty = [np.array([not text for text in column.texts])[column.codes] for column in columns]
    return int(np.all(empty, axis=0).sum())


def _find_header_like(layout: Layout, has_numbers: bool, sample: list[Row]) -> tuple[int, bool]:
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


def find_features(layout: Layout, table: Table) -> tuple[list[int], list[Notice]]:
    """Returns the index in `table` of each column that the model takes, and any notices."""
    if tuple(table.names) == layout.names and table.has_header == layout.has_header:
        return list(layout.features), []
    wanted = [layout.names[index] for index in layout.features]
    is_named = [bool(table.named(name)) for name in wanted]
    if (table.has_header and (layout.has_header or any(is_named))) or (
        layout.has_header and all(is_named)
    ):
        return find_by_name(wanted, table), []
    notices = []
    if layout.has_header or table.has_header:
        text = "The columns were matched by position, since one of the two tables has no header."
        notices.append(note("matched_by_position", text))
    return _by_position(layout, table), notices


def find_by_name(wanted: list[str], table: Table) -> list[int]:
    """Returns the index of each of these columns, which a model needs."""
    missing = [name for name in wanted if not table.named(name)]
    if missing:
        others = [name for name in table.names if name not in wanted]
        close = difflib.get_close_matches(missing[0], others, n=1)
        remedy = f"If {close[0]!r} is {missing[0]!r}, rename it. " if close else ""
        raise UsageError(
            f"The table lacks {counted(len(missing), 'column')} that the model needs: "
            f"{some(missing, limit=30)}. {remedy}Add what is missing, with empty cells where a "
            f"value is unknown. Its columns are {some(table.names, limit=30)}."
        )
    for name in wanted:
        matches = table.named(name)
        if len(matches) > 1:
            raise UsageError(f"Columns {some(matches)} are all called {name!r}. Keep one of them.")
    return [table.named(name)[0] for name in wanted]


def _by_position(layout: Layout, table: Table) -> list[int]:
    """The table has the training table's columns, or those but the label, or only the features."""
    by_width = {len(layout.features): list(range(len(layout.features)))}
    label = layout.label
    if label is not None:
        by_width[len(layout.names) - 1] = [index - (index > label) for index in layout.features]
    by_width[len(layout.names)] = list(layout.features)
    width = len(table.names)
    if width - 1 in by_width and width not in by_width and not any(table.cells[-1].to_pylist()):
        width -= 1  # The lines end in a delimiter.
    if width not in by_width:
        names = [layout.names[index] for index in layout.features]
        remedy = f" Or add a header with {some(names, limit=30)}." if layout.has_header else ""
        raise UsageError(
            f"The rows have {counted(width, 'column')} to match by position, and the model needs "
            f"{' or '.join(map(str, sorted(by_width)))}. Give the training table's columns in "
            f"their order, with or without the label.{remedy}"
        )
    return by_width[width]
