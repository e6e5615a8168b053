"""The alternatives behind the engine's choices, on this backend."""

import dataclasses
from unittest import mock

import fleets
import jax
import numpy as np
import optax
from timing import timed
from workloads import MOMENTUM, Workload

from entangle import procedures
from entangle.engine import devices
from entangle.models import MODELS, network
from entangle.numerics import winograd


def run(mlp: Workload, cnn: Workload) -> None:
    devices.use_cores()
    for work in (dataclasses.replace(mlp, epochs=5), dataclasses.replace(cnn, models=4, epochs=1)):
        chosen = _seconds(work, 1)
        print(f"{work.model}: one model at a time, in a compiled loop: {chosen:.2f} s")
        print(
            f"  single steps from Python: {_single_steps(work) / chosen:.2f}× as long", flush=True
        )
        halved = _seconds(dataclasses.replace(work, dtype="bfloat16"), 1)
        print(f"  bfloat16: {halved / chosen:.2f}× as long")
        if work.model == "mlp":
            print(f"  cross-fit's teachers as one fleet: {_teachers(work):.2f}× as long")
        else:
            with mock.patch.object(winograd, "suits", lambda *_: False):
                print(f"  without Winograd's method: {_seconds(work, 1) / chosen:.2f}× as long")
            # The rest can be very slow, so they get few records.
            test = slice(2 * work.batch_size + 8)
            work = dataclasses.replace(
                work, pool=2 * work.batch_size, inputs=work.inputs[test], labels=work.labels[test]
            )
            chosen = _seconds(work, 1)
            with mock.patch.object(network, "fast_in_loops", lambda function: function):
                print(f"  XLA's own convolutions: {_seconds(work, 1) / chosen:.2f}× as long")
        width = max(work.models // jax.local_device_count(), 2)
        print(f"  vmap over {width} models: {_seconds(work, width) / chosen:.2f}× as long")


def _teachers(work: Workload, folds: int = 5) -> float:
    """The time of as many separate models of the teachers' size, over that of the teachers."""
    fleet, models = fleets.fleet_for(work), np.arange(4)
    earlier = {"initial": fleet.run(procedures.Initialize(), "initial", models, {})}
    label = procedures.LabelByFolds(fleets.recipe(work, work.epochs), folds)
    in_turn, _ = timed(lambda: fleet.run(label, "teacher", models, earlier), 3)
    smaller = work.pool // folds * (folds - 1)
    rows = slice(smaller + work.pool // 2 // folds)
    each = {"pool": smaller, "inputs": work.inputs[rows], "labels": work.labels[rows]}
    return _seconds(dataclasses.replace(work, models=len(models) * folds, **each), 1) / in_turn


def _seconds(work: Workload, width: int) -> float:
    jax.clear_caches()  # Or a replaced function would never be traced.
    job = fleets.job(work, width)
    job(1)
    return timed(job, 2)[0]


def _single_steps(work: Workload) -> float:
    """Only the steps, on one batch that is already on the devices: a lower bound on their time."""
    model, count = network.Network(MODELS[work.model](work.classes)), jax.local_device_count()
    inputs, labels = work.inputs[: work.batch_size], work.labels[: work.batch_size]
    optimizer = optax.sgd(work.learning_rate, MOMENTUM)

    def step(state: tuple, batch: tuple) -> tuple:
        def loss(params: dict) -> jax.Array:
            logits = model.apply({"params": params}, batch[0])
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

        updates, moments = optimizer.update(jax.grad(loss)(state[0]), state[1])
        return optax.apply_updates(state[0], updates), moments

    params, mapped = (
        model.init(jax.random.key(0), inputs)["params"],
        jax.pmap(step, donate_argnums=0),
    )
    spread = jax.pmap(lambda _, tree: tree, in_axes=(0, None))
    batch = spread(jax.numpy.arange(count), (inputs, labels))

    def train() -> None:
        state = spread(jax.numpy.arange(count), (params, optimizer.init(params)))
        for _ in range(work.models // count * work.epochs * (work.pool // 2 // work.batch_size)):
            state = mapped(state, batch)
        jax.block_until_ready(state)

    return timed(train, 2)[0]
