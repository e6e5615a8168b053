"""Plans each arm by its method."""

import dataclasses
import json
from collections.abc import Callable, Mapping

from entangle import procedures, rewinding
from entangle.engine.stages import Data, Stage, digest
from entangle.errors import choose
from entangle.plan import architecture, estimators
from entangle.plan.architecture import Architecture
from entangle.plan.arm import Arm, Method
from entangle.plan.base_model import BaseModel, Counts
from entangle.settings.arms import ArmSettings
from entangle.settings.config import Settings
from entangle.tasks import Task


class Undefended(Method):
    """Trains with no defense. With no settings of its own, the arm is the base model itself."""

    def plan(self, arm: ArmSettings, base_model: BaseModel) -> Arm:
        recipe = base_model.with_own_pace(arm, base_model.plain(arm))
        model = dataclasses.replace(base_model.trained, procedure=procedures.Train(recipe))
        return Arm(arm, base_model, model)


class FromScratch(Method):
    """Trains from θ₀ with a defense."""

    def plan(self, arm: ArmSettings, base_model: BaseModel) -> Arm:
        # A control that never saw a member would be no control, so the shared data is not taken.
        recipe, teacher, guarantee = base_model.defended(arm, arm.own_or("data", "members"))
        needs = {"initial": base_model.initial, **teacher}
        return Arm(arm, base_model, Stage("defended", procedures.Train(recipe), needs), guarantee)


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

    def plan(self, arm: ArmSettings, base_model: BaseModel) -> Arm:
        base_model = base_model.with_base_defense(arm)
        score = arm.own_or("score", self.score) if self.score else arm.score.name
        ranking = base_model.scores(score, arm)
        count = round(arm.rewind.rate * base_model.architecture.weights)
        recipe, teacher, guarantee = base_model.defended(arm, arm.finetune.data)
        trained = "rest" if self.to_zero else arm.rewind.train
        procedure = rewinding.Rewind(recipe, count, trained, self.to_zero, self.lowest)
        needs = {
            "initial": base_model.initial,
            "base": base_model.trained,
            "ranking": ranking,
            **teacher,
        }
        guarantee = guarantee and dataclasses.replace(guarantee, covers="fine-tuning")
        critical = ranking if count and not self.lowest else None
        return Arm(arm, base_model, Stage("defended", procedure, needs), guarantee, critical)


class OutsideEstimator(Method):
    """Fits a user's own estimator on the members. The arm's settings are its parameters."""

    def plan(self, arm: ArmSettings, base_model: BaseModel) -> Arm:
        context = dict(base_model.initial.context or {})
        del context["model"]
        procedure = estimators.configured(arm, base_model.task)
        return Arm(arm, base_model, Stage("estimator", procedure, {}, context, base_model.workload))


METHODS: dict[str, Method] = {
    "base": Undefended(),
    "scratch": FromScratch(),
    "rewind": Reset(),
    "remove": Reset(to_zero=True),
    "prune": Reset(to_zero=True, lowest=True, score="learnability"),
}


class Planner:
    """Turns arms' settings into stages.

    Attributes:
        shared: The base model of the arms that set no `model` field.
    """

    def __init__(
        self,
        settings: Settings,
        methods: Mapping[str, Method],
        task: Task,
        model: Architecture,
        data: Data,
        counts: Counts,
        identify: Callable[[Data], str] = lambda _: "",
    ):
        """`methods` has any beyond `METHODS`.

        `identify` hashes the records and their roles, if the stages' results are to be kept.
        """
        self._settings = settings
        self._methods = {**METHODS, **methods}
        self._task = task
        self._data = data
        self._counts = counts
        self._identify = identify
        self._base_models: dict[str, BaseModel] = {}
        self.shared = self._base_model(model)

    def arm(self, settings: ArmSettings) -> Arm:
        """Plans one arm, and refuses any setting of it that plays no part."""
        if not isinstance(settings.procedure, str):
            return OutsideEstimator().plan(settings, self.shared)
        method = choose(f"procedure of arms.{settings.series}", settings.procedure, self._methods)
        own = own_architecture(settings, self._task)
        arm = method.plan(settings, self._base_model(own) if own else self.shared)
        settings.refuse_unused()
        return arm

    def _base_model(self, model: Architecture) -> BaseModel:
        key = json.dumps(model.identity, sort_keys=True) + digest(model.pretrained)
        if key not in self._base_models:
            data = self._data._replace(pretrained=model.pretrained or self._data.pretrained)
            self._base_models[key] = BaseModel(
                self._settings, self._task, model, data, self._counts, self._identify(data)
            )
        return self._base_models[key]


def own_architecture(arm: ArmSettings, task: Task) -> Architecture | None:
    """Builds an arm's model, unless it is the one that all arms share."""
    if not arm.overrides("model."):
        return None
    by_name = arm.overrides("model.name") and not arm.overrides("model.module")
    return architecture.build(arm.model, task, by_name=by_name)
