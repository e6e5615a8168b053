"""What is read off an arm's models, and how it becomes signals and measures of utility."""

import abc
from collections.abc import Callable

import numpy as np

from entangle.attacks.signals import Signals
from entangle.audit.leakage import Auditor
from entangle.audit.membership import Assignment
from entangle.audit.queries import Query
from entangle.engine.procedure import Data, Procedure
from entangle.engine.stages import Stage
from entangle.stats.intervals import Estimate

#: The arrays of all of an arm's queries, by name, with models along the first axis.
Read = dict[str, np.ndarray]


class Readings(abc.ABC):
    """The part of a task that depends on one audit's split of the data.

    Its methods take the stage that makes an arm's models.

    Attributes:
        data: The records in their roles, with any canaries planted.
        clean_data: The same without the canaries, if they are of a kind that costs utility.
        candidates: If the canaries are secrets, how many others each is ranked among.
        skipped: The default attacks that this data is too large for, each with the reason.
    """

    def __init__(self, data: Data, assignment: Assignment, query: Query):
        self.data, self._pool, self._query = data, assignment.pool, query
        self._validation = slice(assignment.reference - assignment.validation, None)
        self._audited = slice(assignment.audited)
        self.clean_data: Data | None = None
        self.candidates: int | None = None
        self.skipped: dict[str, str] = {}

    def stages(self, model: Stage) -> list[Stage]:
        """Lists the stages that query an arm, the main one first."""
        return list(self._queries(model).values())

    def extras(self, model: Stage) -> list[str]:
        """Names an arm's further signals."""
        return [name for names in self._queries(model) for name in names]

    def read(self, model: Stage, results: Callable[[Stage], Read]) -> Read:
        """Joins the results of an arm's stages."""
        return {
            name: array for stage in self.stages(model) for name, array in results(stage).items()
        }

    def signals(self, model: Stage, read: Read, *, selecting: bool) -> Signals:
        """The pool's signals. A search, which must not see the test set, has another population."""
        name, rows = ("reference", self._validation) if selecting else ("test", slice(None))
        extras = {extra: read[extra][:, : self._pool] for extra in self.extras(model)}
        population = read[name][:, rows], self.classes(name)[rows]
        return Signals(read["pool"], self.classes("pool"), *population, extras)

    def reference_signals(self, pool: Signals, read: Read) -> Signals:
        """The signals of the reference records that only half of the models use."""
        records = read["reference"][:, self._audited], self.classes("reference")[self._audited]
        # A probe that reads these records has them after the pool.
        rest = {extra: read[extra][:, self._pool :] for extra in pool.extras}
        extras = {extra: values for extra, values in rest.items() if values.size}
        return Signals(*records, pool.population, pool.population_labels, extras)

    @abc.abstractmethod
    def learned(self, read: Read, auditor: Auditor) -> bool:
        """Whether the arm's models do clearly better than a constant prediction."""

    def measure(self, read: Read, auditor: Auditor) -> dict[str, Estimate]:
        """Utility on the test set, on members, and on the reference records that nothing uses."""
        means: dict[str, Callable[[str], Estimate]] = {
            "test": lambda key: auditor.mean(read[f"test{key}"]),
            "train": lambda key: auditor.mean(read[f"pool{key}"], auditor.design.is_member),
            "reference": lambda key: auditor.mean(read[f"reference{key}"][:, self._validation]),
        }
        return {
            f"{name}_{measure}": estimate
            for name, mean in means.items()
            for measure, estimate in self._query.utility(mean).items()
        }

    def classes(self, name: str) -> np.ndarray:
        """Returns the classes by which attacks group the pool, the reference or the test set."""
        return getattr(self.data, name)[1]

    @abc.abstractmethod
    def _queries(self, model: Stage) -> dict[tuple[str, ...], Stage]:
        """The stages that query an arm, by the further signals that each gives."""


def querying(model: Stage, query: Procedure) -> Stage:
    """Returns the stage that runs a query on an arm's models."""
    return Stage("signals", query, {"model": model})
