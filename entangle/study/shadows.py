"""Shadows for one given model: copies of its recipe, which train on parts of its own records."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, cast

import joblib
import numpy as np

from entangle import scenarios
from entangle.attacks import suite
from entangle.attacks.signals import SPAN, WHITE_BOX, Signals
from entangle.audit.attributes import answers_in
from entangle.audit.splits import Assignment, Splits, numbered
from entangle.engine.fleet import Fleet
from entangle.engine.stages import Data, Stage, digest, in_order
from entangle.errors import UsageError
from entangle.measure import one_model
from entangle.measure.one_model import Shadows
from entangle.measure.trial import Trial
from entangle.plan.architecture import Architecture
from entangle.plan.arm import Arm
from entangle.plan.base_model import Counts
from entangle.plan.plan import Plan
from entangle.plan.planner import Planner
from entangle.progress import say
from entangle.settings.arms import ArmSettings
from entangle.settings.config import Settings
from entangle.settings.fields import AuditFields
from entangle.store import checkpoints
from entangle.store.base import MemoryStore
from entangle.store.blocks import Store
from entangle.store.executor import Executor
from entangle.study import resources
from entangle.tasks import Task
from entangle.tasks.readings import Lookup, Read, Readings
from entangle.tasks.utility import Responses
from entangle.types import PyTree, Variables

#: A shadow trains on at most this share of the pool, so that several leave each record out.
LARGEST_SHARE = 0.75
#: With few shadows the share is lower, so that about so many still do.
_LEFT_OUT = 3
#: Beyond so many non-members for each member, too few shadows would train on each record.
MOST_NON_MEMBERS = 3
#: How many records stand in for a reference and a test set, where there are none to spare.
_STAND_INS = 200
_DECLINE = "To go without shadows, pass --shadows=none, or from Python, shadows=False."
_POOL_STREAM = 6
_SUBSET_STREAM = 7


@dataclasses.dataclass(frozen=True)
class Subsets(Assignment):
    """Each shadow trains on `size` records of the pool, drawn by person and by itself alone."""

    size: int = 0

    @property
    def audited(self) -> int:
        return 0

    def members(self, models: np.ndarray) -> np.ndarray:
        people = np.arange(self.pool) if self.pool_people is None else self.pool_people
        flags = np.zeros((len(models), self.pool), bool)
        for row, model in zip(flags, models, strict=True):
            turn = np.random.RandomState([self.seed, _SUBSET_STREAM, model]).permutation(self.pool)
            # The last person may be cut, so that all shadows share one compiled program.
            row[np.argsort(turn[people], stable=True)[: self.size]] = True
        return flags


class Reading(NamedTuple):
    """A study's queries and one of its arms, on its records as some model encodes them."""

    readings: Readings
    arm: Arm


class ShadowModels(NamedTuple):
    """The trained models of one arm, with a function that looks up what their queries gave."""

    plan: Plan
    arm: Arm
    models: range
    results: Lookup

    def beside(
        self,
        model: PyTree,
        rows: np.ndarray | slice = slice(None),
        *,
        reading: Reading | None = None,
        initial: Variables | None = None,
    ) -> tuple[Responses, Shadows]:
        """Queries a model as the shadows were, and sets it beside them on some rows of the pool.

        Args:
            model: What the arm's last stage gives for one model.
            reading: How to query it, if it encodes the records in another way than the shadows.
            initial: Its θ₀, if that is no secret.
        """
        readings = self.plan.readings
        stage = self.arm.model
        shadows = readings.signals(stage, readings.read(stage, self.results), selecting=False)
        reading = reading or Reading(readings, self.arm)
        target = self._signals(reading, model, initial)
        if self.arm.has_weights:
            network = reading.arm.base_model.architecture.network
            task = reading.readings.task
            pool = reading.readings.data.pool
            responses = one_model.read_model(task, network, model["variables"], pool)
        else:
            responses = Responses.among(model, "pool")
        # A mask is never shipped, so what was read through one has no counterpart.
        unknown = {*WHITE_BOX} if self.arm.ranking else set()
        if not (initial or readings.start_is_public(stage)):
            unknown.add(SPAN)
        names = [name for name in shadows.extras if name not in unknown]
        signals = Signals(
            np.concatenate([target.records, shadows.records])[:, rows],
            shadows.labels[rows],
            np.concatenate(cast(list[np.ndarray], [target.population, shadows.population])),
            shadows.population_labels,
            {n: np.concatenate([target.extras[n], shadows.extras[n]])[:, rows] for n in names},
            None if shadows.inputs is None else shadows.inputs[rows],
        )
        is_member = self.plan.design(self.models).is_member[:, rows]
        is_for_it = isinstance(self.plan.assignment, Subsets)
        responses = responses.map(lambda values: values[rows])
        answers = answers_in(signals.extras, [column.take(rows) for column in readings.sensitive])
        return responses, Shadows(is_member, signals, self.plan.attacks, is_for_it, answers)

    def _signals(self, reading: Reading, model: PyTree, initial: Variables | None) -> Signals:
        readings, arm = reading
        given = arm.model
        if arm.has_weights:  # It stands in for the arm's last stage, without the history of that.
            given = Stage(given.kind, given.procedure, {"initial": arm.base_model.initial})
        store = MemoryStore()
        store.put_one(given, model)
        if initial:
            store.put_one(arm.base_model.initial, {"variables": initial})
        fleet = Fleet(self.plan.assignment, given.workload.network, given.workload.data, 1, 1)
        executor = Executor(store, fleet, [0])

        def of_given(stage: Stage) -> Stage:
            if stage is arm.model:
                return given
            needs = {name: of_given(needed) for name, needed in stage.needs.items()}
            return dataclasses.replace(stage, needs=needs)

        def results(query: Stage) -> Read:
            return {} if query.procedure.reads_mask() else executor.results(of_given(query))

        # The queries follow from the whole arm, so that they are the same as the shadows'.
        return readings.signals(arm.model, readings.read(arm.model, results), selecting=False)


def are_wanted(settings: Settings) -> bool:
    """Whether any of the attacks that a config asks for reads shadows."""
    asked = one_model.without_quantiles(settings.audit.attacks)
    attacks = suite.defaults(settings.audit.attacks) | suite.named(asked)
    return any(attack.needs.shadows for attack in attacks.values())


def plan_shadows(
    settings: Settings,
    task: Task,
    is_member: np.ndarray,
    model: Architecture,
    arm: ArmSettings,
    *,
    with_base: bool = False,
) -> Plan:
    """Plans the shadows of a model, on the pool of its members and non-members.

    Those are the first records of `task`, and `is_member` tells them apart. Any further ones are
    known non-members, for a recipe that needs such. `splits.pool` has the records to audit.
    With `with_base`, the arm's base model is a further arm, which comes first.
    """
    asked = one_model.without_quantiles(settings.audit.attacks)
    unread = AuditFields.shadows.path, AuditFields.utility.path
    settings = settings.overridden({AuditFields.attacks.path: asked, **dict.fromkeys(unread)})
    splits = _splits(settings.seed, task, is_member)
    share = np.clip(1 - _LEFT_OUT / settings.audit.models, 0.5, LARGEST_SHARE)
    size = min(int(is_member.sum()), math.floor(share * len(splits.pool)))
    reference = len(splits.reference)
    validation = max(reference // 5, 1)
    people = splits.people_of(splits.pool)
    subsets = Subsets(settings.seed, len(splits.pool), reference, validation, people, None, size)
    readings = task.readings(splits, subsets, settings.audit)
    counts = Counts(size, reference - validation)

    def identify(data: Data) -> str:
        return digest((data, np.array([validation, size])))

    planner = Planner(settings, scenarios.METHODS, task, model, readings.data, counts, identify)
    planned = planner.arm(arm)
    base_model = planned.base_model
    before = {f"before {arm.name}": Arm(arm, base_model, base_model.trained)} if with_base else {}
    plan = Plan(
        settings=settings,
        source="",
        hooks=scenarios.HOOKS,
        splits=splits,
        assignment=subsets,
        readings=readings,
        budget=None,
        utilities=task.judged_by(None),
        base_model=planner.shared,
        arms={**before, arm.name: planned},
        clean_queries={},
        left_out=[],
    )
    resources.Layout.fit(plan)
    return plan


def cost(plan: Plan | None) -> str:
    """Says what training some shadows takes, and how to decline."""
    if not plan:
        return "The audit trains no shadows."
    count = len(plan.models)
    size = cast(Subsets, plan.assignment).size
    opening = f"The audit trains {count} shadow models, each on {size:,} of the records."
    if not plan.has_networks(plan.arms):
        rounds = math.ceil(count / joblib.cpu_count())
        return f"{opening} Each core fits and queries {rounds}, and the attacks follow. {_DECLINE}"
    stages = in_order(stage for name in plan.arms for stage in plan.stages_of(name))
    epochs = count * sum(stage.procedure.passes() for stage in stages)
    return (
        f"{opening} With their queries, that is the work of about {epochs:,.0f} epochs. {_DECLINE}"
    )


def train(plan: Plan, folder: Path) -> Sequence[ShadowModels]:
    """Trains whatever a folder lacks of some shadows. Returns those of each arm."""
    checkpoints.require_plain_path(folder)
    folder.mkdir(mode=0o700, exist_ok=True)
    store = Store(folder)
    fleet = resources.build_fleet(plan, resources.Layout.fit(plan))
    trial = Trial(plan, store, fleet, plan.models, selecting=False)
    pending = trial.executor.pending([stage for _, stage in trial.goals(list(plan.arms))])
    resources.require_disk(folder, resources.disk_bytes(plan, pending))
    for arm in trial.train(list(plan.arms)).values():
        if arm.error:
            raise UsageError(f"The shadows failed. {arm.error} {_DECLINE}")
    say("Attacking the model.")
    results = trial.executor.results
    return [ShadowModels(plan, arm, plan.models, results) for arm in plan.arms.values()]


def _splits(seed: int, task: Task, is_member: np.ndarray) -> Splits:
    people = task.dataset.people
    units = np.arange(len(is_member)) if people is None else numbered(people[: len(is_member)])
    rng = np.random.RandomState([seed, _POOL_STREAM])
    others = np.flatnonzero(~is_member)
    turn = rng.permutation(len(units))[units[others]]
    others = others[np.argsort(turn, stable=True)][: MOST_NON_MEMBERS * is_member.sum()]
    pool = np.union1d(np.flatnonzero(is_member), others)
    spare = np.arange(len(is_member), len(task.dataset.labels))
    if len(spare) < 2:  # These are drawn with no regard to membership, and so cannot give it away.
        spare = rng.permutation(pool)[: min(len(pool) // 5, _STAND_INS)]
    return Splits(pool, spare, spare, np.zeros(len(pool), bool), people)
