"""Measures of how well a membership-inference attack works.

An attack gives each record a score, which should be higher for *members* (the records that the
model was trained on) than for non-members.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from entangle.errors import UsageError

__all__ = ["auc", "tpr_at_fpr"]


def auc(scores: ArrayLike, is_member: ArrayLike) -> float:
    """Measures how often an attack scores a training record above a record that was not trained on.

    This is the area under the ROC curve (AUC): the chance that a random member outscores a random
    non-member, with a tie counting half. It is an average over all records, so it can hide a few
    that are badly exposed. Read it together with `tpr_at_fpr`.

    Args:
        scores: The attack's score for each record, in any shape. Higher means "member".
        is_member: Whether the model was trained on each record, in the same shape.

    Returns:
        A number from 0 to 1. Guessing gives 0.5, and a perfect attack gives 1.

    Raises:
        UsageError: If the shapes differ, a score is NaN, or there are no members or no non-members.

    Example:
        The member has the higher score in three of the four pairs of a member and a non-member.

        >>> from entangle import metrics
        >>> metrics.auc([3, 1, 2, 0], [True, True, False, False])
        0.75
    """
    members, others = map(np.sort, _split(scores, is_member))
    # Four times as fast as SciPy's ranks, which also take most of a second to import.
    below = np.searchsorted(others, members, "left") + np.searchsorted(others, members, "right")
    return float(np.mean(below / (2 * len(others))))


def tpr_at_fpr(scores: ArrayLike, is_member: ArrayLike, fpr: float) -> float:
    """Measures the share of training records that an attack finds while rarely flagging others.

    The attack flags every record whose score is above a threshold. The true-positive rate (TPR) is
    the share of members that it flags, and the false-positive rate (FPR) is the share of
    non-members. Nothing is interpolated, so the result is one that some threshold really attains.

    Args:
        scores: The attack's score for each record, in any shape. Higher means "member".
        is_member: Whether the model was trained on each record, in the same shape.
        fpr: The highest false-positive rate to allow, from 0 to 1. For 1%, write 0.01.

    Returns:
        The highest TPR of any threshold whose FPR is at most `fpr`. Guessing gives about `fpr`.

    Raises:
        UsageError: If `fpr` is out of range, the shapes differ, a score is NaN, or there are no
            members or no non-members.

    Example:
        One of the two members scores above every non-member.

        >>> from entangle import metrics
        >>> metrics.tpr_at_fpr([3, 1, 2, 0], [True, True, False, False], fpr=0.0)
        0.5

    References:
        Carlini et al. (2022), "Membership Inference Attacks From First Principles",
        <https://arxiv.org/abs/2112.03570>.
    """
    if not 0 <= fpr <= 1:
        raise UsageError(f"fpr is {fpr}, but must be from 0 to 1. For 1%, write 0.01.")
    members, others = map(np.sort, _split(scores, is_member))
    allowed = false_positives(fpr, len(others))
    return 1.0 if allowed >= len(others) else float(np.mean(members > others[~allowed]))


def false_positives(fpr: float, non_members: float) -> int:
    """The number of false positives that a rate allows, rounded down.

    A tiny tolerance makes 0.29 of 100 give 29, although the floats multiply to 28.999...
    """
    return math.floor(fpr * non_members * (1 + 1e-12))


def as_membership(values: ArrayLike, name: str) -> np.ndarray:
    """Converts membership flags to booleans, and refuses any value other than 0 or 1."""
    array = np.asarray(values)
    if array.dtype != bool and not np.isin(array, (0, 1)).all():
        raise UsageError(f"{name} must hold only True and False, or 1 and 0.")
    return array.astype(bool, copy=False)


def _split(scores: ArrayLike, is_member: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Checks the input, and returns the members' scores and the non-members' scores."""
    values = np.asarray(scores, np.float64)
    flags = as_membership(is_member, "is_member")
    if values.shape != flags.shape:
        raise UsageError(
            f"scores has shape {values.shape} and is_member {flags.shape}. Pass one flag a score."
        )
    if np.isnan(values).any():
        raise UsageError("Some scores are NaN. Check whether the model's training diverged.")
    if flags.all() or not flags.any():
        raise UsageError("is_member must mark at least one member and one non-member.")
    return values[flags], values[~flags]
