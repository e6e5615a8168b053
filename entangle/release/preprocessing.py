"""Fits a model's preprocessing anew, in a form that can be published with it."""

from typing import Any, NamedTuple

import numpy as np

from entangle.data.dataset import Dataset
from entangle.data.messages import counted, some
from entangle.data.statistics import Coarse, Noisy, holders
from entangle.defenses import accounting
from entangle.defenses.dpsgd import DEFAULT_EPSILON
from entangle.errors import UsageError
from entangle.results import Guarantee
from entangle.settings.reading import Settings
from entangle.study import loading
from entangle.study.arm import Arm
from entangle.study.origin import Counts, NoisySizes
from entangle.tasks import Task


class Preprocessed(NamedTuple):
    """The records as the published model reads them.

    Attributes:
        noisy: If the model is to have an ε, the mechanism that its preprocessing came from.
    """

    task: Task
    noisy: Noisy | None = None

    def counts(self, members: int, people: np.ndarray | None, known: int) -> Counts:
        """Returns the sizes to plan the training with. `people` has each member's person."""
        if not self.noisy:
            return Counts(members, known)
        sizes = self.noisy.sizes(members, people)
        return Counts(members, known, NoisySizes(*sizes, self.noisy.noise_multiplier))


def for_publishing(
    settings: Settings, data: Any, task: Task, arm: Arm, *, has_own_start: bool = False
) -> Preprocessed:
    """Reads `task` again from `data`, with rounded statistics, or noisy ones if `arm` has an ε.

    A model that starts from its user's own weights has none, since those may have seen the data.
    """
    fewest, noisy = settings.data.min_people, None
    if (guarantee := _end_to_end(arm)) and not has_own_start:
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
    if names := task.class_names:
        counts = holders(dataset.labels, dataset.persons, len(names))
        if rare := [name for name, n in zip(names, counts, strict=True) if 0 < n < fewest]:
            raise UsageError(
                f"A model's folder names its classes, and fewer than {whom} have {some(rare)}. "
                "Merge such classes or drop their rows, or if they are no secret, lower "
                "data.min_people, which holds for categories too. After a change, "
                "run any study of this data again."
            )
    for column in dataset.encoding:
        rare_here = dataset.rare.get(column["name"], frozenset())
        if listed := sorted(rare_here.intersection(column.get("categories", ()))):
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


def _budget(used: dict[str, Any]) -> float:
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
