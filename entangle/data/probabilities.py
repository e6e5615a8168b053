"""Tells probabilities from logits, since an attack on one taken for the other misses the leak."""

import numpy as np

from entangle.data.messages import counted
from entangle.errors import UsageError

KINDS = ("logits", "probabilities")
#: How far arithmetic may have pushed a probability out of its range.
_SLACK = 1e-5
_SAY_WHICH = "Say which with --values=logits or --values=probabilities (values= in Python)."


def as_logits(name: str, values: np.ndarray, kind: str | None, notes: list[str]) -> np.ndarray:
    """Logits from `[models, records, classes]` values, with a note for anything that was assumed.

    `kind` is what the user says they are. One number a record is the evidence for class 1 of two.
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
    if (kind or _kind_of(name, values, notes)) == "probabilities":
        values = _logarithms(name, values, notes)
    elif values.shape[-1] == 1:
        return np.concatenate([np.zeros_like(values), values], -1)
    if values.min() == -np.inf:
        zeros = np.isneginf(values)
        values = np.where(zeros, values[~zeros].min() - 1, values)
        zeros_found = counted(int(zeros.sum()), "zero")
        notes.append(f"Raised {zeros_found} among the probabilities to just below the least other.")
    return values


def _kind_of(name: str, values: np.ndarray, notes: list[str]) -> str:
    kinds = [_kind_of_model(each) for each in values]
    if "ambiguous" in kinds:
        raise UsageError(
            f"{name} lies from 0 to 1 for model {kinds.index('ambiguous')}, as probabilities do, "
            f"but its rows do not sum to 1. {_SAY_WHICH}"
        )
    if 0 < kinds.count("probabilities") < len(kinds):
        other = next(model for model, kind in enumerate(kinds) if kind != "probabilities")
        raise UsageError(
            f"{name} looks like probabilities for model {kinds.index('probabilities')}, but not "
            f"for model {other}. Save the same kind of output for every model. {_SAY_WHICH}"
        )
    if kinds[0] == "logits" and values.min() >= 0:
        notes.append(
            f"{name} was read as logits, though it has no negative value. Counts of votes or "
            f"scaled probabilities would hide much of the leak if read so. {_SAY_WHICH}"
        )
    return kinds[0]


def _kind_of_model(values: np.ndarray) -> str:
    lowest, highest = values.min(), values.max()
    if lowest < -_SLACK:
        return "logits"
    if values.shape[-1] == 1:
        return "probabilities" if highest <= 1 + _SLACK else "logits"
    # Coarse rounding loses much of a row's sum, but also leaves zeros, which logits rarely have.
    tolerance, sums = 0.3 if lowest <= 0 else 0.05, values.sum(-1, dtype=float)
    for whole in (1, 100):
        if highest <= whole * (1 + _SLACK) and np.mean(abs(sums / whole - 1) <= tolerance) >= 0.9:
            return "probabilities"
    return "ambiguous" if highest <= 1 else "logits"


def _logarithms(name: str, values: np.ndarray, notes: list[str]) -> np.ndarray:
    if values.min() < -_SLACK or not values.max() > 0:
        raise UsageError(
            f"{name} runs from {values.min():g} to {values.max():g}, so it cannot hold "
            "probabilities. If it holds logits or log-probabilities, pass --values=logits."
        )
    values = np.maximum(values, 0, dtype=np.promote_types(values.dtype, np.float32))
    if values.shape[-1] == 1:
        whole = 1 if values.max() <= 1 + _SLACK else 100
        values = np.concatenate([np.maximum(whole - values, 0), values], -1)
    notes.append(
        f"{name} holds probabilities, so their logarithms were used. Rounding hides the "
        "confident end, where the leak is: if you can, save the logits instead."
    )
    if empty := int(np.sum(values.max(-1) == 0)):
        notes.append(f"{name} has {counted(empty, 'row')} of only zeros, read as no preference.")
    with np.errstate(divide="ignore"):
        return np.log(values)  # The attacks' signals do not depend on a row's scale.
