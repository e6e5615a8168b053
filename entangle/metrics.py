"""How well an attack's scores separate members from non-members. Higher means "member"."""

import math

import numpy as np
from numpy.typing import ArrayLike

from entangle.errors import UsageError

__all__ = ["auc", "tpr_at_fpr"]


def auc(scores: ArrayLike, is_member: ArrayLike) -> float:
    """The chance that a member outscores a non-member, with ties counting half.

    >>> auc([3, 1, 2, 0], [True, True, False, False])
    0.75
    """
    members, others = map(np.sort, _split(scores, is_member))
    below = np.searchsorted(others, members, "left") + np.searchsorted(others, members, "right")
    return float(np.mean(below / (2 * len(others))))


def tpr_at_fpr(scores: ArrayLike, is_member: ArrayLike, fpr: float) -> float:
    """The highest true-positive rate of any threshold with at most this false-positive rate.

    Nothing is interpolated: the result is one that some threshold attains.

    >>> tpr_at_fpr([3, 1, 2, 0], [True, True, False, False], 0.0)
    0.5
    """
    if not 0 <= fpr <= 1:
        raise UsageError(f"fpr is {fpr}, but must be from 0 to 1. For 1%, write 0.01.")
    members, others = map(np.sort, _split(scores, is_member))
    allowed = false_positives(fpr, len(others))
    return 1.0 if allowed >= len(others) else float(np.mean(members > others[~allowed]))


def false_positives(fpr: float, non_members: float) -> int:
    """How many false positives a rate allows; 0.29 of 100 is 29, whatever floats make of it."""
    return math.floor(fpr * non_members * (1 + 1e-12))


def as_membership(values: ArrayLike, name: str) -> np.ndarray:
    """Booleans from booleans, or from zeros and ones."""
    array = np.asarray(values)
    if array.dtype != bool and not np.isin(array, (0, 1)).all():
        raise UsageError(f"{name} must hold only True and False, or 1 and 0.")
    return array.astype(bool, copy=False)


def _split(scores: ArrayLike, is_member: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    values, flags = np.asarray(scores, np.float64), as_membership(is_member, "is_member")
    if values.shape != flags.shape:
        raise UsageError(
            f"scores has shape {values.shape} and is_member {flags.shape}. Pass one flag a score."
        )
    if np.isnan(values).any():
        raise UsageError("Some scores are NaN. Check whether the model's training diverged.")
    if flags.all() or not flags.any():
        raise UsageError("is_member must mark at least one member and one non-member.")
    return values[flags], values[~flags]
