"""Entangle's side of a workload: what a study does for its base models, without the disk."""

import functools
from collections.abc import Callable

import jax
import numpy as np
from workloads import WEIGHT_DECAY, Workload

from entangle import procedures
from entangle.audit.queries import Query
from entangle.audit.splits import Assignment
from entangle.defenses import DPSGD, Defense
from entangle.engine import devices
from entangle.engine.fleet import Fleet
from entangle.engine.stages import Data, Procedure
from entangle.engine.train import Recipe
from entangle.models import MODELS
from entangle.models.network import Network
from entangle.numerics import trees


class Accuracy(Procedure):
    def __call__(self, key: jax.Array, network: Network, data: Data, model: dict) -> jax.Array:
        return Query().read(network, model["variables"], data.test)["_correct"].mean()


class Logits(Procedure):
    """For the pool, and then the test set."""

    def __call__(self, key: jax.Array, network: Network, data: Data, model: dict) -> jax.Array:
        inputs = jax.numpy.concatenate([data.pool[0], data.test[0]])
        return trees.in_batches(functools.partial(network.apply, model["variables"]), inputs, 64)


def fleet_for(work: Workload, *, with_curves: bool = False) -> Fleet:
    devices.use_cores()
    network = Network(MODELS[work.model](work.classes, dtype=work.dtype))
    pool, test = (
        (work.inputs[s], work.labels[s]) for s in (slice(work.pool), slice(work.pool, None))
    )
    roles, count = Assignment(work.seed, work.pool, len(test[1]), 1), jax.local_device_count()
    canaries = np.zeros(work.pool, bool) if with_curves else None
    return Fleet(roles, network, Data(pool, test, test), count, -(-work.models // count), canaries)


def recipe(work: Workload, epochs: int) -> Recipe:
    defense = Defense() if work.noise is None else DPSGD(noise=work.noise)
    settings = work.learning_rate, work.batch_size, work.optimizer, work.momentum, WEIGHT_DECAY
    return Recipe(defense, epochs, *settings)


def train(
    fleet: Fleet, work: Workload, models: np.ndarray, epochs: int, query: Procedure
) -> np.ndarray:
    earlier = {"initial": fleet.run(procedures.Initialize(), "initial", models, {})}
    trained = fleet.run(procedures.Train(recipe(work, epochs)), "base", models, earlier)
    return fleet.run(query, "signals", models, {"model": trained})


def job(work: Workload, width: int | None = None) -> Callable[..., np.ndarray]:
    """Returns a function that trains all the models, and gives their accuracies."""
    fleet = fleet_for(work)

    def run(epochs: int = work.epochs) -> np.ndarray:
        return train(fleet, work, np.arange(work.models), epochs, Accuracy())

    if width:
        fleet.width = width
    elif jax.default_backend() != "cpu":
        fleet.tune(functools.partial(run, 1))
    return run
