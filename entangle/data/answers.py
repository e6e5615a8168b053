"""Turns a model's outputs into answers in its user's own terms."""

import abc
import dataclasses
import re
from collections.abc import Sequence
from types import ModuleType
from typing import Literal

import numpy as np

from entangle.data.texts import tokens
from entangle.numerics import losses
from entangle.types import ArrayT

PREDICTION = "prediction"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")


def as_labels(values: Sequence[object]) -> np.ndarray:
    """Returns some labels as an array of numbers if they all are, and else of objects."""
    labels = np.array(values)
    return labels if labels.dtype.kind in "biuf" else np.array(values, object)


class Answers(abc.ABC):
    """How outputs become predictions. Each is a dataclass that JSON can hold.

    `xp` is `numpy` or `jax.numpy`, so that one formula serves estimators and compiled networks.
    """

    @property
    def classes(self) -> np.ndarray | None:
        """The labels, if `values` are their probabilities."""
        return None

    @property
    def target_scaling(self) -> dict[str, float] | None:
        """As `Task.target_scaling`."""
        return None

    @property
    @abc.abstractmethod
    def outputs(self) -> int:
        """As `Task.outputs`."""

    def network_inputs(self, xp: ModuleType, inputs: ArrayT) -> ArrayT:
        """Returns what the network reads, given a batch of an encoder's inputs."""
        return inputs

    @abc.abstractmethod
    def values(self, xp: ModuleType, outputs: ArrayT, inputs: ArrayT) -> ArrayT:
        """Returns the `[records, values]` numbers that a user may see."""

    @abc.abstractmethod
    def columns(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the columns of a table of predictions, with `prediction` first."""

    @abc.abstractmethod
    def in_words(self) -> str:
        """Says in Markdown what one row of `values` means."""


@dataclasses.dataclass(frozen=True)
class Classes(Answers):
    """A label, and the probability of each class."""

    names: tuple[str, ...]
    kind: Literal["classes"] = "classes"

    @property
    def classes(self) -> np.ndarray:
        are_integers = all(map(_INTEGER.fullmatch, self.names))
        return np.array(self.names).astype(np.int64 if are_integers else object)

    @property
    def outputs(self) -> int:
        return len(self.names)

    def values(self, xp: ModuleType, outputs: ArrayT, inputs: ArrayT) -> ArrayT:
        odds = xp.exp(outputs - outputs.max(-1, keepdims=True))
        return odds / odds.sum(-1, keepdims=True)

    def columns(self, values: np.ndarray) -> dict[str, np.ndarray]:
        shares = {f"probability:{name}": values[:, k] for k, name in enumerate(self.names)}
        return {PREDICTION: self.classes[values.argmax(-1)], **shares}

    def in_words(self) -> str:
        return (
            "Each row has the probability of each class in `answers.names`, in that order. The "
            "prediction is the first class with the highest probability."
        )


@dataclasses.dataclass(frozen=True)
class Quantity(Answers):
    """A number in the units of the training targets."""

    mean: float
    scale: float
    kind: Literal["quantity"] = "quantity"

    @property
    def target_scaling(self) -> dict[str, float]:
        return {"mean": self.mean, "scale": self.scale}

    @property
    def outputs(self) -> int:
        return 1

    def values(self, xp: ModuleType, outputs: ArrayT, inputs: ArrayT) -> ArrayT:
        return outputs * self.scale + self.mean

    def columns(self, values: np.ndarray) -> dict[str, np.ndarray]:
        return {PREDICTION: values[:, 0]}

    def in_words(self) -> str:
        return (
            "Each row has one number, the prediction in the units of the training targets. The "
            "model has applied `answers.mean` and `answers.scale` already."
        )


@dataclasses.dataclass(frozen=True)
class Perplexity(Answers):
    """How much a text surprises a language model."""

    vocabulary: int
    start: int
    kind: Literal["perplexity"] = "perplexity"

    @property
    def outputs(self) -> int:
        return self.vocabulary

    def network_inputs(self, xp: ModuleType, inputs: ArrayT) -> ArrayT:
        return tokens.inputs_for(inputs, self.start, xp)

    def values(self, xp: ModuleType, outputs: ArrayT, inputs: ArrayT) -> ArrayT:
        counted = (inputs >= 0).astype(outputs.dtype)
        log_p = losses.label_log_probability(xp.asarray(outputs), xp.asarray(inputs))
        surprise = -(log_p * counted).sum(-1)
        return xp.stack([surprise / xp.maximum(counted.sum(-1), 1), counted.sum(-1)], -1)

    def columns(self, values: np.ndarray) -> dict[str, np.ndarray]:
        loss = np.where(values[:, 1] > 0, values[:, 0], np.nan)
        return {PREDICTION: np.exp(loss), "loss": loss, "tokens": values[:, 1].astype(int)}

    def in_words(self) -> str:
        return (
            "Each row has two numbers: the text's mean loss for a token, in nats, and how many "
            "tokens it has. The prediction is its perplexity, `exp(loss)`."
        )


AnyAnswers = Classes | Quantity | Perplexity
