"""Asks whether the critical weights stay the same ones, which the paper leaves open."""

import dataclasses
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from entangle import masks
from entangle.audit.inspection import Inspect
from entangle.engine.fleet import Fleet
from entangle.engine.stages import Data, Model, Procedure, Stage
from entangle.models.network import Network
from entangle.numerics import trees
from entangle.plan.arm import Arm
from entangle.plan.base_model import BaseModel
from entangle.plan.plan import Plan
from entangle.procedures import Initialize, Score, Train
from entangle.results import Intervals
from entangle.stats.intervals import Resamples
from entangle.store.blocks import Store
from entangle.store.executor import Executor
from entangle.types import Array, PyTree

#: What is drawn afresh in each retraining, as (θ₀, members). The batch order always is.
_CHANGES = {"batch_order": (False, False), "members": (False, True), "initial": (True, False)}


@dataclasses.dataclass(frozen=True)
class MaskStability:
    """Whether the critical weights stay the same ones.

    Attributes:
        agreement: By what changed in retraining, the share of the mask that stayed.
        migration: By arm, where the privacy score lies after fine-tuning.
        agreement_rate: The size of the masks. Early results have it only in `Entanglement.rate`.
    """

    agreement: Intervals
    migration: dict[str, Intervals]
    agreement_rate: float | None = None


class Agreement(Procedure):
    """The share of a model's `count` critical weights that stay critical when one thing changes."""

    training: Train
    score: Score
    count: int

    def __call__(
        self, key: Array, network: Network, data: Data, initial: Model, base: Model, privacy: PyTree
    ) -> dict[str, Array]:
        mask = masks.top_count(privacy, self.count)
        init_key, train_key, score_key = jax.random.split(key, 3)
        fresh = Initialize()(init_key, network, data)
        outside = jnp.ones(trees.length(data.pool), bool).at[data.member_rows].set(False)
        others = jnp.flatnonzero(outside, size=len(data.member_rows))

        def overlap(data: Data, initial: Model, base: Model) -> Array:
            again = masks.top_count(self.score(score_key, network, data, initial, base), self.count)
            return _within(again, mask) / self.count

        def retrain(change: Array) -> Array:
            start = jax.tree.map(lambda new, old: jnp.where(change[0], new, old), fresh, initial)
            changed = data._replace(member_rows=jnp.where(change[1], others, data.member_rows))
            return overlap(changed, start, self.training(train_key, network, changed, start))

        retrained = jax.lax.map(retrain, jnp.array(list(_CHANGES.values())))
        return {
            "scoring_seed": overlap(data, initial, base),
            **dict(zip(_CHANGES, retrained, strict=True)),
        }

    def passes(self) -> float:
        return 3 * self.training.passes() + 4 * self.score.passes()


class Migration(Procedure):
    """Compares the privacy score before and after a defense, at the `count` critical weights."""

    count: int

    def __call__(
        self, key: Array, network: Network, data: Data, before: PyTree, after: PyTree
    ) -> dict[str, Array]:
        mask = masks.top_count(before, self.count)
        everything = jax.tree.map(jnp.ones_like, mask)
        new_mask = masks.top_count(after, self.count)
        return {
            "still_critical": _within(new_mask, mask) / self.count,
            "share_before": _within(before, mask) / _within(before, everything),
            "share_after": _within(after, mask) / _within(after, everything),
            "share_of_new": _within(after, new_mask) / _within(after, everything),
        }


def _within(values: PyTree, mask: PyTree) -> Array:
    sums = jax.tree.map(lambda leaf, marked: jnp.sum(leaf * marked), values, mask)
    return jnp.stack(jax.tree.leaves(sums)).sum()


#: Agreement trains each model three more times, and varies little, so it takes only the first few.
AGREEMENT_MODELS = 4


class StabilityPlan:
    """The further stages of a study of the claims."""

    def __init__(self, plan: Plan):
        self._plan = plan
        base_model = plan.base_model
        # Agreement is about the base models and trains them again, so no arm's settings change it.
        self._rate = plan.settings.rewind.rate
        shared = base_model.scores("privacy")
        needs = {"initial": base_model.initial, "base": base_model.trained, "privacy": shared}
        repeated = cast(Train, base_model.trained.procedure), cast(Score, shared.procedure)
        agreement = Agreement(*repeated, _count(self._rate, base_model))
        self._agreement = Stage("agreement", agreement, needs)
        privacy = plan.inspection.needs["privacy"]
        rate = cast(Inspect, plan.inspection.procedure).rate
        self._migration = {}
        for name, arm in plan.arms.items():
            if _is_followed(arm) and arm.base_model.trained.key == privacy.needs["base"].key:
                defended = {"initial": arm.base_model.initial, "base": arm.model}
                scores = {"before": privacy, "after": Stage("scores", privacy.procedure, defended)}
                migration = Migration(_count(rate, arm.base_model))
                self._migration[name] = Stage("migration", migration, scores)

    def pending(self, store: Store, fleet: Fleet) -> list[tuple[Stage, int]]:
        """As `Executor.pending`, for the stages that nothing else needs."""
        few, every = self._executors(store, fleet)
        stages = few.pending([self._agreement]) + every.pending(list(self._migration.values()))
        return [
            (stage, count) for stage, count in stages if stage.kind in ("agreement", "migration")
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

    def _means(self, by_name: dict[str, np.ndarray]) -> Intervals:
        seed = self._plan.assignment.seed
        means = {}
        for name, values in by_name.items():
            resamples = Resamples.draw(seed, np.arange(len(values)), 1, self._plan.resamples)
            means[name] = resamples.mean(values[:, None]).interval()
        return means


def _is_followed(arm: Arm) -> bool:
    """Leakage is followed through the candidate, and through fine-tuning that resets nothing."""
    only_tunes = arm.ranking is not None and arm.settings.rewind.rate == 0
    return arm.settings.is_candidate or (only_tunes and not arm.settings.point)


def _count(rate: float, base_model: BaseModel) -> int:
    return max(round(rate * base_model.architecture.weights), 1)
