"""Sorts the records for protecting one model: its members, known non-members, and a test set."""

import numbers
from typing import Any

import numpy as np

from entangle.data.dataset import Dataset
from entangle.engine.procedure import Data
from entangle.errors import UsageError
from entangle.numerics import trees
from entangle.settings.reading import Settings
from entangle.study import loading
from entangle.tasks import Task
from entangle.types import Examples

DEFAULT_HELD_OUT = 0.1
#: Without members, this share of the records measures accuracy and the rest fine-tune.
TEST_WITHOUT_MEMBERS = 0.2


def with_members(settings: Settings, task: Task, held_out: Any, is_trained: bool) -> Data:
    """`held_out` is a source, `(inputs, labels)`, a share of the data set, or None."""
    records = task.dataset.inputs, task.dataset.labels
    if held_out is None:
        held_out = 0 if is_trained else DEFAULT_HELD_OUT
    if not isinstance(held_out, numbers.Real):
        others = _like(task, loading.load_task(settings, held_out, like=task.dataset).dataset)
    elif not 0 <= float(held_out) < 1 or (held_out and is_trained):
        raise UsageError(
            f"Cannot hold out {held_out} of the data. Give records that the model never trained "
            "on; a share below 1 serves only when there is no checkpoint yet."
        )
    else:
        others, records = _cut(settings.seed, records, float(held_out))
    test, reference = _cut(settings.seed, others, 0.5)
    return Data(records, reference, test)


def without_members(settings: Settings, dataset: Dataset) -> Data:
    """The data set holds only non-members. They stand in as the pool, which nothing trains on."""
    test, reference = _cut(settings.seed, (dataset.inputs, dataset.labels), TEST_WITHOUT_MEMBERS)
    return Data(reference, reference, test)


def doubts(data: Data) -> list[str]:
    """Counts the held-out records that are members too. Raises if most are."""
    members = {hash(record.tobytes()) for record in data.pool[0]}
    held_out = [
        hash(r.tobytes()) in members for part in (data.reference, data.test) for r in part[0]
    ]
    overlap = (
        f"{sum(held_out):,} of the {len(held_out):,} held-out records are in the training data"
    )
    if 2 * sum(held_out) > len(held_out):
        raise UsageError(
            f"{overlap}. All of data.source counts as members, with its splits joined. Give it "
            "only the training set, and hold out other records."
        )
    return [f"{overlap} too, which flatters the test figures."] * any(held_out)


def _cut(seed: int, records: Examples, share: float) -> tuple[Examples, Examples]:
    order = np.random.RandomState(seed).permutation(trees.length(records))
    first, rest = np.split(order, [round(share * len(order))])
    return trees.take(records, np.sort(first)), trees.take(records, np.sort(rest))


def _like(task: Task, theirs: Dataset) -> Examples:
    """Another source's records, with its classes numbered as ours are."""
    forms = [f"{d.inputs.dtype}{list(d.inputs.shape[1:])}" for d in (theirs, task.dataset)]
    if forms[0] != forms[1]:
        raise UsageError(
            f"The held-out records are {forms[0]}, and the training records {forms[1]}. "
            "Prepare both in the same way."
        )
    return task.aligned(theirs)
