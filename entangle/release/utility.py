"""Measures how useful one model is, with intervals over its records."""

import functools

import jax
import numpy as np

from entangle.audit.queries import Query
from entangle.models.network import Network
from entangle.numerics import trees
from entangle.stats.intervals import Estimate, Resamples
from entangle.tasks import Task
from entangle.types import Examples, PyTree, Variables

_RESAMPLES = 500


def utility_of(
    task: Task, network: Network, variables: Variables, sets: dict[str, Examples]
) -> dict[str, Estimate]:
    """Returns measures such as `test_accuracy`. Those of two models have paired draws."""

    def on(records: Examples) -> dict[str, Estimate]:
        read = jax.device_get(_read(network, task.query, variables, records))
        resamples = Resamples.draw(0, np.zeros(1), trees.length(records), _RESAMPLES)
        return task.query.utility(lambda suffix: resamples.mean(read[suffix][None]))

    return {
        f"{name}_{measure}": estimate
        for name, records in sets.items()
        for measure, estimate in on(records).items()
    }


@functools.partial(jax.jit, static_argnums=0)
def _read(network: Network, query: Query, variables: Variables, records: Examples) -> PyTree:
    return query.read(network, variables, records)
