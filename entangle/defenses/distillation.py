"""Defenses that train on a teacher's soft labels. The teachers are in `procedures`."""

import jax

from entangle.defenses.base import Defense, Setting
from entangle.types import Array, Examples


class CrossFit(Defense):
    """Each member is labeled by a teacher that never saw it (after Tang et al. 2022).

    Attributes:
        folds: How many teachers there are; each leaves out one fold of the members.
        share: The share of the true label that is mixed back in.
    """

    for_sequences = False

    folds: int = 5
    share: float = 0.0
    temperature: float = 1.0

    def objection(self, setting: Setting) -> str | None:
        if 2 <= self.folds <= setting.records:
            return None
        return f"folds must be from 2 to the number of members, {setting.records}"

    def training_set(self, members: Examples, reference: Examples, taught: Array) -> Examples:
        soft = jax.nn.softmax(taught / self.temperature)
        hard = jax.nn.one_hot(members[1], soft.shape[-1])
        return members[0], (1 - self.share) * soft + self.share * hard


class ReferenceDistillation(Defense):
    """The base model labels the reference set (after Shejwalkar and Houmansadr 2021)."""

    for_sequences = False
    uses_reference = True

    temperature: float = 1.0

    def training_set(self, members: Examples, reference: Examples, taught: Array) -> Examples:
        return reference[0], jax.nn.softmax(taught / self.temperature)
