"""Writes a model's predictions as a CSV file, whole or not at all."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from entangle import files
from entangle.errors import UsageError
from entangle.messages import as_cell
from entangle.release.model import LoadedModel
from entangle.store import ownership

#: Such a label is no formula, and so is written as the training data had it.
_SIGNED_NUMBER = re.compile(r"[+-][\d.,]+([eE][+-]?\d+)?")


def write_csv(model: LoadedModel, rows: Path, output: Path) -> int:
    """Writes one line for each record, and returns how many there are."""
    _refuse_to_replace_other_files(rows, output)
    count = 0
    with (
        files.staged(output.resolve()) as draft,
        draft.open("w", encoding="utf-8", newline="") as file,
    ):
        for chunk, _, columns in model.values(rows):
            if chunk.files:
                columns["file"] = np.array(chunk.files, object)
            table = pd.DataFrame({name: _safe(column) for name, column in columns.items()})
            table.to_csv(file, header=not count, index=False, lineterminator="\n")
            count += len(table)
    return count


def _safe(column: np.ndarray) -> np.ndarray:
    if column.dtype != object:
        return column
    codes, texts = pd.factorize(column)
    cells = [text if _SIGNED_NUMBER.fullmatch(text) else as_cell(text) for text in texts]
    return np.array(cells, object)[codes]


def _refuse_to_replace_other_files(rows: Path, output: Path) -> None:
    if output.is_dir() or output.suffix.lower() not in (".csv", ".txt", ""):
        raise UsageError(f"The predictions are a CSV file, and cannot be {output}. Name a .csv.")
    if output.exists() and rows.exists() and output.samefile(rows):
        raise UsageError(
            f"{output} holds the records to predict, and is not an earlier file of predictions. "
            "Choose another --output."
        )
    ownership.require_predictions(output)
