"""Entangle's fleet against PyTorch, each initializing, training and testing the same models."""

import dataclasses
import functools
import multiprocessing
import os
from collections.abc import Callable

import numpy as np
import pytorch
import torch
from timing import timed
from workloads import MOMENTUM, WEIGHT_DECAY, Workload

REPEATS = 2


def entangle_job(work: Workload, width: int | None = None) -> Callable[[], list[float]]:
    """What a study does for its base models, without the disk."""
    # Imported here, so that PyTorch's worker processes never start JAX.
    import jax

    from entangle import procedures
    from entangle.audit.queries import Query
    from entangle.audit.splits import Assignment
    from entangle.defenses import DPSGD, Defense
    from entangle.engine import devices
    from entangle.engine.fleet import Fleet
    from entangle.engine.train import Recipe
    from entangle.models import MODELS
    from entangle.models.network import Network

    class Test(procedures.Procedure):
        def __call__(
            self, key: jax.Array, network: Network, data: procedures.Data, model: dict
        ) -> jax.Array:
            return Query().read(network, model["variables"], data.test)["_correct"].mean()

    devices.use_cores()
    dtype = "bfloat16" if work.model == "resnet18" else "float32"
    network, count = (
        Network(MODELS[work.model](work.classes, dtype=dtype)),
        jax.local_device_count(),
    )
    pool, test = (
        (work.inputs[s], work.labels[s]) for s in (slice(work.pool), slice(work.pool, None))
    )
    roles, data = Assignment(0, work.pool, len(test[1]), 1), procedures.Data(pool, test, test)
    fleet, models = (
        Fleet(roles, network, data, count, -(-work.models // count)),
        np.arange(work.models),
    )
    defense = Defense() if work.noise is None else DPSGD(noise=work.noise)
    recipe = Recipe(
        defense, work.epochs, work.learning_rate, work.batch_size, "sgd", MOMENTUM, WEIGHT_DECAY
    )

    def job(epochs: int = work.epochs) -> list[float]:
        earlier = {"initial": fleet.run(procedures.Initialize(), "initial", models, {})}
        trained = fleet.run(
            procedures.Train(recipe.replace(epochs=epochs)), "base", models, earlier
        )
        return list(fleet.run(Test(), "signals", models, {"model": trained}))

    if width:
        fleet.width = width
    elif jax.default_backend() != "cpu":
        fleet.tune(functools.partial(job, 1))
    return job


def run(work: Workload) -> None:
    job = entangle_job(work)
    first, _ = timed(lambda: job(0))
    ours, accuracies = timed(job, REPEATS + 1)
    _print_row("entangle", ours, accuracies, f"after compiling for {first:.1f} s")
    baselines = [pytorch.data_loader, pytorch.indexed, pytorch.ensemble]
    if work.noise is not None:
        baselines = [pytorch.opacus_hooks, pytorch.opacus_ghost]
    elif work.model == "resnet18":
        baselines.pop()  # BatchNorm cannot run under vmap.
    brief = dataclasses.replace(work, epochs=1, pool=2 * work.batch_size)

    def report(name: str, train: Callable[[Workload], list[float]], repeats: int) -> None:
        train(brief)
        seconds, accuracies = timed(lambda: train(work), repeats)
        _print_row(name, seconds, accuracies, f"{seconds / ours:.2f}× as long")

    for baseline in baselines:
        report(baseline.__name__, functools.partial(baseline, models=range(work.models)), 1)
    if pytorch.DEVICE == "cpu":
        cores = min(os.cpu_count(), work.models)
        with multiprocessing.get_context("spawn").Pool(cores, torch.set_num_threads, (1,)) as pool:
            for baseline in baselines[1:]:
                spread = functools.partial(_in_processes, pool, cores, baseline)
                report(f"{baseline.__name__}, {cores} processes", spread, REPEATS)
    if work.model == "mlp" and work.noise is None:
        _report_flops(work, ours)


def _print_row(name: str, seconds: float, accuracies: list[float], note: str) -> None:
    print(f"{name:28}{seconds:7.2f} s  accuracy {np.mean(accuracies):.1%}  {note}", flush=True)


def _in_processes(pool: object, cores: int, baseline: Callable, work: Workload) -> list[float]:
    shares = [(work, range(core, work.models, cores)) for core in range(cores)]
    return np.concatenate(pool.starmap(baseline, shares, chunksize=1)).tolist()


def _report_flops(work: Workload, seconds: float) -> None:
    import jax.numpy as jnp

    first, rest = work.inputs.shape[1] * 256, 256 * 128 + 128 * work.classes
    # Two operations a weight each for the outputs, the weights' gradient and the inputs' gradient,
    # which the first layer does not need.
    training = (4 * first + 6 * rest) * work.epochs * (work.pool // 2)
    flops = work.models * (training + 2 * (first + rest) * (len(work.labels) - work.pool))
    a, b = jnp.ones((2048, 2048)), torch.ones(2048, 2048, device=pytorch.DEVICE)
    products = (lambda: (a @ a).block_until_ready(), lambda: (b @ b)[0, 0].item())
    peak = 2 * 2048**3 / min(timed(product, 6)[0] for product in products)
    print(f"{flops / seconds / 1e9:.0f} GFLOP/s, {flops / seconds / peak:.0%} of a large matmul's")
