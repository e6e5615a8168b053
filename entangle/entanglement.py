"""How far the weights that leak are the weights that the model needs.

The same code runs in float64 on NumPy arrays, and under `jit`, `vmap` and `pmap` on JAX's.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from entangle import trees
from entangle.types import PyTree

RATES = (0.001, 0.01, 0.1)


def entanglement_statistics(
    privacy: PyTree, learnability: PyTree, params: PyTree
) -> dict[str, Any]:
    """Compares the two scores over all weights of a pytree; pass a subtree for one layer.

    Returns:
        Scalars under these names, for each rate in 0.001, 0.01 and 0.1:

        - `pearson`, `spearman`: the correlation of the scores.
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
        xp.concatenate([xp.ravel(leaf) for leaf in jax.tree.leaves(tree)]).astype(float)
        for tree in (privacy, learnability, params)
    )
    values = leak, need, abs(weights)
    places, ranks = zip(*(_rank(xp, vector) for vector in values), strict=True)
    statistics = {}
    with np.errstate(divide="ignore", invalid="ignore"):
        for name, vectors in (("pearson", values), ("spearman", ranks)):
            statistics[name], statistics[f"partial_{name}"] = _correlations(xp, *vectors)
        for rate in RATES:
            leaking, needed = (place < round(rate * len(leak)) for place in places[:2])
            statistics[f"overlap@{rate}"] = (leaking & needed).sum() / leaking.sum()
            statistics[f"privacy_share@{rate}"] = (leak * leaking).sum() / leak.sum()
            statistics[f"learnability_share@{rate}"] = (need * needed).sum() / need.sum()
    return statistics


def _rank(xp: Any, values: Any) -> tuple[Any, Any]:
    """Places from the top, with ties broken by position, and with ties averaged."""
    order = xp.argsort(-values, stable=True)
    place, ordered = xp.argsort(order), -values[order]
    first, last = (xp.searchsorted(ordered, ordered, side=side) for side in ("left", "right"))
    return place, ((first + last) / 2)[place]


def _correlations(xp: Any, x: Any, y: Any, control: Any) -> tuple[Any, Any]:
    """The correlation of x and y, plain and with the control partialled out."""

    def unit(vector: Any) -> Any:
        centered = vector - vector.mean()
        centered = centered / abs(centered).max()  # Squares of tiny scores underflow float32.
        return centered / xp.sqrt((centered**2).sum())

    x, y, control = unit(x), unit(y), unit(control)
    xy, xc, yc = (x * y).sum(), (x * control).sum(), (y * control).sum()
    return xy, (xy - xc * yc) / xp.sqrt((1 - xc**2) * (1 - yc**2))
