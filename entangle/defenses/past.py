"""PAST, for "privacy-aware sparsity tuning"."""

from typing import Annotated

import jax
import jax.numpy as jnp

from entangle.components.rules import AMOUNT
from entangle.defenses.base import Defense, Step
from entangle.numerics import trees
from entangle.types import Array, PyTree, Variables

#: With γ unbounded, one step's penalty can throw a weight far past zero.
MOST_SENSITIVE = 10.0


class PAST(Defense):
    """Shrinks the weights on which members and non-members pull apart (arXiv 2410.06814).

    It adds strength × Σ γ^α |w| to the loss. γ is the size of the gradient of the gap between the
    two sets' losses at a weight, relative to the mean over that weight's array.

    Attributes:
        strength: The weight of the penalty. More defends more.
        alpha: How sharply the penalty singles out the sensitive weights.
    """

    uses_reference = True
    cost = 2.0

    strength: Annotated[float, AMOUNT] = 1e-4
    alpha: Annotated[float, AMOUNT] = 2.5

    def gradient(
        self, step: Step, params: PyTree, state: Variables, drawn: Array
    ) -> tuple[PyTree, Variables]:
        others = trees.length(step.reference)
        size = min(step.batch_size, others)
        rows = jax.random.choice(jax.random.fold_in(step.key, 2), others, (size,), replace=False)
        inside, updated = super().gradient(step, params, state, drawn)
        outside, _ = super().gradient(step._replace(members=step.reference), params, state, rows)

        def penalized(inside: Array, outside: Array, weights: Array) -> Array:
            gap = jnp.abs(inside - outside)
            sensitivity = jnp.minimum(gap / jnp.maximum(gap.mean(), 1e-30), MOST_SENSITIVE)
            return inside + self.strength * sensitivity**self.alpha * jnp.sign(weights)

        return jax.tree.map(penalized, inside, outside, params), updated
