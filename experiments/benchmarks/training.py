"""Entangle's fleet against PyTorch, each initializing, training and testing the same models."""

import dataclasses
import functools
import importlib.util
import multiprocessing
import os
from collections.abc import Callable

import numpy as np
from timing import timed
from workloads import Workload

REPEATS = 2


def run(work: Workload) -> None:
    import fleets  # Here, so that PyTorch's worker processes never start JAX.

    job = fleets.job(work)
    first, _ = timed(lambda: job(1))
    ours, accuracies = timed(job, REPEATS + 1)
    compiling = first - ours / work.epochs
    _print_row("entangle", ours, accuracies, f"after compiling for {compiling:.1f} s")
    if importlib.util.find_spec("torch") is None:
        print("PyTorch is not installed, so there is no baseline.")
    else:
        _compare(work, ours)


def _compare(work: Workload, ours: float) -> None:
    import pytorch
    import torch

    baselines = [pytorch.data_loader, pytorch.indexed, pytorch.ensemble]
    if work.noise is not None:
        baselines = [pytorch.opacus_hooks, pytorch.opacus_ghost]
    elif work.model in ("airbench", "resnet18"):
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
    import pytorch
    import torch

    first, rest = work.inputs.shape[1] * 256, 256 * 128 + 128 * work.classes
    # Two operations a weight each for the outputs, the weights' gradient and the inputs' gradient,
    # which the first layer does not need.
    training = (4 * first + 6 * rest) * work.epochs * (work.pool // 2)
    flops = work.models * (training + 2 * (first + rest) * (len(work.labels) - work.pool))
    a, b = jnp.ones((2048, 2048)), torch.ones(2048, 2048, device=pytorch.DEVICE)
    products = (lambda: (a @ a).block_until_ready(), lambda: (b @ b)[0, 0].item())
    peak = 2 * 2048**3 / min(timed(product, 6)[0] for product in products)
    print(f"{flops / seconds / 1e9:.0f} GFLOP/s, {flops / seconds / peak:.0%} of a large matmul's")
