"""What classification and regression share: one prediction a record, from real inputs."""

import abc
import functools
from collections.abc import Callable, Collection
from typing import Any, ClassVar

import numpy as np

from entangle.attacks import suite, surrogates
from entangle.attacks.signals import WHITE_BOX
from entangle.audit.leakage import Auditor
from entangle.audit.queries import FitSurrogates, Query, QueryLogits, QueryNearby, QueryWeights
from entangle.audit.splits import Assignment, Splits
from entangle.data.array_encoder import ArrayEncoder
from entangle.data.encoder import Encoder
from entangle.data.images.encoder import ImageEncoder
from entangle.data.tables.encoder import TableEncoder
from entangle.defenses import Defense
from entangle.engine.stages import Data, Procedure, Stage
from entangle.procedures import Training
from entangle.stats.intervals import Estimate
from entangle.tasks.base import AuditOptions, Found, Task
from entangle.tasks.readings import Read, Readings, querying
from entangle.tasks.utility import Sample
from entangle.types import Examples

#: Predicts each row of a `[records, n]` table from the other rows.
LeaveOneOut = Callable[[np.ndarray], np.ndarray]
#: How long the white-box attacker refits the masked weights.
REFIT_EPOCHS = 5
#: The probes that are read off an outside estimator.
OUTSIDE_PROBES = ("swapped", "blended")


class Prediction(Task):
    """A task that can also be audited from outputs alone, as outside estimators and files are.

    Attributes:
        nearby: The query that probes around each record.
        around_features: The same, for a head that takes a frozen backbone's features.
        surrogate: The regressions that predict a record's outputs from those of the others.
    """

    nearby: ClassVar[type[QueryNearby]]
    around_features: ClassVar[type[QueryNearby]]
    surrogate: ClassVar[type[surrogates.Surrogates]]

    @property
    def contents(self) -> np.ndarray:
        return self.dataset.inputs

    @property
    def encoder(self) -> Encoder:
        inputs, layout = self.dataset.inputs, self.dataset.layout
        if layout:
            return TableEncoder(self.dataset.encoding, layout)
        if inputs.dtype == np.uint8:
            return ImageEncoder(inputs.shape[1:], resizing=self.dataset.resizing)
        return ArrayEncoder(inputs.shape[1:])

    @abc.abstractmethod
    def read_outputs(self, outputs: np.ndarray, targets: np.ndarray) -> Found:
        """Does in NumPy what `read_model` does, from one model's `[records, outputs]` array."""

    @abc.abstractmethod
    def probe_signals(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Returns a probe's `[records, 2]` signals, as `nearby` does."""

    @abc.abstractmethod
    def constant_outputs(self, targets: np.ndarray) -> np.ndarray:
        """Returns the `[outputs]` that fit these targets best without looking at any input."""

    @abc.abstractmethod
    def learned(self, found: Found, targets: np.ndarray, auditor: Auditor) -> bool:
        """Whether some models clearly beat a constant on the pool's records that they never saw."""

    @abc.abstractmethod
    def suits(self, estimator: Any) -> bool:
        """Whether an outside estimator can be for this task, as far as it says."""

    def classes(self, targets: np.ndarray) -> np.ndarray:
        """Returns the classes by which attacks group some records."""
        return np.zeros(len(targets), int)

    def as_vectors(self, inputs: np.ndarray) -> np.ndarray:
        """Returns inputs as numbers whose distances mean something, for the surrogates."""
        return inputs

    def features(self, records: Examples) -> tuple[np.ndarray, np.ndarray]:
        inputs, targets = self.as_vectors(records[0]), records[1]
        summaries = [targets]
        if not surrogates.beyond_limits(len(targets), self.outputs):
            summaries.append(self.typicality(surrogates.Surrogates(inputs, targets).ridge, targets))
        return inputs.reshape(len(inputs), -1), np.stack(summaries, 1)

    @abc.abstractmethod
    def typicality(self, predict: LeaveOneOut, targets: np.ndarray) -> np.ndarray:
        """Returns how well each record's target follows from the other records'."""

    def further_signals(self, found: Found) -> dict[str, np.ndarray]:
        """Returns the signals beyond φ that need no further query."""
        return {}

    def constant(self, seen: np.ndarray, sample: Sample) -> dict[str, Estimate]:
        """Measures the best constant for the `seen` targets, in place of a test sample's models."""
        outputs = np.tile(self.constant_outputs(seen), (len(sample.targets), 1))
        read = self.read_outputs(outputs, sample.targets).items()
        found = {k: np.broadcast_to(v, (len(sample.where), *v.shape)) for k, v in read}
        return self.measure("test", sample._replace(found=self.completed(found, sample.targets)))


class ProbingReadings(Readings):
    """Queries a model at each record, around it, and if asked, through its weights."""

    task: Prediction
    #: The further signals that the main query gives.
    further: ClassVar[tuple[str, ...]] = ()

    def __init__(
        self,
        task: Prediction,
        splits: Splits,
        assignment: Assignment,
        canary_targets: np.ndarray,
        options: AuditOptions,
    ):
        """`canary_targets` are the pool's targets, with those of the canaries changed."""
        clean = splits.data(task.dataset)
        data = clean._replace(pool=(clean.pool[0], canary_targets))
        # Unless outputs are masked, the label-only attack is too weak and slow to run unasked.
        wanted = suite.signals_for(suite.defaults(options.attacks)) - {"label_only"}
        wanted |= suite.signals_for(suite.named(options.attacks))
        super().__init__(task, splits, assignment, data, wanted)
        self.clean_data = clean if splits.is_canary.any() else None
        self._white_box = options.white_box
        self._nearby = task.nearby(assignment.audited, assignment.validation, task.can_augment)
        self._fit = self._surrogates(data, assignment) if self._wants(surrogates.SIGNALS) else None

    def classes(self, name: str) -> np.ndarray:
        return self.task.classes(getattr(self.data, name)[1])

    def learned(self, read: Read, auditor: Auditor) -> bool:
        found = {key.removeprefix("pool"): read[key] for key in read if key.startswith("pool")}
        return self.task.learned(found, self.data.pool[1], auditor)

    def constant(self, auditor: Auditor) -> dict[str, Estimate]:
        targets, seen = self.data.test[1], (self.clean_data or self.data).pool[1]
        where = np.ones((len(auditor.design.is_member), len(targets)), bool)
        average = functools.partial(auditor.mean, people=self._people["test"])
        return self.task.constant(seen, Sample({}, targets, where, average))

    def _wants(self, signals: Collection[str]) -> bool:
        return not self._wanted.isdisjoint(signals)

    def _surrogates(self, data: Data, assignment: Assignment) -> FitSurrogates | None:
        records = assignment.pool + assignment.reference
        if reason := surrogates.beyond_limits(records, self.task.outputs):
            self.skipped["surrogate"] = f"{reason} Lower data.pool or data.reference."
            return None
        inputs, targets = map(np.concatenate, zip(data.pool, data.reference, strict=True))
        fitted = self.task.surrogate(self.task.as_vectors(inputs), targets)
        return FitSurrogates(fitted, assignment.pool + assignment.audited)

    def _queries(self, model: Stage) -> dict[tuple[str, ...], Stage]:
        # An outside estimator is not kept, so the stage that fits it has read it already.
        stages, logits = {(*self.further, *OUTSIDE_PROBES): model}, model
        if isinstance(model.procedure, Training):
            queries, nearby = self._network_queries(model.procedure), self._nearby
            if model.workload.network.takes_features:  # The head is probed around those.
                nearby = self.task.around_features(nearby.audited, nearby.validation, False)
            if self._wants(nearby.names):
                queries[nearby.names] = nearby
            stages = {names: querying(model, query) for names, query in queries.items()}
            logits = querying(model, QueryLogits())
        if self._fit:
            stages[self._fit.surrogates.names] = Stage("signals", self._fit, {"queried": logits})
        return stages

    def _network_queries(self, training: Training) -> dict[tuple[str, ...], Procedure]:
        recipe, query = training.recipe, self.task.query
        queries: dict[tuple[str, ...], Procedure] = {
            self.further: query.replace(mirrored=recipe.augment)
        }
        if self._white_box and training.has_mask:
            plain = recipe.replace(defense=Defense(), epochs=REFIT_EPOCHS, on_reference=None)
            queries[WHITE_BOX] = QueryWeights(plain, None if type(query) is Query else query)
        elif self._white_box:  # Or the arms with a mask alone would face the stronger attacker.
            queries["gradient",] = QueryWeights()
        return queries
