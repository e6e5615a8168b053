"""Classification: one label for each row of features, or for each image."""

import copy
import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import ClassVar, Self, cast

import numpy as np
from scipy import special

from entangle.attacks import suite
from entangle.attacks.signals import LOGITS, Signals, centered_signals, signal
from entangle.attacks.surrogates import Surrogates
from entangle.audit import learning
from entangle.audit.leakage import Auditor
from entangle.audit.queries import Query, QueryLogits, QueryNearby, QueryRelease, QueryScores
from entangle.audit.splits import Assignment, Splits
from entangle.components import POSITIVE, Trait
from entangle.data.answers import AnyAnswers, Classes, as_labels
from entangle.data.dataset import Dataset
from entangle.data.statistics import Statistics
from entangle.data.tables.numbers import as_number
from entangle.defenses import Defense
from entangle.engine.stages import Procedure, Stage, in_order
from entangle.errors import UsageError, choose
from entangle.messages import Notice, note, some, warning
from entangle.models.network import Network
from entangle.procedures import Training
from entangle.results import CLASS_COLUMN
from entangle.tasks.base import AuditOptions
from entangle.tasks.prediction import LeaveOneOut, Prediction, ProbingReadings
from entangle.tasks.readings import Read, Readings, querying
from entangle.tasks.regression import is_regressor
from entangle.tasks.utility import (
    ACCURACY,
    AUROC,
    AUROC_OF_TWO,
    BALANCED_ACCURACY,
    LOG_LOSS,
    STRICT,
    Responses,
    Utility,
)
from entangle.types import Examples, Variables

#: With a class larger than this share, a constant prediction comes close in accuracy.
DOMINANT = 0.7
#: A rare class with fewer records than this in a set gets a warning.
TOO_FEW = 10
#: Beyond two classes, AUROC needs every class's score. A model keeps at most so many for a set.
MOST_SCORES = 2**22
#: Up to this many numbered classes are taken as they are.
_FEW_CLASSES = 20
_CANARY_STREAM = 1


class Classification(Prediction):
    """Predicts a class from features. A canary is a record with a wrong label."""

    kind = "features"
    traits: ClassVar[tuple[Trait, ...]] = (
        Trait.CLASS_LABELS,
        Trait.ONE_TARGET,
        Trait.PROBABILITIES,
        Trait.REAL_INPUTS,
    )
    query = Query()
    nearby = QueryNearby
    surrogate = Surrogates
    around_features = QueryNearby
    default_model = "mlp"
    #: What the classes' weights follow from, if not from their true sizes.
    _sizes: np.ndarray | None = None

    @property
    def utilities(self) -> tuple[Utility, ...]:
        return ACCURACY, BALANCED_ACCURACY, self._auroc, LOG_LOSS

    @property
    def guard(self) -> Utility | None:
        labels = self.dataset.labels
        is_needed = np.bincount(labels).max() > DOMINANT * len(labels)
        return self._auroc if is_needed and self._has_auroc else None

    @property
    def strict(self) -> list[Utility]:
        return [self._auroc if self._has_auroc else ACCURACY, LOG_LOSS]

    @property
    def _has_auroc(self) -> bool:
        return self.outputs == 2 or self.keeps_scores(len(self.dataset.labels))

    @property
    def _auroc(self) -> Utility:
        return AUROC if self.outputs > 2 else AUROC_OF_TWO

    @property
    def description(self) -> str:
        shape = " × ".join(map(str, self.dataset.inputs.shape[1:]))
        return f"records of {shape} features in {self.outputs} classes"

    @property
    def class_names(self) -> list[str]:
        return list(self.dataset.classes)

    @property
    def answers(self) -> Classes:
        return Classes(self.dataset.classes)

    @property
    def strata(self) -> np.ndarray:
        return self.dataset.labels

    @property
    def subgroups(self) -> dict[str, np.ndarray]:
        return {CLASS_COLUMN: self.captions(np.arange(len(self.strata))), **super().subgroups}

    def captions(self, rows: np.ndarray) -> np.ndarray:
        return np.array(self.dataset.classes)[self.dataset.labels[rows]]

    def classes(self, targets: np.ndarray) -> np.ndarray:
        return targets

    def readings(self, splits: Splits, assignment: Assignment, options: AuditOptions) -> Readings:
        labels = self.dataset.labels[splits.pool]
        planted = mislabeled(assignment.seed, labels, int(splits.is_canary.sum()), self.outputs)
        return ClassifierReadings(self, splits, assignment, planted, options)

    def keeps_scores(self, records: int) -> bool:
        """Whether every class's score is kept for a set. With two classes, φ says it all."""
        return self.outputs > 2 and records * self.outputs <= MOST_SCORES

    def read_model(self, network: Network, variables: Variables, records: Examples) -> Responses:
        arrays = self.query.read(network, variables, records)
        if self.keeps_scores(len(records[1])):
            arrays |= QueryScores().read(network, variables, records)
        return Responses.among(arrays)

    def read_outputs(self, outputs: np.ndarray, targets: np.ndarray) -> Responses:
        responses = Responses(signal(outputs, targets)[:, None], outputs.argmax(-1) == targets)
        if not self.keeps_scores(len(targets)):
            return responses
        return responses._replace(scores=special.log_softmax(outputs, axis=-1).astype(np.float32))

    def probe_signals(self, outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return centered_signals(np, outputs, targets)

    def constant_outputs(self, targets: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(np.bincount(targets, minlength=self.outputs), 0.5))

    def learned(self, responses: Responses, targets: np.ndarray, auditor: Auditor) -> bool:
        if learning.classifier_learned(auditor, responses.correct, targets):
            return True
        odds = responses.signal[..., 0]
        return self.outputs == 2 and learning.ranks_two_classes(auditor, odds, targets)

    def suits(self, estimator: object) -> bool:
        return not is_regressor(estimator)

    def written(self) -> np.ndarray:
        original = self.dataset.original
        if original is None or original.labels is None:
            return self.answers.classes
        present, first = np.unique(self.dataset.labels, return_index=True)
        labels = self.answers.classes.astype(object)
        labels[present] = original.labels[first]
        return as_labels(labels.tolist())

    def typicality(self, predict: LeaveOneOut, targets: np.ndarray) -> np.ndarray:
        is_label = targets[:, None] == np.arange(self.outputs)
        return predict(is_label.astype(np.float32))[is_label]

    def in_terms_of(self, answers: AnyAnswers) -> tuple[Self, list[Notice]]:
        known = cast(Classes, answers).names
        dataset = self.dataset
        loose = {_loosely(name): name for name in known}
        if len(loose) < len(known):  # Only the spelling tells some of them apart.
            loose = {}
        names = [name if name in known else loose.get(_loosely(name)) for name in dataset.classes]
        labels = np.array([known.index(n) if n else -1 for n in names], np.int32)[dataset.labels]
        if (labels < 0).any():
            stray = dataset.classes[dataset.labels[labels.argmin()]]
            raise UsageError(
                f"Some records have the class {stray!r}, and the model's training records do not: "
                f"they have {some(known)}. Name the classes alike."
            )
        relabeled = copy.copy(self)
        relabeled.dataset = dataclasses.replace(dataset, labels=labels, classes=known)
        pairs = zip(dataset.classes, names, strict=True)
        respelled = ", ".join(f"{old!r} as {new!r}" for old, new in pairs if new and old != new)
        if not respelled:
            return relabeled, []
        return relabeled, [note("respelled_classes", f"Read the held-out classes {respelled}.")]

    def fitted_with(self, statistics: Statistics) -> Self:
        dataset = self.dataset
        fitted = copy.copy(self)
        fitted._sizes = statistics.class_sizes(dataset.labels, dataset.persons, self.outputs)
        return fitted

    def class_weights(self, given: object) -> tuple[float, ...]:
        sizes = self._sizes
        if sizes is None:
            sizes = np.bincount(self.dataset.labels, minlength=self.outputs)
        weights = 1 / np.maximum(sizes, 1) if given == "balanced" else np.ones(self.outputs)
        positions = {name: index for index, name in enumerate(self.dataset.classes)}
        for name, weight in ({} if given == "balanced" else _named_weights(given)).items():
            position = choose("class in train.class_weights", str(name), positions)
            weights[position] = POSITIVE.check(f"The weight of the class {name}", weight)
        # With a mean of 1 over the records, the learning rate keeps its meaning.
        return tuple(np.round(weights * sizes.sum() / (weights @ sizes), 8).tolist())

    def doubts(self, splits: Splits) -> list[Notice]:
        return quantity_as_classes(self.dataset) or too_rare(self.dataset, splits)


class ImageClassification(Classification):
    """Predicts a class from an image."""

    kind = "images"
    default_model = "cnn"
    can_augment = True


class ClassifierReadings(ProbingReadings):
    """Adds the queries of released outputs and of labels alone, and the scores that AUROC needs."""

    task: Classification

    def __init__(
        self,
        task: Classification,
        splits: Splits,
        assignment: Assignment,
        canary_targets: np.ndarray,
        options: AuditOptions,
    ):
        super().__init__(task, splits, assignment, canary_targets, options)
        if Trait.REAL_INPUTS not in task.traits:  # That attack blends two inputs.
            self._wanted -= {"label_only"}
        elif options.label_only:
            self._wanted |= {"label_only"}
        sets = ["test"]
        if options.utility == AUROC.name or task.guard:  # A search measures AUROC on the pool.
            sets.append("pool")
        if options.utility == STRICT:
            sets = ["test", "pool", "reference"]
        kept = [name for name in sets if task.keeps_scores(len(getattr(splits, name)))]
        too_many = task.outputs > 2 and kept != sets
        if options.utility == AUROC.name and (too_many or len(set(self.data.test[1])) < 2):
            raise UsageError(
                f"AUROC needs two classes in the test set, and at most {MOST_SCORES:,} scores a "
                "model. Set data.stratify, or choose another audit.utility."
            )
        self._scores = [QueryScores(sets=tuple(kept))] if kept else []
        self._logits_by_name = LOGITS in suite.signals_for(suite.named(options.attacks))
        self._usable = slice(assignment.pool, -assignment.validation)

    def stages(self, model: Stage) -> list[Stage]:
        return [*super().stages(model), *self.utility_stages(model)[1:]]

    def utility_stages(self, model: Stage) -> list[Stage]:
        scores = self._scores if model.holds_weights else []
        return [super().stages(model)[0], *(querying(model, query) for query in scores)]

    def signals(self, model: Stage, read: Read, *, selecting: bool) -> Signals:
        signals = super().signals(model, read, selecting=selecting)
        if LOGITS in signals.extras:
            return dataclasses.replace(signals, inputs=self._inputs)
        return signals

    @functools.cached_property
    def _inputs(self) -> np.ndarray | None:
        """The pool's, along the axes of the reference records that a student can train on."""
        return self._fit.surrogates.along_axes_of(self._usable)[: self._pool] if self._fit else None

    def _queries(self, model: Stage) -> dict[tuple[str, ...], Stage]:
        stages = super()._queries(model)
        if not (self._fit and self._wants([LOGITS]) and isinstance(model.procedure, Training)):
            return stages
        # Unasked, only students face the attack on all logits. On others it gains next to nothing.
        steps = (stage.procedure for stage in in_order([model]))
        is_student = any(s.recipe.defense.teacher() for s in steps if isinstance(s, Training))
        if self._logits_by_name or is_student:
            stages[LOGITS,] = querying(model, QueryLogits())
        return stages

    def _network_queries(self, training: Procedure) -> dict[tuple[str, ...], Procedure]:
        queries = super()._network_queries(training)
        defense = training.recipe.defense if isinstance(training, Training) else Defense()
        if defense.masks_outputs:
            queries["released", "label_only"] = QueryRelease(defense)
        elif "label_only" in self._wanted:
            queries["label_only",] = QueryRelease(Defense())
        return queries


def mislabeled(seed: int, labels: np.ndarray, count: int, classes: int) -> np.ndarray:
    """Returns the labels, with each of the first `count` changed to another class at random."""
    changed = labels.copy()
    shifts = np.random.RandomState([seed, _CANARY_STREAM]).randint(1, classes, count)
    changed[:count] = (labels[:count] + shifts) % classes
    return changed


def _loosely(name: str) -> str | float:
    """A class may be spelled 038.9 in one file, and 38.9 in another or in an older model."""
    number = as_number(name)
    return number if number is not None else name.casefold().removesuffix(".")


def _named_weights(given: object) -> Mapping[str, float]:
    if isinstance(given, Mapping):
        return given
    try:
        parts = (part.rpartition(":") for part in str(given).split(","))
        return {name.strip(): float(weight) for name, _, weight in parts}
    except ValueError:
        raise UsageError(
            f"train.class_weights is {given!r}. Write 'balanced', or classes with their weights, "
            "as in 'yes:5,no:1'."
        ) from None


def too_rare(dataset: Dataset, splits: Splits) -> list[Notice]:
    """Warns of the rare classes that have too few records in some set to be measured there."""
    sizes = np.bincount(dataset.labels)
    is_rare = (sizes > 0) & (sizes < sizes.sum() / np.count_nonzero(sizes) / 2)
    sets = {"pool": splits.pool, "test set": splits.test, "reference set": splits.reference}
    for name, rows in sets.items():
        counts = np.bincount(dataset.labels[rows], minlength=len(sizes))
        few = np.flatnonzero(is_rare & (counts < TOO_FEW)).tolist()
        if few:
            listed = ", ".join(f"{counts[k]} of {dataset.classes[k]!r}" for k in few[:5])
            if len(few) > 5:
                listed += " and others"
            text = (
                f"The {name} has too few records of rare classes to measure them well: {listed}. "
                "data.stratify gives each set its share of each class. If that is still too few, "
                "merge classes or add records."
            )
            return [warning("rare_classes", text)]
    return []


def quantity_as_classes(dataset: Dataset) -> list[Notice]:
    """Warns if the labels are many numbers, so thinly spread that they look like a measurement."""
    if not all(_is_number(name) for name in dataset.classes):
        return []
    sizes = np.unique(dataset.labels, return_counts=True)[1]
    if len(sizes) <= _FEW_CLASSES or np.mean(sizes <= 2) < 0.2:
        return []
    text = (
        f"The label looks like a quantity: it takes {len(sizes):,} numeric values, and "
        f"{np.sum(sizes <= 2):,} of them occur only once or twice. Each value was taken as a class "
        "of its own, so these figures say nothing about a regression. For one, set data.task to "
        "'regression'."
    )
    return [warning("label_looks_like_quantity", text)]


def _is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False
