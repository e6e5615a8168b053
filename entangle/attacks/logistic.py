"""The ridge logistic regression by which the combined attacks weigh their evidence.

It takes Newton steps. Forming the Hessian from all examples would take most of an audit's time, so
each step is found by conjugate gradients, which a Hessian from a few examples only speeds up.
"""

from collections.abc import Callable

import numpy as np
from scipy import linalg, special

RIDGE = 3.0
NEWTON_STEPS = 6
#: A step is exact once it misses no more than about this much log-likelihood, over all examples.
_TOLERANCE = 1e-5
#: The rough Hessian takes so many examples for each feature.
_EXAMPLES_A_FEATURE = 3

_Map = Callable[[np.ndarray], np.ndarray]


def fit(features: np.ndarray, answers: np.ndarray) -> np.ndarray:
    """Returns the weights for float32 `[features, examples]`, and each example's true or false."""
    weights = np.zeros(len(features), np.float32)
    squares = np.einsum("fe,fe->e", features, features)
    for _ in range(NEWTON_STEPS):
        predicted = special.expit(weights @ features)
        slope = features @ (answers - predicted) - RIDGE * weights
        if slope @ slope <= RIDGE * _TOLERANCE:
            break
        curvature = predicted * (1 - predicted)
        weights += _step(features, curvature, slope, _rough_inverse(features, curvature, squares))
    return weights


def _step(
    features: np.ndarray, curvature: np.ndarray, slope: np.ndarray, rough_inverse: _Map
) -> np.ndarray:
    """Divides the slope by the Hessian, by preconditioned conjugate gradients."""
    step = np.zeros_like(slope)
    residual = slope
    direction = rough_inverse(residual)
    missed = residual @ direction
    for _ in range(len(slope)):
        image = features @ (curvature * (direction @ features)) + RIDGE * direction
        length = missed / (direction @ image)
        step += length * direction
        residual = residual - length * image
        guess = rough_inverse(residual)
        before = missed
        missed = residual @ guess
        if not missed > _TOLERANCE:
            break
        direction = guess + missed / before * direction
    return step


def _rough_inverse(features: np.ndarray, curvature: np.ndarray, squares: np.ndarray) -> _Map:
    """Inverts the Hessian of some examples, each picked in proportion to its share of the trace."""
    running = np.cumsum(curvature * squares, dtype=float)
    picks = _EXAMPLES_A_FEATURE * len(features)
    spacing = running[-1] / picks
    picked = np.unique(np.searchsorted(running, spacing * (np.arange(picks) + 0.5)))
    # An example that is sure to be picked stands only for itself.
    shares = np.maximum(curvature[picked], spacing / squares[picked])
    weighted = features.take(picked, axis=1) * np.sqrt(shares, dtype=np.float32)
    hessian = weighted @ weighted.T
    hessian[np.diag_indices_from(hessian)] += RIDGE
    factor = linalg.cholesky(hessian.T, overwrite_a=True, check_finite=False)
    solve = linalg.blas.strsv
    return lambda vector: solve(factor, solve(factor, vector, trans=1))
