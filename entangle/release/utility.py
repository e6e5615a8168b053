"""Measures how useful one model is, with intervals over its records."""

import numpy as np

from entangle.models.network import Network
from entangle.stats.intervals import Estimate, Resamples
from entangle.study.one_model import read_model
from entangle.tasks import Task
from entangle.tasks.utility import Sample
from entangle.types import Examples, Variables

_RESAMPLES = 500


def utility_of(
    task: Task,
    network: Network,
    variables: Variables,
    sets: dict[str, Examples],
    people: dict[str, np.ndarray],
) -> dict[str, Estimate]:
    """Returns measures such as `test_accuracy`. Those of two models have paired draws.

    The resamples of a set that is in `people` draw those.
    """

    found: dict[str, Estimate] = {}
    for name, records in sets.items():
        read, count = read_model(task, network, variables, records), len(records[1])
        arrays = task.completed({key: values[None] for key, values in read.items()}, records[1])
        drawn = Resamples.draw(0, np.zeros(1), count, _RESAMPLES, people.get(name))
        sample = Sample(arrays, records[1], np.ones((1, count), bool), drawn.mean)
        found |= task.measure(name, sample, () if name == "test" else task.basic_utilities)
    return found
