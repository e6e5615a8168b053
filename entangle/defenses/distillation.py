"""Distillation: the model learns from a teacher's probabilities, and not from the true labels."""

from typing import Annotated, ClassVar

import jax

from entangle.components.base import Trait
from entangle.components.rules import POSITIVE
from entangle.defenses.base import Defense, Teacher
from entangle.numerics import losses
from entangle.types import Array, Examples


class Distillation(Defense):
    """Trains on a teacher's probabilities, or in a regression on its predictions.

    Attributes:
        temperature: Divides the teacher's logits. More gives flatter targets. A regression has
            nothing to flatten, and ignores it.
    """

    requires: ClassVar[tuple[Trait, ...]] = (Trait.ONE_TARGET,)

    temperature: Annotated[float, POSITIVE] = 1.0

    def loss(self, logits: Array, targets: Array, epoch: Array) -> Array:
        # Flatter targets give smaller gradients, and the student would stop short of them.
        scale = self.temperature if logits.shape[-1] > 1 else 1
        return scale * super().loss(logits, targets, epoch)

    def _mixed(self, logits: Array, labels: Array, share: float) -> Array:
        """Returns the teacher's answers, with a share of the true labels mixed in."""
        soft = losses.soft_targets(logits, self.temperature)
        hard = labels if soft.ndim == 1 else jax.nn.one_hot(labels, soft.shape[-1])
        return (1 - share) * soft + share * hard


class ReferenceDistillation(Distillation):
    """Trains only on the reference set, as the base model labels it.

    It follows Shejwalkar and Houmansadr (2021), and exposes the reference records in turn.

    Attributes:
        temperature: Divides the teacher's logits. More gives flatter targets.
    """

    uses_reference = True

    def teacher(self) -> Teacher:
        return Teacher()

    def training_set(self, members: Examples, reference: Examples, taught: Array) -> Examples:
        return reference[0], losses.soft_targets(taught, self.temperature)
