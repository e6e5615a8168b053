"""What is read off an arm's models, and how it becomes signals and measures of utility."""

import abc
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from entangle.attacks.signals import KKT, LOGITS, SPAN, Signals
from entangle.audit import weights
from entangle.audit.attributes import sensitive_columns
from entangle.audit.leakage import Auditor
from entangle.audit.learning import unseen_by
from entangle.audit.splits import Assignment, Splits
from entangle.audit.weights import DenseLayer, QueryKKT, dense_layers
from entangle.engine.stages import Data, EagerProcedure, Procedure, Stage
from entangle.stats.intervals import Estimate
from entangle.tasks.utility import Responses, Sample

if TYPE_CHECKING:
    from entangle.tasks.base import Task

#: The arrays of all of an arm's queries, by name, with models along the first axis.
Read = dict[str, np.ndarray]
#: Looks up a stage's arrays.
Lookup = Callable[[Stage], Read]


class Readings(abc.ABC):
    """The part of a task that depends on one audit's split of the data.

    Its methods take the stage that makes an arm's models.

    Attributes:
        data: The records in their roles, with any canaries planted.
        clean_data: The same without the canaries, if they are of a kind that costs utility.
        candidates: If the canaries are secrets, how many others each is ranked among.
        sensitive: The pool's columns that an attacker tries to infer.
        skipped: The default attacks that this data is too large for, each with the reason.
    """

    def __init__(
        self, task: "Task", splits: Splits, assignment: Assignment, data: Data, wanted: set[str]
    ):
        """`wanted` names the further signals that some attack reads."""
        self._wanted = wanted
        self._dense_layers = functools.cache(dense_layers)
        self.task = task
        self.data = data
        self._pool = assignment.pool
        self._validation = slice(assignment.reference - assignment.validation, None)
        self._audited = slice(assignment.audited)
        self._splits = splits
        unused = splits.reference[self._validation]
        self._rows = {"pool": splits.pool, "test": splits.test, "reference": unused}
        self.clean_data: Data | None = None
        self.candidates: int | None = None
        self.sensitive = sensitive_columns(task.dataset, splits.pool)
        self.skipped: dict[str, str] = {}

    def utility_stages(self, model: Stage) -> list[Stage]:
        """Lists those of an arm's queries that measure its utility."""
        return self.stages(model)[:1]

    def stages(self, model: Stage) -> list[Stage]:
        """Lists the stages that query an arm, the main one first."""
        return list(self._all_queries(model).values())

    def extras(self, model: Stage) -> list[str]:
        """Names an arm's further signals."""
        return [name for names in self._all_queries(model) for name in names]

    def signals_of(self, model: Stage, query: Stage) -> tuple[str, ...]:
        """Names the further signals that one of an arm's queries gives."""
        by_key = {stage.key: names for names, stage in self._all_queries(model).items()}
        return by_key.get(query.key, ())

    def start_is_public(self, model: Stage) -> bool:
        """Whether the layer that `span` reads starts from weights that no secret seed can hide."""
        layer = weights.target(self._layers(model, SPAN))
        return bool(layer and layer.is_public)

    def read(self, model: Stage, results: Lookup) -> Read:
        """Joins the results of an arm's stages."""
        return {
            name: array for stage in self.stages(model) for name, array in results(stage).items()
        }

    def signals(self, model: Stage, read: Read, *, selecting: bool) -> Signals:
        """The pool's signals. A search, which must not see the test set, has another population."""
        name, rows = ("reference", self._validation) if selecting else ("test", slice(None))
        extras = {key: read[key][:, : self._pool] for key in self.extras(model) if key in read}
        population = read[name][:, rows], self.classes(name)[rows]
        return Signals(read["pool"], self.classes("pool"), *population, extras)

    def reference_signals(self, pool: Signals, read: Read) -> Signals:
        """The signals of the reference records that only half of the models use."""
        records = read["reference"][:, self._audited], self.classes("reference")[self._audited]
        # A probe that reads these records has them after the pool.
        rest = {extra: read[extra][:, self._pool :] for extra in pool.extras}
        extras = {
            extra: values for extra, values in rest.items() if values.size and extra != LOGITS
        }
        return Signals(*records, pool.population, pool.population_labels, extras)

    def learned(self, read: Read, auditor: Auditor) -> bool:
        """Whether the arm's models do clearly better than a constant prediction."""
        return self.task.learned(Responses.among(read, "pool"), self.data.pool[1], auditor)

    def utility(self, read: Read, auditor: Auditor, *, clean: bool = False) -> dict[str, Estimate]:
        """Measures utility on the test set, on members, and on the unused reference records.

        With `clean`, the models are those that trained on `clean_data`.
        """
        sets = self._sets(read, clean)
        pool = self._sample(auditor, pool=sets["pool"])
        samples = {
            "test": self._sample(auditor, test=sets["test"]),
            "train": pool._replace(where=auditor.design.is_member),
            "reference": self._sample(auditor, reference=sets["reference"]),
        }
        return self.task.utility(samples)

    def unseen(
        self, read: Read, auditor: Auditor, *, selecting: bool, clean: bool = False
    ) -> Sample:
        """Returns all that each model did not train on, or with `selecting`, that part of the pool.

        A set for which fewer scores were kept than for the pool is left out.
        """
        sets = self._sets(read, clean)
        has_scores = sets["pool"][0].scores.size > 0
        kept = {name: each for name, each in sets.items() if each[0].scores.size >= has_scores}
        sample = self._sample(auditor, **({"pool": sets["pool"]} if selecting else kept))
        sample.where[:, : self._pool] = unseen_by(auditor)
        return sample

    def constant(self, auditor: Auditor, like: Sample | None = None) -> Sample | None:
        """Returns the best constant's responses on a sample's records, or on the test set."""
        targets = like.targets if like else self.data.test[1]
        responses = self.task.constant_responses((self.clean_data or self.data).pool[1], targets)
        if not responses:
            return None
        responses = responses.repeated(len(auditor.design.is_member))
        if like:
            return like._replace(responses=responses)
        return self._sample(auditor, test=(responses, targets))

    def classes(self, name: str) -> np.ndarray:
        """Returns the classes by which attacks group the pool, the reference or the test set."""
        return np.zeros(len(getattr(self.data, name)[1]), int)

    def _sets(self, read: Read, clean: bool) -> dict[str, tuple[Responses, np.ndarray]]:
        """The responses and targets of the pool, the test set and the unused reference records."""
        data = (clean and self.clean_data) or self.data
        unused = Responses.among(read, "reference").map(lambda array: array[:, self._validation])
        return {
            "pool": (Responses.among(read, "pool"), data.pool[1]),
            "test": (Responses.among(read, "test"), data.test[1]),
            "reference": (unused, data.reference[1][self._validation]),
        }

    def _sample(self, auditor: Auditor, **sets: tuple[Responses, np.ndarray]) -> Sample:
        """Joins some of the `_sets`, in order. It keeps the fields that all of them have."""
        parts, targets = zip(*sets.values(), strict=True)
        responses = parts[0]
        if parts[1:]:
            fields = zip(*parts, strict=True)
            responses = Responses(
                *(np.concatenate(f, 1) if all(map(np.size, f)) else np.empty(0) for f in fields)
            )
        people = self._splits.people_of(np.concatenate([self._rows[name] for name in sets]))
        everything = np.ones(responses.signal.shape[:2], bool)
        average = functools.partial(auditor.mean, people=people)
        return Sample(responses, np.concatenate(targets), everything, average)

    def _layers(self, model: Stage, signal: str) -> list[DenseLayer]:
        """Lists a network's dense layers, if some attack wants a signal that is read from those."""
        is_wanted = signal in self._wanted and "initial" in model.needs
        if signal == SPAN and isinstance(model.procedure, EagerProcedure):  # It never read θ₀.
            return []
        return self._dense_layers(model.workload) if is_wanted else []

    def _all_queries(self, model: Stage) -> dict[tuple[str, ...], Stage]:
        queries = self._queries(model)
        query = QueryKKT.on(self._layers(model, KKT[0]), self._pool)
        if query:
            queries[KKT] = querying(model, query)
        layer = weights.target(self._layers(model, SPAN))
        if layer:
            needs = {"model": model, "initial": model.needs["initial"]}
            queries[SPAN,] = Stage("signals", weights.QuerySpan(layer.path), needs)
        return queries

    @abc.abstractmethod
    def _queries(self, model: Stage) -> dict[tuple[str, ...], Stage]:
        """The stages that query an arm, by the further signals that each gives."""


def querying(model: Stage, query: Procedure) -> Stage:
    """Returns the stage that runs a query on an arm's models."""
    return Stage("signals", query, {"model": model})
