"""Computes whatever the store lacks, one group of models at a time."""

import contextlib
from collections.abc import Callable, Sequence

import jax
import joblib
import numpy as np

from entangle.audit.queries import Query
from entangle.engine import devices, hosts
from entangle.engine.chunks import Snapshot, Watch
from entangle.engine.fleet import Fleet
from entangle.engine.stages import FAILURE, OutsideProcedure, Stage, in_order
from entangle.numerics import trees
from entangle.progress import Progress, say
from entangle.store.base import DamagedError, Storage
from entangle.types import PyTree

#: Storing a result costs about this much, in epochs; it keeps cheap stages from counting as free.
_OVERHEAD = 0.5


class Executor:
    """Brings stages to completion for a set of models, in studies, searches and `protect`."""

    def __init__(self, store: Storage, fleet: Fleet, models: Sequence[int]):
        self._store = store
        self._fleet = fleet
        self._models = list(models)
        self._labels: dict[str, str] = {}
        self._queries: dict[str, Stage] = {}
        #: By stage, why an outside estimator failed. It is not stored, so the next run tries again.
        self._failures: dict[str, str] = {}

    def complete(self, goals: list[tuple[str, Stage]]) -> None:
        """Stores the results of the goals, each with a label, and of all that they need."""
        for label, goal in goals:
            for stage in in_order([goal]):
                shared = stage.kind in ("initial", "base", "scores", "teacher")
                self._labels.setdefault(stage.key, stage.kind if shared else label)
                if isinstance(stage.procedure, Query):
                    self._queries[stage.needs["model"].key] = stage
        # A repaired stage can outdate those after it, so one pass is not always enough.
        while pending := self.pending([goal for _, goal in goals]):
            try:
                self._compute([stage for stage, _ in pending])
            except DamagedError as damage:
                say(f"{damage} is damaged; computing it again.")

    def results(self, stage: Stage) -> PyTree:
        """A stage's stacked results for all the models."""
        return self._read(stage, self._store.load)

    def curves(self, stage: Stage) -> list[np.ndarray | None]:
        """Each model's training curves in a stage, or None if it has none."""
        return self._read(stage, self._store.curves)

    def pending(self, goals: list[Stage]) -> list[tuple[Stage, int]]:
        """The stages that the goals still need, each with how many models it lacks."""
        possible = (stage for stage in in_order(goals) if not self.failure([stage]))
        counts = [(stage, len(self._store.missing(stage, self._models))) for stage in possible]
        return [(stage, count) for stage, count in counts if count]

    def failure(self, goals: list[Stage]) -> str | None:
        """Says how an outside estimator on the way to the goals failed, if one did."""
        keys = (stage.key for stage in in_order(goals)) if self._failures else ()
        return next((self._failures[key] for key in keys if key in self._failures), None)

    def divergence(self, goals: list[Stage]) -> tuple[Stage, list[int]] | None:
        """The first stage on the way to the goals that gave NaN, and for which models."""
        for stage in in_order(goals):
            failed = self._store.not_finite(stage, self._models)
            if failed:
                return stage, failed
        return None

    def _read(self, stage: Stage, read: Callable[[Stage, list[int]], PyTree]) -> PyTree:
        while True:
            if self._store.missing(stage, self._models):
                self.complete([(stage.kind, stage)])
            try:
                return read(stage, self._models)
            except DamagedError as damage:
                say(f"{damage} is damaged; computing it again.")

    def _compute(self, stages: list[Stage]) -> None:
        missing = {stage.key: set(self._store.missing(stage, self._models)) for stage in stages}
        # Estimators come first, in groups that fill all cores whatever devices JAX uses.
        outside = [stage for stage in stages if isinstance(stage.procedure, OutsideProcedure)]
        rest = [stage for stage in stages if stage not in outside]
        passes = (
            (outside, 2 * sum(hosts.gather(joblib.cpu_count()))),
            (rest, self._fleet.group_size),
        )
        total = sum(work(stage) * len(missing[stage.key]) for stage in stages)
        with Progress(total) as progress, devices.background_compiler() as compiler:
            ahead = _Lookahead(self._fleet, compiler, rest)
            for batch, size in passes:
                pending = sorted(set[int]().union(*(missing[stage.key] for stage in batch)))
                for start in range(0, len(pending), size):
                    group = set(pending[start : start + size])
                    todo = [(stage, sorted(missing[stage.key] & group)) for stage in batch]
                    todo = [(s, models) for s, models in todo if models and not self.failure([s])]
                    self._compute_group(todo, progress, ahead)

    def _compute_group(
        self, todo: list[tuple[Stage, list[int]]], progress: Progress, ahead: "_Lookahead"
    ) -> None:
        held: dict[tuple[str, tuple[int, ...]], PyTree] = {}

        def fetch(stage: Stage, models: list[int]) -> PyTree:
            if (stage.key, tuple(models)) not in held:
                held[stage.key, tuple(models)] = self._store.load(stage, models)
            return held[stage.key, tuple(models)]

        for position, (stage, models) in enumerate(todo):
            # Loading comes first, since finding damage can outdate a snapshot.
            earlier = {name: fetch(needed, models) for name, needed in stage.needs.items()}
            ahead.learn({stage.needs[name].key: value for name, value in earlier.items()})
            results, curves = self._resume(stage, models, earlier, progress)
            self._save(stage, models, results, curves)
            held[stage.key, tuple(models)] = results
            wanted = {s.key for later, _ in todo[position + 1 :] for s in later.needs.values()}
            for entry in [entry for entry in held if entry[0] not in wanted]:
                del held[entry]

    def _save(
        self, stage: Stage, models: list[int], results: PyTree, curves: np.ndarray | None
    ) -> None:
        if isinstance(stage.procedure, OutsideProcedure):
            causes = [
                row.tobytes().rstrip(b"\0").decode(errors="replace") for row in results.pop(FAILURE)
            ]
            for model, cause in zip(models, causes, strict=True):
                if cause:
                    text = f"{stage.procedure.users_code()} failed on model {model}: {cause}."
                    self._failures.setdefault(stage.key, text)
            finished = np.flatnonzero([not cause for cause in causes])
            models = [models[row] for row in finished]
            results = trees.take(results, finished)
        if models:
            restored = self._restores(stage, models, results)
            self._store.save(stage, models, results, restored=restored, curves=curves)

    def _resume(
        self, stage: Stage, models: list[int], earlier: dict[str, PyTree], progress: Progress
    ) -> tuple[PyTree, np.ndarray | None]:
        """Runs a stage from its last snapshot, or else from the start, for results and curves."""

        def save(snapshot: Snapshot) -> None:
            self._store.save_snapshot(stage, models, snapshot._asdict())

        label = f"{self._labels[stage.key]}, models {models[0]}-{models[-1]}"
        left = work(stage) * len(models)
        snapshot = None
        stored = self._store.snapshot(stage, models)
        if stored:
            snapshot = Snapshot(**stored)
            say(f"Resuming {label}, at step {snapshot.step:,} of {snapshot.steps:,}.")
            done = left * snapshot.step / snapshot.steps
            progress.skip(done)
            left -= done
        curves: list[np.ndarray] = []
        with progress.step(label, left) as tell:
            results = self._run(stage, models, earlier, Watch(tell, save, snapshot, curves.append))
        return results, next(iter(curves), None)

    def _run(
        self,
        stage: Stage,
        models: list[int],
        earlier: dict[str, PyTree],
        watch: Watch | None = None,
    ) -> PyTree:
        fleet = self._fleet.on(stage.workload.network, stage.workload.data)
        return fleet.run(stage.procedure, stage.kind, np.array(models), earlier, watch)

    def _restores(self, stage: Stage, models: list[int], results: PyTree) -> bool:
        """Whether these models equal lost ones that had no digest, going by stored outputs."""
        query = self._queries.get(stage.key)
        if query is None or not self._store.rests_on_undigested(query, models):
            return False
        try:
            then = self._store.load(query, models)
        except DamagedError:
            return False
        now = self._run(query, models, {"model": results})
        return all(np.array_equal(now[name], values) for name, values in then.items())


class _Lookahead:
    """Compiles later stages while earlier ones run, as soon as their inputs' shapes are known."""

    def __init__(self, fleet: Fleet, compiler: devices.Compiler, stages: list[Stage]):
        self._fleet = fleet
        self._compiler = compiler
        self._waiting = list(stages)
        self._shapes: dict[str, PyTree] = {}

    def learn(self, results: dict[str, PyTree]) -> None:
        """Takes the shapes of some stages' stacked results, by key."""
        self._shapes |= jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), results)
        for stage in list(self._waiting):
            if all(needed.key in self._shapes for needed in stage.needs.values()):
                self._waiting.remove(stage)
                self._prepare(stage)

    def _prepare(self, stage: Stage) -> None:
        fleet = self._fleet.on(stage.workload.network, stage.workload.data)
        earlier = {name: self._shapes[needed.key] for name, needed in stage.needs.items()}
        # A stage raises its error in its own turn, once the work before it is stored.
        with contextlib.suppress(Exception):
            shapes = fleet.prepare(stage.procedure, earlier, self._compiler)
            if shapes is not None:
                self._shapes[stage.key] = shapes


def work(stage: Stage) -> float:
    """What a stage costs for one model, in epochs."""
    return stage.procedure.passes() + _OVERHEAD
