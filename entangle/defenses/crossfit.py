"""Cross-fit distillation, also called knowledge cross-distillation (KCD)."""

from typing import Annotated

from entangle.components.rules import COUNT, FRACTION
from entangle.defenses.base import Teacher, TrainingRun
from entangle.defenses.distillation import Distillation
from entangle.errors import UsageError
from entangle.types import Array, Examples


class CrossFit(Distillation):
    """Labels each member by a teacher that never saw it (Chourasia et al. 2022, arXiv 2111.01363).

    Its neighbors are labeled by teachers that did, so it still shows in the outputs around it.

    Attributes:
        temperature: Divides the teachers' logits. More gives flatter targets.
        folds: How many teachers there are; each leaves out one fold of the members.
        share: The share of the true label that is mixed back in.
        teacher_epochs: How long each teacher trains, by default as long as the base model.
    """

    folds: Annotated[int, COUNT] = 5
    share: Annotated[float, FRACTION] = 0.0
    teacher_epochs: Annotated[int | None, COUNT] = None

    def check(self, run: TrainingRun) -> None:
        if not 2 <= self.folds <= run.records:
            raise UsageError(f"folds must be from 2 to the number of members, {run.records}.")

    def teacher(self) -> Teacher:
        return Teacher(self.folds, self.teacher_epochs)

    def training_set(self, members: Examples, reference: Examples, taught: Array) -> Examples:
        return members[0], self._mixed(taught, members[1], self.share)
