"""PAST (arXiv 2410.06814): an L1 penalty, heaviest where members and non-members pull apart."""

import jax
import jax.numpy as jnp

from entangle.defenses.base import Defense, Step
from entangle.numerics import trees
from entangle.types import Array, PyTree, Variables

#: With γ unbounded, one step's penalty can throw a weight far past zero.
MOST_SENSITIVE = 10.0


class PAST(Defense):
    """CE + strength × Σ γ^α |w|, with γ a weight's |gradient of the loss gap| over its array's."""

    uses_reference = True
    cost = 2.0

    strength: float = 1e-4
    alpha: float = 2.5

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
