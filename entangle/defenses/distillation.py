"""Defenses that train on a teacher's soft labels. The teachers are in `procedures`."""

import jax

from entangle.defenses.base import Defense, Setting
from entangle.types import Array, Examples


class Distillation(Defense):
    """Trains on a teacher's probabilities at a temperature."""

    for_sequences = False

    temperature: float = 1.0

    def loss(self, logits: Array, targets: Array, epoch: Array) -> Array:
        # Flatter targets give smaller gradients, and the student would stop short of them.
        return self.temperature * super().loss(logits, targets, epoch)


class CrossFit(Distillation):
    """Knowledge cross-distillation, or KCD (Chourasia et al. 2022, arXiv 2111.01363).

    Each member is labeled by a teacher that never saw it. Its neighbors are labeled by teachers
    that did, so it still shows in the student's outputs around it.

    Attributes:
        folds: How many teachers there are; each leaves out one fold of the members.
        share: The share of the true label that is mixed back in.
    """

    folds: int = 5
    share: float = 0.0

    def objection(self, setting: Setting) -> str | None:
        if 2 <= self.folds <= setting.records:
            return None
        return f"folds must be from 2 to the number of members, {setting.records}"

    def training_set(self, members: Examples, reference: Examples, taught: Array) -> Examples:
        soft = jax.nn.softmax(taught / self.temperature)
        hard = jax.nn.one_hot(members[1], soft.shape[-1])
        return members[0], (1 - self.share) * soft + self.share * hard


class ReferenceDistillation(Distillation):
    """The base model labels the reference set (after Shejwalkar and Houmansadr 2021)."""

    uses_reference = True

    def training_set(self, members: Examples, reference: Examples, taught: Array) -> Examples:
        return reference[0], jax.nn.softmax(taught / self.temperature)
