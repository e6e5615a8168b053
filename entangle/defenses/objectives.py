"""Defenses that change only the loss."""

import math

import jax
import jax.numpy as jnp

from entangle import losses
from entangle.defenses.base import Defense, Setting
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
    """RelaxLoss (Chen et al. 2022), which holds the mean loss near α instead of zero."""

    for_sequences = False

    alpha: float = 1.0
    upper: float = 1.0

    def objection(self, setting: Setting) -> str | None:
        classes = setting.classes
        if self.alpha < math.log(classes):
            return None
        return (
            f"RelaxLoss's alpha must be below {math.log(classes):.2f}, the loss of guessing among "
            f"{classes} classes, or the model learns nothing"
        )

    def loss(self, logits: Array, targets: Array, epoch: Array) -> Array:
        mean = super().loss(logits, targets, epoch)
        classes = logits.shape[-1]
        confidence = jnp.exp(losses.label_log_probability(logits, targets))
        kept = jax.lax.stop_gradient(jnp.minimum(confidence, self.upper))[:, None]
        flat = jnp.where(jax.nn.one_hot(targets, classes), kept, (1 - kept) / (classes - 1))
        odd = jnp.where(mean > self.alpha, mean, super().loss(logits, flat, epoch))
        return jnp.where(epoch % 2 == 0, jnp.abs(mean - self.alpha), odd)
