"""All that differs between kinds of data. Nothing outside this package asks which kind it has."""

from collections.abc import Callable

import numpy as np

from entangle.data.dataset import Dataset
from entangle.data.sources import RECORD_SUFFIXES
from entangle.data.texts.reader import Texts
from entangle.tasks.base import Task
from entangle.tasks.classification import Classification, ImageClassification
from entangle.tasks.language import LanguageModeling, Tokenizing

__all__ = ["Task", "Tokenizing", "source_order", "task_for"]


def task_for(records: Dataset | Texts, tokenizing: Callable[[], Tokenizing]) -> Task:
    """Returns the task for what a reader found. It calls `tokenizing` only if that is text."""
    if isinstance(records, Texts):
        return LanguageModeling.of(records, tokenizing())
    return ImageClassification(records) if records.kind == "images" else Classification(records)


def source_order(kind: str | None, source: str, rows: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Returns the indices that sort some records into the order in which their source was read.

    `kind` is the task's, and `rows` and `ids` are as in `records.csv`.
    """
    # In a folder of texts, the id is a file's path, and the row is a line within that file.
    by_file = kind == LanguageModeling.kind and not source.lower().endswith(RECORD_SUFFIXES)
    keys = [(name if by_file else "", row) for name, row in zip(ids, rows, strict=True)]
    return np.array(sorted(range(len(keys)), key=keys.__getitem__))
