"""What training curves cost, in CPU time, which other load on the machine disturbs least."""

import argparse
import dataclasses
import time

import fleets
import jax
import numpy as np
import workloads
from sklearn.datasets import load_digits

from entangle import procedures
from entangle.engine.fleet import Fleet

MODELS = 2
REPEATS = 15


def run(options: argparse.Namespace) -> None:
    location = dataclasses.replace(workloads.build("location", options), models=MODELS)
    inputs, labels = load_digits(return_X_y=True)
    records = {"inputs": (inputs / 16).astype(np.float32), "labels": labels.astype(np.int32)}
    digits = dataclasses.replace(location, pool=1000, batch_size=50, **records)
    _compare("Location30", location)
    _compare("digits", digits)


def _compare(name: str, work: workloads.Workload) -> None:
    both = fleets.fleet_for(work), fleets.fleet_for(work, with_curves=True)
    models = np.arange(work.models)
    earlier = {"initial": both[0].run(procedures.Initialize(), "initial", models, {})}
    procedure = procedures.Train(fleets.recipe(work, work.epochs))

    def seconds(fleet: Fleet, *, cold: bool = False) -> float:
        if cold:
            jax.clear_caches()
        started = time.process_time()
        fleet.run(procedure, "base", models, earlier)
        return time.process_time() - started

    cold = np.array([[seconds(fleet, cold=True) for fleet in both] for _ in range(3)])
    trained = [fleet.run(procedure, "base", models, earlier) for fleet in both]
    jax.tree.map(np.testing.assert_array_equal, *trained)
    warm = np.array([[seconds(fleet) for fleet in both] for _ in range(REPEATS)])
    low, middle, high = np.percentile(warm[:, 1] / warm[:, 0] - 1, [25, 50, 75])
    without, with_curves = np.median(cold, 0) - np.median(warm, 0)
    print(
        f"{name:12}{np.median(warm[:, 0]) / work.models:5.2f} s a model, {middle:+.1%} with curves "
        f"(quartiles {low:+.1%}, {high:+.1%}); compiling {without:.2f} s, {with_curves:.2f} s with",
        flush=True,
    )
