"""Some arms, trained and attacked on one set of models."""

import dataclasses
import functools
from collections.abc import Iterable

import numpy as np

from entangle.attacks import suite
from entangle.attacks.design import membership_of
from entangle.attacks.signals import SPAN, Signals
from entangle.audit import epsilon
from entangle.audit.leakage import Auditor, Leakage
from entangle.audit.splits import mean_by_person, numbered
from entangle.engine.fleet import Fleet
from entangle.engine.stages import Stage, in_order
from entangle.measure.measures import Measures
from entangle.plan.arm import Arm, Observer
from entangle.plan.plan import Plan
from entangle.results import CANARIES, CLEAN, RECORDS, REFERENCE, ArmResult, EpsilonBound
from entangle.stats.intervals import Estimate
from entangle.store.blocks import Store
from entangle.store.executor import Executor
from entangle.tasks.readings import Read


class Trial:
    """All its arms share the models' splits and the resamples, so their differences are paired."""

    def __init__(self, plan: Plan, store: Store, fleet: Fleet, models: range, selecting: bool):
        """With `selecting`, no attack sees the test set."""
        self._plan, self._selecting = plan, selecting
        self.executor = Executor(store, fleet, models)
        seed, is_canary, design = plan.assignment.seed, plan.splits.is_canary, plan.design(models)
        groups = {RECORDS: ~is_canary, CANARIES: is_canary}
        columns = {name: values[plan.splits.pool] for name, values in plan.task.subgroups.items()}
        self.auditor = Auditor(design, groups, seed, plan.resamples, columns)
        self._reference_auditor = None
        if audited := plan.assignment.audited:
            used = membership_of(
                plan.assignment.known(np.array(models))[:, :audited],
                design.limit,
                plan.assignment.audited_people,
            )
            if used.paired:  # With very few records, two pairs can draw the same half.
                everything = {REFERENCE: np.ones(audited, bool)}
                self._reference_auditor = Auditor(used, everything, seed, plan.resamples)

    def goals(self, names: Iterable[str]) -> list[tuple[str, Stage]]:
        """Lists the stages that these arms need for their figures, each with a label."""
        plan, names = self._plan, list(names)
        own = [(n, stage) for n in names for stage in plan.stages_of(n)]
        twins = [(f"{n} without canaries", s) for n in names for s in plan.clean_queries.get(n, ())]
        return own + twins

    def measure(
        self, names: Iterable[str], *, subgroups: bool = True
    ) -> tuple[dict[str, ArmResult], dict[str, Measures]]:
        """Returns each arm's result without figures, and the measures of those that have any."""
        arms = {name: self._plan.arms[name] for name in names}
        self.executor.complete(self.goals(arms))
        # A further figure can be undefined, as a correlation is, and the arm still sound.
        described = {
            name: self._describe(arm, [s for _, s in self.goals([name]) if s not in arm.figures])
            for name, arm in arms.items()
        }
        return described, {
            n: self._measure(arm, subgroups) for n, arm in arms.items() if not described[n].error
        }

    def utility(
        self, names: Iterable[str]
    ) -> tuple[dict[str, ArmResult], dict[str, dict[str, Estimate]]]:
        """Like `measure`, for utility alone. It attacks nothing, so two models are enough."""
        plan, described, found = self._plan, {}, {}
        goals = {
            name: plan.clean_queries.get(name)
            or plan.readings.utility_stages(plan.arms[name].model)
            for name in names
        }
        self.executor.complete([(name, stage) for name in goals for stage in goals[name]])
        for name, stages in goals.items():
            described[name] = self._describe(plan.arms[name], stages)
            if not described[name].error:
                found[name] = self._utility(self._joined(stages), clean=name in plan.clean_queries)
        return described, found

    @functools.cached_property
    def _attacks(self) -> suite.Attacks:
        return self._plan.attacks_for(self.auditor.design)[0]

    def _describe(self, arm: Arm, goals: list[Stage]) -> ArmResult:
        settings = arm.settings
        passes = sum(stage.procedure.passes() for stage in in_order([arm.model]))
        return ArmResult(
            role=settings.role,
            settings=settings.used,
            checkpoints=f"store/{arm.model.key}" if arm.recipe else None,
            signals=f"store/{self._plan.readings.stages(arm.model)[0].key}",
            cost_epochs=passes if arm.recipe else None,
            series=settings.series if settings.point else None,
            point=settings.point,
            trains_on_reference=arm.trains_on_reference,
            privacy=arm.guarantee,
            error=self._failure(arm, goals),
        )

    def _failure(self, arm: Arm, goals: list[Stage]) -> str | None:
        name = arm.settings.name
        if cause := self.executor.failure(goals):
            return f"Arm {name} has no figures: {cause} Its finished models are kept."
        if not (failure := self.executor.divergence(goals)):
            return None
        stage, models = failure
        where = f" in model{'s' * (len(models) > 1)} {', '.join(map(str, models))}"
        # Finite weights can still be too large to query.
        culprit = arm.model if stage.kind == "signals" else stage
        return f"Arm {name} has no figures: {culprit.explain_nan(where)}"

    def _measure(self, arm: Arm, subgroups: bool) -> Measures:
        readings = self._plan.readings
        read = readings.read(arm.model, self.executor.results)
        signals = readings.signals(arm.model, read, selecting=self._selecting)
        usable = suite.applicable(self._attacks, signals.extras)
        hidden = set() if readings.start_is_public(arm.model) else {SPAN}
        attacks = suite.applicable(usable, signals.extras.keys() - hidden)
        with_start = usable if SPAN in suite.signals_for(usable) and not self._selecting else None
        utility = self._utility(read, clean=False)
        if twins := self._plan.clean_queries.get(arm.settings.name):
            utility |= self._utility(self._joined(twins), clean=True)
        utility |= {name: self.auditor.mean(v) for name, v in self._joined(arm.figures).items()}
        learned = readings.learned(read, self.auditor)
        measures = Measures.take(
            self.auditor,
            attacks,
            signals,
            utility,
            learned,
            subgroups=subgroups,
            with_start=with_start,
        )
        leakage = measures.leakage
        if arm.trains_on_reference and not arm.alters_reference and self._reference_auditor:
            theirs = readings.reference_signals(signals, read)
            if on_theirs := suite.applicable(attacks, theirs.extras):
                leakage = leakage | self._reference_auditor.leakage(theirs, on_theirs)
        if arm.observer:
            leakage = leakage | self._observed(arm.observer, signals)
        bound = self._epsilon_bound(arm, signals)
        return dataclasses.replace(measures, leakage=leakage, epsilon_lower_bound=bound)

    def _joined(self, stages: Iterable[Stage]) -> Read:
        return {name: v for stage in stages for name, v in self.executor.results(stage).items()}

    def _utility(self, read: Read, *, clean: bool) -> dict[str, Estimate]:
        selecting = self._plan.measures if self._selecting else []
        found = self._plan.readings.measure(read, self.auditor, selecting, clean=clean)
        return {CLEAN * clean + name: estimate for name, estimate in found.items()}

    def _observed(self, observer: Observer, signals: Signals) -> dict[str, Leakage]:
        plan, design = self._plan, self.auditor.design
        extras = signals.extras | self.executor.results(observer.signals)
        attacks, _ = suite.feasible(observer.attacks, design, extras)
        ordinary = {observer.group: ~plan.splits.is_canary}
        auditor = Auditor(design, ordinary, plan.assignment.seed, plan.resamples)
        return auditor.leakage(dataclasses.replace(signals, extras=extras), attacks)

    def _epsilon_bound(self, arm: Arm, signals: Signals) -> EpsilonBound | None:
        """It is measured for every arm, if any arm has a guarantee to compare it with."""
        deltas = [other.guarantee.delta for other in self._plan.arms.values() if other.guarantee]
        if not deltas:
            return None
        is_canary = self._plan.splits.is_canary
        rows = is_canary if is_canary.any() else ~is_canary
        values, is_member = signals.records[:, rows], self.auditor.design.is_member[:, rows]
        if (people := self.auditor.people_of(rows)) is not None:  # Each person is one coin toss.
            values = mean_by_person(values.mean(-1), numbered(people))[..., None]
            is_member = mean_by_person(is_member, numbered(people)) > 0
        delta = arm.guarantee.delta if arm.guarantee else max(deltas)
        return epsilon.lower_bound(self._plan.assignment.seed, values, is_member, delta)
