"""What every reader returns."""

import dataclasses
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Labeled records, in the order of their source.

    Attributes:
        inputs: `[records, ...]`; float32 features, or uint8 images `[records, H, W, C]`.
        labels: `[records]` int32 indices into `classes`.
        classes: The name of each label.
        rows: `[records]` int64, where a person finds each record in the source: its line in a
            text file, counted from 1 as editors and spreadsheets do, or else its index from 0.
        ids: `[records]` strings, when the source names its records.
        notes: Sentences about anything that was dropped, filled or converted.
        encoding: JSON-ready description of how the source's columns became `inputs`.
    """

    inputs: np.ndarray
    labels: np.ndarray
    classes: tuple[str, ...]
    rows: np.ndarray
    ids: np.ndarray | None = None
    notes: tuple[str, ...] = ()
    encoding: tuple[dict[str, Any], ...] = ()

    @property
    def kind(self) -> str:
        """`texts`, `images` or `features`."""
        if self.labels.ndim == 2:
            return "texts"
        return "images" if self.inputs.ndim == 4 else "features"
