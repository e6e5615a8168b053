"""Checks the outputs of models that were trained anywhere."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from entangle.data.messages import counted, some
from entangle.errors import UsageError
from entangle.metrics import as_membership

REQUIRED = ("logits", "labels", "membership")
POPULATION = ("population_logits", "population_labels")


@dataclasses.dataclass(frozen=True)
class Predictions:
    """`[models, records, classes]` logits, with each record's label."""

    logits: np.ndarray
    labels: np.ndarray


@dataclasses.dataclass(frozen=True)
class Outputs:
    """What an audit needs, with sentences about anything that was converted."""

    records: Predictions
    membership: np.ndarray
    population: Predictions | None
    notes: tuple[str, ...]

    def only(self, rows: np.ndarray) -> "Outputs":
        """Without the other records, whose membership never varies."""
        if not (dropped := len(self.records.labels) - len(rows)):
            return self
        note = f"Set aside {counted(dropped, 'record')} that all targets saw, or none."
        records = Predictions(self.records.logits[:, rows], self.records.labels[rows])
        return Outputs(records, self.membership[:, rows], self.population, (*self.notes, note))


def check_outputs(given: Mapping[str, Any]) -> Outputs:
    """From arrays under the names of docs/outputs.md."""
    needed = REQUIRED + POPULATION * any(name in given for name in POPULATION)
    if missing := [name for name in needed if name not in given]:
        raise UsageError(
            f"There is no array {some(missing)} among {some(list(given), limit=10) or 'none'}. "
            "Save logits [models, records, classes], labels [records] and "
            "membership [models, records]."
        )
    notes = []
    if others := [name for name in given if name not in needed]:
        notes.append(f"Ignored the arrays {some(others)}.")
    arrays = {name: np.asarray(given[name]) for name in needed}
    membership = np.atleast_2d(as_membership(arrays["membership"], "membership"))
    records = _predictions("", arrays, len(membership), notes)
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
    if needed != REQUIRED:
        population = _predictions("population_", arrays, len(membership), notes)
        if population.logits.shape[::2] != records.logits.shape[::2]:
            raise UsageError(
                f"population_logits has shape {population.logits.shape}, and logits "
                f"{records.logits.shape}. Query the same models on both."
            )
    return Outputs(records, membership, population, tuple(notes))


def _predictions(
    prefix: str, arrays: dict[str, np.ndarray], models: int, notes: list[str]
) -> Predictions:
    name, logits, labels = f"{prefix}logits", arrays[f"{prefix}logits"], arrays[f"{prefix}labels"]
    if logits.dtype.kind not in "fiu" or labels.dtype.kind not in "fiub":
        raise UsageError(
            f"{name} is of type {logits.dtype} and its labels {labels.dtype}. Give numbers, with "
            "each label as the index of its logit."
        )
    labels, shape = labels[:, 0] if labels.shape[1:] == (1,) else labels, logits.shape
    if shape == (models, *labels.shape):
        logits = logits[..., None]
    elif models == 1 and logits.ndim == 2:
        logits = logits[None]
    if logits.ndim != 3 or logits.shape[1:2] != labels.shape or not logits.size:
        raise UsageError(
            f"{name} has shape {shape}, and {prefix}labels {labels.shape}. Give logits as "
            "[models, records, classes] and labels as [records]."
        )
    logits = _as_logits(name, logits, notes)
    if not np.isin(labels, np.arange(logits.shape[-1])).all():
        raise UsageError(
            f"{prefix}labels run from {labels.min()} to {labels.max()}, and there are "
            f"{logits.shape[-1]} logits a record. Number the classes from 0."
        )
    return Predictions(logits, labels.astype(np.int64))


def _as_logits(name: str, values: np.ndarray, notes: list[str]) -> np.ndarray:
    peaks = values.max(-1)
    if not np.isfinite(peaks).all():
        model, record = np.argwhere(~np.isfinite(peaks))[0]
        raise UsageError(
            f"{name} has NaN or infinity for model {model}, record {record}. "
            "Leave out any model whose training diverged."
        )
    one_output, lowest = values.shape[-1] == 1, values.min()
    if one_output:
        notes.append(f"{name} has one number a record, read as the evidence for class 1 of two.")
    if (
        lowest >= 0
        and peaks.max() <= 1
        and (one_output or np.allclose(values.sum(-1), 1, atol=0.05))
    ):
        values = np.concatenate([1 - values, values], -1) if one_output else values
        with np.errstate(divide="ignore"):
            values = np.log(values, dtype=np.promote_types(values.dtype, np.float32))
        lowest, one_output = values.min(), False
        notes.append(
            f"{name} holds probabilities, so their logarithms were used. Rounding hides the "
            "confident end, where the leak is: if you can, save the logits instead."
        )
    if one_output:
        return np.concatenate([np.zeros_like(values), values], -1)
    if lowest == -np.inf:
        zeros = np.isneginf(values)
        values = np.where(zeros, values[~zeros].min() - 1, values)
        zeros_found = counted(int(zeros.sum()), "zero")
        notes.append(f"Raised {zeros_found} among the probabilities to just below the least other.")
    return values
