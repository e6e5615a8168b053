"""Distillation: the model learns from a teacher's probabilities, and not from the true labels."""

from typing import Annotated

import jax

from entangle.components.base import Trait
from entangle.components.rules import POSITIVE
from entangle.defenses.base import Defense, Teacher
from entangle.types import Array, Examples


class Distillation(Defense):
    """Trains on a teacher's probabilities.

    Attributes:
        temperature: Divides the teacher's logits. More gives flatter targets.
    """

    requires = (Trait.CLASS_LABELS,)

    temperature: Annotated[float, POSITIVE] = 1.0

    def loss(self, logits: Array, targets: Array, epoch: Array) -> Array:
        # Flatter targets give smaller gradients, and the student would stop short of them.
        return self.temperature * super().loss(logits, targets, epoch)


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
        return reference[0], jax.nn.softmax(taught / self.temperature)
