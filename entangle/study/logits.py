"""Checks that a user's module returns logits, and not probabilities."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from entangle.data.limits import require_memory
from entangle.errors import UsageError
from entangle.models.network import FIXED, Network, split_state
from entangle.numerics import trees
from entangle.types import PyTree, Variables

#: Logits can all lie from 0 to 1 by luck, but not for this many draws of the weights.
_DRAWS = 8
#: Allows for rounding, and for the small constant that is often added to keep a log finite.
_SLACK = 1e-3


def refuse_probabilities(network: Network, shapes: PyTree, inputs: np.ndarray) -> None:
    """Raises if the outputs stay from 0 to 1 whatever the weights, in either mode."""
    size = trees.size(shapes)
    require_memory(12 * size, f"Checking {size:,} weights", "Lower the model's size.")

    @jax.jit
    def outputs(variables: Variables, inputs: jax.Array) -> jax.Array:
        training, _ = network.apply_training(*split_state(variables), inputs, jax.random.key(0))
        return jnp.stack([network.apply(variables, inputs).ravel(), training.ravel()])

    rng, within, seen = np.random.default_rng(0), np.ones(2, bool), np.zeros(2, bool)
    for _ in range(_DRAWS):
        found = np.asarray(outputs(_draw(rng, shapes), inputs))
        # Random weights can give NaN where real ones never do. That says nothing either way.
        within &= ~((found < 0) | (found > 1 + _SLACK)).any(1)
        seen |= (found > 0).any(1)
        if not within.any():
            return
    if (within & seen).any():
        raise UsageError(
            "The module's outputs are always from 0 to 1, so it seems to end in a softmax or "
            "sigmoid. The loss applies a softmax itself, and the attacks would miss most of the "
            "leak. Remove that last step, so that the module returns logits."
        )


def _draw(rng: np.random.Generator, shapes: PyTree) -> Variables:
    """Large random weights, since the module's own start can be small or zero, and unit state."""

    def weights(leaf: Any) -> np.ndarray:
        scale = 3 / math.sqrt(math.prod(leaf.shape[:-1]) or 1)
        return np.asarray(scale * rng.standard_normal(leaf.shape, np.float32), leaf.dtype)

    def state(leaf: Any) -> np.ndarray:
        return np.ones(leaf.shape, leaf.dtype)

    return {
        kind: jax.tree.map(weights if kind in ("params", FIXED) else state, leaves)
        for kind, leaves in shapes.items()
    }
