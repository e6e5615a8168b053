"""What is read off each arm's models, and how it becomes signals and measures of utility."""

from collections.abc import Callable

import numpy as np

from entangle.attacks.signals import Signals
from entangle.audit.leakage import Auditor
from entangle.audit.queries import Query, QueryRelease, QueryWeights
from entangle.audit.splits import Assignment
from entangle.defenses import Defense
from entangle.intervals import Estimate
from entangle.procedures import Data, Procedure
from entangle.study.arms import Arm
from entangle.study.stages import Stage

#: The arrays of all of an arm's stages, by name, with models along the first axis.
Read = dict[str, np.ndarray]
#: How long the white-box attacker refits the masked weights.
REFIT_EPOCHS = 5


class Readings:
    """For classifiers.

    Attributes:
        utility: The measure of utility that verdicts use.
    """

    utility = "test_accuracy"

    def __init__(self, data: Data, assignment: Assignment, white_box: bool):
        self._data, self._white_box = data, white_box
        self._validation = slice(assignment.reference - assignment.validation, None)
        self._audited = slice(assignment.audited)

    def stages(self, arm: Arm) -> dict[tuple[str, ...], Stage]:
        """The stages that query an arm, by the extra signals that each gives."""
        recipe = arm.recipe
        queries: dict[tuple[str, ...], Procedure] = {(): Query(recipe.augment)}
        if recipe.defense.masks_outputs:
            queries["released", "label_only"] = QueryRelease(recipe.defense)
        if self._white_box and arm.has_mask:
            plain = recipe.replace(defense=Defense(), epochs=REFIT_EPOCHS, on_reference=None)
            queries["gradient", "refit"] = QueryWeights(plain)
        return {extras: Stage("signals", q, {"model": arm.model}) for extras, q in queries.items()}

    def extras(self, arm: Arm) -> list[str]:
        """The names of an arm's extra signals."""
        return [name for names in self.stages(arm) for name in names]

    def signals(self, arm: Arm, read: Read, *, selecting: bool) -> Signals:
        """The pool's signals. A search, which must not see the test set, has another population."""
        population = read["test"], self._data.test[1]
        if selecting:
            population = (
                read["reference"][:, self._validation],
                self._data.reference[1][self._validation],
            )
        extras = {name: read[name] for name in self.extras(arm)}
        return Signals(read["pool"], self._data.pool[1], *population, extras)

    def reference_signals(self, pool: Signals, read: Read) -> Signals:
        """The signals of the reference records that only half of the models use."""
        records = read["reference"][:, self._audited], self._data.reference[1][self._audited]
        return Signals(*records, pool.population, pool.population_labels)

    def measure(self, read: Read, auditor: Auditor) -> dict[str, Estimate]:
        """Accuracy on the test set, on members, and on the reference records that nothing uses."""
        return self._on_each_set(
            "accuracy", lambda part, where: auditor.mean(part("correct"), where), read, auditor
        )

    def _on_each_set(
        self, name: str, estimate: Callable[..., Estimate], read: Read, auditor: Auditor
    ) -> dict[str, Estimate]:
        return {
            f"test_{name}": estimate(lambda key: read[f"test_{key}"], None),
            f"train_{name}": estimate(lambda key: read[f"pool_{key}"], auditor.design.membership),
            f"reference_{name}": estimate(
                lambda key: read[f"reference_{key}"][:, self._validation], None
            ),
        }
