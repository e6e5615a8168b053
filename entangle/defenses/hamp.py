"""HAMP, for "high accuracy and membership privacy"."""

import math
from typing import Annotated

import jax
import jax.numpy as jnp
from jax.scipy import special

from entangle.components.base import Trait
from entangle.components.rules import AMOUNT, FRACTION, one_of
from entangle.defenses.base import Defense
from entangle.numerics import losses
from entangle.types import Array, Scalar


class HAMP(Defense):
    """Trains the model to be unsure, and hides what confidence is left from its users.

    The loss is the KL divergence to soft labels, minus α times the prediction's entropy. The
    released logits are those of a random input, in the true order (Chen and Pattabiraman 2024).

    Attributes:
        gamma: The soft labels' entropy, as a share of the most possible. More defends more.
        alpha: The weight of the reward for entropy.
        reduction: With `"mean"`, the KL term is averaged over the K classes, as in the authors'
            code, so that their α and learning rates carry over. By default it is their sum.
    """

    requires = (Trait.CLASS_LABELS, Trait.REAL_INPUTS)

    gamma: Annotated[float, FRACTION] = 0.5
    alpha: Annotated[float, AMOUNT] = 0.001
    reduction: Annotated[str | None, one_of("sum", "mean")] = None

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
