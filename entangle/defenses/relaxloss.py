"""RelaxLoss."""

import math
from typing import Annotated

import jax
import jax.numpy as jnp

from entangle.components.base import Trait
from entangle.components.rules import AMOUNT, FRACTION, one_of
from entangle.defenses.base import Defense, TrainingRun
from entangle.errors import UsageError
from entangle.numerics import losses
from entangle.types import Array

_FORM = one_of("tables", "images")._replace(describes_data=True)


class RelaxLoss(Defense):
    """Holds the mean training loss near α, where plain training drives it to zero.

    Below α it alternates gradient ascent with steps toward flattened labels (Chen et al. 2022).

    Attributes:
        alpha: The loss to hold. More defends more.
        upper: The most probability that a flattened label keeps on the true class.
        form: `"tables"` or `"images"`, the two losses in the authors' code. In both, the gradient
            flows through the flattened labels. By default it is the loss for tables, with those
            labels held constant.
    """

    requires = (Trait.CLASS_LABELS,)

    alpha: Annotated[float, AMOUNT] = 1.0
    upper: Annotated[float, FRACTION] = 1.0
    form: Annotated[str | None, _FORM] = None

    def check(self, run: TrainingRun) -> None:
        if self.alpha >= math.log(run.classes):
            raise UsageError(
                f"RelaxLoss's alpha must be below {math.log(run.classes):.2f}, the loss of "
                f"guessing among {run.classes} classes, or the model learns nothing."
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
