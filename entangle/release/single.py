"""Trains a single model in memory, and writes it to a new folder."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import numpy as np

from entangle import files, procedures
from entangle.engine.fleet import Fleet
from entangle.engine.procedure import Data
from entangle.engine.stages import Stage
from entangle.errors import UsageError
from entangle.models import saving
from entangle.numerics import secret_keys, trees
from entangle.release import preprocessing, serving
from entangle.report import cautions
from entangle.store import checkpoints
from entangle.store.memory import MemoryStore
from entangle.study import plugins
from entangle.study.arm import Arm
from entangle.study.executor import Executor
from entangle.types import Variables


@dataclasses.dataclass(frozen=True)
class _AllRecords:
    """The roster of a single model, which uses every record that it is given.

    Its seed is never kept. Whoever could draw θ₀ again would see what training added to it.
    """

    data: Data
    seed: np.ndarray = dataclasses.field(default_factory=secret_keys.secret_seed, repr=False)

    def members(self, models: np.ndarray) -> np.ndarray:
        return np.ones((len(models), trees.length(self.data.pool)), bool)

    def known(self, models: np.ndarray) -> np.ndarray:
        return np.ones((len(models), trees.length(self.data.reference)), bool)


def sets_scored(arm: Arm) -> set[str]:
    """Returns which of `"members"` and `"reference"` an arm's score reads."""
    if not (ranking := arm.ranking):
        return set()
    score = cast(procedures.Score, ranking.procedure)
    return plugins.sets_read(score, ranking.workload, arm.origin.counts[:2])


def train(arm: Arm, store: MemoryStore, goals: Sequence[Stage]) -> None:
    """Computes some of an arm's stages on all of its records, as model 0 of the store."""
    workload = arm.model.workload
    fleet = Fleet(_AllRecords(workload.data), workload.network, workload.data, 1, 1)
    executor = Executor(store, fleet, [0])
    for goal in goals:
        executor.complete([(arm.settings.name, goal)])
        if failure := executor.divergence([goal]):
            raise UsageError(f"In the stage {failure[0].kind}, {failure[0].explain_nan()}")


def new_folder(
    output: Path, flag: str = "--output", *, private: bool = False
) -> contextlib.AbstractContextManager[Path]:
    """`files.new_folder` for one that is to hold checkpoints."""
    checkpoints.require_plain_path(output)
    return files.new_folder(output, flag, private=private)


def write_model(folder: Path, arm: Arm, variables: Variables) -> None:
    """Writes an arm's finished network, with all that it takes to use it."""
    model, task = arm.origin.architecture, arm.origin.task
    saved = model.network.whole(variables)
    checkpoints.save(folder / serving.WEIGHTS, saved)
    serving.write(folder, task, arm, model.network.to_module(variables))
    if model.source:
        shape = task.form.shape
        saving.save(folder, model.source, model.network, variables, task.class_names, shape)


def cautions_about(arm: Arm) -> list[str]:
    """Lists what the user of a model must know about the arm that made it."""
    notes = []
    if guarantee := preprocessing.stated_guarantee(arm):
        notes.append(cautions.guarantee(guarantee))
    elif arm.guarantee:
        notes.append(cautions.no_guarantee(arm.guarantee))
    if arm.trains_on_reference:
        notes.append("This arm trains on the reference records, and so exposes those.")
    if arm.recipe and arm.recipe.defense.masks_outputs:
        notes.append(
            f"`entangle predict` and exports apply {type(arm.recipe.defense).__name__}'s release "
            "step. The checkpoint gives raw logits, and these figures are of those."
        )
    return notes
