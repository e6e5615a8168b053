"""How far the weights that leak are the weights that the model needs.

The same code runs in float64 on NumPy arrays, and under `jit`, `vmap` and `pmap` on JAX's.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from entangle.numerics import trees
from entangle.types import PyTree

RATES = (0.001, 0.01, 0.1)
#: Ranks are bounded, so a sample of this size gives their correlation to about 0.001.
MOST_RANKED = 2**20


def entanglement_statistics(
    privacy: PyTree, learnability: PyTree, params: PyTree
) -> dict[str, Any]:
    """Compares the two scores over all weights of a pytree; pass a subtree for one layer.

    Returns:
        Scalars under these names, for each rate in 0.001, 0.01 and 0.1:

        - `pearson`, `spearman`: the correlation of the scores. Above a million weights,
          Spearman's is taken on a fixed random sample of that many.
        - `partial_pearson`, `partial_spearman`: the same with |weight| partialled out. Both
          scores contain that factor, which alone would correlate them.
        - `overlap@RATE`: how much of one score's top fraction is in the other's. Chance is RATE.
        - `privacy_share@RATE`, `learnability_share@RATE`: the top fraction's share of the score.

        A statistic is NaN where it is undefined, as for a constant score or an empty fraction.

    >>> scores = np.arange(100.0)
    >>> statistics = entanglement_statistics(scores, scores**2, np.cos(scores))
    >>> round(float(statistics["spearman"]), 6), float(statistics["overlap@0.1"])
    (1.0, 1.0)
    """
    trees.check_alike(params, privacy, "privacy")
    trees.check_alike(params, learnability, "learnability")
    on_host = all(
        isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves((privacy, learnability, params))
    )
    xp: Any = np if on_host else jnp
    leak, need, weights = (
        xp.concatenate([xp.ravel(leaf) for leaf in jax.tree.leaves(tree)], dtype=float)
        for tree in (privacy, learnability, params)
    )
    values, total = (leak, need, abs(weights)), len(leak)
    sample: Any = slice(None)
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


def _tops(xp: Any, values: Any) -> list[Any]:
    """Marks the top fraction at each rate, with ties broken by position."""
    ordered, marks = xp.sort(values), []
    for count in (round(rate * len(values)) for rate in RATES):
        cutoff = ordered[-max(count, 1)]
        above, tied = values > cutoff, values == cutoff
        marks.append(above | tied & (xp.cumsum(tied, dtype="int32") <= count - above.sum()))
    return marks


def _ranks(xp: Any, values: Any) -> Any:
    """With ties averaged."""
    order = xp.argsort(values)
    ordered = values[order]
    first, last = (xp.searchsorted(ordered, ordered, side=side) for side in ("left", "right"))
    return ((first + last) / 2)[xp.argsort(order)]


def _correlations(xp: Any, x: Any, y: Any, control: Any) -> tuple[Any, Any]:
    """The correlation of x and y, plain and with the control partialled out."""

    def unit(vector: Any) -> Any:
        centered = vector - vector.mean()
        centered /= centered.max()  # Squares of tiny scores underflow float32.
        centered /= xp.sqrt((centered**2).sum())
        return centered

    x, y, control = unit(x), unit(y), unit(control)
    xy, xc, yc = (x * y).sum(), (x * control).sum(), (y * control).sum()
    return xy, (xy - xc * yc) / xp.sqrt((1 - xc**2) * (1 - yc**2))
