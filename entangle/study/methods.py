"""The ways in which an arm turns its members into a model. `entangle.arm` names one first."""

import dataclasses

from entangle import procedures
from entangle.engine.stages import Stage
from entangle.settings.arms import ArmSettings
from entangle.study import estimators
from entangle.study.arm import Arm, Method
from entangle.study.origin import Origin
from entangle.study.scenarios import Continual, Federated


class Undefended(Method):
    """Trains with no defense. With no settings of its own, the arm is the base model itself."""

    def plan(self, arm: ArmSettings, origin: Origin) -> Arm:
        recipe = origin.with_own_pace(arm, origin.plain(arm))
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
        origin = origin.with_base_defense(arm)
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
    "federated": Federated(),
    "continual": Continual(),
}
