"""An arm's training curves as a table, in the task's own measure of utility."""

from collections.abc import Mapping, Sequence

import numpy as np

from entangle.engine.curves import SETS, SUMS
from entangle.plan.arm import Arm
from entangle.store.executor import Executor
from entangle.tasks import Task

#: A table by column, with a row for each model and epoch.
Curves = dict[str, np.ndarray]


def gather(arms: Mapping[str, Arm], task: Task, executor: Executor) -> dict[str, Curves]:
    """Returns the curves of each arm's last training, for the arms that have any."""
    stored = {name: executor.curves(arm.model) for name, arm in arms.items() if arm.recipe}
    tables = {name: tabulated(readings, task) for name, readings in stored.items()}
    return {name: table for name, table in tables.items() if table}


def tabulated(readings: Sequence[np.ndarray | None], task: Task) -> Curves:
    """Turns each model's readings into rows, for the epochs that were read."""
    models = np.flatnonzero([each is not None for each in readings])
    if not models.size:
        return {}
    stacked = np.stack([each for each in readings if each is not None]).astype(float)
    places, epochs = np.nonzero(stacked.any((2, 3)))
    sums = dict(zip(SUMS, stacked[places, epochs].transpose(1, 2, 0), strict=True))
    with np.errstate(all="ignore"):  # The curves of a model that diverged show when it did.
        loss = sums["loss"] / sums["predictions"]
        utility = task.utility_from(loss, sums["correct"] / sums["predictions"])
    table = {"model": models[places], "epoch": epochs}
    for measure, by_set in {"loss": loss, task.utilities[0].name: utility}.items():
        table |= {f"{name}_{measure}": values for name, values in zip(SETS, by_set, strict=True)}
    return table | {"records": sums["records"][0].astype(int)}


def pooled(by_seed: Mapping[int, Mapping[str, Curves]]) -> dict[str, Curves]:
    """Joins each arm's curves under several seeds, with the seed as the first column."""
    parts: dict[str, list[Curves]] = {}
    for seed, by_arm in by_seed.items():
        for arm, curves in by_arm.items():
            parts.setdefault(arm, []).append(
                {"seed": np.full(len(curves["model"]), seed), **curves}
            )
    return {
        arm: {column: np.concatenate([part[column] for part in own]) for column in own[0]}
        for arm, own in parts.items()
    }


def figures(curves: Curves) -> list[str]:
    """Names the columns that are curves, such as `train_loss`."""
    return [column for column in curves if column.partition("_")[0] in SETS]


def mean_by_epoch(curves: Curves, column: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the epochs, and a column's mean over the models that were read after each."""
    epochs, places, counts = np.unique(curves["epoch"], return_inverse=True, return_counts=True)
    return epochs, np.bincount(places, curves[column]) / counts
