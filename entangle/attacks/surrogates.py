"""Probes that need no further queries: what a model's outputs elsewhere predict at a record.

A regression from inputs to logits is fitted on all the other records. A defense that hides a member
in its own output leaves it in its neighbors', and so in this prediction. Both regressions are
linear in the logits, so one factorization serves every model.
"""

import functools
import math

import numpy as np
from scipy import linalg, sparse

from entangle.attacks.signals import centered_signals

#: What `Surrogates.signals` gives.
SIGNALS = ("own", "spread", "surrogate", "kernel", "dent", "misfit")
#: Beyond these, the regressions would be too coarse to help, or the logits too many to store.
MOST_RECORDS, MOST_LOGITS = 2**18, 2**24
#: Wider inputs are projected to this many features.
MOST_FEATURES = 1024
#: The kernel regression is exact on up to this many records. More are split into parts.
LARGEST_PART = 4096
#: Neither factorization holds more numbers than this, so the two above shrink for many records.
_MOST_HELD = 2**26
#: The ridge penalties to choose from, as multiples of the mean eigenvalue.
_PENALTIES = np.geomspace(1e-3, 10, 9)
_KERNEL_PENALTY = 0.01


def beyond_limits(records: int, classes: int) -> str | None:
    """Why the surrogates cannot take this much data, if they cannot."""
    if records <= MOST_RECORDS and records * classes <= MOST_LOGITS:
        return None
    return (
        f"The surrogates, and the attacks that build on them, take at most {MOST_RECORDS:,} "
        f"records and {MOST_LOGITS:,} logits a model. These are {records:,} records in "
        f"{classes:,} classes."
    )


class Surrogates:
    """Leave-one-out regressions on a fixed set of records. Nothing is factorized until needed."""

    #: Stands for the method in a stage's key, which already covers the records.
    fingerprint = "ridge and Gaussian kernel"

    def __init__(self, inputs: np.ndarray, labels: np.ndarray):
        self._inputs, self._labels = inputs, labels

    def signals(self, logits: np.ndarray) -> dict[str, np.ndarray]:
        """`[records, signals]` arrays from one model's `[records, classes]` logits.

        `own`, `surrogate` and `kernel` are φ and the label's logit, as the model and the two
        regressions give them. `dent` is the kernel's label logit less the model's, and `misfit` is
        the log of their distance over all classes. `spread` is the log variance of the wrong
        classes' logits, which a defense that flattens its labels makes small for members.
        """
        logits = (logits - logits.mean(-1, keepdims=True)).astype(np.float32)
        smooth = self.kernel(logits)
        probes = {"own": logits, "surrogate": self.ridge(logits), "kernel": smooth}
        found = {name: centered_signals(np, z, self._labels) for name, z in probes.items()}
        is_wrong = self._labels[:, None] != np.arange(logits.shape[1])
        found["dent"] = found["kernel"][:, 1:] - found["own"][:, 1:]
        found["misfit"] = np.log(
            np.square(smooth - logits, dtype=float).mean(1, keepdims=True) + 1e-12
        )
        found["spread"] = np.log(logits.var(1, float, where=is_wrong, keepdims=True) + 1e-12)
        return {name: values.astype(np.float32) for name, values in found.items()}

    def ridge(self, targets: np.ndarray) -> np.ndarray:
        """At each record, the prediction of a ridge regression with an intercept on the others.

        The penalty is the one with the least leave-one-out error.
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
        """The same for a Gaussian kernel, which can follow a model that is far from linear."""
        predicted = np.empty_like(targets)
        for rows, smoother in self._kernel_parts:
            predicted[rows] = smoother @ targets[rows]
        return predicted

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
        """The hat matrix is 1/n + basis · diag(shrinkage) · basisᵀ, and `leverage` its diagonal."""
        features = self._features
        eigenvalues, directions = np.linalg.eigh(features.T @ features)
        penalties = _PENALTIES[:, None] * len(features) / features.shape[1]
        basis, shrinkages = features @ directions, 1 / (eigenvalues + penalties)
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


def _kernel_smoother(features: np.ndarray) -> np.ndarray:
    halves, kernel = np.square(features).sum(1) / 2, features @ features.T
    kernel -= halves
    kernel -= halves[:, None]
    # The bandwidth is the typical distance between two records, and the 1 is an intercept.
    np.exp(kernel / 2, out=kernel)
    kernel += 1
    kernel[np.diag_indices_from(kernel)] += _KERNEL_PENALTY
    factor = linalg.cholesky(kernel.T, overwrite_a=True, check_finite=False)
    inverse = linalg.lapack.dpotri(factor, overwrite_c=True)[0].astype(np.float32)
    diagonal = inverse.diagonal().copy()
    np.fill_diagonal(inverse, 0)
    return (inverse + inverse.T) / -diagonal[:, None]  # LAPACK fills one triangle.


def _project(flat: np.ndarray, width: int) -> np.ndarray:
    """A count sketch: each feature is added, with a random sign, to one of fewer features."""
    rng, features = np.random.RandomState(0), flat.shape[1]
    places = np.arange(features), rng.permutation(features) % width
    sketch = sparse.csr_array((rng.choice([-1.0, 1.0], features), places), (features, width))
    batches = np.array_split(flat, min(math.ceil(flat.size / 2**24), len(flat)))
    return np.concatenate([batch @ sketch for batch in batches])
