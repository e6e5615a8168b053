"""Surrogates: predict a model's output on a record from its outputs on all the other records.

A defense can make a training record's own output look ordinary, while the outputs on similar
records still show its influence. A regression from inputs to logits, fitted without the record,
brings that influence out, and needs no further queries of the model.

There are two regressions, ridge and Gaussian kernel. The predictions of both are linear in the
logits, so one matrix factorization serves every model.
"""

import functools
import math

import numpy as np
from scipy import linalg, sparse

from entangle.attacks.signals import centered_signals, residual_signals

#: The names of the signals that `Surrogates.signals` returns.
SIGNALS = ("own", "spread", "surrogate", "kernel", "dent", "misfit")
#: Beyond these, the regressions would be too coarse to help, or the logits too many to store.
MOST_RECORDS = 2**18
MOST_LOGITS = 2**24
#: Wider inputs are projected to this many features.
MOST_FEATURES = 1024
#: The kernel regression is exact on up to this many records. More are split into parts.
LARGEST_PART = 4096
#: Neither factorization holds more numbers than this, so the two above shrink for many records.
_MOST_HELD = 2**26
#: The ridge penalties to choose from, as multiples of the mean eigenvalue.
_PENALTIES = np.geomspace(1e-3, 10, 9)
_KERNEL_PENALTY = 0.01
#: So many rows of the kernel are computed at once.
_KERNEL_ROWS = 128


def beyond_limits(records: int, classes: int) -> str | None:
    """Returns a message if the data is too large for the surrogates, and else None."""
    if records <= MOST_RECORDS and records * classes <= MOST_LOGITS:
        return None
    return (
        f"The surrogates, and the attacks that build on them, take at most {MOST_RECORDS:,} "
        f"records and {MOST_LOGITS:,} logits a model. These are {records:,} records in "
        f"{classes:,} classes."
    )


class Surrogates:
    """Leave-one-out regressions on a fixed set of records, for the logits of any model.

    The factorizations are computed on first use, and then kept.
    """

    #: Identifies this method in the key of a stored result. The key covers the records already.
    fingerprint = "ridge and Gaussian kernel"
    names: tuple[str, ...] = SIGNALS

    def __init__(self, inputs: np.ndarray, labels: np.ndarray):
        self._inputs = inputs
        self._labels = labels

    def signals(self, logits: np.ndarray) -> dict[str, np.ndarray]:
        """Computes the attacks' signals from one model's `[records, classes]` logits.

        Returns:
            A `[records, signals]` array under each of these names.

            - `own`, `surrogate`, `kernel`: The log-odds of the true label (φ) and its centered
              logit, according to the model, the ridge regression and the kernel regression.
            - `dent`: The kernel regression's logit for the true label, minus the model's.
            - `misfit`: The log of their mean squared difference over all classes.
            - `spread`: The log variance of the model's logits for the wrong classes. A defense
              that trains on flattened labels makes it small for members.
        """
        logits = (logits - logits.mean(-1, keepdims=True)).astype(np.float32)
        smooth = self.kernel(logits)
        probes = {"own": logits, "surrogate": self.ridge(logits), "kernel": smooth}
        signals = {name: centered_signals(np, z, self._labels) for name, z in probes.items()}
        is_wrong = self._labels[:, None] != np.arange(logits.shape[1])
        misfit = np.square(smooth - logits, dtype=float).mean(1, keepdims=True)
        signals["dent"] = signals["kernel"][:, 1:] - signals["own"][:, 1:]
        signals["misfit"] = np.log(misfit + 1e-12)
        signals["spread"] = np.log(logits.var(1, float, where=is_wrong, keepdims=True) + 1e-12)
        return {name: values.astype(np.float32) for name, values in signals.items()}

    def ridge(self, targets: np.ndarray) -> np.ndarray:
        """Predicts each record's targets by a ridge regression on all the other records.

        The regression has an intercept. Its penalty is the one with the least leave-one-out error.
        """
        basis, shrinkages, leverages = self._ridge_factors
        centered = targets - targets.mean(0)
        coefficients = basis.T @ centered
        errors = (
            (centered - basis @ (shrinkage[:, None] * coefficients)) / (1 - leverage[:, None])
            for shrinkage, leverage in zip(shrinkages, leverages, strict=True)
        )
        return targets - min(errors, key=lambda error: np.square(error).sum())

    def kernel(self, targets: np.ndarray) -> np.ndarray:
        """Like `ridge`, with a Gaussian kernel, which can follow a far from linear model."""
        predicted = np.empty_like(targets)
        for rows, smoother in self._kernel_parts:
            predicted[rows] = smoother @ targets[rows]
        return predicted

    def along_axes_of(self, rows: slice) -> np.ndarray:
        """Returns all the inputs along the principal axes of some of them, the least first."""
        sample = self._features[rows] - self._features[rows].mean(0)
        return (self._features @ np.linalg.eigh(sample.T @ sample)[1]).astype(np.float32)

    @functools.cached_property
    def _features(self) -> np.ndarray:
        """The inputs as centered vectors, whose mean squared length is 1."""
        flat = self._inputs.reshape(len(self._inputs), -1)
        width = max(min(MOST_FEATURES, _MOST_HELD // len(flat)), 1)
        features = _project(flat, width) if flat.shape[1] > width else flat.astype(np.float64)
        features -= features.mean(0)
        return features / (math.sqrt(np.vdot(features, features) / len(features)) or 1)

    @functools.cached_property
    def _ridge_factors(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The ridge's basis, and its shrinkages and leverages for each penalty.

        The hat matrix, which maps targets to fitted values, is 1/n + basis · diag(shrinkage) ·
        basisᵀ. The leverages are its diagonal.
        """
        features = self._features
        eigenvalues, directions = np.linalg.eigh(features.T @ features)
        penalties = _PENALTIES[:, None] * len(features) / features.shape[1]
        basis = features @ directions
        shrinkages = 1 / (eigenvalues + penalties)
        leverages = 1 / len(features) + shrinkages @ np.square(basis).T
        return basis.astype("f4"), shrinkages.astype("f4"), leverages.astype("f4")

    @functools.cached_property
    def _kernel_parts(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each part's rows, with the matrix from its targets to their leave-one-out predictions."""
        records = len(self._labels)
        size = max(min(LARGEST_PART, _MOST_HELD // records), 2)
        # A record's neighbors are mostly of its class, so this order keeps them in its part.
        parts = np.array_split(np.argsort(self._labels, stable=True), math.ceil(records / size))
        return [(rows, _kernel_smoother(self._features[rows])) for rows in parts]


class ResidualSurrogates(Surrogates):
    """The same for a model that predicts a number. Its `dent` is the pull toward the target."""

    names = tuple(name for name in SIGNALS if name != "spread")

    def signals(self, logits: np.ndarray) -> dict[str, np.ndarray]:
        own = logits.astype(np.float32)
        smooth = self.kernel(own)
        probes = {"own": own, "surrogate": self.ridge(own), "kernel": smooth}
        signals = {name: residual_signals(np, z, self._labels) for name, z in probes.items()}
        signals["dent"] = (own - smooth) * np.sign(self._labels[:, None] - smooth)
        signals["misfit"] = np.log(np.square(own - smooth, dtype=float) + 1e-12)
        return {name: values.astype(np.float32) for name, values in signals.items()}


def _kernel_smoother(features: np.ndarray) -> np.ndarray:
    """The matrix that maps targets to a kernel regression's leave-one-out predictions."""
    half_norms = np.square(features).sum(1) / 2
    # Distances cancel, and so need float64. The penalty keeps the inverse within float32's reach.
    kernel = np.zeros((len(features),) * 2, np.float32)
    for start in range(0, len(features), _KERNEL_ROWS):
        end = start + _KERNEL_ROWS  # LAPACK reads only one triangle.
        exponents = features[start:end] @ features[:end].T
        exponents -= half_norms[:end] + half_norms[start:end, None]
        # The bandwidth is the typical distance between two records, and the 1 is an intercept.
        kernel[start:end, :end] = np.exp(exponents / 2) + 1
    kernel[np.diag_indices_from(kernel)] += _KERNEL_PENALTY
    factor = linalg.cholesky(kernel.T, overwrite_a=True, check_finite=False)
    inverse = linalg.lapack.spotri(factor, overwrite_c=True)[0]
    diagonal = inverse.diagonal().copy()
    np.fill_diagonal(inverse, 0)
    return (inverse + inverse.T) / -diagonal[:, None]  # LAPACK fills one triangle.


def _project(flat: np.ndarray, width: int) -> np.ndarray:
    """Shrinks inputs to `width` features by adding each, with a random sign, to one of them."""
    rng = np.random.RandomState(0)
    features = flat.shape[1]
    places = np.arange(features), rng.permutation(features) % width
    sketch = sparse.csr_array((rng.choice([-1.0, 1.0], features), places), (features, width))
    batches = np.array_split(flat, min(math.ceil(flat.size / 2**24), len(flat)))
    return np.concatenate([batch @ sketch for batch in batches])
