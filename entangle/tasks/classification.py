"""Classification: one label for each row of features, or for each image."""

import math
from typing import cast

import numpy as np

from entangle.attacks import suite, surrogates
from entangle.attacks.signals import WHITE_BOX
from entangle.audit import learning
from entangle.audit.leakage import Auditor
from entangle.audit.membership import Assignment
from entangle.audit.probes import FitSurrogates, QueryLogits, QueryNearby
from entangle.audit.queries import Query, QueryRelease, QueryWeights
from entangle.audit.splits import Splits
from entangle.components.base import Trait
from entangle.data.dataset import Dataset
from entangle.defenses import Defense
from entangle.engine.procedure import Data, Procedure
from entangle.engine.stages import Stage
from entangle.errors import UsageError
from entangle.procedures import Training
from entangle.tasks.base import ACCURACY, AuditOptions, Task
from entangle.tasks.readings import Read, Readings, querying
from entangle.types import Examples

#: How long the white-box attacker refits the masked weights.
REFIT_EPOCHS = 5
#: Up to this many numbered classes are taken as they are.
_FEW_CLASSES = 20
_CANARY_STREAM = 1


class Classification(Task):
    """Predicts a class from features. A canary is a record with a wrong label."""

    kind = "features"
    traits = (Trait.CLASS_LABELS, Trait.REAL_INPUTS)
    utility = ACCURACY
    query = Query()
    default_model = "mlp"

    @property
    def description(self) -> str:
        shape = " × ".join(map(str, self.dataset.inputs.shape[1:]))
        return f"records of {shape} features in {len(self.dataset.classes)} classes"

    @property
    def class_names(self) -> list[str]:
        return list(self.dataset.classes)

    @property
    def contents(self) -> np.ndarray:
        return self.dataset.inputs

    def captions(self, rows: np.ndarray) -> np.ndarray:
        return np.array(self.dataset.classes)[self.dataset.labels[rows]]

    def readings(self, splits: Splits, assignment: Assignment, options: AuditOptions) -> Readings:
        clean, classes = splits.data(self.dataset), len(self.dataset.classes)
        labels = mislabeled(assignment.seed, clean.pool[1], int(splits.is_canary.sum()), classes)
        data = clean._replace(pool=(clean.pool[0], labels))
        readings = ClassifierReadings(data, assignment, classes, self.can_augment, options)
        readings.clean_data = clean if splits.is_canary.any() else None
        return readings

    def aligned(self, other: Dataset) -> Examples:
        ours = {name: index for index, name in enumerate(self.dataset.classes)}
        labels = np.array([ours.get(name, -1) for name in other.classes], np.int32)[other.labels]
        if (labels < 0).any():
            stray = other.classes[other.labels[labels.argmin()]]
            raise UsageError(
                f"The held-out records have the class {stray!r}, and the training records do not. "
                "Name the classes alike in both."
            )
        return other.inputs, labels

    def doubts(self) -> list[str]:
        return quantity_as_classes(self.dataset)


class ImageClassification(Classification):
    """Predicts a class from an image."""

    kind = "images"
    default_model = "cnn"
    can_augment = True


def mislabeled(seed: int, labels: np.ndarray, count: int, classes: int) -> np.ndarray:
    """Returns the labels, with each of the first `count` changed to another class at random."""
    changed = labels.copy()
    shifts = np.random.RandomState([seed, _CANARY_STREAM]).randint(1, classes, count)
    changed[:count] = (labels[:count] + shifts) % classes
    return changed


class ClassifierReadings(Readings):
    """Queries a classifier at each record, around it, and if asked, through its weights."""

    def __init__(
        self, data: Data, assignment: Assignment, classes: int, shifts: bool, options: AuditOptions
    ):
        """With `shifts`, the probes around a record also move it by a pixel."""
        super().__init__(data, assignment, Classification.query)
        # Unless outputs are masked, the label-only attack is too weak and slow to run unasked.
        self._wanted = suite.signals_for(suite.defaults(options.attacks)) - {"label_only"}
        self._wanted |= suite.signals_for(suite.named(options.attacks))
        self._wanted |= {"label_only"} if options.label_only else set()
        self._white_box, self._binary = options.white_box, classes == 2
        self._nearby = QueryNearby(assignment.audited, assignment.validation, shifts)
        self._fit = None
        if self._wanted.intersection(surrogates.SIGNALS):
            records = assignment.pool + assignment.reference
            if reason := surrogates.beyond_limits(records, classes):
                self.skipped["surrogate"] = f"{reason} Lower data.pool or data.reference."
            else:
                known = map(np.concatenate, zip(data.pool, data.reference, strict=True))
                probed = assignment.pool + assignment.audited
                self._fit = FitSurrogates(surrogates.Surrogates(*known), probed)

    def learned(self, read: Read, auditor: Auditor) -> bool:
        labels = self.classes("pool")
        if learning.classifier_learned(auditor, read["pool_correct"], labels):
            return True
        return self._binary and learning.ranks_two_classes(auditor, read["pool"][..., 0], labels)

    def _queries(self, model: Stage) -> dict[tuple[str, ...], Stage]:
        training = cast(Training, model.procedure)
        recipe = training.recipe
        queries: dict[tuple[str, ...], Procedure] = {(): Query(recipe.augment)}
        if recipe.defense.masks_outputs:
            queries["released", "label_only"] = QueryRelease(recipe.defense)
        elif "label_only" in self._wanted:
            queries["label_only",] = QueryRelease(Defense())
        if self._white_box and training.has_mask:
            plain = recipe.replace(defense=Defense(), epochs=REFIT_EPOCHS, on_reference=None)
            queries[WHITE_BOX] = QueryWeights(plain)
        elif self._white_box:  # Or the arms with a mask alone would face the stronger attacker.
            queries["gradient",] = QueryWeights()
        if self._wanted.intersection(self._nearby.names):
            queries[self._nearby.names] = self._nearby
        stages = {names: querying(model, query) for names, query in queries.items()}
        if self._fit:
            logits = {"queried": querying(model, QueryLogits())}
            stages[surrogates.SIGNALS] = Stage("signals", self._fit, logits)
        return stages


def quantity_as_classes(dataset: Dataset) -> list[str]:
    """Warns if the labels are many numbers, so thinly spread that they look like a measurement."""
    if not all(_is_number(name) for name in dataset.classes):
        return []
    sizes = np.unique(dataset.labels, return_counts=True)[1]
    if len(sizes) <= _FEW_CLASSES or np.mean(sizes <= 2) < 0.2:
        return []
    return [
        f"The label looks like a quantity: it takes {len(sizes):,} numeric values, and "
        f"{np.sum(sizes <= 2):,} of them occur only once or twice. Each value was taken as a class "
        "of its own, so these figures say nothing about a regression. Bin it into classes."
    ]


def _is_number(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False
