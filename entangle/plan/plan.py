"""A checked plan: making one raises on any mistake in the config, and trains nothing."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np
from ml_collections import ConfigDict

from entangle.attacks import suite
from entangle.attacks.design import Membership, membership_of
from entangle.attacks.signals import SPAN, Signals
from entangle.audit.inspection import Inspect, MeasureEntanglement
from entangle.audit.splits import Assignment, Splits
from entangle.engine.stages import Data, Stage, digest
from entangle.errors import NotApplicableError, UsageError
from entangle.messages import Notice, counted, note
from entangle.plan import architecture, loading
from entangle.plan.architecture import Architecture
from entangle.plan.arm import Arm, Method, Observer
from entangle.plan.base_model import BaseModel, Counts
from entangle.plan.planner import Planner
from entangle.plan.series import SeriesPlanner, with_one_candidate_series
from entangle.results import CLEAN, Role
from entangle.settings.arms import arms_of
from entangle.settings.config import Settings
from entangle.settings.fields import AuditFields, FinetuneFields, ModelFields
from entangle.settings.sweeps import SEED
from entangle.store import legacy, programs
from entangle.store.blocks import Store
from entangle.tasks import Task
from entangle.tasks.readings import Readings
from entangle.tasks.utility import UNSEEN, Utility


class Hooks(NamedTuple):
    """What the scenarios add to a plan.

    Attributes:
        methods: Their procedures, by name.
        split: Returns the records' roles, with any changes.
        observers: Returns further attackers of any arm.
    """

    methods: Mapping[str, Method]
    split: Callable[[Settings, Task, Splits], Splits]
    observers: Callable[[Arm, Splits], tuple[Observer, ...]]


@dataclasses.dataclass(frozen=True)
class Plan:
    """The data in its roles, every arm's stages, and the attacks.

    Attributes:
        source: What to call the data.
        budget: If the study is a search, its budget in points.
        utilities: The measure of utility that verdicts use, and any that they must hold as well.
        base_model: The model, θ₀ and base training of the arms that set none of their own.
        clean_queries: If utility is measured without canaries, the stages that do so, by arm.
        left_out: Which arms a search passes over, and why.
    """

    settings: Settings
    source: str
    hooks: Hooks
    splits: Splits
    assignment: Assignment
    readings: Readings
    budget: float | None
    utilities: list[Utility]
    base_model: BaseModel
    arms: dict[str, Arm]
    clean_queries: dict[str, list[Stage]]
    left_out: list[Notice]

    @property
    def task(self) -> Task:
        """The records, and what is predicted of them."""
        return self.readings.task

    @property
    def models(self) -> range:
        """The numbers of each arm's models."""
        return range(self.settings.audit.models)

    @property
    def seeds(self) -> tuple[int, ...]:
        """The seeds that the study pools, or its only one. The stages are those of the first."""
        return self.settings.swept.get(SEED, (self.settings.seed,))

    @property
    def can_pool(self) -> bool:
        """Whether the study can have several seeds."""
        asked = (self.settings.values[f.path] for f in (AuditFields.claims, AuditFields.questions))
        return self.budget is None and not all(asked)

    def of_seed(self, seed: int) -> "Plan":
        """Returns the study of one of its seeds alone, on the records that are read already."""
        if len(self.seeds) == 1:
            return self
        return _plan(self.settings.overridden({SEED: seed}), self.task, self.source, self.hooks)

    @property
    def resamples(self) -> int:
        """How many bootstrap draws an interval rests on."""
        return self.settings.audit.resamples

    @property
    def attacks(self) -> suite.Attacks:
        """The attacks that run on at least one arm."""
        return self.attacks_for(self.design(self.models))[0]

    @property
    def inspection(self) -> Stage:
        """The stage that finds the critical weights."""
        return self.inspection_of(self.arms)

    @property
    def max_auc(self) -> float | None:
        """The limit on the AUC, in a study of one arm that has one. A search reads its own."""
        limit = self.budget is None and len(self.arms) == 1 and self.settings.frontier.max_auc
        return limit / 100 if limit else None

    @property
    def judges_unseen(self) -> bool:
        """Whether utility is judged on all that a model never saw, as it is against limits."""
        return self.budget is not None or self.max_auc is not None

    @property
    def judged(self) -> list[Utility]:
        """`utilities`, under the names of their figures."""
        records = UNSEEN if self.judges_unseen else "test"
        records = CLEAN + records if self.clean_queries else records
        return [utility.on(records) for utility in self.utilities]

    @property
    def baseline(self) -> str | None:
        """The name of the arm outside any series that the others are compared with."""
        singles = (arm.settings for arm in self.arms.values() if not arm.settings.point)
        return next((arm.name for arm in singles if arm.role == Role.BASELINE), None)

    @property
    def notices(self) -> list[Notice]:
        """All that the user should know about the data and what was planned for it."""
        planned = *self.splits.notices, *self._notes()
        return [*self.task.dataset.notices, *planned, *self.task.doubts(self.splits)]

    def as_stored_in(self, store: Store) -> "Plan":
        """Returns the plan with the keys that a store has for its stages."""
        goals = [self.base_model.trained, *(s for name in self.arms for s in self.stages_of(name))]
        own = programs.of_stages(goals)
        names = store.names_of(self.seeds[0], own) if own else {}
        model = self.base_model.architecture
        identity = jax.tree.map(lambda part: names.get(part, part), model.identity)
        earlier = legacy.earlier_identity(store, self.base_model.initial, identity)
        if not (names or earlier):
            return self
        model = dataclasses.replace(model, identity=earlier or identity)
        with programs.known_as(names):
            base_model, arms, clean_queries, _ = _lay_out(
                self.settings,
                self.hooks,
                self.readings,
                self.splits,
                self.assignment,
                model,
                self.budget,
            )
        return dataclasses.replace(
            self, base_model=base_model, arms=arms, clean_queries=clean_queries
        )

    def inspection_of(self, names: Iterable[str]) -> Stage:
        """Returns the stage that finds the critical weights, as the candidate chooses them.

        Without a candidate, the other arms decide if they agree, and else the config does.
        """
        # The report describes the undefended model, so one with a defended base has no say.
        arms = (self.arms[name] for name in names)
        resetting = [arm for arm in arms if arm.critical and arm.base_model.trained.kind == "base"]
        deciding = [arm for arm in resetting if arm.settings.is_main] or resetting
        choices = {
            (arm.settings.rewind.rate, arm.granularity, arm.critical.key): (arm, arm.critical)
            for arm in deciding
            if arm.critical
        }
        base_model = self.base_model
        rate = self.settings.rewind.rate
        granularity = None
        own = {}
        if len(choices) == 1:
            [(arm, ranking)] = choices.values()
            base_model = arm.base_model
            rate = arm.settings.rewind.rate
            granularity = arm.granularity
            own = {"privacy" if arm.settings.used["score"] == "privacy" else "ranking": ranking}
        needs = {name: base_model.scores(name) for name in ("privacy", "learnability")}
        inspect = Inspect(rate, granularity)
        return Stage("inspection", inspect, {"base": base_model.trained, **needs, **own})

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
        """Whether any of these arms is a network that the base model's weights can tell about."""
        # A search that chooses its baseline is not about the base model.
        is_about_it = self.budget is None or self.baseline is not None
        return is_about_it and any(self.arms[name].recipe for name in names)

    def stages_of(self, name: str) -> list[Stage]:
        """Lists the stages that give an arm's figures, apart from any without canaries."""
        arm = self.arms[name]
        observed = [each.signals for each in arm.observers if each.signals]
        for model in filter(None, (each.model for each in arm.observers)):
            observed += self.readings.stages(model)
        return [*self.readings.stages(arm.model), *arm.figures, *observed]

    def _notes(self) -> Iterator[Notice]:
        records = len(self.task.dataset.labels)
        used = len(self.splits.pool) + len(self.splits.reference) + len(self.splits.test)
        is_sampled = (self.settings.data.sample or records) < records
        has_people = self.task.dataset.people is not None
        if used < records and is_sampled:
            yield note("sampled", f"Audited a random sample of {used:,} records (data.sample).")
        elif used < records and has_people and self.settings.data.test is None:
            rows = counted(records - used, "row")
            yield note("evened_out", f"Left out {rows}, so that all models train on equally many.")
        yield from self.left_out
        if self.task.default_defense and not self.settings.is_unused(FinetuneFields.defense.path):
            yield note(
                "default_defense",
                f"For {self.task.kind}, the default defense is {self.task.default_defense}, since "
                f"{FinetuneFields.defense.default} does not apply.",
            )


def plan_study(config: ConfigDict, data: loading.Given, hooks: Hooks) -> Plan:
    """Reads the data, and plans a config's arms on it. `data` takes the place of `data.source`."""
    settings = Settings(config, is_study=True)
    task = loading.load_task(settings, data)
    return _plan(settings, task, loading.name_of(settings, data), hooks)


def _plan(settings: Settings, task: Task, source: str, hooks: Hooks) -> Plan:
    splits = hooks.split(settings, task, loading.split(settings, task))
    utilities = task.judged_by(settings.audit.utility)
    budget = settings.frontier.budget if task.can_search else None
    assignment = Assignment.of(settings.seed, splits, settings.data.validation)
    model = architecture.build(settings.model, task)
    readings = task.readings(splits, assignment, settings.audit)
    plan = Plan(
        settings,
        source,
        hooks,
        splits,
        assignment,
        readings,
        budget,
        utilities,
        *_lay_out(settings, hooks, readings, splits, assignment, model, budget),
    )
    plan.inspection_of(plan.arms)  # A mistake in the scores' settings shows here.
    _rehearse_attacks(plan)
    return plan


def _lay_out(
    settings: Settings,
    hooks: Hooks,
    readings: Readings,
    splits: Splits,
    assignment: Assignment,
    model: Architecture,
    budget: float | None,
) -> tuple[BaseModel, dict[str, Arm], dict[str, list[Stage]], list[Notice]]:
    """Builds the stages. Returns the last four fields of a `Plan`."""
    known = int(assignment.known(np.arange(1)).sum())
    counts = Counts(assignment.pool // 2, known, forgotten=assignment.forgotten // 2)

    def identify(data: Data) -> str:
        forgotten = np.int64(assignment.forgotten) or None  # The hash leaves out None.
        return digest((data, np.int64(assignment.validation), forgotten))

    def planner_for(records: Data) -> SeriesPlanner:
        def under(own: Settings) -> Planner:
            changed = (path for path in settings.swept if own.values[path] != settings.values[path])
            is_other = any(path.startswith(ModelFields.prefix) for path in changed)
            own_model = architecture.build(own.model, readings.task) if is_other else model
            return Planner(own, hooks.methods, readings.task, own_model, records, counts, identify)

        return SeriesPlanner(settings, under)

    planner = planner_for(readings.data)
    is_public = budget is None or settings.frontier.public_reference
    arms: dict[str, Arm] = {}
    inapplicable: list[str] = []
    barred: list[str] = []
    for wanted in arms_of(settings):
        if wanted.series not in (settings.kept_arms or settings.arms):
            with contextlib.suppress(UsageError):  # The config's fields may be there for this arm.
                planner.first.arm(wanted)
            continue
        try:
            series = planner.arms(wanted)
        except NotApplicableError:
            if wanted.role == Role.BASELINE or (budget is None and not wanted.is_optional):
                raise
            inapplicable.append(wanted.series)
            continue
        for arm in series:
            if arm.trains_on_reference and not is_public and wanted.role != Role.BASELINE:
                barred.append(wanted.series)
            elif arm.recipe and settings.audit.entanglement:
                arms[arm.settings.name] = _with_entanglement(arm)
            else:
                arms[arm.settings.name] = arm
    for name, arm in arms.items():
        observers = arm.observers + hooks.observers(arm, splits)
        arms[name] = dataclasses.replace(arm, observers=observers)
    clean_queries = {}
    if settings.audit.clean_utility and readings.clean_data:
        clean = planner_for(readings.clean_data)
        for name, arm in arms.items():
            clean_queries[name] = readings.utility_stages(clean.again(arm.settings).model)
    left_out = list(_left_out(inapplicable, barred))
    return planner.first.shared, with_one_candidate_series(arms), clean_queries, left_out


def _left_out(inapplicable: list[str], barred: list[str]) -> Iterator[Notice]:
    if inapplicable:
        names = ", ".join(dict.fromkeys(inapplicable))
        text = f"Passed over the arms that do not apply to this data or model: {names}."
        yield note("inapplicable_arms", text)
    if barred:
        names = ", ".join(dict.fromkeys(barred))
        text = f"The reference set is not public, so the search passed over: {names}."
        yield note("barred_arms", text)


def _with_entanglement(arm: Arm) -> Arm:
    needs = {"model": arm.model}
    for name in ("privacy", "learnability"):
        of_base = arm.base_model.scores(name)
        needs[name] = dataclasses.replace(of_base, needs=of_base.needs | {"base": arm.model})
    figures = *arm.figures, Stage("inspection", MeasureEntanglement(), needs)
    return dataclasses.replace(arm, figures=figures)


def _rehearse_attacks(plan: Plan) -> None:
    """Tries the user's own attacks on noise, so that a mistake shows before anything trains."""
    attacks = plan.attacks
    if attacks.keys() <= suite.ATTACKS.keys():
        return
    rng = np.random.RandomState(0)
    pool, test = (
        (rng.standard_normal((len(plan.models), len(labels), 1)), labels)
        for labels in map(plan.readings.classes, ("pool", "test"))
    )
    suite.rehearse(attacks, Signals(*pool, *test), plan.design(plan.models))
