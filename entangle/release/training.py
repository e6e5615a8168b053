"""Trains the one model that is to be published, for both `ship` and `protect`."""

import contextlib
import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from entangle import files
from entangle.data.dataset import Dataset
from entangle.data.statistics import Coarse, Noisy, holders
from entangle.data.texts.tokens import LENGTH_STEP
from entangle.defenses import accounting
from entangle.defenses.dpsgd import DEFAULT_EPSILON
from entangle.engine.fleet import Fleet
from entangle.engine.stages import Data, Stage, in_order
from entangle.errors import UsageError
from entangle.measure.assessment import NOT_SHOWN_TO_LEARN
from entangle.measure.findings import Findings
from entangle.messages import Notice, counted, some
from entangle.models import saving
from entangle.numerics import randomness, trees
from entangle.plan import loading, plugins
from entangle.plan.arm import Arm
from entangle.plan.base_model import Counts, NoisySizes
from entangle.release import disclosure, serving
from entangle.release.records import Roles
from entangle.report import cautions
from entangle.results import Guarantee, Protected, Shipped
from entangle.settings.config import Settings
from entangle.store import checkpoints
from entangle.store.base import MemoryStore
from entangle.store.executor import Executor
from entangle.tasks import Task
from entangle.types import Json, Variables


class Preprocessed(NamedTuple):
    """The records as the published model reads them.

    Attributes:
        noisy: If the model is to have an ε, the mechanism that its preprocessing came from.
    """

    task: Task
    noisy: Noisy | None = None

    def counts(self, roles: Roles) -> Counts:
        """Returns the sizes to plan the training with."""
        members = trees.length(roles.data.pool)
        if not self.noisy:
            return Counts(members, roles.reference.size)
        sizes = self.noisy.sizes(members, roles.members.people)
        return Counts(
            members, roles.reference.size, NoisySizes(*sizes, self.noisy.noise_multiplier)
        )


def for_publishing(
    settings: Settings, data: loading.Given, task: Task, arm: Arm, *, has_own_start: bool = False
) -> Preprocessed:
    """Reads `task` again from `data`, with rounded statistics, or noisy ones if `arm` has an ε.

    A model that starts from its user's own weights has none, since those may have seen the data.
    """
    fewest = settings.data.min_people
    guarantee = _end_to_end(arm)
    noisy = None
    if guarantee and not has_own_start:
        length = getattr(task.encoder, "length", 0)
        if length > LENGTH_STEP and not settings.data.length:
            raise UsageError(
                "The folder would show how long the longest text is, which its ε does not cover. "
                f"Set data.length. With {length}, a study that is run again trains nothing anew."
            )
        budget = _budget(arm.settings.used)
        noise = accounting.preprocessing_noise(budget, guarantee.delta, _histograms(task.dataset))
        # With a class of one, a table with that person could not be told to be like one without.
        fewest = max(fewest, 2)
        noisy = Noisy(fewest, noise)
    require_common(task, fewest)
    statistics = noisy or Coarse(fewest)
    if task.dataset.layout:
        task = loading.load_task(settings, data, statistics=statistics)
    return Preprocessed(task.fitted_with(statistics), noisy)


def stated_guarantee(arm: Arm) -> Guarantee | None:
    """Returns an arm's guarantee only if it covers every file of the model's folder."""
    guarantee = _end_to_end(arm)
    return guarantee if guarantee and guarantee.preprocessing_noise else None


def require_common(task: Task, fewest: int) -> None:
    """Refuses a task whose classes or categories include one that too few people hold."""
    dataset = task.dataset
    whom = counted(fewest, "row") if dataset.people is None else f"{fewest:,} people"
    names = task.class_names
    if names:
        counts = holders(dataset.labels, dataset.persons, len(names))
        rare = [name for name, count in zip(names, counts, strict=True) if 0 < count < fewest]
        if rare:
            raise UsageError(
                f"A model's folder names its classes, and fewer than {whom} have {some(rare)}. "
                "Merge such classes or drop their rows, or if they are no secret, lower "
                "data.min_people, which holds for categories too. After a change, "
                "run any study of this data again."
            )
    for column in dataset.encoding:
        rare_here = dataset.rare.get(column["name"], frozenset())
        listed = sorted(rare_here.intersection(column.get("categories", ())))
        if listed:
            raise UsageError(
                f"The checkpoint has an input for each value of {column['name']!r}, so its folder "
                f"would publish those that fewer than {whom} have: {some(listed)}. Leave out "
                "--checkpoint to train a model with those pooled, or if they are no secret, lower "
                "data.min_people."
            )


def _end_to_end(arm: Arm) -> Guarantee | None:
    """Returns an arm's guarantee, if that is for all of its training and for whole people.

    Which records are in the reference set, or at which client, changes with every other record.
    """
    guarantee = arm.guarantee
    if not (guarantee and guarantee.epsilon and guarantee.covers == "training"):
        return None
    return guarantee if guarantee.unit in (None, "person") and not arm.trains_on_reference else None


def _budget(used: Json) -> float:
    """Returns about an arm's ε. That of a given noise would give away the table's exact size."""
    if used.get("noise"):
        return min(2 / used["noise"], DEFAULT_EPSILON)
    return used.get("epsilon") or DEFAULT_EPSILON


def _histograms(dataset: Dataset) -> int:
    """At most how many a table takes: one for each column, and a second for each of numbers."""
    if not dataset.layout:
        return 0
    numeric = sum("categories" not in column for column in dataset.encoding)
    return len(dataset.layout.names) - 1 + numeric


@dataclasses.dataclass(frozen=True)
class _AllRecords:
    """The roster of a single model, which uses every record that it is given.

    Its seed is never kept. Whoever could draw θ₀ again would see what training added to it.
    """

    data: Data
    seed: np.ndarray = dataclasses.field(default_factory=randomness.secret_seed, repr=False)

    def members(self, models: np.ndarray) -> np.ndarray:
        return np.ones((len(models), trees.length(self.data.pool)), bool)

    def known(self, models: np.ndarray) -> np.ndarray:
        return np.ones((len(models), trees.length(self.data.reference)), bool)


def sets_scored(arm: Arm) -> set[str]:
    """Returns which of `"members"` and `"reference"` the scores and resets behind an arm read."""
    counts = arm.base_model.counts[:2]
    stages = in_order([arm.model])
    return set().union(*(plugins.sets_read(s.procedure, s.workload, counts) for s in stages))


def train(
    arm: Arm,
    folder: Path,
    given: Iterable[tuple[Stage, Variables]] = (),
    *,
    with_base: bool = False,
) -> MemoryStore:
    """Trains an arm's network on all of its records, and writes all that it takes to use it.

    `given` has the results of any stages that the user brings. The store that it returns has the
    model, and if asked, the undefended one.
    """
    store = MemoryStore()
    for stage, variables in given:
        store.put_one(stage, {"variables": variables})
    workload = arm.model.workload
    fleet = Fleet(_AllRecords(workload.data), workload.network, workload.data, 1, 1)
    executor = Executor(store, fleet, [0])
    for goal in [arm.base_model.trained, arm.model] if with_base else [arm.model]:
        executor.complete([(arm.settings.name, goal)])
        divergence = executor.divergence([goal])
        if divergence:
            stage, _ = divergence
            raise UsageError(f"In the stage {stage.kind}, {stage.explain_nan()}")
    _write_model(folder, arm, store.one(arm.model)["variables"])
    return store


def seal(folder: Path, name: str, summary: Shipped | Protected, task: Task) -> Json:
    """Writes the part of a summary that may be published, and checks the finished folder."""
    content = disclosure.published(summary)
    (folder / name).write_text(files.to_json(content), encoding="utf-8")
    disclosure.require_nothing_rare(folder, task)
    disclosure.remember(folder, summary)
    return content


def doubts_in(findings: Findings) -> list[Notice]:
    """Returns an audit's warnings about its own figures, and none about the model's worth."""
    return [each for each in findings.results.data.notices if each.code != NOT_SHOWN_TO_LEARN]


def new_folder(
    output: Path, flag: str = "--output", *, private: bool = False
) -> contextlib.AbstractContextManager[Path]:
    """`files.new_folder` for one that is to hold checkpoints."""
    checkpoints.require_plain_path(output)
    return files.new_folder(output, flag, private=private)


def _write_model(folder: Path, arm: Arm, variables: Variables) -> None:
    model = arm.base_model.architecture
    task = arm.base_model.task
    saved = model.network.whole(variables)
    checkpoints.save(folder / serving.WEIGHTS, saved)
    serving.write(folder, task, arm, model.network.to_module(variables))
    if model.source:
        shape = task.encoder.shape
        saving.save(folder, model.source, model.network, variables, task.class_names, shape)


def cautions_about(arm: Arm) -> list[str]:
    """Lists what the user of a model must know about the arm that made it."""
    notes = []
    guarantee = stated_guarantee(arm)
    if guarantee:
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
