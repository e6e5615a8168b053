"""What the paper leaves open: whether masks agree across runs, and whether leakage moves."""

from typing import cast

import numpy as np

from entangle.audit.inspection import Inspect
from entangle.audit.stability import Agreement, Migration
from entangle.engine.fleet import Fleet
from entangle.engine.stages import Stage
from entangle.procedures import Score, Train
from entangle.results import Intervals, MaskStability
from entangle.stats.intervals import Interval, Resamples
from entangle.store.blocks import Store
from entangle.study.arm import Arm
from entangle.study.executor import Executor
from entangle.study.origin import Origin
from entangle.study.plan import Plan

#: Agreement trains each model three more times, and varies little, so it takes only the first few.
AGREEMENT_MODELS = 4


class StabilityPlan:
    """The further stages of a study of the claims."""

    def __init__(self, plan: Plan):
        self._plan, origin = plan, plan.origin
        # Agreement is about the base models and trains them again, so no arm's settings change it.
        self._rate, shared = plan.settings.rewind.rate, origin.scores("privacy")
        needs = {"initial": origin.initial, "base": origin.base, "privacy": shared}
        repeated = cast(Train, origin.base.procedure), cast(Score, shared.procedure)
        agreement = Agreement(*repeated, _count(self._rate, origin))
        self._agreement = Stage("agreement", agreement, needs)
        privacy, rate = (
            plan.inspection.needs["privacy"],
            cast(Inspect, plan.inspection.procedure).rate,
        )
        self._migration = {}
        for name, arm in plan.arms.items():
            if _is_followed(arm) and arm.origin.base.key == privacy.needs["base"].key:
                defended = {"initial": arm.origin.initial, "base": arm.model}
                scores = {"before": privacy, "after": Stage("scores", privacy.procedure, defended)}
                migration = Migration(_count(rate, arm.origin))
                self._migration[name] = Stage("migration", migration, scores)

    def pending(self, store: Store, fleet: Fleet) -> list[tuple[Stage, int]]:
        """As `Executor.pending`, for the stages that nothing else needs."""
        few, every = self._executors(store, fleet)
        found = few.pending([self._agreement]) + every.pending(list(self._migration.values()))
        return [
            (stage, count) for stage, count in found if stage.kind in ("agreement", "migration")
        ]

    def measure(self, store: Store, fleet: Fleet) -> MaskStability:
        """Computes the stages, and averages them over the models."""
        few, every = self._executors(store, fleet)
        few.complete([("agreement", self._agreement)])
        every.complete([("migration", stage) for stage in self._migration.values()])
        migration = {
            name: self._means(every.results(stage))
            for name, stage in self._migration.items()
            if not every.divergence([stage])
        }
        return MaskStability(self._means(few.results(self._agreement)), migration, self._rate)

    def _executors(self, store: Store, fleet: Fleet) -> list[Executor]:
        return [
            Executor(store, fleet, each) for each in (range(AGREEMENT_MODELS), self._plan.models)
        ]

    def _means(self, found: dict[str, np.ndarray]) -> Intervals:
        def mean(values: np.ndarray) -> Interval | None:
            seed, each = self._plan.assignment.seed, np.arange(len(values))
            return (
                Resamples.draw(seed, each, 1, self._plan.resamples).mean(values[:, None]).interval()
            )

        return {name: mean(values) for name, values in found.items()}


def _is_followed(arm: Arm) -> bool:
    """Leakage is followed through the candidate, and through fine-tuning that resets nothing."""
    only_tunes = arm.ranking is not None and arm.settings.rewind.rate == 0
    return arm.settings.is_candidate or (only_tunes and not arm.settings.point)


def _count(rate: float, origin: Origin) -> int:
    return max(round(rate * origin.architecture.weights), 1)
