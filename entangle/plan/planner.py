"""Plans each arm by its method."""

import dataclasses
import json
from collections.abc import Callable, Mapping

from entangle import procedures
from entangle.engine.stages import Data, Stage, digest
from entangle.errors import UsageError, choose
from entangle.learners.libraries import Boosting, Linear
from entangle.plan import architecture, estimators, learners
from entangle.plan.architecture import Architecture
from entangle.plan.arm import Arm, Method
from entangle.plan.base_model import BaseModel, Counts, Start
from entangle.plan.resets import Reset, Spectral
from entangle.settings.arms import ArmSettings, arms_of
from entangle.settings.config import Settings
from entangle.tasks import Task


class Undefended(Method):
    """Trains with no defense. With no settings of its own, the arm is the base model itself."""

    def plan(self, arm: ArmSettings, base_model: BaseModel) -> Arm:
        recipe = base_model.with_own_pace(arm, base_model.plain(arm))
        model = dataclasses.replace(base_model.untreated, procedure=procedures.Train(recipe))
        return Arm(arm, base_model, model)


class FromScratch(Method):
    """Trains from θ₀ with a defense."""

    def plan(self, arm: ArmSettings, base_model: BaseModel) -> Arm:
        # A control that never saw a member would be no control, so the shared data is not taken.
        recipe, teacher, guarantee = base_model.defended(arm, arm.own_or("data", "members"))
        needs = {"initial": base_model.initial, **teacher}
        return Arm(arm, base_model, Stage("defended", procedures.Train(recipe), needs), guarantee)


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
    "spectral": Spectral(),
    "remove": Reset(to_zero=True),
    "prune": Reset(to_zero=True, lowest=True, score="learnability"),
    "linear": learners.FromLibrary(Linear),
    "boosting": learners.FromLibrary(Boosting),
    "private_boosting": learners.PrivateBoosting(),
    "calibrated": learners.Calibrated(),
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

    def arm(self, settings: ArmSettings, followers: tuple[str, ...] = ()) -> Arm:
        """Plans one arm, and refuses any setting of it that plays no part.

        `followers` names the arms that wait to start from it.
        """
        if not isinstance(settings.procedure, str):
            return OutsideEstimator().plan(settings, _for_arm(settings, self.shared))
        method = choose(f"procedure of arms.{settings.series}", settings.procedure, self._methods)
        module = method.module(settings, self.shared)
        own = (
            architecture.of(module, self._task)
            if module
            else own_architecture(settings, self._task)
        )
        base_model = _for_arm(settings, self._base_model(own) if own else self.shared)
        start = method.start_of(settings)
        if start is not None:
            base_model = self._starting_from(start, base_model, (*followers, settings.name))
        arm = method.plan(settings, base_model)
        settings.refuse_unused()
        return arm

    def _starting_from(self, name: str, base_model: BaseModel, chain: tuple[str, ...]) -> BaseModel:
        """Puts an arm's models in place of the base models, for the last arm in `chain`."""
        what = f"In arm {chain[-1]}, start_from"
        if name in chain:
            circle = " → ".join((*chain[chain.index(name) :], name))
            raise UsageError(f"{what} goes in a circle: {circle}. Remove it from one of these.")
        arms = {arm.name: arm for arm in arms_of(self._settings)}
        points = [arm.name for arm in arms.values() if arm.point and arm.series == name]
        if points:
            raise UsageError(
                f"{what} names the sweep {name}. Name one of its arms, such as {points[0]!r}, or "
                "give a tuple of them."
            )
        settings = choose(f"start_from of arm {chain[-1]}", name, arms)
        if not isinstance(settings.procedure, str):
            raise UsageError(
                f"{what} names {name}, an outside estimator, which has no weights to reset. Name "
                "an arm that trains a network."
            )
        other = self.arm(settings, chain)
        if other.base_model.architecture is not base_model.architecture:
            raise UsageError(
                f"{what} names {name}, which has another model. Give both the same model settings."
            )
        return base_model.starting_from(other.model, Start(other.alters_reference))

    def _base_model(self, model: Architecture) -> BaseModel:
        key = json.dumps(model.identity, sort_keys=True) + digest(model.pretrained)
        if key not in self._base_models:
            data = self._data._replace(pretrained=model.pretrained or self._data.pretrained)
            self._base_models[key] = BaseModel(
                self._settings, self._task, model, data, self._counts, self._identify(data)
            )
        return self._base_models[key]


def _for_arm(arm: ArmSettings, base_model: BaseModel) -> BaseModel:
    if not arm.forgets:
        return base_model
    if not base_model.counts.forgotten:
        raise UsageError(
            f"The arm {arm.name} has forget=True, but no records are to be forgotten. Set "
            "audit.forget in a study, or remove forget."
        )
    return base_model.forgetting()


def own_architecture(arm: ArmSettings, task: Task) -> Architecture | None:
    """Builds an arm's model, unless it is the one that all arms share."""
    if not arm.overrides("model."):
        return None
    by_name = arm.overrides("model.name") and not arm.overrides("model.module")
    return architecture.build(arm.model, task, by_name=by_name)
