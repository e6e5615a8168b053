"""The ways in which an arm turns its members into a model. `entangle.arm` names one first."""

import abc
import dataclasses

from entangle import procedures
from entangle.engine.stages import Stage
from entangle.engine.train import Recipe
from entangle.results import Guarantee
from entangle.settings.arms import ArmSettings
from entangle.study import estimators
from entangle.study.origin import Origin


@dataclasses.dataclass(frozen=True)
class Arm:
    """One arm of a study, planned.

    Attributes:
        model: The stage that makes its models.
        guarantee: Its differential privacy, if it has any.
        critical: The stage whose highest scores it takes as the critical weights, if any.
    """

    settings: ArmSettings
    origin: Origin
    model: Stage
    guarantee: Guarantee | None = None
    critical: Stage | None = None

    @property
    def recipe(self) -> Recipe | None:
        """How its last training goes, unless an outside estimator does that."""
        procedure = self.model.procedure
        return procedure.recipe if isinstance(procedure, procedures.Training) else None

    @property
    def ranking(self) -> Stage | None:
        """The stage that scores its weights, if any."""
        return self.model.needs.get("ranking")

    @property
    def trains_on_reference(self) -> bool:
        """Whether it exposes the reference set as it does members."""
        return bool((own := self.recipe) and (own.defense.uses_reference or own.on_reference))


class Method(abc.ABC):
    """Turns an arm's settings into stages, which one executor runs for studies and `protect`."""

    @abc.abstractmethod
    def plan(self, arm: ArmSettings, origin: Origin) -> Arm:
        """Reads the settings that apply, and returns the arm. It computes nothing."""


class Undefended(Method):
    """Trains with no defense. With no settings of its own, the arm is the base model itself."""

    def plan(self, arm: ArmSettings, origin: Origin) -> Arm:
        recipe = origin.plain(arm)
        own = ["epochs", "batch_size", *["learning_rate"] * (recipe.learning_rate is not None)]
        recipe = recipe.replace(**{key: arm.own_or(key, getattr(recipe, key)) for key in own})
        return Arm(
            arm, origin, dataclasses.replace(origin.base, procedure=procedures.Train(recipe))
        )


class FromScratch(Method):
    """Trains from θ₀ with a defense."""

    def plan(self, arm: ArmSettings, origin: Origin) -> Arm:
        # A control that never saw a member would be no control, so the shared data is not taken.
        recipe, teacher, guarantee = origin.defended(arm, arm.own_or("data", "members"))
        model = Stage("defended", procedures.Train(recipe), {"initial": origin.initial, **teacher})
        return Arm(arm, origin, model, guarantee)


@dataclasses.dataclass(frozen=True)
class Reset(Method):
    """Resets the base model's weights at one end of a ranking, then fine-tunes with a defense.

    Attributes:
        to_zero: Whether they go to zero and stay there, and not back to θ₀.
        lowest: Whether it resets the lowest scores, and not the highest.
        score: Its score where the arm names none, if that is not the config's.
    """

    to_zero: bool = False
    lowest: bool = False
    score: str | None = None

    def plan(self, arm: ArmSettings, origin: Origin) -> Arm:
        score = arm.own_or("score", self.score) if self.score else arm.score.name
        ranking = origin.scores(score, arm)
        count = round(arm.rewind.rate * origin.architecture.weights)
        recipe, teacher, guarantee = origin.defended(arm, arm.finetune.data)
        trained = "rest" if self.to_zero else arm.rewind.train
        procedure = procedures.Rewind(recipe, count, trained, self.to_zero, self.lowest)
        needs = {"initial": origin.initial, "base": origin.base, "ranking": ranking, **teacher}
        guarantee = guarantee and dataclasses.replace(guarantee, covers="fine-tuning")
        critical = ranking if count and not self.lowest else None
        return Arm(arm, origin, Stage("defended", procedure, needs), guarantee, critical)


class OutsideEstimator(Method):
    """Fits a user's own estimator on the members. The arm's settings are its parameters."""

    def plan(self, arm: ArmSettings, origin: Origin) -> Arm:
        context = {
            key: value for key, value in (origin.initial.context or {}).items() if key != "model"
        }
        procedure = estimators.configured(arm, origin.task)
        return Arm(arm, origin, Stage("estimator", procedure, {}, context, origin.workload))


METHODS: dict[str, Method] = {
    "base": Undefended(),
    "scratch": FromScratch(),
    "rewind": Reset(),
    "remove": Reset(to_zero=True),
    "prune": Reset(to_zero=True, lowest=True, score="learnability"),
}
