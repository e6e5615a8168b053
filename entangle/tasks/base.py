"""The contract of a task."""

import abc
import copy
import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import ClassVar, NamedTuple, Protocol, Self

import numpy as np

from entangle.audit.leakage import Auditor
from entangle.audit.queries import Query
from entangle.audit.splits import Assignment, Splits
from entangle.components import Trait
from entangle.data.answers import AnyAnswers
from entangle.data.dataset import Dataset
from entangle.data.encoder import Encoder
from entangle.data.statistics import Statistics
from entangle.engine.stages import digest
from entangle.errors import UsageError, choose
from entangle.messages import Notice
from entangle.models import MODELS, pretrained
from entangle.models.network import Network
from entangle.models.pretrained import Checkpoint
from entangle.numerics import losses
from entangle.stats.intervals import Estimate
from entangle.tasks.inputs import resizing_for, unsuited
from entangle.tasks.readings import Readings
from entangle.tasks.utility import STRICT, UNSEEN, Responses, Sample, Utility, estimates
from entangle.types import Array, Examples, Json, Variables


class AuditOptions(Protocol):
    """The choices about an audit. A task reads only those that apply, and the rest are refused."""

    @property
    def attacks(self) -> tuple[object, ...] | None: ...
    @property
    def candidates(self) -> int: ...
    @property
    def label_only(self) -> bool: ...
    @property
    def white_box(self) -> bool: ...
    @property
    def utility(self) -> str | None: ...


class ModelOptions(Protocol):
    """The choices about a built-in model, likewise."""

    @property
    def name(self) -> str | None: ...
    @property
    def pretrained(self) -> str | None: ...
    @property
    def sentence_pooling(self) -> bool | None: ...


class ModelChoice(NamedTuple):
    """A built-in model.

    Attributes:
        options: Those of its options that the data or the checkpoint decides.
        checkpoint: Its initial weights, if they are not drawn afresh.
    """

    name: str
    options: Json
    checkpoint: Checkpoint | None = None


class Task(abc.ABC):
    """A data set, and how models of it are trained, queried and judged.

    Attributes:
        kind: What the results call such data.
        traits: What it offers to the defenses and scores that require something.
        query: Reads the membership signal and the measures of utility off a model.
        default_model: The built-in model that it gets when none is named.
        can_augment: Whether its inputs can be cropped and flipped.
        default_defense: Takes the place of the config's default, if that does not apply.
        can_search: Whether a search can choose among its arms.
    """

    kind: ClassVar[str]
    traits: ClassVar[tuple[Trait, ...]]
    query: ClassVar[Query]
    default_model: ClassVar[str]
    can_augment: ClassVar[bool] = False
    default_defense: ClassVar[str | None] = None
    can_search: ClassVar[bool] = True

    def __init__(self, dataset: Dataset):
        self.dataset = dataset

    @property
    def example_loss(self) -> Callable[[Array, Array], Array]:
        """The ordinary training loss of one record, from its logits and its target."""
        return losses.ordinary

    @property
    def outputs(self) -> int:
        """How many numbers a model gives for one prediction."""
        return len(self.dataset.classes)

    @property
    @abc.abstractmethod
    def utilities(self) -> tuple[Utility, ...]:
        """The measures of utility. Verdicts use the first, unless the user picks another."""

    @property
    def basic_utilities(self) -> tuple[Utility, ...]:
        """The measures that are taken on every set, and not only on unseen ones."""
        return self.utilities[:1]

    @property
    def guard(self) -> Utility | None:
        """A measure to hold as well, where a useless model could pass on the chosen one."""
        return None

    @property
    def strict(self) -> list[Utility]:
        """The measures that together tell most about a model."""
        return [self.utilities[0]]

    @property
    def strata(self) -> np.ndarray | None:
        """A number for each record, such as its class, by which a split can be stratified."""
        return None

    @property
    def subgroups(self) -> dict[str, np.ndarray]:
        """By column, the subgroup of each record, for reporting leakage."""
        return self.dataset.subgroups

    @property
    def fingerprint(self) -> str:
        """A short hash of the inputs and the targets."""
        return digest((self.dataset.inputs, self.dataset.labels))[:16]

    @property
    def names(self) -> list[str]:
        """What a table's features and label are called, and then the classes."""
        layout = self.dataset.layout
        used = (*layout.features, layout.label) if layout else ()
        columns = [layout.names[index] for index in used if layout and index is not None]
        return [*columns, *(self.class_names or ())]

    @property
    @abc.abstractmethod
    def encoder(self) -> Encoder:
        """How new records become inputs, as these did."""

    @property
    def encoder_files(self) -> dict[str, Path]:
        """The files that `encoder` reads in a model's folder, each with its source."""
        return {}

    @property
    @abc.abstractmethod
    def answers(self) -> AnyAnswers:
        """How a model's outputs become predictions in the user's own terms."""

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
        """Chooses the built-in or pretrained model, and refuses one that cannot take this data."""
        if options.pretrained:
            source = pretrained.find(options.pretrained)
            if not self._suits(source.takes):
                raise unsuited(source, self.kind)
            if options.name not in (None, source.family):
                raise UsageError("model.name and model.pretrained both name a model. Keep one.")
            self._require_inputs_of(source)
            return ModelChoice(source.family, source.options, source)
        name = options.name or self.default_model
        if not self._suits(getattr(choose("model", name, MODELS), "takes", None)):
            raise UsageError(
                f"The model {name} cannot take {self.kind} of shape "
                f"{self.dataset.inputs.shape[1:]}. Leave model.name out to get one that can."
            )
        return ModelChoice(name, {})

    def in_terms_of(self, answers: AnyAnswers) -> tuple[Self, list[Notice]]:
        """Returns these records with the targets of a model that has other `answers`."""
        return self, []

    def holding(
        self, records: Examples, people: np.ndarray | None, sensitive_cells: dict[str, np.ndarray]
    ) -> Self:
        """Returns this task with other records to train on, which are already encoded."""
        inputs, labels = records
        other = copy.copy(self)
        other.dataset = dataclasses.replace(
            self.dataset,
            inputs=inputs,
            labels=labels,
            rows=np.arange(len(labels)),
            ids=None,
            people=people,
            subgroup_cells={},
            sensitive_cells=sensitive_cells,
        )
        return other

    def fitted_with(self, statistics: Statistics) -> Self:
        """Returns these records, with their targets' scale or class sizes from `statistics`."""
        return self

    def as_seen_by(self, network: Network, variables: Variables) -> tuple[Self, list[Notice]]:
        """Returns these records in the units of a user's model of them."""
        return self, []

    @abc.abstractmethod
    def features(self, records: Examples) -> tuple[np.ndarray, np.ndarray]:
        """Describes records to a learner that never sees a model, as two `[records, n]` tables.

        The first may be wide. The second has a few telling numbers, such as the target.
        """

    def judged_by(self, name: str | None) -> list[Utility]:
        """Returns the measure that `audit.utility` names, and any that verdicts must hold too."""
        guards = [self.guard] if self.guard else []
        offered = {each.name: list(dict.fromkeys([each, *guards])) for each in self.utilities}
        offered[STRICT] = self.strict
        return choose("audit.utility", name or self.utilities[0].name, offered)

    def utility(self, samples: Mapping[str, Sample]) -> dict[str, Estimate]:
        """Returns figures such as `test_accuracy`, from a sample of each set of records."""
        figures: dict[str, Estimate] = {}
        for name, sample in samples.items():
            utilities = self.utilities if name in ("test", UNSEEN) else self.basic_utilities
            figures |= estimates(name, sample, utilities)
        return figures

    def utility_from(self, loss: np.ndarray, accuracy: np.ndarray) -> np.ndarray:
        """Returns the first of the `utilities`, from a mean ordinary loss and a share correct."""
        return accuracy

    def constant_responses(self, seen: np.ndarray, targets: np.ndarray) -> Responses | None:
        """Returns how the best constant for the `seen` targets fares on some others."""
        return None

    def learned(self, responses: Responses, targets: np.ndarray, auditor: Auditor) -> bool:
        """Whether some models clearly beat a constant on audited records that they never saw."""
        return True

    def read_model(self, network: Network, variables: Variables, records: Examples) -> Responses:
        """Returns all that the measures of utility need of one model. It runs under `jit`."""
        return Responses.among(self.query.read(network, variables, records))

    def further_signals(
        self,
        responses: Responses,
        targets: np.ndarray,
        pretrained: Callable[[], Responses] | None = None,
    ) -> dict[str, np.ndarray]:
        """Returns the `[..., records, 1]` signals beyond φ that need no further query, by name.

        `pretrained` reads the same records off the pretrained model, if there is one.
        """
        return {}

    def class_weights(self, given: object) -> tuple[float, ...] | None:
        """Turns `train.class_weights` into a weight for each class."""
        raise UsageError(f"train.class_weights makes no sense for {self.kind}. Leave it out.")

    def doubts(self, splits: Splits) -> list[Notice]:
        """Returns any reasons to think that an audit of these sets would mislead."""
        return []

    def _require_inputs_of(self, source: Checkpoint) -> None:
        """Refuses a pretrained model that prepares its records in another way than these were."""
        applied = self.dataset.resizing
        name = source.files.name
        if not applied or applied not in (
            resizing_for(name, None),
            resizing_for(name, applied.height),
        ):
            raise UsageError(
                f"All arms see the same pixels, and {name} resizes images in its own way. Give it "
                "a study of its own."
            )

    def _suits(self, takes: str | None) -> bool:
        return takes in (None, self.kind)
