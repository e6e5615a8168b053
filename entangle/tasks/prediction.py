"""What classification and regression share: one prediction a record, from real inputs."""

import abc
from collections.abc import Callable, Collection
from typing import ClassVar, cast

import numpy as np

from entangle.attacks import suite, surrogates
from entangle.attacks.signals import SUBSPACE, WHITE_BOX
from entangle.audit.attributes import QueryAttributes
from entangle.audit.queries import FitSurrogates, Query, QueryLogits, QueryNearby, QueryWeights
from entangle.audit.splits import Assignment, Splits
from entangle.audit.weights import QuerySubspace
from entangle.components import Trait
from entangle.data.array_encoder import ArrayEncoder
from entangle.data.encoder import Encoder
from entangle.data.images.encoder import ImageEncoder
from entangle.data.tables.encoder import TableEncoder
from entangle.defenses import Defense
from entangle.engine.stages import Data, Procedure, Stage, in_order
from entangle.procedures import Training
from entangle.rewinding import RewindDirections
from entangle.tasks.base import AuditOptions, Task
from entangle.tasks.readings import Readings, querying
from entangle.tasks.utility import Responses
from entangle.types import Examples

#: Predicts each row of a `[records, n]` table from the other rows.
LeaveOneOut = Callable[[np.ndarray], np.ndarray]
#: How long the white-box attacker refits the masked weights.
REFIT_EPOCHS = 5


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
        inputs = self.dataset.inputs
        if self.dataset.layout:
            return TableEncoder(self.dataset.encoding, self.dataset.layout)
        if inputs.dtype == np.uint8:
            return ImageEncoder(inputs.shape[1:], resizing=self.dataset.resizing)
        return ArrayEncoder(inputs.shape[1:])

    @abc.abstractmethod
    def read_outputs(self, outputs: np.ndarray, targets: np.ndarray) -> Responses:
        """Does in NumPy what `read_model` does, from one model's `[records, outputs]` array."""

    @abc.abstractmethod
    def probe_signals(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Returns a probe's `[records, 2]` signals, as `nearby` does."""

    @abc.abstractmethod
    def constant_outputs(self, targets: np.ndarray) -> np.ndarray:
        """Returns the `[outputs]` that fit these targets best without looking at any input."""

    @abc.abstractmethod
    def suits(self, estimator: object) -> bool:
        """Whether an outside estimator can be for this task, as far as it says."""

    @abc.abstractmethod
    def written(self) -> np.ndarray:
        """Returns the label of each class as the user wrote it, or each record's own target."""

    def standardized(self, values: np.ndarray) -> np.ndarray:
        """Returns targets or predictions in the units that the models work in."""
        return values

    def classes(self, targets: np.ndarray) -> np.ndarray:
        """Returns the classes by which attacks group some records."""
        return np.zeros(len(targets), int)

    def as_vectors(self, inputs: np.ndarray) -> np.ndarray:
        """Returns inputs as numbers whose distances mean something, for the surrogates."""
        return inputs

    def features(self, records: Examples) -> tuple[np.ndarray, np.ndarray]:
        inputs = self.as_vectors(records[0])
        targets = records[1]
        summaries = [targets]
        if not surrogates.beyond_limits(len(targets), self.outputs):
            summaries.append(self.typicality(surrogates.Surrogates(inputs, targets).ridge, targets))
        return inputs.reshape(len(inputs), -1), np.stack(summaries, 1)

    @abc.abstractmethod
    def typicality(self, predict: LeaveOneOut, targets: np.ndarray) -> np.ndarray:
        """Returns how well each record's target follows from the other records'."""

    def constant_responses(self, seen: np.ndarray, targets: np.ndarray) -> Responses:
        return self.read_outputs(np.tile(self.constant_outputs(seen), (len(targets), 1)), targets)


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
        self._subspace_by_name = SUBSPACE in suite.signals_for(suite.named(options.attacks))
        self._nearby = task.nearby(assignment.audited, assignment.validation, task.can_augment)
        self._fit = self._surrogates(data, assignment) if self._wants(surrogates.SIGNALS) else None

    def classes(self, name: str) -> np.ndarray:
        return self.task.classes(getattr(self.data, name)[1])

    def _wants(self, signals: Collection[str]) -> bool:
        return not self._wanted.isdisjoint(signals)

    def _surrogates(self, data: Data, assignment: Assignment) -> FitSurrogates | None:
        records = assignment.pool + assignment.reference
        reason = surrogates.beyond_limits(records, self.task.outputs)
        if reason:
            self.skipped["surrogate"] = f"{reason} Lower data.pool or data.reference."
            return None
        inputs, targets = map(np.concatenate, zip(data.pool, data.reference, strict=True))
        fitted = self.task.surrogate(self.task.as_vectors(inputs), targets)
        return FitSurrogates(fitted, assignment.pool + assignment.audited)

    def _queries(self, model: Stage) -> dict[tuple[str, ...], Stage]:
        # An outside estimator is not kept, so the stage that fits it has read it already.
        attributes = tuple(column.signal for column in self.sensitive)
        stages = {(*self.further, *getattr(model.procedure, "probes", ()), *attributes): model}
        logits = model
        if model.holds_weights:
            queries = self._network_queries(model.procedure)
            nearby = self._nearby
            if model.workload.network.takes_features:  # The head is probed around those.
                nearby = self.task.around_features(nearby.audited, nearby.validation, False)
            if self._wants(nearby.names):
                queries[nearby.names] = nearby
            if self._reads_subspace(model):
                queries[SUBSPACE,] = QuerySubspace()
            if attributes:
                queries[attributes] = QueryAttributes.of(self.task.query, self.sensitive)
            stages = {names: querying(model, query) for names, query in queries.items()}
            logits = querying(model, QueryLogits())
        if self._fit:
            stages[self._fit.surrogates.names] = Stage("signals", self._fit, {"queried": logits})
        return stages

    def _reads_subspace(self, model: Stage) -> bool:
        """Unasked, only a spectral rewind faces that attack. On others it gains next to nothing."""
        is_spectral = any(isinstance(s.procedure, RewindDirections) for s in in_order([model]))
        is_wanted = self._subspace_by_name or (is_spectral and self._wants([SUBSPACE]))
        return is_wanted and Trait.REAL_INPUTS in self.task.traits

    def _network_queries(self, training: Procedure) -> dict[tuple[str, ...], Procedure]:
        recipe = training.recipe if isinstance(training, Training) else None
        query = self.task.query
        queries: dict[tuple[str, ...], Procedure] = {
            self.further: query.replace(mirrored=recipe and recipe.augment)
        }
        if self._white_box and recipe and cast(Training, training).has_mask:
            plain = recipe.replace(defense=Defense(), epochs=REFIT_EPOCHS, on_reference=None)
            queries[WHITE_BOX] = QueryWeights(plain, None if type(query) is Query else query)
        elif self._white_box:  # Or the arms with a mask alone would face the stronger attacker.
            queries["gradient",] = QueryWeights()
        return queries
