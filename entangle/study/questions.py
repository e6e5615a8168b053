"""What the paper leaves open: whether masks agree across runs, and whether leakage moves."""

from typing import Any, cast

import numpy as np

from entangle.audit.stability import Agreement, Migration
from entangle.engine.fleet import Fleet
from entangle.engine.stages import Stage
from entangle.procedures import Score, Train
from entangle.report.findings import METHOD
from entangle.stats.intervals import Figure, Resamples
from entangle.store.blocks import Store
from entangle.study.executor import Runner
from entangle.study.plan import Plan

#: Agreement trains each model three more times, and varies little, so it takes only the first few.
AGREEMENT_MODELS = 4


class Questions:
    """The further stages of a study of the claims."""

    def __init__(self, plan: Plan):
        self._plan, planner = plan, plan.planner
        # Agreement is about the base models and trains them again, so no arm's settings change it.
        self._rate, shared = plan.settings["rewind.rate"], planner.scores("privacy")
        needs = {"initial": planner.initial, "base": planner.base, "privacy": shared}
        repeated = cast(Train, planner.base.procedure), cast(Score, shared.procedure)
        self._agreement = Stage("agreement", Agreement(*repeated, self._count(self._rate)), needs)
        privacy = plan.inspection.needs["privacy"]
        count = self._count(vars(plan.inspection.procedure)["rate"])
        self._migration = {}
        for name in (METHOD, "no_rewind"):
            if name in plan.arms:
                defended = {"initial": planner.initial, "base": plan.arms[name].model}
                scores = {"before": privacy, "after": Stage("scores", privacy.procedure, defended)}
                self._migration[name] = Stage("migration", Migration(count), scores)

    def pending(self, store: Store, fleet: Fleet) -> list[tuple[Stage, int]]:
        """As `Runner.pending`, for the stages that only the questions need."""
        few, every = self._runners(store, fleet)
        found = few.pending([self._agreement]) + every.pending(list(self._migration.values()))
        return [
            (stage, count) for stage, count in found if stage.kind in ("agreement", "migration")
        ]

    def answer(self, store: Store, fleet: Fleet) -> dict[str, Any]:
        """The `questions` entry of the results."""
        few, every = self._runners(store, fleet)
        few.complete([("agreement", self._agreement)])
        every.complete([("migration", stage) for stage in self._migration.values()])
        return {
            "agreement": self._means(few.results(self._agreement)),
            "agreement_rate": self._rate,
            "migration": {
                name: self._means(every.results(stage))
                for name, stage in self._migration.items()
                if not every.divergence([stage])
            },
        }

    def _count(self, rate: float) -> int:
        return max(round(rate * self._plan.architecture.weights), 1)

    def _runners(self, store: Store, fleet: Fleet) -> list[Runner]:
        return [Runner(store, fleet, each) for each in (range(AGREEMENT_MODELS), self._plan.models)]

    def _means(self, found: dict[str, np.ndarray]) -> dict[str, Figure | None]:
        def mean(values: np.ndarray) -> Figure | None:
            seed, each = self._plan.assignment.seed, np.arange(len(values))
            return (
                Resamples.draw(seed, each, 1, self._plan.resamples).mean(values[:, None]).figure()
            )

        return {name: mean(values) for name, values in found.items()}
