"""Defenses that change only the loss."""

import math

import jax
import jax.numpy as jnp
from flax import struct

from entangle.defenses.base import Defense, Setting
from entangle.numerics import losses
from entangle.types import Array


class CCL(Defense):
    """The convex-concave loss of Liu et al. (2024): β (α CE - (1 - α) exp(p_y))."""

    alpha: float = 0.1
    beta: float = 1.0

    def objection(self, setting: Setting) -> str | None:
        return "CCL's alpha must be from 0 to 1" if self.alpha > 1 else None

    def loss(self, logits: Array, targets: Array, epoch: Array) -> Array:
        entropy = jax.vmap(losses.cross_entropy)(logits, targets)
        concave = jnp.exp(jnp.exp(-entropy))
        return self.beta * jnp.mean(self.alpha * entropy - (1 - self.alpha) * concave)


class RelaxLoss(Defense):
    """RelaxLoss (Chen et al. 2022), which holds the mean loss near α instead of zero.

    Attributes:
        upper: The most probability that a flattened label keeps on the true class.
        form: `"tables"` or `"images"`, the two losses in the authors' code. In both, the gradient
            flows through the flattened labels. By default it is the loss for tables, with those
            labels held constant.
    """

    for_sequences = False

    alpha: float = 1.0
    upper: float = 1.0
    form: str | None = struct.field(pytree_node=False, default=None)

    def objection(self, setting: Setting) -> str | None:
        classes = setting.classes
        if self.alpha < math.log(classes):
            return None
        return (
            f"RelaxLoss's alpha must be below {math.log(classes):.2f}, the loss of guessing among "
            f"{classes} classes, or the model learns nothing"
        )

    def loss(self, logits: Array, targets: Array, epoch: Array) -> Array:
        classes, each = logits.shape[-1], -losses.label_log_probability(logits, targets)
        # A tie with `upper` keeps its whole gradient, as under PyTorch's clamp.
        kept = jnp.where(jnp.exp(-each) <= self.upper, jnp.exp(-each), self.upper)[:, None]
        if self.form is None:
            kept = jax.lax.stop_gradient(kept)
        flat = jnp.where(jax.nn.one_hot(targets, classes), kept, (1 - kept) / (classes - 1))
        flattened = jax.vmap(losses.cross_entropy)(logits, flat)
        if self.form == "images":
            flattened = (logits.argmax(-1) != targets) * flattened - each
        mean = super().loss(logits, targets, epoch)
        odd = jnp.where(mean > self.alpha, mean, flattened.mean())
        return jnp.where(epoch % 2 == 0, jnp.abs(mean - self.alpha), odd)
