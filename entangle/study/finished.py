"""Plans a finished study again, to train by its recipe or to use its models as shadows."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np
from ml_collections import ConfigDict

from entangle import procedures
from entangle.attacks import suite
from entangle.attacks.signals import WHITE_BOX, Signals
from entangle.engine.fleet import Fleet
from entangle.engine.stages import Stage
from entangle.errors import UsageError, choose
from entangle.numerics import trees
from entangle.results import Results
from entangle.settings.reading import names_code
from entangle.store import workdir
from entangle.store.base import DamagedError
from entangle.store.blocks import Store
from entangle.store.memory import MemoryStore
from entangle.study.executor import Executor
from entangle.study.one_model import Shadows, Suspects, joined, read_model
from entangle.study.plan import Plan
from entangle.study.stored import RUN_AGAIN
from entangle.tasks.base import Found
from entangle.types import Examples, PyTree, Variables

#: A stored config may be given anew only where its data is.
_PLACES = ("data.source", "data.dir")


class FinishedStudy:
    """One arm of a finished study, checked to have the data and the code that it ran with.

    Attributes:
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
        self.plan, self._folder = Plan(_without_lost_arms(config, name), data), folder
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
        self._require_same()

    @property
    def lack_of_shadows(self) -> str | None:
        """Says why the arm's models cannot serve as shadows, if they cannot."""
        if self.result.worst or self.result.leak or not self.results.frontier:
            return None
        return (
            f"The search dropped the arm {self.arm.settings.name} for its cost, before it had "
            "enough models to serve as shadows. Run it in a study without frontier.budget."
        )

    def pool_suspects(self, is_member: np.ndarray, rows: np.ndarray) -> Suspects:
        """Returns some rows of the pool, given which of the pool's rows are members."""
        records = self.plan.splits.pool[rows]
        people, columns = trees.take((self.task.dataset.people, self.task.subgroups), records)
        examples = trees.take(self.pool, rows)
        return Suspects(examples, is_member[rows], people, columns, self.task.dataset.rows[records])

    def in_pool(self, suspects: Suspects) -> tuple[Suspects, np.ndarray] | None:
        """Returns the suspects that are in the pool with their rows there, unless they are too few.

        They are found by content, so a record with a twin on the other side is left out.
        """
        is_member, is_other = (
            places_in(trees.take(suspects.examples, side), self.pool) >= 0
            for side in (suspects.is_member, ~suspects.is_member)
        )
        rows = np.flatnonzero((is_member != is_other) & ~self.plan.splits.is_canary)
        found = self.pool_suspects(is_member, rows)
        return None if found.shortage() else (found, rows)

    def on_pool(self, model: PyTree, rows: np.ndarray) -> tuple[Found, Shadows]:
        """Queries a model as the study did its own, and sets it beside them on some pool rows.

        `model` is what the arm's last stage gives for one model.
        """
        plan, stage = self.plan, self.arm.model
        theirs = plan.readings.signals(
            stage, plan.readings.read(stage, self._load), selecting=False
        )
        ours = self._signals(model)
        if self.arm.recipe:
            network = self.arm.origin.architecture.network
            found = read_model(self.task, network, model["variables"], plan.data.pool)
        else:
            found = {k.removeprefix("pool"): v for k, v in model.items() if k.startswith("pool")}
        # A mask is never shipped, so what the study read through one has no counterpart.
        names = [name for name in ours.extras if not (self.arm.ranking and name in WHITE_BOX)]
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

    def shadows_elsewhere(self, variables: Variables, records: Examples) -> Shadows:
        """Queries a model and the study's own on any records, for the offline attacks.

        Of each pair of shadows, a record gets the one that did not train on it. Every record then
        has as many, so their number cannot tell who is in the pool.
        """
        count, network = len(records[1]), self.arm.origin.architecture.network
        both = joined(records, self.plan.data.test)
        stored = (self.variables(model) for model in self.models)
        ours, *theirs = (
            read_model(self.task, network, each, both)[""] for each in (variables, *stored)
        )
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

    def _signals(self, model: PyTree) -> Signals:
        stage, readings = self.arm.model, self.plan.readings
        if recipe := self.arm.recipe:
            needs = {"initial": self.arm.origin.initial}
            stage = Stage(stage.kind, procedures.Train(recipe), needs)
        store, workload = MemoryStore(), stage.workload
        store.put_one(stage, model)
        fleet = Fleet(self.plan.assignment, workload.network, workload.data, 1, 1)
        read = readings.read(stage, Executor(store, fleet, [0]).results)
        return readings.signals(stage, read, selecting=False)

    def _load(self, stage: Stage, models: Collection[int] | None = None) -> PyTree:
        if self.lack_of_shadows:
            raise UsageError(self.lack_of_shadows)
        wanted = list(models or self.models)
        try:
            if self._store.missing(stage, wanted):
                raise DamagedError(self._folder / "store" / stage.key)
            return self._store.load(stage, wanted)
        except DamagedError as damage:
            raise UsageError(f"{damage} is missing or damaged. {RUN_AGAIN}") from None

    def _require_same(self) -> None:
        if self.results.data.fingerprint not in (None, self.task.fingerprint):
            raise UsageError(
                f"{self.plan.source} no longer holds the records that the study in {self._folder} "
                "ran on. Give the place of those as --config.data.source, or run the study again."
            )
        if self.result.signals != f"store/{self.plan.readings.stages(self.arm.model)[0].key}":
            raise UsageError(
                f"The data, or your code in the arm {self.arm.settings.name}, has changed since "
                f"the study in {self._folder} ran. Restore it, or run the study again."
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
