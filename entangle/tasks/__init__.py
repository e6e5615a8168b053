"""All that differs between kinds of data. Nothing outside this package asks which kind it has."""

import dataclasses
from collections.abc import Callable

import numpy as np

from entangle.audit.extraction import Extracting
from entangle.data.dataset import Dataset
from entangle.data.outputs import Outputs, Predictions
from entangle.data.sources import RECORD_SUFFIXES
from entangle.data.texts.reader import Texts
from entangle.tasks.base import Task
from entangle.tasks.classification import Classification, ImageClassification
from entangle.tasks.inputs import Tokenizing
from entangle.tasks.labeled_texts import TextClassification
from entangle.tasks.language import LanguageModeling
from entangle.tasks.prediction import Prediction
from entangle.tasks.regression import Regression

__all__ = ["Task", "Tokenizing", "source_order", "task_for", "task_of_outputs"]


def task_for(
    records: Dataset | Texts,
    tokenizing: Callable[[], Tokenizing],
    extracting: Callable[[], Extracting] = Extracting,
) -> Task:
    """Returns the task for what a reader found. It asks for options only if they apply."""
    if isinstance(records, Texts) and records.labels is None:
        return LanguageModeling.of(records, tokenizing(), extracting())
    if isinstance(records, Texts):
        return TextClassification.of(records, tokenizing())
    if not records.classes:
        return Regression(records)
    return ImageClassification(records) if records.kind == "images" else Classification(records)


def task_of_outputs(outputs: Outputs) -> tuple[Prediction, Outputs]:
    """Returns the task that saved outputs are from, and those outputs in its units."""
    labels = outputs.records.labels
    width = outputs.records.logits.shape[-1]
    inputs = np.empty((len(labels), 0)) if outputs.inputs is None else outputs.inputs
    dataset = Dataset(inputs, labels, tuple(map(str, range(width))), np.arange(len(labels)))
    if width > 1:
        return Classification(dataset), outputs
    task = Regression(dataclasses.replace(dataset, classes=()))

    def standardized(given: Predictions) -> Predictions:
        return Predictions(task.standardized(given.logits), task.standardized(given.labels))

    population = outputs.population and standardized(outputs.population)
    return task, dataclasses.replace(
        outputs, records=standardized(outputs.records), population=population
    )


def source_order(kind: str | None, source: str, rows: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Returns the indices that sort some records into the order in which their source was read.

    `kind` is the task's, and `rows` and `ids` are as in `records.csv`.
    """
    # In a folder of texts, the id is a file's path, and the row is a line within that file.
    by_file = kind == LanguageModeling.kind and not source.lower().endswith(RECORD_SUFFIXES)
    keys = [(name if by_file else "", row) for name, row in zip(ids, rows, strict=True)]
    return np.array(sorted(range(len(keys)), key=keys.__getitem__))
