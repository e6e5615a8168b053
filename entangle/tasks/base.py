"""The contract of a task."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from entangle.audit.membership import Assignment
from entangle.audit.queries import Query
from entangle.audit.splits import Splits
from entangle.components.base import Trait
from entangle.data.dataset import Dataset
from entangle.errors import UsageError, choose
from entangle.models import MODELS
from entangle.models.pretrained import Checkpoint
from entangle.numerics import losses
from entangle.stats.intervals import Estimate
from entangle.tasks.readings import Readings
from entangle.types import Array, Examples


class Utility(NamedTuple):
    """A measure of how useful a model is.

    Attributes:
        cost: `cost(before, after)` is how much of it a defense loses.
    """

    name: str
    cost: Callable[[Estimate, Estimate], Estimate]


ACCURACY = Utility("accuracy", lambda before, after: before - after)


class AuditOptions(Protocol):
    """The choices about an audit. A task reads only those that apply, and the rest are refused."""

    @property
    def attacks(self) -> tuple[Any, ...] | None: ...
    @property
    def candidates(self) -> int: ...
    @property
    def label_only(self) -> bool: ...
    @property
    def white_box(self) -> bool: ...


class ModelOptions(Protocol):
    """The choices about a built-in model, likewise."""

    @property
    def name(self) -> str | None: ...
    @property
    def pretrained(self) -> str | None: ...


class ModelChoice(NamedTuple):
    """A built-in model.

    Attributes:
        options: Those of its options that the data or the checkpoint decides.
        checkpoint: Its initial weights, if they are not drawn afresh.
    """

    name: str
    options: dict[str, Any]
    checkpoint: Checkpoint | None = None


class Task(abc.ABC):
    """A data set, and how models of it are trained, queried and judged.

    Attributes:
        kind: What the results call such data.
        traits: What it offers to the defenses and scores that require something.
        utility: The measure that verdicts use.
        query: Reads the membership signal and the measures of utility off a model.
        default_model: The built-in model that it gets when none is named.
        can_augment: Whether its inputs can be cropped and flipped.
    """

    kind: ClassVar[str]
    traits: ClassVar[tuple[Trait, ...]]
    utility: ClassVar[Utility]
    query: ClassVar[Query]
    default_model: ClassVar[str]
    can_augment: ClassVar[bool] = False

    def __init__(self, dataset: Dataset):
        self.dataset = dataset

    @property
    def example_loss(self) -> Callable[[Array, Array], Array]:
        """The ordinary training loss of one record, from its logits and its target."""
        return losses.cross_entropy

    @property
    @abc.abstractmethod
    def description(self) -> str:
        """What the records are, in words that can follow their number."""

    @property
    @abc.abstractmethod
    def class_names(self) -> list[str] | None:
        """The name of each of a model's outputs, if they are classes."""

    @property
    @abc.abstractmethod
    def contents(self) -> np.ndarray:
        """What makes two records the same record, for finding duplicates."""

    @abc.abstractmethod
    def captions(self, rows: np.ndarray) -> np.ndarray:
        """Returns a few words for each of some records, by which a person would know it."""

    @abc.abstractmethod
    def readings(self, splits: Splits, assignment: Assignment, options: AuditOptions) -> Readings:
        """Plants the canaries, and returns how models that train on the result are read."""

    def model(self, options: ModelOptions) -> ModelChoice:
        """Chooses the built-in model, and refuses one that cannot take this data."""
        name = options.name or self.default_model
        if not self._suits(getattr(choose("model", name, MODELS), "takes", None)):
            raise UsageError(
                f"The model {name} cannot take {self.kind} of shape "
                f"{self.dataset.inputs.shape[1:]}. Leave model.name out to get one that can."
            )
        return ModelChoice(name, {})

    def aligned(self, other: Dataset) -> Examples:
        """Returns another source's records, with their targets numbered as ours are."""
        return other.inputs, other.labels

    def doubts(self) -> list[str]:
        """Returns any reasons to think that the data is not what the task takes it for."""
        return []

    def _suits(self, takes: str | None) -> bool:
        return takes in (None, self.kind)
