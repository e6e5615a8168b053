"""What an attacker reads off a model."""

import dataclasses
from collections.abc import Iterable
from types import ModuleType

import numpy as np
from numpy.typing import ArrayLike

from entangle.errors import UsageError
from entangle.numerics.losses import SMALLEST_ERROR
from entangle.types import Array, ArrayT

#: The further signals that take a model's weights and any mask, which `audit.white_box` adds.
WHITE_BOX = ("gradient", "refit")
#: Those that take the weights but no mask, and so are read by default.
KKT = ("kkt", "kkt_early", "kkt_first")
#: The further signal that takes the initial weights too.
SPAN = "span"
#: The further signal that takes the slopes of the logits.
SUBSPACE = "subspace"
#: The further signal that holds all of a model's logits. It comes with `Signals.inputs`.
LOGITS = "logits"


@dataclasses.dataclass(frozen=True)
class Signals:
    """The signals of every model in an audit.

    Attributes:
        records: `[models, records, queries]`, φ on the audited records.
        labels: `[records]`.
        population: `[models, population, queries]`, φ on records that no model trained on.
        population_labels: `[population]`.
        extras: Further `[models, records, queries]` signals, by name.
        inputs: `[records, directions]`, the records' centered inputs, if an attack needs them.
    """

    records: np.ndarray
    labels: np.ndarray
    population: np.ndarray | None = None
    population_labels: np.ndarray | None = None
    extras: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    inputs: np.ndarray | None = None

    def named(self, name: str | None) -> np.ndarray:
        """Returns one of the further signals, or with no name, φ."""
        return self.extras[name] if name else self.records

    def of_records(self, rows: slice) -> "Signals":
        """Returns the signals on only some of the audited records."""
        return dataclasses.replace(
            self,
            records=self.records[:, rows],
            labels=self.labels[rows],
            extras={name: values[:, rows] for name, values in self.extras.items()},
            inputs=None if self.inputs is None else self.inputs[rows],
        )

    def of_models(self, models: np.ndarray, extras: Iterable[str] = ()) -> "Signals":
        """Returns the signals of only some models, with only the named further signals."""
        return dataclasses.replace(
            self,
            records=self.records[models],
            population=None if self.population is None else self.population[models],
            extras={name: self.extras[name][models] for name in extras},
        )


def signal(logits: ArrayLike, labels: ArrayLike) -> np.ndarray:
    """Measures how sure a model is of each record's true label.

    The signal, φ, is the log-odds of that label (Carlini et al. 2022, arXiv 2112.03570). It is
    computed from logits, so that it never saturates.

    Args:
        logits: `[..., records, classes]`.
        labels: `[records]` integers.

    Returns:
        `[..., records]` signals.

    Example:
        >>> signal([[10_000.0, -10_000.0], [1.0, 1.0]], [0, 1]).tolist()
        [20000.0, 0.0]
    """
    values = np.asarray(logits, np.float64)
    classes = np.asarray(labels)
    if values.ndim < 2 or values.shape[-1] < 2 or classes.shape != values.shape[-2:-1]:
        raise UsageError(
            f"logits has shape {values.shape} and labels {classes.shape}. Pass logits as "
            "[..., records, classes], with at least two classes, and labels as [records]."
        )
    if not np.isin(classes, np.arange(values.shape[-1])).all():
        raise UsageError(f"Labels must be whole numbers from 0 to {values.shape[-1] - 1}.")
    return log_odds(np, values, classes)


def log_odds(xp: ModuleType, logits: ArrayT, labels: Array | np.ndarray) -> ArrayT:
    """`signal` without the checks, in NumPy or `jax.numpy`."""
    is_label = labels[..., None] == xp.arange(logits.shape[-1])
    others = xp.where(is_label, -xp.inf, logits)
    peak = others.max(-1)
    spread = xp.log(xp.exp(others - peak[..., None]).sum(-1))
    return xp.where(is_label, logits, 0).sum(-1) - peak - spread


def centered_signals(xp: ModuleType, logits: ArrayT, labels: Array | np.ndarray) -> ArrayT:
    """A probe's two signals along a last axis: φ, and the label's logit less the mean logit."""
    is_label = labels[..., None] == xp.arange(logits.shape[-1])
    above_mean = xp.where(is_label, logits, 0).sum(-1) - logits.mean(-1)
    return xp.stack([log_odds(xp, logits, labels), above_mean], -1)


def residual_signals(xp: ModuleType, outputs: ArrayT, targets: Array | np.ndarray) -> ArrayT:
    """A regression's two signals along a last axis: minus the log of the error, and the error."""
    residuals = outputs[..., 0] - targets
    return xp.stack([-xp.log(xp.abs(residuals) + SMALLEST_ERROR), residuals], -1)
