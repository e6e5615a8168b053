"""What is read off an arm's models, and how it becomes signals and measures of utility."""

import abc
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from entangle.attacks.signals import KKT, LOGITS, SPAN, Signals
from entangle.audit import weights
from entangle.audit.leakage import Auditor
from entangle.audit.learning import unseen_by
from entangle.audit.splits import Assignment, Splits
from entangle.audit.weights import DenseLayer, QueryKKT, dense_layers
from entangle.engine.stages import Data, Procedure, Stage
from entangle.stats.intervals import Estimate
from entangle.tasks.utility import Responses, Sample, Utility, estimates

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
        held_out = {"test": splits.test, "reference": splits.reference[self._validation]}
        self._people = {name: splits.people_of(rows) for name, rows in held_out.items()}
        self.clean_data: Data | None = None
        self.candidates: int | None = None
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

    def utility(
        self,
        read: Read,
        auditor: Auditor,
        selecting: Sequence[Utility] = (),
        *,
        clean: bool = False,
    ) -> dict[str, Estimate]:
        """Measures utility on the test set, on members, and on the unused reference records.

        A search needs the measures in `selecting` on the pool's non-members too, as `unseen`.
        With `clean`, the models are those that trained on `clean_data`.
        """
        data = (clean and self.clean_data) or self.data
        pool = self._sample("pool", Responses.among(read, "pool"), data.pool[1], auditor)
        unused = Responses.among(read, "reference").map(lambda array: array[:, self._validation])
        unused_targets = data.reference[1][self._validation]
        samples = {
            "test": self._sample("test", Responses.among(read, "test"), data.test[1], auditor),
            "train": pool._replace(where=auditor.design.is_member),
            "reference": self._sample("reference", unused, unused_targets, auditor),
        }
        unseen = pool._replace(where=unseen_by(auditor))
        return self.task.utility(samples) | estimates("unseen", unseen, selecting)

    def constant(self, auditor: Auditor) -> Sample | None:
        """Returns the test set as the best prediction that ignores the inputs fares on it."""
        targets = self.data.test[1]
        responses = self.task.constant_responses((self.clean_data or self.data).pool[1], targets)
        models = len(auditor.design.is_member)
        return responses and self._sample("test", responses.repeated(models), targets, auditor)

    def classes(self, name: str) -> np.ndarray:
        """Returns the classes by which attacks group the pool, the reference or the test set."""
        return np.zeros(len(getattr(self.data, name)[1]), int)

    def _sample(
        self, name: str, responses: Responses, targets: np.ndarray, auditor: Auditor
    ) -> Sample:
        people = self._people.get(name, auditor.design.people)
        everything = np.ones(responses.signal.shape[:2], bool)
        average = functools.partial(auditor.mean, people=people)
        return Sample(responses, targets, everything, average)

    def _layers(self, model: Stage, signal: str) -> list[DenseLayer]:
        """Lists a network's dense layers, if some attack wants a signal that is read from those."""
        is_wanted = signal in self._wanted and "initial" in model.needs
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
