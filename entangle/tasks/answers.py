"""Turns a model's outputs into answers in its user's own terms."""

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True)
class Classes:
    """A label, and the probability of each class."""

    names: tuple[str, ...]
    kind: Literal["classes"] = "classes"


@dataclasses.dataclass(frozen=True)
class Quantity:
    """A number in the units of the training targets."""

    mean: float
    scale: float
    kind: Literal["quantity"] = "quantity"


@dataclasses.dataclass(frozen=True)
class Perplexity:
    """How much a text surprises a language model."""

    vocabulary: int
    start: int
    kind: Literal["perplexity"] = "perplexity"


AnyAnswers = Classes | Quantity | Perplexity
