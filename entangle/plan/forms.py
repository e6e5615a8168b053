"""The forms in which an outside estimator can get a task's records."""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from entangle.audit.attributes import Sensitive
from entangle.audit.queries import DRAWS, SWAPPED
from entangle.data.answers import as_labels
from entangle.data.tables.cells import category_names
from entangle.data.tables.formats import is_frame
from entangle.data.tables.numbers import as_number
from entangle.engine import estimators
from entangle.engine.estimators import InputForm, Labels, Queries
from entangle.engine.stages import digest
from entangle.errors import UsageError
from entangle.messages import counted, some
from entangle.models.network import flattened
from entangle.tasks.prediction import Prediction
from entangle.types import Inputs

if TYPE_CHECKING:
    import pandas as pd

#: The probes that are read off an outside estimator.
PROBES = ("swapped", "blended")
_BYTES_IN_A_CELL = 16


@dataclasses.dataclass(frozen=True, eq=False)
class Form:
    """A task's records, as one estimator takes them.

    Attributes:
        kind: What its inputs are.
        columns: The indices of the table's columns that it gets, unless they are encoded.
        written: As `Prediction.written`. With None it gets the task's own indices or targets.
    """

    task: Prediction
    kind: InputForm
    columns: tuple[int, ...] = ()
    written: np.ndarray | None = None

    @functools.cached_property
    def own(self) -> Inputs:
        """The inputs of all the records, before any change of type."""
        dataset = self.task.dataset
        if self.kind == "encoded" or dataset.original is None:
            return dataset.inputs
        inputs = dataset.original.inputs
        return inputs.iloc[:, list(self.columns)] if is_frame(inputs) else inputs

    @property
    def labels(self) -> Labels:
        """What the estimator calls the classes."""
        width = self.task.outputs
        return Labels(width, self.written if width > 1 else None)

    @property
    def bytes_each(self) -> int:
        """About how large one record's inputs are."""
        first = self.inputs(np.arange(1))
        return first.size * _BYTES_IN_A_CELL if is_frame(first) else first.nbytes

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of what the estimator gets beyond the task's own inputs and targets."""
        parts: list[object] = [self.kind, None if self.written is None else self.written.tolist()]
        if is_frame(self.own):
            import pandas as pd

            for name, column in self.own.items():
                hashes = pd.util.hash_pandas_object(
                    column.astype(str) if column.dtype == object else column
                )
                levels = column.cat.categories.tolist() if column.dtype == "category" else None
                parts.append((name, column.dtype.name, levels, digest(hashes.to_numpy())))
        elif self.kind != "encoded":
            parts.append(digest(self.own))
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def inputs(self, rows: np.ndarray) -> Inputs:
        """Returns the inputs of some of the task's records."""
        return estimators.in_form(self._taken(rows), self.kind)

    def targets(self, rows: np.ndarray, given: np.ndarray) -> np.ndarray:
        """Returns what `estimators.fit` takes for some records, given their targets in the task."""
        if self.written is None or self.task.outputs > 1:
            return given
        # A canary has another record's target. Undoing the scaling could turn 0 into -1e-9.
        known, holders = np.unique(self.task.dataset.labels, return_index=True)
        is_own = given == self.task.dataset.labels[rows]
        donors = holders[np.searchsorted(known, given)]
        sources = np.where(is_own, rows, donors)
        return self.written[sources]

    def queries(
        self,
        rows: np.ndarray,
        probed: tuple[np.ndarray, np.ndarray] | None,
        varied: Sequence[Inputs] = (),
    ) -> Queries:
        """Returns some records, then the draws of `PROBES` between two sets, and then `varied`."""
        parts = [self._taken(rows) if probed is None else self._with_probes(rows, probed), *varied]
        if is_frame(self.own):
            import pandas as pd

            inputs = pd.concat(parts, ignore_index=True)
        else:
            inputs = np.concatenate(parts)
        return Queries(estimators.in_form(inputs, self.kind), len(rows))

    def varied(self, rows: np.ndarray, column: Sensitive) -> Inputs:
        """Returns the records of a sensitive column, once with each of its donors' cells."""
        donors = np.repeat(rows[column.donors.ravel()], len(rows))
        inputs = self._taken(np.tile(rows, column.donors.size))
        if not is_frame(inputs):
            part = slice(*column.inputs)
            inputs[:, part] = self._taken(donors)[:, part]
        elif column.place in self.columns:
            place = self.columns.index(column.place)
            inputs.isetitem(place, self._taken(donors).take([place], axis=1))
        return inputs

    def _with_probes(self, rows: np.ndarray, probed: tuple[np.ndarray, np.ndarray]) -> Inputs:
        """The draws are the same for every model."""
        rng = np.random.RandomState(0)
        records, others = probed
        partners = np.concatenate(
            [others[rng.randint(len(others), size=len(records))] for _ in range(DRAWS)]
        )
        records = np.tile(records, DRAWS)
        if is_frame(self.own):
            import pandas as pd

            columns = (
                _probed(column, rows, records, partners, rng) for _, column in self.own.items()
            )
            return pd.concat(columns, axis=1)
        near = self._taken(records)
        far = self._taken(partners)
        swapped = np.where(rng.rand(*near.shape) < SWAPPED, far, near)
        blended = (near / 2 + far / 2).astype(near.dtype)
        return np.concatenate([self._taken(rows), swapped, blended])

    def _taken(self, rows: np.ndarray) -> Inputs:
        taken = estimators.rows_of(self.own, rows)
        return flattened(taken) if self.kind == "encoded" else taken


def _probed(
    column: "pd.Series",
    rows: np.ndarray,
    records: np.ndarray,
    partners: np.ndarray,
    rng: np.random.RandomState,
) -> "pd.Series":
    """One column of the queries. Each cell is some record's, so it is valid and keeps its type."""
    swapped = np.where(rng.rand(len(records)) < SWAPPED, partners, records)
    blended = np.where(rng.rand(len(records)) < 0.5, partners, records)
    if column.dtype.kind in "iuf":
        values = column.to_numpy(float, na_value=np.nan)
        holders = np.union1d(records, partners)
        holders = holders[np.isfinite(values[holders])]
        levels, first = np.unique(values[holders], return_index=True)
        is_known = np.isfinite(values[records]) & np.isfinite(values[partners])
        if is_known.any():
            # The value nearest to the middle, and between two that are as near, either.
            middle = values[records[is_known]] / 2 + values[partners[is_known]] / 2
            place = np.interp(middle, levels, np.arange(len(levels)))
            nearest = np.rint(place + rng.uniform(-1e-6, 1e-6, len(place))).astype(int)
            blended[is_known] = holders[first[nearest]]
    return column.take(np.concatenate([rows, swapped, blended])).reset_index(drop=True)


def for_unfitted(task: Prediction, estimator: object) -> Iterator[Form]:
    """Yields the forms that an estimator may take, from the user's own to a network's."""
    original = task.dataset.original
    inputs: list[tuple[InputForm, tuple[int, ...]]] = []
    if original and original.features:
        inputs += [("columns", columns) for columns in _usual_columns(task)]
    elif original:
        inputs += [("array", ()), ("float32", ())]
    # Where it picks columns itself, the encoding would put others in their places.
    picks = any(key.endswith("transformers") for key in estimators.parameters(estimator))
    if not (picks and inputs):
        inputs.append(("encoded", ()))
    written = task.written()
    present = written[np.unique(task.classes(task.dataset.labels))]
    are_indices = written.dtype.kind == "i" and np.array_equal(present, np.arange(len(present)))
    for kind, columns in inputs:
        yield Form(task, kind, columns, written)
        if not are_indices:
            yield Form(task, kind, columns)


def for_fitted(task: Prediction, fitted: object, what: str) -> list[Form]:
    """Lists the forms that a fitted estimator may have had, all with the user's own values.

    Raises:
        UsageError: If it says that it was fitted on other columns or labels.
    """
    written = _labels_of(fitted, task, what)
    original = task.dataset.original
    names = getattr(fitted, "feature_names_in_", None)
    width = getattr(fitted, "n_features_in_", None)
    kinds: tuple[InputForm, ...] = ("array", "float32") if original else ("encoded",)
    choices: list[tuple[int, ...]] = [()]
    if original and original.features and names is not None:
        kinds = ("columns",)
        choices = [_named(original.inputs, list(names), what)]
    elif original and original.features:
        kinds = (*kinds, "columns") if width else ("columns", *kinds)
        choices = _usual_columns(task)
    forms = [Form(task, kind, columns, written) for columns in choices for kind in kinds]
    fitting = [form for form in forms if width in (None, np.prod(form.own.shape[1:]))]
    if not fitting:
        raise UsageError(
            f"{what} was fitted on {counted(width or 0, 'column')}, and the records have "
            f"{np.prod(forms[0].own.shape[1:]):,}. Give them as it saw them, or put its "
            "preprocessing into a Pipeline with it."
        )
    return fitting


def _usual_columns(task: Prediction) -> list[tuple[int, ...]]:
    """A table's features without any identifiers, and then with them."""
    original = task.dataset.original
    assert original
    plain = tuple(index for index in original.features if index not in original.identifiers)
    return list(dict.fromkeys([plain, original.features]))


def _named(frame: "pd.DataFrame", names: list[str], what: str) -> tuple[int, ...]:
    # LightGBM writes an underscore for each space.
    places = {re.sub(r"\s", "_", str(name)): index for index, name in enumerate(frame.columns)}
    places |= {str(name): index for index, name in enumerate(frame.columns)}
    missing = [str(name) for name in names if name not in places]
    if missing:
        raise UsageError(
            f"{what} was fitted on columns that the members or the non-members lack: "
            f"{some(missing)}. Give both as the DataFrames that it takes."
        )
    return tuple(places[name] for name in names)


def _labels_of(fitted: object, task: Prediction, what: str) -> np.ndarray:
    """Returns `Prediction.written`, with each class as a fitted classifier spells it."""
    own = getattr(fitted, "classes_", None)
    written = task.written()
    if own is None or task.outputs == 1:
        return written
    labels = written.tolist()
    keys = [_value(label) for label in labels]
    for label in np.asarray(own).tolist():
        if label not in labels and keys.count(_value(label)) != 1:
            raise UsageError(
                f"{what} was fitted on the labels {some(np.asarray(own).tolist())}, and the "
                f"records have {some(written.tolist())}. Give all its members, with the labels "
                "that it was fitted on."
            )
        labels[labels.index(label) if label in labels else keys.index(_value(label))] = label
    return as_labels(labels)


def _value(label: object) -> float | str:
    """What stays of a label that is saved in a file: True becomes a word, and 1.0 may become 1."""
    (text,) = category_names([str(label)])
    number = {"true": 1.0, "false": 0.0}.get(text.lower(), as_number(text))
    return text if number is None else number
