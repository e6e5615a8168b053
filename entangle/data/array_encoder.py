"""Records that are arrays of numbers."""

import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np

from entangle.data.arrays import as_array, as_features, read_inputs
from entangle.data.dataset import Layout
from entangle.data.encoder import Chunk, Encoder, Notes, as_path
from entangle.data.images.idx import is_idx, read_idx_array
from entangle.data.tables.encoder import TableEncoder
from entangle.errors import UsageError
from entangle.messages import errors_naming


@dataclasses.dataclass(frozen=True)
class ArrayEncoder(Encoder):
    """Numbers that the model takes as they are."""

    shape: tuple[int, ...]
    kind: Literal["array"] = "array"

    def read(self, rows: object, notes: Notes, folder: Path) -> Iterator[Chunk]:
        path = as_path(rows)
        if path and not holds_array(path) and len(self.shape) == 1:
            yield from self._as_table().read(path, notes, folder)
            return
        inputs = array_of(rows)
        if inputs.shape == self.shape:
            inputs = inputs[None]
        elif inputs.ndim == 1 and self.shape == (1,):
            inputs = inputs[:, None]
        if inputs.shape[1:] != self.shape:
            raise UsageError(
                f"The inputs have shape {inputs.shape}, and the model takes records of shape "
                f"{self.shape}. Prepare them as its training data was, without the labels."
            )
        for part, share in self.slices(len(inputs)):
            yield Chunk(as_features(inputs[part], part.start)[0], share)

    def in_words(self) -> str:
        return "Give each record's numbers as the training data had them. Nothing is scaled."

    def _as_table(self) -> TableEncoder:
        """The encoder of a file with one column for each number."""
        names = tuple(map(str, range(self.shape[0])))
        columns = ({"name": name, "fill": math.nan, "mean": 0.0, "scale": 1.0} for name in names)
        return TableEncoder(tuple(columns), Layout(names, tuple(range(len(names))), None, False))


def holds_array(path: Path) -> bool:
    """Whether a path is a NumPy or an IDX file."""
    return path.is_file() and (path.suffix.lower() in (".npy", ".npz") or is_idx(path))


def array_of(rows: object) -> np.ndarray:
    """Returns the array that is given, or that a file holds."""
    path = as_path(rows)
    if not path:
        return as_array(rows, "inputs")
    if not holds_array(path):
        raise UsageError(f"{path}: The model takes arrays. Save them as an .npy or an .npz file.")
    if is_idx(path):
        with errors_naming(path):
            return read_idx_array(path)
    return as_array(read_inputs(path), "inputs")
