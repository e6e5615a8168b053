"""What every reader returns."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np


class Tokenizer(Protocol):
    """A fixed vocabulary of `size` tokens, one of which `start`s every text."""

    size: int
    start: int

    def encode(self, texts: Sequence[str]) -> list[list[int]]: ...

    def decode(self, tokens: Sequence[int]) -> str: ...


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Labeled records, in the order of their source.

    Attributes:
        inputs: `[records, ...]`; float32 features, uint8 images `[records, H, W, C]`, or tokens.
        labels: `[records]` int32 indices into `classes`; for texts, each position's next token.
        classes: The name of each label.
        rows: `[records]` int64, where a person finds each record in the source: its line in a
            text file, counted from 1 as editors and spreadsheets do, or else its index from 0.
        ids: `[records]` strings, when the source names its records.
        notes: Sentences about anything that was dropped, filled or converted.
        encoding: JSON-ready description of how the source's columns became `inputs`.
        tokenizer: For texts, what made their tokens.
    """

    inputs: np.ndarray
    labels: np.ndarray
    classes: tuple[str, ...]
    rows: np.ndarray
    ids: np.ndarray | None = None
    notes: tuple[str, ...] = ()
    encoding: tuple[dict[str, Any], ...] = ()
    tokenizer: Tokenizer | None = None

    @property
    def kind(self) -> str:
        """`texts`, `images` or `features`."""
        if self.tokenizer:
            return "texts"
        return "images" if self.inputs.ndim == 4 else "features"
