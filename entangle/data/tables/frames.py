"""Tables as pandas holds them, which is how a user's own estimator takes them."""

import io
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.csv

from entangle.data.tables.cells import Table
from entangle.data.tables.formats import is_frame
from entangle.errors import UsageError
from entangle.messages import some

if TYPE_CHECKING:
    import pandas as pd


def frame_of(table: Table, mark: str | None = None, *, as_text: bool = False) -> "pd.DataFrame":
    """Returns all columns with their source's own types, or else with those that pandas infers.

    `mark` is the decimal mark, if that is known. With `as_text`, no type is inferred.
    """
    import pandas as pd

    if isinstance(table.typed, pa.Table):
        # pandas restores its types from the metadata, but also moves some columns to the index.
        restored = {str(name): column.array for name, column in table.typed.to_pandas().items()}
        return table.typed.to_pandas(ignore_metadata=True).assign(**restored)
    if table.typed is not None:
        return table.typed.reset_index(drop=True)
    saved = io.BytesIO()
    options = pyarrow.csv.WriteOptions(include_header=table.has_header)
    pyarrow.csv.write_csv(pa.table(table.cells, names=table.names), saved, options)
    saved.seek(0)
    return pd.read_csv(
        saved,
        header=0 if table.has_header else None,
        decimal=mark or ".",
        dtype=str if as_text else None,
        skip_blank_lines=False,
        low_memory=False,
    )


def with_numbers(
    table: Table, mark: str | None, numbers: Mapping[int, np.ndarray]
) -> "pd.DataFrame":
    """Like `frame_of`, but where pandas takes a file's (3) or $12 for words, they become numbers.

    `numbers` has, by column, the value of each of its distinct texts.
    """
    frame = frame_of(table, mark)
    for index, values in numbers.items():
        if table.typed is None and frame.dtypes.iloc[index].kind == "O":
            frame.isetitem(index, values[table.column(index).codes])
    return frame


class Labeled(NamedTuple):
    """A DataFrame, with the names of its label column and of any that says whose record each is.

    Attributes:
        levels: Names the columns that were levels of its index, and so are no features.
    """

    frame: "pd.DataFrame"
    label: object
    group: object = None
    levels: tuple[str, ...] = ()

    @classmethod
    def of(cls, inputs: object, labels: object, people: object = None) -> Self:
        """Puts `(inputs, labels[, people])` into one frame. Rows are matched by position."""
        import pandas as pd

        frame = inputs.copy(deep=False) if is_frame(inputs) else pd.DataFrame(inputs)
        label = _append(frame, "label", labels)
        return cls(frame, label, None if people is None else _append(frame, "person", people))

    @property
    def options(self) -> dict[str, Any]:
        """The arguments of `read_table` that name these columns."""
        roles = {"label": self.label, "group": self.group}
        return {role: str(name) for role, name in roles.items() if name is not None}

    def followed_by(self, others: Self) -> Self:
        """Joins the members and the non-members, in the columns that both have."""
        import pandas as pd

        if (self.group is None) != (others.group is None):
            raise UsageError("Only one side says whose record each is. Give the people of both.")
        renamed = others.frame.rename(columns={others.label: self.label, others.group: self.group})
        sides = [self.frame, renamed]
        if not all(side.columns.is_unique for side in sides):
            raise UsageError("Some columns have the same name. Keep one of each.")
        if self.group is not None and self.frame[self.group].dtype != renamed[self.group].dtype:
            sides = [side.astype({self.group: str}) for side in sides]  # Such as 7 and "007".
        shared = [name for name in self.frame if name in renamed]
        columns = {name: _joined([side[name] for side in sides]) for name in shared}
        levels = tuple(name for name in self.levels if name in columns)
        return self._replace(frame=pd.DataFrame(columns), levels=levels)


def _append(frame: "pd.DataFrame", name: str, values: object) -> str:
    column = np.asarray(values)
    if column.shape not in ((len(frame),), (len(frame), 1)):
        raise UsageError(
            f"The inputs have {len(frame):,} rows, and an array beside them has the shape "
            f"{column.shape}. Give one {name} for each row."
        )
    while name in frame or name in frame.index.names:
        name += "_"
    frame[name] = column.ravel()
    return name


def _joined(parts: Sequence["pd.Series"]) -> "pd.Series":
    """Joins two sides of a column, and keeps its type."""
    import pandas as pd

    filled = [part for part in parts if part.notna().any()] or [parts[0]]
    dtype = next((part.dtype for part in filled if part.dtype == "category"), None)
    if dtype is not None:
        values = pd.Index([value for part in filled for value in part.dropna().unique()])
        new = values.difference(dtype.categories, sort=False)
        if len(new):
            dtype = pd.CategoricalDtype([*dtype.categories, *new], dtype.ordered)
        return pd.concat([part.astype(object) for part in parts], ignore_index=True).astype(dtype)
    kinds = {part.dropna().infer_objects().dtype.kind for part in filled}
    if len(kinds) > 1 and not kinds <= set("biuf"):
        raise UsageError(
            f"The column {parts[0].name!r} has the types {some([str(p.dtype) for p in parts])} on "
            "the two sides. Pass both as DataFrames with the same types."
        )
    joined = pd.concat(parts, ignore_index=True)
    return joined.astype(filled[0].dtype) if not filled[1:] and kinds == {"O"} else joined
