"""Turns an array of numbers, words or one-hot rows into class indices."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from entangle.data.limits import require_count
from entangle.errors import UsageError
from entangle.messages import some


class Labels(NamedTuple):
    """Each record's class index, the names of the classes, and notes for the user."""

    indices: np.ndarray
    classes: tuple[str, ...]
    notes: tuple[str, ...]


def encode_labels(labels: np.ndarray, classes: Sequence[str] | None = None) -> Labels:
    """Converts labels to indices from 0. Given `classes`, they must already index into it."""
    if labels.ndim == 2 and labels.shape[1] > 1:
        classes = classes or [str(index) for index in range(labels.shape[1])]
        labels = _from_one_hot(labels)
    if labels.shape[1:] not in ((), (1,)):
        raise UsageError(
            f"The labels have shape {labels.shape}. Give one class per record, as [records] or "
            "as one-hot [records, classes]."
        )
    labels = _as_integers_or_text(labels.ravel())
    values = np.unique(labels)
    require_classes(values.tolist())
    if classes is None and len(values) > max(50, len(labels) / 2):
        raise UsageError(
            f"The labels have {len(values):,} different values in {len(labels):,} records, so "
            "they look continuous or like identifiers. For a quantity, set data.task to "
            "'regression'."
        )
    numbered = labels.dtype.kind == "i"
    # Column k of a user's checkpoint means label k, so small gaps are not closed.
    if classes is None and numbered and values[0] >= 0 and values[-1] < max(100, 4 * len(values)):
        classes = [str(index) for index in range(values[-1] + 1)]
    if classes is None:
        names = tuple(map(str, values))
        notes = [f"Numbered the labels {some(values.tolist())} from 0."] if numbered else []
        return Labels(np.searchsorted(values, labels).astype(np.int32), names, tuple(notes))

    require_classes(classes)
    if not numbered or values[0] < 0 or values[-1] >= len(classes):
        raise UsageError(
            f"The labels run from {values[0]} to {values[-1]}, but there are {len(classes):,} "
            "class names. Give one name per class, and labels that count from 0."
        )
    empty = [classes[index] for index in np.setdiff1d(np.arange(len(classes)), values)]
    notes = [f"Some classes have no records: {some(empty)}."] if empty else []
    return Labels(labels.astype(np.int32), tuple(classes), tuple(notes))


def as_targets(labels: np.ndarray) -> Labels:
    """Checks the targets of a regression, which has no classes."""
    if labels.dtype.kind not in "biuf" or labels.shape[1:] not in ((), (1,)):
        raise UsageError(
            f"The targets are {labels.dtype} {list(labels.shape)}. A regression needs one number "
            "a record."
        )
    if not (finite := np.isfinite(labels.ravel())).all():
        raise UsageError(f"The target of record {finite.argmin()} is not finite. Drop that record.")
    return Labels(labels.ravel().astype(np.float64), (), ())


def require_classes(classes: Sequence[object]) -> None:
    """Raises a `UsageError` if there are fewer than two classes, or too many."""
    if len(classes) < 2:
        raise UsageError(
            f"There is only the class {some(classes)}, and a classifier needs at least two "
            "classes. Add records of other classes."
        )
    require_count(len(classes), "classes", "Merge some of the classes.")


def _from_one_hot(labels: np.ndarray) -> np.ndarray:
    valid = ((labels == 1).sum(1) == 1) & ((labels == 0).sum(1) == labels.shape[1] - 1)
    if not valid.all():
        raise UsageError(
            f"The labels have shape {labels.shape}, but row {valid.argmin()} is not one-hot. "
            "Give one class per record; for probabilities, that is labels.argmax(1)."
        )
    return labels.argmax(1)


def _as_integers_or_text(labels: np.ndarray) -> np.ndarray:
    if labels.dtype.kind == "O":  # As pandas holds text.
        values = labels.tolist()
        if len({isinstance(value, str) for value in values}) > 1:
            raise UsageError("The labels mix text with other values. Drop unlabeled records.")
        labels = np.array(values)
    if labels.dtype.kind == "S":
        return np.strings.decode(labels, "utf-8", "backslashreplace")
    if labels.dtype.kind == "U":
        return labels
    if labels.dtype.kind not in "biuf":
        raise UsageError(f"The labels are of type {labels.dtype}. Use integers or text.")
    with np.errstate(invalid="ignore"):
        integers = labels.astype(np.int64)
    if (wrong := integers != labels).any():
        raise UsageError(
            f"The label of record {wrong.argmax()} is {labels[wrong.argmax()]}, which is not a "
            "class. Drop unlabeled records, or for a quantity, set data.task to 'regression'."
        )
    return integers
