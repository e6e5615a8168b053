"""A planned arm, and the contract of whatever plans one."""

import abc
import dataclasses
from typing import NamedTuple

import flax.linen as nn
import numpy as np

from entangle import procedures
from entangle.attacks import suite
from entangle.engine.stages import Stage, in_order
from entangle.engine.train import Recipe
from entangle.plan.base_model import BaseModel
from entangle.results import Guarantee
from entangle.settings.arms import ArmSettings


class Observer(NamedTuple):
    """An attacker who sees or does more than the usual one, and whose findings are reported apart.

    Attributes:
        group: What the results call those findings. Of several who share one, the worst counts.
        signals: The stage that gives its further signals on the pool.
        attacks: Its attacks, which can read the finished model's signals too. By default they are
            the study's, with those that need θ₀.
        model: The stage whose models it queries, if not the arm's.
        records: Marks the pool's records that it is judged on, by default the ordinary ones.
        reads: The part of the pool that its attacks read and are fitted on.
        prefix: Sets its attacks' names apart from those of the others in its group.
        is_two_sided: Whether each attack also counts with its guesses reversed.
        people_group: If given, what the results call its findings by person.
    """

    group: str
    signals: Stage | None = None
    attacks: suite.Attacks | None = None
    model: Stage | None = None
    records: np.ndarray | None = None
    reads: slice = slice(None)
    prefix: str = ""
    is_two_sided: bool = False
    people_group: str | None = None


@dataclasses.dataclass(frozen=True)
class Arm:
    """One arm of a study, planned.

    Attributes:
        model: The stage that makes its models.
        guarantee: Its differential privacy, if it has any.
        critical: The stage whose highest scores it takes as the critical weights, if any.
        figures: Stages that give further `[records]` arrays, whose means are reported by name.
        alters_reference: Whether it trains on changed reference records, which no query reads.
        granularity: How it takes the critical weights, as in `top_fraction`, if not one by one.
    """

    settings: ArmSettings
    base_model: BaseModel
    model: Stage
    guarantee: Guarantee | None = None
    critical: Stage | None = None
    figures: tuple[Stage, ...] = ()
    observers: tuple[Observer, ...] = ()
    alters_reference: bool = False
    granularity: str | None = None

    @property
    def recipe(self) -> Recipe | None:
        """How its last training goes, if that is a network's."""
        procedure = self.model.procedure
        return procedure.recipe if isinstance(procedure, procedures.Training) else None

    @property
    def has_weights(self) -> bool:
        """Whether its models are kept, as those of all but an outside estimator are."""
        return self.model.holds_weights

    @property
    def ranking(self) -> Stage | None:
        """The stage that scores its weights, if any. Of several rounds, it is the last one's."""
        return self.model.needs.get("ranking")

    @property
    def trains_on_reference(self) -> bool:
        """Whether any of its trainings or scores exposes the reference set as it does members."""
        steps = [stage.procedure for stage in in_order([self.model])]
        if any(isinstance(step, procedures.Score) and step.score.uses_reference for step in steps):
            return True
        recipes = (step.recipe for step in steps if isinstance(step, procedures.Training))
        return any(recipe.defense.uses_reference or recipe.on_reference for recipe in recipes)


class Method(abc.ABC):
    """Turns an arm's settings into stages, which one executor runs for studies and `protect`."""

    def start_of(self, arm: ArmSettings) -> str | None:
        """Names the arm whose models take the place of the base models, if any."""
        return None

    def module(self, arm: ArmSettings, shared: BaseModel) -> nn.Module | None:
        """Returns the built-in module that it fits, if the config's `model` has no say in that."""
        return None

    @abc.abstractmethod
    def plan(self, arm: ArmSettings, base_model: BaseModel) -> Arm:
        """Reads the settings that apply, and returns the arm. It computes nothing."""
