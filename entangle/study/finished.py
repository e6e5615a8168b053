"""Plans a finished study again, to train by its recipe or to use its models as shadows."""

import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
from ml_collections import ConfigDict

from entangle import scenarios
from entangle.attacks import suite
from entangle.attacks.signals import Signals
from entangle.audit.splits import places_in
from entangle.data import cache
from entangle.engine.stages import Data, Stage
from entangle.errors import UsageError, choose
from entangle.measure.one_model import AuditedRecords, Shadows, read_model
from entangle.numerics import trees
from entangle.plan import architecture, loading
from entangle.plan.arm import Arm
from entangle.plan.base_model import Counts
from entangle.plan.plan import Plan, plan_study
from entangle.plan.planner import Planner
from entangle.results import ArmResult, Results
from entangle.settings.config import EVERY_FIELD, KEPT_ARMS, Settings, names_code
from entangle.settings.starts import with_their_starts
from entangle.store import erasures, legacy, workdir
from entangle.study.shadows import Reading, ShadowModels
from entangle.tasks import Task
from entangle.types import Examples, PyTree, Source, Variables

#: A stored config may be given anew only where its data is.
PLACES = ("data.source", "data.dir")


@dataclasses.dataclass(frozen=True)
class FinishedStudy:
    """One arm of a finished study, checked to have the data and the code that it ran with.

    Attributes:
        home: The workdir that the user named. After an erasure, `run` may be in a folder of it.
        data: What the caller gave in place of `data.source`, if anything, less anyone erased.
        result: What the study found for the arm.
    """

    home: Path
    run: workdir.FinishedRun
    data: loading.Given
    plan: Plan
    arm: Arm
    result: ArmResult

    @property
    def task(self) -> Task:
        """The study's records."""
        return self.plan.task

    @property
    def models(self) -> range:
        """The models whose figures `result` has."""
        return self.run.models_of(self.arm.settings.name)

    @property
    def lack_of_shadows(self) -> str | None:
        """Says why the arm's models cannot serve as shadows, if they cannot."""
        if self.result.worst or self.result.leak or not self.run.results.frontier:
            return None
        return (
            f"The search dropped the arm {self.arm.settings.name} for its cost, before it had "
            "enough models to serve as shadows. Run it in a study without frontier.budget."
        )

    def arm_for(self, task: Task, data: Data, counts: Counts) -> Arm:
        """Plans the arm again, on other records or another encoding of them."""
        settings = self.arm.settings.shared
        model = self.plan.base_model.architecture
        is_swept = any(path.startswith("model.") for path in self.arm.settings.varied)
        if is_swept or task.dataset.inputs.shape != self.task.dataset.inputs.shape:
            model = architecture.build(settings.model, task)
        planner = Planner(settings, scenarios.METHODS, task, model, data, counts)
        return planner.arm(self.arm.settings.under(settings))

    def reading_of(self, task: Task) -> Reading:
        """`task` has the study's records, in the encoding of the model that is to be queried."""
        plan = self.plan
        if task.fingerprint == self.task.fingerprint:
            return Reading(plan.readings, self.arm)
        readings = task.readings(plan.splits, plan.assignment, plan.settings.audit)
        return Reading(readings, self.arm_for(task, readings.data, self.arm.base_model.counts))

    def pool_records(self, task: Task, is_member: np.ndarray, rows: np.ndarray) -> AuditedRecords:
        """Returns some rows of the pool as `task` encodes them, given which are members."""
        everything = AuditedRecords.of(task, is_member=True)._replace(columns=self.task.subgroups)
        return everything.take(self.plan.splits.pool[rows])._replace(is_member=is_member[rows])

    def in_pool(
        self, task: Task, records: AuditedRecords
    ) -> tuple[AuditedRecords, np.ndarray] | None:
        """Returns the records that are in the pool with their rows there, unless they are too few.

        They are found by content, so a record with a twin on the other side is left out. They
        come in the study's encoding, and are returned in that of `task`.
        """
        is_member, is_other = (
            places_in(records.take(side).examples, self._pool) >= 0
            for side in (records.is_member, ~records.is_member)
        )
        rows = np.flatnonzero((is_member != is_other) & ~self.plan.splits.is_canary)
        shared = self.pool_records(task, is_member, rows)
        return None if shared.shortage() else (shared, rows)

    @property
    def shadows(self) -> ShadowModels:
        """The arm's models, as shadows on the pool."""
        return ShadowModels(self.plan, self.arm, self.models, self._queried)

    def shadows_elsewhere(
        self, reading: Reading, variables: Variables, own: Examples, records: Examples
    ) -> Shadows:
        """Queries a model and the study's own on any records, for the offline attacks.

        `own` has the same records in the model's encoding. Of each pair of shadows, a record gets
        the one that did not train on it, or outside the pool, one at random. So neither their
        number nor their choice can tell who is in the pool.
        """

        def signal(reading: Reading, variables: Variables, records: Examples) -> np.ndarray:
            network = reading.arm.base_model.architecture.network
            both = _joined(records, reading.readings.data.test)
            return read_model(reading.readings.task, network, variables, both).signal

        stored = Reading(self.plan.readings, self.arm)
        shadows = [signal(stored, self.variables(model), records) for model in self.models]
        places = places_in(self._pool, _joined(records, stored.readings.data.test))
        first_saw = self.plan.design(self.models).is_member[::2, places]
        coins = np.random.RandomState(0).rand(*first_saw.shape) < 0.5
        takes_second = np.where(places >= 0, first_saw, coins)
        unseen = np.where(takes_second[..., None], shadows[1::2], shadows[::2])
        values = np.concatenate([signal(reading, variables, own)[None], unseen])
        count = len(records[1])
        labels = np.zeros(len(places), int)
        signals = Signals(values[:, :count], labels[:count], values[:, count:], labels[count:])
        offline = {n: attack for n, attack in self.plan.attacks.items() if not attack.needs.online}
        offline |= suite.named(["lira_offline", "rmia_offline"])
        return Shadows(np.zeros((len(unseen), count), bool), signals, offline)

    def variables(self, model: int) -> Variables:
        """Returns those of one of the arm's stored models."""
        return trees.take(self._load(self.arm.model, [model])["variables"], 0)

    @property
    def _pool(self) -> Examples:
        """The pool's records, before any became a canary."""
        return self.plan.splits.data(self.task.dataset).pool

    def _queried(self, stage: Stage) -> PyTree:
        """Loads a query's results. A study has none for an attack that came after it."""
        readings = self.plan.readings
        ran = self.run.results.audit.attacks & suite.ATTACKS.keys()
        read = suite.signals_for({name: suite.ATTACKS[name] for name in ran})
        gives = readings.signals_of(self.arm.model, stage)
        is_main = stage.key == readings.stages(self.arm.model)[0].key
        is_unread = gives and read.isdisjoint(gives) and not is_main
        if is_unread and self.run.store.missing(stage, self.models):
            return {}
        return self._load(stage, self.models)

    def _load(self, stage: Stage, models: Collection[int]) -> PyTree:
        if self.lack_of_shadows:
            raise UsageError(self.lack_of_shadows)
        return self.run.load(stage, list(models))


def reopen(
    folder: Path,
    code: ConfigDict | None = None,
    flags: Mapping[str, object] | None = None,
    *,
    data: Source | None = None,
    arm: str | None = None,
    changeable: Collection[str] = (),
) -> FinishedStudy:
    """Plans a study as it ran, or after an erasure, that of the remaining records.

    By default the arm is the search's choice. `code` and `flags` are as in `workdir.amended`. The
    flags may say where the data is now, and set the fields in `changeable`, which the caller must
    then use.
    """
    run = workdir.read_study(erasures.current_study(folder))
    flags = flags or {}
    config = config_of(run, code, flags, changeable)
    scenarios.require_releasable(Settings(config, is_study=True))
    name = arm or _default_arm(folder, run.results)
    result = choose("arm", name, run.results.all_arms)
    if result.error:
        raise UsageError(result.error)
    require_data(run, config, data)
    config = _without_lost_arms(config, name)
    given = _less_the_erased(folder, config, data)
    plan = plan_study(config, given, scenarios.HOOKS)
    earlier = "wbc" in plan.attacks and legacy.with_its_own_attacks(config, run.results)
    if earlier:
        plan = plan_study(earlier, given, scenarios.HOOKS)
    plan.settings.refuse_unused(EVERY_FIELD, flags.keys() - changeable)
    plan = plan.as_stored_in(run.store)
    study = FinishedStudy(folder, run, given, plan, choose("arm", name, plan.arms), result)
    change = _change_since(study)
    if change:
        raise UsageError(legacy.explained(change, run.provenance["versions"]))
    return study


def config_of(
    run: workdir.FinishedRun,
    code: ConfigDict | None,
    flags: Mapping[str, object],
    changeable: Collection[str] = (),
) -> ConfigDict:
    """Returns the config that a study ran with. The arguments are as in `reopen`."""
    for path in flags.keys() - {*PLACES, *changeable}:
        raise UsageError(
            f"{path} is set, but the recipe must stay as it was audited. To change it, run the "
            "study again."
        )
    stored = run.config
    ran_in = Path(run.provenance.get("directory", Path.cwd()))
    source = ran_in / stored.data.source
    if ran_in != Path.cwd() and source.exists():
        stored.data.source = str(source)
    return workdir.amended(stored, code, flags)


def require_data(run: workdir.FinishedRun, config: ConfigDict, data: Source | None) -> None:
    """Raises if a study's data came from Python, and is not given again."""
    if data is None and config.data.source in loading.IN_MEMORY:
        raise UsageError(
            f"The study in {run.folder} ran on {config.data.source}. From Python, pass data=."
        )


def other_records(plan: Plan, run: workdir.FinishedRun) -> str:
    """Says that a study's source has changed since it ran."""
    return (
        f"{plan.source} no longer holds the records that the study in {run.folder} ran on. "
        "Give the place of those as --config.data.source, or run the study again."
    )


def _less_the_erased(folder: Path, config: ConfigDict, data: Source | None) -> loading.Given:
    """Leaves out anyone who was erased from a workdir, and whose rows the source still holds."""
    if not erasures.receipts(folder):
        return data
    with cache.read_only():
        whole = loading.load_task(Settings(config, is_study=True), data)
    is_erased = erasures.erased_from(folder, whole.fingerprint, len(whole.dataset.rows))
    return loading.Remaining.of(data, whole.dataset, is_erased) if is_erased.any() else data


def _change_since(study: FinishedStudy) -> str | None:
    """Says what is no longer as it was when a study ran, if anything."""
    folder = study.run.folder
    if study.run.results.data.fingerprint not in (None, study.task.fingerprint):
        return other_records(study.plan, study.run)
    # Other names over the same numbers would ship a model that takes one column for another.
    for then, now in zip(study.run.results.data.names or (), study.task.names, strict=False):
        if then != now:
            return f"{then!r} is now called {now!r}, so {other_records(study.plan, study.run)}"
    if study.result.signals != f"store/{study.plan.readings.stages(study.arm.model)[0].key}":
        return (
            f"The data, or your code in the arm {study.arm.settings.name}, has changed since the "
            f"study in {folder} ran. Restore it, or run the study again."
        )
    return None


def _joined(first: Examples, second: Examples) -> Examples:
    return np.concatenate([first[0], second[0]]), np.concatenate([first[1], second[1]])


def _without_lost_arms(config: ConfigDict, wanted: str) -> ConfigDict:
    """Leaves out the other arms whose code is not at hand, since nothing needs it."""
    fields = config.to_dict()
    needed = with_their_starts(fields, [wanted])
    fields["arms"] = {
        series: arm
        for series, arm in fields["arms"].items()
        if series in needed or not any(map(names_code, arm.values()))
    }
    if KEPT_ARMS in fields:
        fields[KEPT_ARMS] = [series for series in fields[KEPT_ARMS] if series in fields["arms"]]
    return ConfigDict(fields, type_safe=False)


def _default_arm(folder: Path, results: Results) -> str:
    if results.chosen:
        return results.chosen
    if results.frontier:
        raise UsageError(
            f"The search in {folder} confirmed no arm. Raise frontier.budget or any "
            "frontier.max_auc, or read its report and name an arm yourself with --arm: "
            f"{', '.join(results.all_arms)}."
        )
    if len(results.arms) == 1:
        return next(iter(results.arms))
    raise UsageError(
        f"The study in {folder} is no search, so it chose no arm. Read its report, and name one "
        f"with --arm: {', '.join(results.measured)}."
    )
