"""Entanglement: whether the weights that leak training data are also those that a model needs.

The same code runs on NumPy arrays in float64, and on JAX arrays under `jit`, `vmap` and `pmap`.
"""

from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np

from entangle.numerics import trees
from entangle.types import ArrayT, PyTree, Scalar

RATES = (0.001, 0.01, 0.1)
#: Ranks are bounded, so a sample of this size gives their correlation to about 0.001.
MOST_RANKED = 2**20


def entanglement_statistics(
    privacy: PyTree, learnability: PyTree, params: PyTree
) -> dict[str, Scalar]:
    """Measures whether the weights that leak training data are also those that the model needs.

    If they are, the two are *entangled*, and removing the leaking weights costs accuracy. All
    weights of the pytree are compared together. To look at one layer, pass its subtree.

    Args:
        privacy: How much each weight leaks, as from `privacy_scores`.
        learnability: How much the model needs each weight, as from `learnability_scores`.
        params: The trained weights that both scores were computed for.

    Returns:
        A dictionary of scalars with the keys below, where RATE is each of 0.001, 0.01 and 0.1. A
            value is NaN where it is undefined, as for a constant score or an empty top fraction.

            - `pearson`, `spearman`: The correlation of the two scores. Above about a million
              weights, Spearman's is taken on a fixed random sample of that many.
            - `partial_pearson`, `partial_spearman`: The same, after controlling for `|weight|`.
              Both scores have it as a factor, which alone would make them correlate.
            - `overlap@RATE`: The share of one score's top fraction that is also in the other's.
              Unrelated scores give about RATE.
            - `privacy_share@RATE`, `learnability_share@RATE`: The share of that score's total that
              its own top fraction holds.

    Raises:
        UsageError: If the pytrees differ in structure or shapes.

    Example:
        These two scores put the weights in the same order.

        >>> import entangle, numpy as np
        >>> scores = np.arange(100.0)
        >>> statistics = entangle.entanglement_statistics(scores, scores**2, np.cos(scores))
        >>> round(float(statistics["spearman"]), 6), float(statistics["overlap@0.1"])
        (1.0, 1.0)

    References:
        Fang and Kim (2026), "Learnability and Privacy Vulnerability are Entangled in a Few
        Critical Weights", <https://arxiv.org/abs/2603.13186>.
    """
    trees.check_alike(params, privacy, "privacy")
    trees.check_alike(params, learnability, "learnability")
    leaves = jax.tree.leaves((privacy, learnability, params))
    on_host = all(isinstance(leaf, np.ndarray) for leaf in leaves)
    xp: ModuleType = np if on_host else jnp
    leak, need, weights = (
        xp.concatenate([xp.ravel(leaf) for leaf in jax.tree.leaves(tree)], dtype=float)
        for tree in (privacy, learnability, params)
    )
    values = (leak, need, abs(weights))
    total = len(leak)
    sample: slice | np.ndarray = slice(None)
    if total > MOST_RANKED:
        sample = np.random.RandomState(0).randint(total, size=MOST_RANKED)
    ranks = [_ranks(xp, vector[sample]) for vector in values]
    statistics = {}
    with np.errstate(divide="ignore", invalid="ignore"):
        for name, vectors in (("pearson", values), ("spearman", ranks)):
            statistics[name], statistics[f"partial_{name}"] = _correlations(xp, *vectors)
        for rate, leaking, needed in zip(RATES, _tops(xp, leak), _tops(xp, need), strict=True):
            statistics[f"overlap@{rate}"] = (leaking & needed).sum() / leaking.sum()
            statistics[f"privacy_share@{rate}"] = leak.sum(where=leaking) / leak.sum()
            statistics[f"learnability_share@{rate}"] = need.sum(where=needed) / need.sum()
    return statistics


def _tops(xp: ModuleType, values: ArrayT) -> list[ArrayT]:
    """Marks the top fraction at each rate, with ties broken by position."""
    ordered = xp.sort(values)
    marks = []
    for count in (round(rate * len(values)) for rate in RATES):
        cutoff = ordered[-max(count, 1)]
        above = values > cutoff
        tied = values == cutoff
        marks.append(above | tied & (xp.cumsum(tied, dtype="int32") <= count - above.sum()))
    return marks


def _ranks(xp: ModuleType, values: ArrayT) -> ArrayT:
    """The rank of each value. Tied values share the mean of their ranks."""
    # Imported here to keep `import entangle` quick.
    import jax.scipy.stats
    import scipy.stats

    return (scipy.stats if xp is np else jax.scipy.stats).rankdata(values)


def _correlations(xp: ModuleType, x: ArrayT, y: ArrayT, control: ArrayT) -> tuple[Scalar, Scalar]:
    """The correlation of x and y, and their partial correlation given the control."""

    def unit(vector: ArrayT) -> ArrayT:
        centered = vector - vector.mean()
        centered /= centered.max()  # Squares of tiny scores underflow float32.
        centered /= xp.sqrt((centered**2).sum())
        return centered

    x, y, control = map(unit, (x, y, control))
    xy = (x * y).sum()
    xc = (x * control).sum()
    yc = (y * control).sum()
    return xy, (xy - xc * yc) / xp.sqrt((1 - xc**2) * (1 - yc**2))
