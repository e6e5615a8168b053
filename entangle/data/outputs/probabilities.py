"""Works out whether saved outputs are logits or probabilities, and converts them to logits.

An attack that mistakes one for the other reports much less leakage than there is.
"""

import numpy as np
from scipy import special

from entangle.errors import UsageError
from entangle.messages import counted

KINDS = ("logits", "probabilities")
#: How far arithmetic may have pushed a probability out of its range.
TOLERANCE = 1e-5
_SAY_WHICH = "Say which with --values=logits or --values=probabilities (values= in Python)."


def as_logits(
    name: str, values: np.ndarray, labels: np.ndarray, kind: str | None, notes: list[str]
) -> np.ndarray:
    """Converts models' outputs to logits.

    Args:
        name: The array's name, for messages.
        values: `[models, records, classes]` outputs. A single column is class 1 of two.
        labels: `[records]` class indices, which help to tell what a single column holds.
        kind: "logits" or "probabilities", or None to detect which.
        notes: Gains a sentence for anything that was assumed.
    """
    peaks = values.max(-1)
    if not np.isfinite(peaks).all():
        model, record = np.argwhere(~np.isfinite(peaks))[0]
        raise UsageError(
            f"{name} has NaN or infinity for model {model}, record {record}. "
            "Leave out any model whose training diverged."
        )
    if values.shape[-1] == 1:
        notes.append(f"{name} has one number a record, read as the evidence for class 1 of two.")
        if kind is None:
            _check_single_column(name, values[..., 0].astype(float), labels)
    if (kind or _detect_kind(name, values, labels, notes)) == "probabilities":
        values = _log_probabilities(name, values, notes)
    elif values.shape[-1] == 1:
        return np.concatenate([np.zeros_like(values), values], -1)
    if values.min() == -np.inf:
        zeros = np.isneginf(values)
        values = np.where(zeros, values[~zeros].min() - 1, values)
        zeros_found = counted(int(zeros.sum()), "zero")
        notes.append(f"Raised {zeros_found} among the probabilities to just below the least other.")
    return values


def _check_single_column(name: str, values: np.ndarray, labels: np.ndarray) -> None:
    """Raises if `[models, records]` numbers are neither logits nor probabilities of class 1."""
    if labels.min() == labels.max():
        return
    as_logit = _brier_score(special.expit(values), labels)
    # Least squares on 0 and 1 spills a little past them, and is right on average. So may a weak
    # model's logits be, but they fit the labels better as logits.
    inside = np.mean((values >= -TOLERANCE) & (values <= 1 + TOLERANCE))
    unbiased = abs(values.mean() - labels.mean()) < 0.1
    if 0.5 < inside < 1 and unbiased and _brier_score(values, labels) < as_logit:
        raise UsageError(
            f"{name} lies mostly from 0 to 1 and averages to the labels, as a regression's "
            "predictions do. If so, call the arrays predictions and targets. If logits, pass "
            "--values=logits; if probabilities, clip them to that range."
        )
    # For a rare class, logits are all negative too, but then the two readings barely differ.
    if values.max() <= TOLERANCE and _brier_score(np.exp(values), labels) < 0.8 * as_logit:
        raise UsageError(
            f"{name} is never positive, and fits the labels as the log-probability of class 1 "
            "would. Save a column for each class. If these are logits, pass --values=logits."
        )


def _brier_score(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """Returns the mean squared error of probabilities of class 1. Lower fits the labels better."""
    return float(np.square(probabilities - labels).mean())


def _detect_kind(name: str, values: np.ndarray, labels: np.ndarray, notes: list[str]) -> str:
    # A model that gives every record the same output could be either, so the others decide.
    varying = [model for model, each in enumerate(values) if (each != each[0]).any()]
    varying = varying or [model for model, each in enumerate(values) if each.any()]
    kinds = {_detect_model_kind(values[model], labels): model for model in reversed(varying)}
    if "probabilities" in kinds and "logits" in kinds:
        raise UsageError(
            f"{name} looks like probabilities for model {kinds['probabilities']}, but not for "
            f"model {kinds['logits']}. Save the same kind of output for every model. {_SAY_WHICH}"
        )
    if "ambiguous" in kinds and values.min() >= -TOLERANCE:
        raise UsageError(
            f"{name} lies from 0 to 1 for model {kinds['ambiguous']}, as probabilities do, "
            f"but its rows do not sum to 1. {_SAY_WHICH}"
        )
    if "probabilities" in kinds:
        return "probabilities"
    if varying and values.min() >= 0:
        notes.append(
            f"{name} was read as logits, though it has no negative value. Scores that are "
            f"scaled probabilities would hide much of the leak if read so. {_SAY_WHICH}"
        )
    return "logits"


def _detect_model_kind(values: np.ndarray, labels: np.ndarray) -> str:
    lowest, highest = values.min(), values.max()
    if lowest < -TOLERANCE:
        return "logits"
    if values.shape[-1] == 1:
        column = values[:, 0].astype(float)
        is_probability = highest <= 1 + TOLERANCE or _is_percent(column, labels)
        return "probabilities" if is_probability else "logits"
    # Coarse rounding loses much of a row's sum, but also leaves zeros, which logits rarely have.
    rounded, sums = 0.3 if lowest <= 0 else 0.05, values.sum(-1, dtype=float)
    # Votes add up to any number, but exactly.
    for whole, tolerance in (1, rounded), (100, rounded), (np.median(sums), TOLERANCE):
        close = abs(sums - whole) <= tolerance * whole
        if 0 < highest <= whole * (1 + TOLERANCE) and close.mean() >= 0.9:
            return "probabilities"
    return "ambiguous" if highest <= 1 else "logits"


def _is_percent(values: np.ndarray, labels: np.ndarray) -> bool:
    """Whether one number a record fits the labels better as a percentage than as a logit."""
    if values.max() > 100 * (1 + TOLERANCE) or labels.min() == labels.max():
        return False
    return _brier_score(values / 100, labels) < _brier_score(special.expit(values), labels)


def _log_probabilities(name: str, values: np.ndarray, notes: list[str]) -> np.ndarray:
    if values.min() < -TOLERANCE or not values.max() > 0:
        raise UsageError(
            f"{name} runs from {values.min():g} to {values.max():g}, so it cannot hold "
            "probabilities. If it holds logits or log-probabilities, pass --values=logits."
        )
    values = np.maximum(values, 0, dtype=np.promote_types(values.dtype, np.float32))
    if values.shape[-1] == 1:
        whole = 1 if values.max() < 2 else 100
        if values.max() > whole * (1 + TOLERANCE):
            raise UsageError(
                f"{name} reaches {values.max():g}, so it holds neither shares nor percentages. "
                "Scale or clip the probabilities to lie from 0 to 1."
            )
        values = np.concatenate([np.maximum(whole - values, 0), values], -1)
    notes.append(
        f"{name} holds probabilities, so their logarithms were used. Rounding hides the "
        "confident end, where the leak is: if you can, save the logits instead."
    )
    if empty := int(np.sum(values.max(-1) == 0)):
        notes.append(f"{name} has {counted(empty, 'row')} of only zeros, read as no preference.")
    with np.errstate(divide="ignore"):
        return np.log(values)  # The attacks' signals do not depend on a row's scale.
