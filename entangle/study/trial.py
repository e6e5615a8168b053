"""Some arms, trained and attacked on one set of models."""

import dataclasses
from collections.abc import Iterable

import numpy as np

from entangle.attacks import suite
from entangle.attacks.signals import Signals
from entangle.audit import epsilon
from entangle.audit.leakage import Auditor
from entangle.audit.membership import membership_of
from entangle.engine.fleet import Fleet
from entangle.engine.stages import Stage, in_order
from entangle.results import CANARIES, CLEAN, RECORDS, REFERENCE, ArmResult, EpsilonBound
from entangle.store.blocks import Store
from entangle.study.executor import Executor
from entangle.study.measures import Measures
from entangle.study.methods import Arm
from entangle.study.plan import Plan


class Trial:
    """All its arms share the models' splits and the resamples, so their differences are paired."""

    def __init__(self, plan: Plan, store: Store, fleet: Fleet, models: range, selecting: bool):
        """With `selecting`, no attack sees the test set."""
        self._plan, self._selecting = plan, selecting
        self.executor = Executor(store, fleet, models)
        seed, is_canary, design = plan.assignment.seed, plan.splits.is_canary, plan.design(models)
        self._attacks, _ = plan.attacks_for(design)
        groups = {RECORDS: ~is_canary, CANARIES: is_canary}
        self.auditor = Auditor(design, groups, seed, plan.resamples)
        self._reference_auditor = None
        if audited := plan.assignment.audited:
            used = membership_of(plan.assignment.known(np.array(models))[:, :audited], design.limit)
            if used.paired:  # With very few records, two pairs can draw the same half.
                everything = {REFERENCE: np.ones(audited, bool)}
                self._reference_auditor = Auditor(used, everything, seed, plan.resamples)

    def goals(self, names: Iterable[str]) -> list[tuple[str, Stage]]:
        """Lists the stages that these arms need for their figures, each with a label."""
        plan, names = self._plan, list(names)
        own = [(n, stage) for n in names for stage in plan.readings.stages(plan.arms[n].model)]
        twins = [(f"{n} without canaries", s) for n in names if (s := plan.clean_queries.get(n))]
        return own + twins

    def measure(self, names: Iterable[str]) -> tuple[dict[str, ArmResult], dict[str, Measures]]:
        """Returns each arm's result without figures, and the measures of those that have any."""
        arms = {name: self._plan.arms[name] for name in names}
        self.executor.complete(self.goals(arms))
        described = {name: self._describe(arm) for name, arm in arms.items()}
        return described, {
            n: self._measure(arm) for n, arm in arms.items() if not described[n].error
        }

    def _describe(self, arm: Arm) -> ArmResult:
        settings = arm.settings
        return ArmResult(
            role=settings.role,
            settings=settings.used,
            checkpoints=f"store/{arm.model.key}",
            signals=f"store/{self._plan.readings.stages(arm.model)[0].key}",
            cost_epochs=sum(stage.procedure.passes() for stage in in_order([arm.model])),
            series=settings.series if settings.point else None,
            point=settings.point,
            trains_on_reference=arm.trains_on_reference,
            privacy=arm.guarantee,
            error=self._failure(arm),
        )

    def _failure(self, arm: Arm) -> str | None:
        name = arm.settings.name
        if not (failure := self.executor.divergence([stage for _, stage in self.goals([name])])):
            return None
        stage, models = failure
        where = f" in model{'s' * (len(models) > 1)} {', '.join(map(str, models))}"
        # Finite weights can still be too large to query.
        culprit = arm.model if stage.kind == "signals" else stage
        return f"Arm {name} has no figures: {culprit.explain_nan(where)}"

    def _measure(self, arm: Arm) -> Measures:
        readings = self._plan.readings
        read = readings.read(arm.model, self.executor.results)
        signals = readings.signals(arm.model, read, selecting=self._selecting)
        attacks = suite.applicable(self._attacks, signals.extras)
        utility = readings.measure(read, self.auditor)
        if twin := self._plan.clean_queries.get(arm.settings.name):
            clean = readings.measure(self.executor.results(twin), self.auditor)
            utility |= {CLEAN + name: estimate for name, estimate in clean.items()}
        learned = readings.learned(read, self.auditor)
        measures = Measures.take(self.auditor, attacks, signals, utility, learned)
        leakage = measures.leakage
        if arm.trains_on_reference and self._reference_auditor:
            theirs = readings.reference_signals(signals, read)
            if usable := suite.applicable(attacks, theirs.extras):
                leakage = leakage | self._reference_auditor.leakage(theirs, usable)
        bound = self._epsilon_bound(arm, signals)
        return dataclasses.replace(measures, leakage=leakage, epsilon_lower_bound=bound)

    def _epsilon_bound(self, arm: Arm, signals: Signals) -> EpsilonBound | None:
        """It is measured for every arm, if any arm has a guarantee to compare it with."""
        deltas = [other.guarantee.delta for other in self._plan.arms.values() if other.guarantee]
        if not deltas:
            return None
        is_canary = self._plan.splits.is_canary
        rows = is_canary if is_canary.any() else ~is_canary
        return epsilon.lower_bound(
            self._plan.assignment.seed,
            signals.records[:, rows],
            self.auditor.design.is_member[:, rows],
            arm.guarantee.delta if arm.guarantee else max(deltas),
        )
