"""Checks the outputs of models that were trained anywhere."""

import dataclasses
from collections.abc import Mapping, Sized
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from entangle.data.arrays import as_array, as_targets, ignored, one_name_each
from entangle.data.limits import require_count
from entangle.data.outputs.logits import (
    KINDS,
    PASS_CLASSES,
    align_classes,
    as_logits,
    gather_numbered,
)
from entangle.errors import UsageError, unknown
from entangle.messages import Notice, counted, note, some
from entangle.metrics import as_membership


@dataclasses.dataclass(frozen=True)
class Predictions:
    """The models' `[models, records, classes]` logits, and each record's true label.

    A regression has one column of predictions, and float targets.
    """

    logits: np.ndarray
    labels: np.ndarray


@dataclasses.dataclass(frozen=True)
class Outputs:
    """The checked outputs of models that were trained elsewhere, ready to audit.

    Attributes:
        records: The models' predictions on the records to attack.
        membership: `[models, records]`, true where a model trained on a record.
        population: Predictions on further records that no model trained on, if given.
        notices: What was converted or ignored.
        inputs: The records' inputs, if given, for attacks that train surrogate models.
        people: `[records]` strings that say whose record each is, if given.
    """

    records: Predictions
    membership: np.ndarray
    population: Predictions | None
    notices: tuple[Notice, ...]
    inputs: np.ndarray | None = None
    people: np.ndarray | None = None

    def only(self, rows: np.ndarray) -> "Outputs":
        """Keeps the records at `rows`, and notes the rest as seen by all target models or none."""
        dropped = len(self.records.labels) - len(rows)
        if not dropped:
            return self
        text = f"Set aside {counted(dropped, 'record')} that all targets saw, or none."
        return Outputs(
            records=Predictions(self.records.logits[:, rows], self.records.labels[rows]),
            membership=self.membership[:, rows],
            population=self.population,
            notices=(*self.notices, note("dropped_one_sided", text, count=dropped)),
            inputs=None if self.inputs is None else self.inputs[rows],
            people=None if self.people is None else self.people[rows],
        )


def check_outputs(given: Mapping[str, object], values: str | None = None) -> Outputs:
    """Checks saved outputs, and converts them to the form that the attacks read.

    Args:
        given: The arrays, under the names in docs/reference/data.md.
        values: Whether `logits` holds "logits" or "probabilities". By default, detected.

    Raises:
        UsageError: If an array is missing, or the shapes or values do not fit together.
    """
    if values not in (None, *KINDS):
        raise unknown("kind of values", values, KINDS)
    given = gather_numbered(given)
    is_regression = "logits" not in given and "predictions" in given
    pair = ["predictions", "targets"] if is_regression else ["logits", "labels"]
    needed = [*pair, "membership"]
    has_population = any(f"population_{name}" in given for name in pair)
    if has_population:
        needed += [f"population_{name}" for name in pair]
    missing = [name for name in needed if name not in given]
    if missing:
        raise UsageError(
            f"There is no array {some(missing)} among {some(list(given), limit=10) or 'none'}. "
            "Save logits [models, records, classes], labels [records] and "
            "membership [models, records]. A regression has predictions and targets instead."
        )
    notices: list[Notice] = []
    membership = np.atleast_2d(as_membership(cast(ArrayLike, given["membership"]), "membership"))
    if "classes" in given and not is_regression:
        given = align_classes(given, len(membership), values, notices)
    notices += ignored([name for name in given if name not in (*needed, "inputs", "groups")])
    ragged = "Give one for each record." if is_regression else PASS_CLASSES
    arrays = {name: as_array(given[name], name, ragged) for name in needed}

    def read(prefix: str) -> Predictions:
        if is_regression:
            return _regression(prefix, arrays)
        return _predictions(prefix, arrays, len(membership), values, notices)

    records = read("")
    if membership.shape != records.logits.shape[:2]:
        raise UsageError(
            f"membership has shape {membership.shape}, and logits {records.logits.shape}. Give one "
            "flag for each model and record, with models along the first axis."
        )
    if not (membership.any(1) & ~membership.all(1)).any():
        raise UsageError(
            "No model has both members and non-members among the records, so none can be "
            "attacked. Add records that the target did not train on, and some that it did."
        )
    population = None
    if has_population:
        population = read("population_")
        if population.logits.shape[::2] != records.logits.shape[::2]:
            raise UsageError(
                f"population_logits has shape {population.logits.shape}, and logits "
                f"{records.logits.shape}. Query the same models on both."
            )
    inputs = _inputs(given["inputs"], len(records.labels), notices) if "inputs" in given else None
    people = one_name_each(given.get("groups"), "groups", len(records.labels))
    return Outputs(records, membership, population, tuple(notices), inputs, people)


def _regression(prefix: str, arrays: dict[str, np.ndarray]) -> Predictions:
    given = arrays[f"{prefix}predictions"]
    targets = as_targets(arrays[f"{prefix}targets"]).indices
    flat = np.atleast_2d(given[..., 0] if given.shape[-1:] == (1,) else given)
    if flat.dtype.kind not in "fiu" or flat.shape[1:] != targets.shape:
        raise UsageError(
            f"{prefix}predictions are {given.dtype} {list(given.shape)}, for {len(targets):,} "
            "targets. Give numbers, as [models, records]."
        )
    if not np.isfinite(flat).all():
        raise UsageError(
            f"{prefix}predictions has NaN or infinity. Leave out any model whose training diverged."
        )
    return Predictions(flat[..., None].astype(np.float64), targets)


def _predictions(
    prefix: str,
    arrays: dict[str, np.ndarray],
    models: int,
    values: str | None,
    notices: list[Notice],
) -> Predictions:
    name = f"{prefix}logits"
    logits = arrays[name]
    labels = arrays[f"{prefix}labels"]
    if logits.dtype.kind not in "fiu" or labels.dtype.kind not in "fiub":
        raise UsageError(
            f"{name} is of type {logits.dtype} and its labels {labels.dtype}. Give numbers, with "
            "each label as the index of its logit, or name the columns in an array called classes."
        )
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    shape = logits.shape
    if shape == (models, *labels.shape):
        logits = logits[..., None]
    elif models == 1 and logits.ndim in (1, 2):
        logits = logits[None] if logits.ndim == 2 else logits[None, :, None]
    if logits.ndim != 3 or logits.shape[1:2] != labels.shape or not logits.size:
        raise UsageError(
            f"{name} has shape {shape}, and {prefix}labels {labels.shape}. Give logits as "
            "[models, records, classes] and labels as [records]."
        )
    if not np.isfinite(labels).all():
        raise UsageError(f"{prefix}labels has NaN or infinity. Leave out records without a label.")
    _refuse_regression(prefix, logits, labels)
    classes = max(logits.shape[-1], 2)
    require_count(classes, "classes", "Merge some of the classes.")
    if not np.isin(labels, np.arange(classes)).all():
        raise UsageError(
            f"{prefix}labels run from {labels.min()} to {labels.max()}, and there are "
            f"{classes} logits a record. Number the classes from 0."
        )
    labels = labels.astype(np.int64)
    return Predictions(as_logits(name, logits, labels, values, notices), labels)


def _refuse_regression(prefix: str, outputs: np.ndarray, labels: np.ndarray) -> None:
    """Raises if the labels look like a regression's targets and not like classes."""
    fractional = labels.dtype.kind == "f" and (labels != np.round(labels)).any()
    if fractional or (outputs.shape[-1] == 1 and len(np.unique(labels)) > 2):
        raise UsageError(
            f"{prefix}labels take {len(np.unique(labels)):,} values from {labels.min():g} to "
            f"{labels.max():g}, with {counted(outputs.shape[-1], 'output')} a record. That "
            "looks like a regression. If it is, call the arrays predictions and targets. For a "
            "classifier, give a logit for each class, and labels that are their indices."
        )


def _inputs(given: object, records: int, notices: list[Notice]) -> np.ndarray | None:
    """Returns the inputs, or None with a note if they are unusable, as few attacks need them."""
    try:
        inputs = as_array(given, "inputs")
    except ValueError:  # Records of different lengths, such as texts.
        inputs = np.empty(len(given) if isinstance(given, Sized) else 0, object)
    if inputs.dtype.kind not in "fiub" or inputs.shape[:1] != (records,) or not inputs.size:
        cause = f"it is {inputs.dtype} {list(inputs.shape)}, not numbers for {records:,} records"
    elif not np.isfinite(inputs).all():
        cause = "it holds NaN or infinity"
    else:
        return inputs
    text = f"The surrogate attacks cannot use inputs: {cause}. Save what the models take."
    notices.append(note("unusable_inputs", text))
    return None
