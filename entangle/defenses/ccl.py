"""The convex-concave loss (CCL)."""

from typing import Annotated

import jax
import jax.numpy as jnp

from entangle.components.base import Trait
from entangle.components.rules import AMOUNT, POSITIVE
from entangle.defenses.base import Defense, TrainingRun
from entangle.errors import UsageError
from entangle.types import Array


class CCL(Defense):
    """Adds a concave term to the loss, so that members' losses stay spread out.

    The loss is β (α CE - (1 - α) exp(p)), where p is the label's probability (Liu et al. 2024).

    Attributes:
        alpha: The share of plain cross-entropy, from 0 to 1. Less defends more.
        beta: Scales the whole loss.
    """

    requires = (Trait.PROBABILITIES,)

    alpha: Annotated[float, AMOUNT] = 0.1
    beta: Annotated[float, POSITIVE] = 1.0

    def check(self, run: TrainingRun) -> None:
        if self.alpha > 1:
            raise UsageError("CCL's alpha must be from 0 to 1.")

    def loss(self, logits: Array, targets: Array, epoch: Array) -> Array:
        entropy = jax.vmap(self.example_loss)(logits, targets)
        concave = jnp.exp(jnp.exp(-entropy))
        return self.beta * jnp.mean(self.alpha * entropy - (1 - self.alpha) * concave)
