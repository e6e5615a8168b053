"""HAMP (Chen and Pattabiraman 2024): train to be unsure, and hide what confidence is left."""

import math

import jax
import jax.numpy as jnp
from flax import struct
from jax.scipy import special

from entangle.defenses.base import Defense
from entangle.numerics import losses
from entangle.types import Array, Scalar


class HAMP(Defense):
    """KL to soft labels of entropy γ log K, minus α times the prediction's entropy.

    Attributes:
        reduction: With `"mean"`, the KL term is averaged over the K classes, as in the authors'
            code, so that their α and learning rates carry over. By default it is their sum.
    """

    for_sequences = False
    masks_outputs = True

    gamma: float = 0.5
    alpha: float = 0.001
    reduction: str | None = struct.field(pytree_node=False, default=None)

    def loss(self, logits: Array, targets: Array, epoch: Array) -> Array:
        classes = logits.shape[-1]
        kept = label_probability(self.gamma, classes)
        soft = jnp.where(jax.nn.one_hot(targets, classes), kept, (1 - kept) / (classes - 1))
        divergence = super().loss(logits, soft, epoch) - self.gamma * math.log(classes)
        if self.reduction == "mean":
            divergence /= classes
        return divergence - self.alpha * losses.entropy(logits).mean()

    def release(self, logits: Array, random_logits: Array) -> Array:
        # Ranking the negated logits sends a tie to the first class, as argmax does.
        places = jnp.argsort(jnp.argsort(-logits))
        return jnp.take_along_axis(jnp.sort(random_logits, descending=True), places, axis=-1)


def label_probability(gamma: Scalar, classes: int) -> Array:
    """The probability on the label that gives entropy γ log K, with the rest spread evenly."""

    def narrow(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bounds[0] + bounds[1]) / 2
        entropy = special.entr(middle) + (classes - 1) * special.entr((1 - middle) / (classes - 1))
        too_flat = entropy > gamma * math.log(classes)
        return jnp.where(too_flat, middle, bounds[0]), jnp.where(too_flat, bounds[1], middle)

    return jax.lax.fori_loop(0, 24, narrow, (jnp.float32(1 / classes), jnp.float32(1)))[1]
