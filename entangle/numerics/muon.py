"""Muon (Jordan et al. 2024), which steps about equally far along all directions of a matrix."""

import jax
import jax.numpy as jnp
import optax

from entangle.types import Array, PyTree, Scalar

_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 3


def muon(
    learning_rate: optax.ScalarOrSchedule, momentum: Scalar = 0.9, weight_decay: Scalar = 0.0
) -> optax.GradientTransformation:
    """SGD with Nesterov momentum, whose step is orthogonalized for each matrix or filter bank.

    Decoupled weight decay bounds their norms. It spares the vectors, since a decay that strong
    would shrink the normalization layers' scales. Airbench rescales each filter bank instead, which
    would shift the free weights against the frozen ones, and fails on a matrix that starts at zero.
    `optax.contrib.muon` gives the vectors to Adam, and its options differ between our versions.
    """
    return optax.chain(
        optax.trace(momentum, nesterov=True),
        optax.stateless_with_tree_map(lambda step, _: orthogonalized(step)),
        optax.add_decayed_weights(weight_decay, _matrices),
        optax.scale_by_learning_rate(learning_rate),
    )


def _matrices(params: PyTree) -> PyTree:
    return jax.tree.map(lambda weights: jnp.ndim(weights) >= 2, params)


def orthogonalized(step: Array) -> Array:
    """Moves the singular values toward 1 by Newton-Schulz iterations, and leaves a vector alone.

    The last axis gives the matrix's columns, and all the others its rows.
    """
    if step.ndim < 2:
        return step
    matrix = step.reshape(-1, step.shape[-1])
    is_tall = matrix.shape[0] > matrix.shape[1]
    wide = matrix.T if is_tall else matrix
    wide = wide / (jnp.linalg.norm(wide) + 1e-12)
    linear, cubic, quintic = _COEFFICIENTS
    for _ in range(_ITERATIONS):
        gram = wide @ wide.T
        wide = linear * wide + (cubic * gram + quintic * gram @ gram) @ wide
    return (wide.T if is_tall else wide).reshape(step.shape)
