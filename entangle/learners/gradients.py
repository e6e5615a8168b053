"""What boosting and calibration add up over the members, and the noise that hides one person."""

import math

import jax
import jax.numpy as jnp

from entangle.engine.stages import Data
from entangle.numerics import trees
from entangle.numerics.randomness import normal
from entangle.types import Array, Scalar

#: Under noise, a regression's error counts up to so many deviations of the targets.
_LARGEST_ERROR = 3.0


def residuals(outputs: Array, targets: Array) -> tuple[Array, Array]:
    """Returns the first and second derivatives of the ordinary loss by each output."""
    if outputs.shape[1] == 1:
        return outputs - targets.reshape(-1, 1), jnp.ones_like(outputs)
    probabilities = jax.nn.softmax(outputs)
    errors = probabilities - jax.nn.one_hot(targets, outputs.shape[1])
    return errors, probabilities * (1 - probabilities)


def largest_residual(outputs: int) -> float:
    """The norm that a classifier's first derivatives never pass, and a regression's seldom."""
    return math.sqrt(2) if outputs > 1 else _LARGEST_ERROR


def persons(data: Data) -> Array:
    """Numbers each member's person. Where there are no people, each record is one."""
    members = trees.length(data.members)
    people = data.member_people
    if people is None:
        return jnp.arange(members)
    # The padding leads to the entry after the last.
    return jnp.zeros(members + 1, int).at[people].set(jnp.arange(len(people))[:, None])[:-1]


def weights(data: Data, class_weights: tuple[float, ...] | None, *, by_person: bool) -> Array:
    """Returns each member's weight. With `by_person`, nobody's add up to more than 1."""
    targets = data.members[1]
    own = jnp.ones(len(targets)) if class_weights is None else jnp.array(class_weights)[targets]
    if not by_person:
        return own
    whose = persons(data)
    return own / max(class_weights or [1]) / jnp.bincount(whose, length=len(whose))[whose]


def noisy_sums(
    key: Array, rows: Array, weights: Array, bins: Array, count: int, bound: float, noise: Scalar
) -> Array:
    """Adds up the weighted rows in each of `count` bins, each clipped to a norm of `bound`.

    It is a Gaussian mechanism with the multiplier `noise`, for rows whose weights add up to 1.
    """
    norms = jnp.linalg.norm(rows, axis=1, keepdims=True)
    # A row that overflows counts as zero, or its NaN would give the record away.
    clipped = jnp.where(jnp.isfinite(norms), rows * bound / jnp.maximum(norms, bound), 0)
    sums = jax.ops.segment_sum(weights[:, None] * clipped, bins, count)
    return sums + noise * bound * normal(key, sums.shape)
