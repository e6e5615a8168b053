"""Whether the critical weights stay the same ones: across runs, and after fine-tuning."""

import jax
import jax.numpy as jnp

from entangle import masks
from entangle.engine.procedure import Data, Model, Procedure
from entangle.models.network import Network
from entangle.numerics import trees
from entangle.procedures import Initialize, Score, Train
from entangle.types import Array, PyTree

#: What is drawn afresh in each retraining, as (θ₀, members). The batch order always is.
_CHANGES = {"batch_order": (False, False), "members": (False, True), "initial": (True, False)}


class Agreement(Procedure):
    """The share of a model's `count` critical weights that stay critical when one thing changes."""

    training: Train
    score: Score
    count: int

    def __call__(
        self, key: Array, network: Network, data: Data, initial: Model, base: Model, privacy: PyTree
    ) -> dict[str, Array]:
        mask = masks.top_count(privacy, self.count)
        init_key, train_key, score_key = jax.random.split(key, 3)
        fresh = Initialize()(init_key, network, data)
        outside = jnp.ones(trees.length(data.pool), bool).at[data.member_rows].set(False)
        others = jnp.flatnonzero(outside, size=len(data.member_rows))

        def overlap(data: Data, initial: Model, base: Model) -> Array:
            again = masks.top_count(self.score(score_key, network, data, initial, base), self.count)
            return _within(again, mask) / self.count

        def retrain(change: Array) -> Array:
            start = jax.tree.map(lambda new, old: jnp.where(change[0], new, old), fresh, initial)
            theirs = data._replace(member_rows=jnp.where(change[1], others, data.member_rows))
            return overlap(theirs, start, self.training(train_key, network, theirs, start))

        retrained = jax.lax.map(retrain, jnp.array(list(_CHANGES.values())))
        return {
            "scoring_seed": overlap(data, initial, base),
            **dict(zip(_CHANGES, retrained, strict=True)),
        }

    def passes(self) -> float:
        return 3 * self.training.passes() + 4 * self.score.passes()


class Migration(Procedure):
    """Compares the privacy score before and after a defense, at the `count` critical weights."""

    count: int

    def __call__(
        self, key: Array, network: Network, data: Data, before: PyTree, after: PyTree
    ) -> dict[str, Array]:
        mask = masks.top_count(before, self.count)
        everything = jax.tree.map(jnp.ones_like, mask)
        new_mask = masks.top_count(after, self.count)
        return {
            "still_critical": _within(new_mask, mask) / self.count,
            "share_before": _within(before, mask) / _within(before, everything),
            "share_after": _within(after, mask) / _within(after, everything),
            "share_of_new": _within(after, new_mask) / _within(after, everything),
        }


def _within(values: PyTree, mask: PyTree) -> Array:
    sums = jax.tree.map(lambda leaf, marked: jnp.sum(leaf * marked), values, mask)
    return jnp.stack(jax.tree.leaves(sums)).sum()
