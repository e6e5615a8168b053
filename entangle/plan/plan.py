"""A checked plan: building one raises on any mistake in the config, and trains nothing."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from entangle.attacks import suite
from entangle.attacks.design import Membership
from entangle.attacks.signals import SPAN, Signals
from entangle.audit.inspection import Inspect, MeasureEntanglement
from entangle.audit.membership import Assignment, membership_of
from entangle.engine.procedure import Data
from entangle.engine.stages import Stage, digest
from entangle.errors import NotApplicableError, UsageError, choose
from entangle.measure.comparisons import Yardstick
from entangle.messages import counted
from entangle.plan import architecture, loading
from entangle.plan.arm import Arm
from entangle.plan.base_model import BaseModel, Counts
from entangle.plan.planner import Planner
from entangle.results import CLEAN, AuditSummary, DataSummary, Role
from entangle.settings.arms import arms_of
from entangle.settings.config import Settings
from entangle.settings.fields import AuditFields, FinetuneFields
from entangle.store.blocks import Store
from entangle.tasks.utility import Utility


class Plan:
    """The data in its roles, the network, every arm's stages, and the attacks.

    Attributes:
        architecture: The model of the arms that set none of their own.
        base_model: Their θ₀ and base model.
        clean_queries: If utility is measured without canaries, the stages that do so, by arm.
        measures: The measure of utility that verdicts use, and any that they must hold as well.
        passed_over: In a search, the arms that are left out since they make no sense for this data.
        barred: Those that are left out since they train on a reference set that is not public.
    """

    def __init__(self, config: ConfigDict, data: Any = None):
        """`data`, a source or `(inputs, labels)`, takes the place of `data.source`."""
        self.settings = settings = Settings(config)
        self.source = loading.name_of(settings, data)
        self.task = loading.load_task(settings, data)
        self.dataset = self.task.dataset
        self.splits, self.measures = loading.split(settings, self.task), self._measures()
        self.is_stratified = self.task.strata is not None and settings.data.stratify
        self.budget = settings.frontier.budget if self.task.can_search else None
        self.assignment = Assignment.of(settings.seed, self.splits, settings.data.validation)
        self.architecture = self._planned = architecture.build(settings.model, self.task)
        self.readings = self.task.readings(self.splits, self.assignment, settings.audit)
        self.data = self.readings.data
        self.models, self.resamples = range(settings.audit.models), settings.audit.resamples
        self.lay_out_stages()
        self.attacks, self.skipped = self.attacks_for(self.design(self.models))
        self._rehearse_attacks()

    def lay_out_stages(self) -> None:
        """Builds the stages, whose keys follow from the architecture's identity."""
        planner, self.clean_queries = self._planner(self.data), dict[str, list[Stage]]()
        self.base_model = planner.shared
        self.arms, self.passed_over, self.barred = dict[str, Arm](), list[str](), list[str]()
        is_public = self.budget is None or self.settings.frontier.public_reference
        for arm in arms_of(self.settings):
            try:
                planned = planner.arm(arm)
            except NotApplicableError:
                if self.budget is None or arm.role == Role.BASELINE:
                    raise
                self.passed_over.append(arm.series)
                continue
            if is_public or arm.role == Role.BASELINE or not planned.trains_on_reference:
                self.arms[arm.name] = self._with_entanglement(planned)
            else:
                self.barred.append(arm.series)
        if self.settings.audit.clean_utility and self.readings.clean_data:
            clean = self._planner(self.readings.clean_data)
            for arm in (each for each in arms_of(self.settings) if each.name in self.arms):
                self.clean_queries[arm.name] = self.readings.utility_stages(clean.arm(arm).model)
        self.inspection = self.inspection_of(self.arms)

    def adopt_earlier_keys(self, store: Store) -> None:
        """Uses stages keyed by a module's forward pass alone, if the store vouches for them."""
        identity = dict(self._planned.identity)
        if gradient := identity.pop("gradient", None):
            context = {**(self.base_model.initial.context or {}), "model": identity}
            earlier = dataclasses.replace(self.base_model.initial, context=context)
            adopted = store.adopt(earlier, identity["fingerprint"], gradient)
            self.architecture = self._planned
            if adopted:
                self.architecture = dataclasses.replace(self._planned, identity=identity)
            self.lay_out_stages()

    def yardsticks(self) -> list[Yardstick]:
        """Returns `measures` as they are taken on the test set."""
        prefix = f"{CLEAN * bool(self.clean_queries)}test_"
        return [Yardstick(prefix + measure.name, measure.cost) for measure in self.measures]

    def single_with(self, role: Role) -> str | None:
        """Returns the name of the arm outside any series that has a role, if there is one."""
        singles = (arm.settings for arm in self.arms.values() if not arm.settings.point)
        return next((settings.name for settings in singles if settings.role == role), None)

    def inspection_of(self, names: Iterable[str]) -> Stage:
        """Returns the stage that finds the critical weights, as the candidate chooses them.

        Without a candidate, the other arms decide if they agree, and else the config does.
        """
        # The report describes the undefended model, so one with a defended base has no say.
        arms = (self.arms[name] for name in names)
        resetting = [arm for arm in arms if arm.critical and arm.base_model.trained.kind == "base"]
        deciding = [arm for arm in resetting if arm.settings.is_main] or resetting
        choices = {(a.settings.rewind.rate, c.key): (a, c) for a in deciding if (c := a.critical)}
        base_model, rate, own = self.base_model, self.settings.rewind.rate, {}
        if len(choices) == 1:
            [(arm, ranking)] = choices.values()
            base_model, rate = arm.base_model, arm.settings.rewind.rate
            own = {"privacy" if arm.settings.used["score"] == "privacy" else "ranking": ranking}
        needs = {name: base_model.scores(name) for name in ("privacy", "learnability")}
        return Stage("inspection", Inspect(rate), {"base": base_model.trained, **needs, **own})

    def base_models(self) -> list[BaseModel]:
        """Lists the study's different models."""
        return list(
            dict.fromkeys([self.base_model, *(arm.base_model for arm in self.arms.values())])
        )

    def design(self, models: range) -> Membership:
        """Returns which of these models train on what."""
        members = self.assignment.members(np.array(models))
        return membership_of(members, self.settings.audit.shadows, self.assignment.pool_people)

    def attacks_for(self, design: Membership) -> tuple[suite.Attacks, dict[str, str]]:
        """Returns the attacks that run on at least one arm, and why other default ones cannot."""
        extras = {name: self.readings.extras(arm.model) for name, arm in self.arms.items()}
        asked = self.settings.audit.attacks
        if asked and self.settings.values[AuditFields.label_only.path]:
            asked = (*asked, "label_only")
        if self.readings.skipped and not suite.defaults(asked):
            raise UsageError(" ".join(self.readings.skipped.values()))
        offered = set().union(*extras.values())
        chosen, skipped = suite.select(asked, design, has_population=True, extras=offered)
        for name, signals in extras.items():
            if not suite.applicable(chosen, set(signals) - {SPAN}):
                raise UsageError(f"None of audit.attacks applies to the arm {name}. Add 'lira'.")
        return chosen, skipped | self.readings.skipped

    def has_networks(self, names: Iterable[str]) -> bool:
        """Whether any of these arms is a JAX model, which has weights to inspect."""
        return any(self.arms[name].recipe for name in names)

    def stages_of(self, name: str) -> list[Stage]:
        """Lists the stages that give an arm's figures, apart from any without canaries."""
        arm = self.arms[name]
        observed = [arm.observer.signals] if arm.observer else []
        return [*self.readings.stages(arm.model), *arm.figures, *observed]

    def summary(self, duplicates: int) -> tuple[DataSummary, AuditSummary]:
        """Returns the parts of the results that say what was audited, and how."""
        people = self.assignment.pool_people
        data = DataSummary(
            source=self.source,
            kind=self.task.kind,
            records=len(self.dataset.labels),
            shape=list(self.dataset.inputs.shape[1:]),
            classes=self.task.outputs,
            pool=len(self.splits.pool),
            reference=len(self.splits.reference),
            test=len(self.splits.test),
            canaries=int(self.splits.is_canary.sum()),
            duplicates=duplicates,
            notes=[*self.dataset.notes, *self._notes()],
            warnings=self.task.doubts(self.splits),
            people=None if people is None else int(people.max()) + 1,
            fingerprint=self.task.fingerprint,
        )
        audit = AuditSummary(
            models=len(self.models),
            targets=len(self.models),
            paired=True,
            weights=self.architecture.weights if self.has_networks(self.arms) else None,
            attacks=list(self.attacks),
            skipped=self.skipped,
            resamples=self.resamples,
            candidates=self.readings.candidates,
        )
        return data, audit

    def _notes(self) -> Iterator[str]:
        sets = self.splits.pool, self.splits.reference, self.splits.test
        unused = len(self.dataset.labels) - sum(map(len, sets))
        sample = self.settings.data.sample or len(self.dataset.labels)
        is_all = self.settings.data.test is None and sample >= len(self.dataset.labels)
        if unused and sample < len(self.dataset.labels):
            yield f"Audited a random sample of {sum(map(len, sets)):,} records (data.sample)."
        if self.dataset.people is not None and unused and is_all:
            yield f"Left out {counted(unused, 'row')}, so that all models train on equally many."
        if self.passed_over:
            names = ", ".join(dict.fromkeys(self.passed_over))
            yield f"The search passed over the arms that do not apply to this data: {names}."
        if self.barred:
            names = ", ".join(dict.fromkeys(self.barred))
            yield f"The reference set is not public, so the search passed over: {names}."
        if self.task.default_defense and not self.settings.is_unused(FinetuneFields.defense.path):
            yield (
                f"For {self.task.kind}, the default defense is {self.task.default_defense}, since "
                f"{FinetuneFields.defense.default} does not apply."
            )

    def _with_entanglement(self, arm: Arm) -> Arm:
        if not (arm.recipe and self.settings.audit.entanglement):
            return arm
        needs = {"model": arm.model}
        for name in ("privacy", "learnability"):
            of_base = arm.base_model.scores(name)
            needs[name] = dataclasses.replace(of_base, needs=of_base.needs | {"base": arm.model})
        figures = *arm.figures, Stage("inspection", MeasureEntanglement(), needs)
        return dataclasses.replace(arm, figures=figures)

    def _measures(self) -> list[Utility]:
        offered = {measure.name: measure for measure in self.task.utilities}
        chosen = choose(
            "audit.utility", self.settings.audit.utility or next(iter(offered)), offered
        )
        return [chosen, *(guard for guard in [self.task.guard] if guard and guard is not chosen)]

    def _planner(self, data: Data) -> Planner:
        counts = Counts(self.assignment.pool // 2, int(self.assignment.known(np.arange(1)).sum()))

        def identify(data: Data) -> str:
            return digest((data, np.int64(self.assignment.validation)))

        return Planner(self.settings, self.task, self.architecture, data, counts, identify)

    def _rehearse_attacks(self) -> None:
        if self.attacks.keys() - suite.ATTACKS.keys():
            rng, classes = np.random.RandomState(0), self.readings.classes
            pool, test = (
                (rng.standard_normal((len(self.models), len(labels), 1)), labels)
                for labels in (classes("pool"), classes("test"))
            )
            suite.rehearse(self.attacks, Signals(*pool, *test), self.design(self.models))
