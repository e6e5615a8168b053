"""Plans a finished study again, to train by its recipe or to use its models as shadows."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from ml_collections import ConfigDict

from entangle import procedures
from entangle.attacks import suite
from entangle.attacks.signals import SPAN, WHITE_BOX, Signals
from entangle.engine.fleet import Fleet
from entangle.engine.procedure import Data
from entangle.engine.stages import Stage
from entangle.errors import UsageError, choose
from entangle.measure.one_model import AuditedRecords, Shadows, joined, read_model
from entangle.numerics import trees
from entangle.plan import architecture
from entangle.plan.arm import Arm
from entangle.plan.base_model import Counts
from entangle.plan.plan import Plan
from entangle.plan.planner import Planner
from entangle.results import Results
from entangle.settings.arms import arms_of
from entangle.settings.config import names_code
from entangle.store import workdir
from entangle.store.base import DamagedError, MemoryStore
from entangle.store.blocks import Store
from entangle.store.executor import Executor
from entangle.study.stored import RUN_AGAIN
from entangle.tasks import Task
from entangle.tasks.base import Found
from entangle.tasks.readings import Readings
from entangle.types import Examples, PyTree, Variables

#: A stored config may be given anew only where its data is.
_PLACES = ("data.source", "data.dir")
_UNPOOLED_VERSION = "0.1.0"
_SINCE_THEN = (
    "This study is from an earlier Entangle. Today's pools rare categories, and corrects DP-SGD's "
    "noise and unit. A study that either affects must train anew, so run it again."
)


class Reading(NamedTuple):
    """A study's queries and one of its arms, on its records as some model encodes them."""

    readings: Readings
    arm: Arm


class FinishedStudy:
    """One arm of a finished study, checked to have the data and the code that it ran with.

    Attributes:
        data: What the caller gave in place of `data.source`, if anything.
        result: What the study found for the arm.
        models: The models whose figures those are.
        pool: The pool's records, before any became a canary.
        versions: Those of the packages that it ran with.
    """

    def __init__(self, folder: Path, config: ConfigDict, data: Any = None, arm: str | None = None):
        """`config` is from `config_of`. By default the arm is the search's choice."""
        self.results = results_of(folder)
        name = arm or _default_arm(folder, self.results)
        searched = self.results.frontier.candidates if self.results.frontier else {}
        self.result = choose("arm", name, searched | self.results.arms)
        if self.result.error:
            raise UsageError(self.result.error)
        if data is None and config.data.source == "arrays":
            raise UsageError(
                f"The study in {folder} ran on arrays. From Python, pass them as data."
            )
        self.folder, self.data = folder, data
        self.plan = Plan(_without_lost_arms(config, name), data)
        ran = self.results.audit.attacks
        if "wbc" in self.plan.attacks and not {"wbc", "ez_mia"} & {*ran}:
            # It was stored before those attacks existed, and so without each token's numbers.
            config = _without_lost_arms(config, name)
            own = [each for each in config.audit.attacks or () if not isinstance(each, str)]
            config.audit.attacks = (*(each for each in ran if each in suite.ATTACKS), *own)
            self.plan = Plan(config, data)
        self._store = Store(folder / "store", read_only=True)
        self.plan.adopt_earlier_keys(self._store)
        self.task, self.arm = self.plan.task, choose("arm", name, self.plan.arms)
        count = self.result.models or self.results.audit.models
        is_confirmed = self.results.frontier and name in self.results.arms
        self.models = range(count, 2 * count) if is_confirmed else range(count)
        self.versions: dict[str, str] = workdir.read_provenance(folder)["versions"]
        self.pool = self.plan.splits.data(self.task.dataset).pool
        try:
            self._require_same()
        except UsageError as error:
            if self.versions.get("entangle") != _UNPOOLED_VERSION:
                raise
            raise UsageError(f"{_SINCE_THEN} If that is not the cause: {error}") from None

    @property
    def lack_of_shadows(self) -> str | None:
        """Says why the arm's models cannot serve as shadows, if they cannot."""
        if self.result.worst or self.result.leak or not self.results.frontier:
            return None
        return (
            f"The search dropped the arm {self.arm.settings.name} for its cost, before it had "
            "enough models to serve as shadows. Run it in a study without frontier.budget."
        )

    def arm_for(self, task: Task, data: Data, counts: Counts) -> Arm:
        """Plans the arm again, on other records or another encoding of them."""
        settings, model = self.plan.settings, self.plan.architecture
        if task.dataset.inputs.shape != self.task.dataset.inputs.shape:
            model = architecture.build(settings.model, task)
        # Nothing is kept, so the records need no hash.
        planner = Planner(settings, task, model, data, counts, identify=lambda _: "")
        name = self.arm.settings.name
        return planner.arm(next(arm for arm in arms_of(settings) if arm.name == name))

    def reading_of(self, task: Task) -> Reading:
        """`task` has the study's records, in the encoding of the model that is to be queried."""
        plan = self.plan
        if task.fingerprint == self.task.fingerprint:
            return Reading(plan.readings, self.arm)
        readings = task.readings(plan.splits, plan.assignment, plan.settings.audit)
        return Reading(readings, self.arm_for(task, readings.data, self.arm.base_model.counts))

    def pool_suspects(self, task: Task, is_member: np.ndarray, rows: np.ndarray) -> AuditedRecords:
        """Returns some rows of the pool as `task` encodes them, given which are members."""
        records, dataset = self.plan.splits.pool[rows], task.dataset
        people, columns = trees.take((dataset.people, self.task.subgroups), records)
        examples = trees.take((dataset.inputs, dataset.labels), records)
        return AuditedRecords(examples, is_member[rows], people, columns, dataset.rows[records])

    def in_pool(
        self, task: Task, suspects: AuditedRecords
    ) -> tuple[AuditedRecords, np.ndarray] | None:
        """Returns the suspects that are in the pool with their rows there, unless they are too few.

        They are found by content, so a record with a twin on the other side is left out. They
        come in the study's encoding, and are returned in that of `task`.
        """
        is_member, is_other = (
            places_in(trees.take(suspects.examples, side), self.pool) >= 0
            for side in (suspects.is_member, ~suspects.is_member)
        )
        rows = np.flatnonzero((is_member != is_other) & ~self.plan.splits.is_canary)
        found = self.pool_suspects(task, is_member, rows)
        return None if found.shortage() else (found, rows)

    def on_pool(
        self, reading: Reading, model: PyTree, rows: np.ndarray, *, from_seed: bool = False
    ) -> tuple[Found, Shadows]:
        """Queries a model as the study did its own, and sets it beside them on some pool rows.

        `model` is what the arm's last stage gives for one model. `from_seed` says that it started
        from the θ₀ of the study's model 0, which anyone with the seed can draw.
        """
        plan, stage = self.plan, self.arm.model
        theirs = plan.readings.signals(
            stage, plan.readings.read(stage, self._queried), selecting=False
        )
        ours = self._signals(reading, model)
        if self.arm.recipe:
            network, records = (
                reading.arm.base_model.architecture.network,
                reading.readings.data.pool,
            )
            found = read_model(reading.readings.task, network, model["variables"], records)
        else:
            found = {k.removeprefix("pool"): v for k, v in model.items() if k.startswith("pool")}
        # A mask is never shipped, so what the study read through one has no counterpart.
        unknown = {*WHITE_BOX} if self.arm.ranking else set()
        if not (from_seed or plan.readings.start_is_public(stage)):
            unknown.add(SPAN)
        names = [name for name in theirs.extras if name not in unknown]
        signals = Signals(
            np.concatenate([ours.records, theirs.records])[:, rows],
            theirs.labels[rows],
            np.concatenate(cast(list[np.ndarray], [ours.population, theirs.population])),
            theirs.population_labels,
            {n: np.concatenate([ours.extras[n], theirs.extras[n]])[:, rows] for n in names},
            None if theirs.inputs is None else theirs.inputs[rows],
        )
        is_member = plan.design(self.models).is_member[:, rows]
        return trees.take(found, rows), Shadows(is_member, signals, plan.attacks)

    def shadows_elsewhere(
        self, reading: Reading, variables: Variables, own: Examples, records: Examples
    ) -> Shadows:
        """Queries a model and the study's own on any records, for the offline attacks.

        `own` has the same records in the model's encoding. Of each pair of shadows, a record gets
        the one that did not train on it. Every record then has as many, so their number cannot tell
        who is in the pool.
        """
        count, network = len(records[1]), self.arm.base_model.architecture.network
        both = joined(records, self.plan.data.test)
        stored = (self.variables(model) for model in self.models)
        theirs = [read_model(self.task, network, each, both)[""] for each in stored]
        own_network, own = (
            reading.arm.base_model.architecture.network,
            joined(own, reading.readings.data.test),
        )
        ours = read_model(reading.readings.task, own_network, variables, own)[""]
        places = places_in(self.pool, both)
        first_saw = self.plan.design(self.models).is_member[::2, places] & (places >= 0)
        unseen = np.where(first_saw[..., None], theirs[1::2], theirs[::2])
        values, labels = np.concatenate([ours[None], unseen]), np.zeros(len(places), int)
        signals = Signals(values[:, :count], labels[:count], values[:, count:], labels[count:])
        offline = {n: attack for n, attack in self.plan.attacks.items() if not attack.needs.online}
        offline |= suite.named(["lira_offline", "rmia_offline"])
        return Shadows(np.zeros((len(unseen), count), bool), signals, offline)

    def variables(self, model: int) -> Variables:
        """Returns those of one of the arm's stored models."""
        return trees.take(self._load(self.arm.model, [model])["variables"], 0)

    def _signals(self, reading: Reading, model: PyTree) -> Signals:
        readings, arm = reading
        stage = arm.model
        if recipe := arm.recipe:
            stage = Stage(stage.kind, procedures.Train(recipe), {"initial": arm.base_model.initial})
        store, workload = MemoryStore(), stage.workload
        store.put_one(stage, model)
        fleet = Fleet(self.plan.assignment, workload.network, workload.data, 1, 1)
        read = readings.read(stage, Executor(store, fleet, [0]).results)
        return readings.signals(stage, read, selecting=False)

    def _queried(self, stage: Stage) -> PyTree:
        """Loads a query's results. A study has none for an attack that came after it."""
        readings, model, ran = self.plan.readings, self.arm.model, self.results.audit.attacks
        read = suite.signals_for({name: suite.ATTACKS[name] for name in ran & suite.ATTACKS.keys()})
        gives = readings.signals_of(model, stage)
        is_unread = gives and read.isdisjoint(gives) and stage.key != readings.stages(model)[0].key
        return {} if is_unread and self._store.missing(stage, self.models) else self._load(stage)

    def _load(self, stage: Stage, models: Collection[int] | None = None) -> PyTree:
        if self.lack_of_shadows:
            raise UsageError(self.lack_of_shadows)
        wanted = list(models or self.models)
        try:
            if self._store.missing(stage, wanted):
                raise DamagedError(self.folder / "store" / stage.key)
            return self._store.load(stage, wanted)
        except DamagedError as damage:
            raise UsageError(f"{damage} is missing or damaged. {RUN_AGAIN}") from None

    def _require_same(self) -> None:
        if self.results.data.fingerprint not in (None, self.task.fingerprint):
            raise UsageError(
                f"{self.plan.source} no longer holds the records that the study in {self.folder} "
                "ran on. Give the place of those as --config.data.source, or run the study again."
            )
        if self.result.signals != f"store/{self.plan.readings.stages(self.arm.model)[0].key}":
            raise UsageError(
                f"The data, or your code in the arm {self.arm.settings.name}, has changed since "
                f"the study in {self.folder} ran. Restore it, or run the study again."
            )


def results_of(folder: Path) -> Results:
    """Reads a study's results, and refuses any other folder."""
    results = workdir.read_results(folder)
    if results.audit.one_model or results.data.records is None:
        raise UsageError(
            f"{folder} holds an audit, and no study. Pass a workdir of `entangle run`."
        )
    return results


def config_of(folder: Path, code: ConfigDict | None, flags: Mapping[str, Any]) -> ConfigDict:
    """Returns the config that a study ran with, given as in `workdir.amended`."""
    results_of(folder)
    if changed := [path for path in flags if path not in _PLACES]:
        raise UsageError(
            f"{changed[0]} is set, but the recipe must stay as it was audited. To change it, run "
            "the study again."
        )
    stored = workdir.read_config(folder)
    ran_in = Path(workdir.read_provenance(folder).get("directory", Path.cwd()))
    if ran_in != Path.cwd() and (source := ran_in / stored.data.source).exists():
        stored.data.source = str(source)
    return workdir.amended(stored, code, flags)


def places_in(known: Examples, records: Examples) -> np.ndarray:
    """Finds each record among some known ones, by its content. One that is not there gets -1."""

    def contents(examples: Examples) -> Iterator[int]:
        return (hash((x.tobytes(), y.tobytes())) for x, y in zip(*examples, strict=True))

    places = {content: place for place, content in enumerate(contents(known))}
    return np.array([places.get(content, -1) for content in contents(records)], int)


def _without_lost_arms(config: ConfigDict, wanted: str) -> ConfigDict:
    """Leaves out the other arms whose code is not at hand, since nothing needs it."""
    fields = config.to_dict()
    fields["arms"] = {
        series: arm
        for series, arm in fields["arms"].items()
        if f"{wanted}:".startswith(f"{series}:") or not any(map(names_code, arm.values()))
    }
    return ConfigDict(fields, type_safe=False)


def _default_arm(folder: Path, results: Results) -> str:
    if results.frontier and not results.chosen:
        raise UsageError(
            f"The search in {folder} confirmed no arm within its budget. Raise frontier.budget, "
            f"or name an arm yourself with --arm: {', '.join(results.arms)}."
        )
    only = next(iter(results.arms)) if len(results.arms) == 1 else None
    if name := results.chosen or only:
        return name
    raise UsageError(
        f"The study in {folder} is no search, so it chose no arm. Read its report, and name one "
        f"with --arm: {', '.join(results.measured)}."
    )
