"""The methods that end in a calibrated model: linear ones, boosting and MLPs."""

import dataclasses
import importlib
import math
from typing import Annotated

from flax import linen as nn

from entangle.components import COUNT, POSITIVE, Component
from entangle.defenses import Defense, accounting
from entangle.defenses.dpsgd import DEFAULT_EPSILON, DELTA, require_small_delta
from entangle.engine.stages import Stage
from entangle.errors import NotApplicableError, UsageError, running_users_code
from entangle.learners import libraries
from entangle.learners.calibration import TrainCalibrated
from entangle.learners.private_boosting import BoostPrivately
from entangle.models.boosted_trees import BoostedTrees
from entangle.models.classifiers import MLP, SquashedMLP
from entangle.plan.arm import Arm, Method
from entangle.plan.base_model import BaseModel
from entangle.results import Guarantee
from entangle.settings.arms import ArmSettings


@dataclasses.dataclass(frozen=True)
class FromLibrary(Method):
    """Has a library fit the model."""

    kind: type[libraries.Learner]

    def module(self, arm: ArmSettings, shared: BaseModel) -> nn.Module:
        if self.kind is libraries.Boosting:
            remedy = "It needs OpenMP, which is libomp in Homebrew and libgomp1 in Debian."
            with running_users_code("Importing LightGBM", remedy):
                importlib.import_module("lightgbm")
        return shared.settings_of(arm, self.kind).module(shared.task.outputs)

    def plan(self, arm: ArmSettings, base_model: BaseModel) -> Arm:
        learner = base_model.settings_of(arm, self.kind)
        fitting = libraries.FitLearner(learner, base_model.plain(arm).class_weights)
        return Arm(arm, base_model, Stage("defended", fitting, {"initial": base_model.initial}))


class PrivateTrees(Component):
    """The settings of `private_boosting`, which mean what they do for `boosting` and DP-SGD."""

    requires = libraries.Learner.requires

    epsilon: Annotated[float, POSITIVE] = DEFAULT_EPSILON
    delta: Annotated[float, DELTA] = 1e-5
    max_depth: Annotated[int, libraries.DEPTH] = 3
    shrinkage: Annotated[float, POSITIVE] = 1.0
    rounds: Annotated[int, COUNT] = 150


class PrivateBoosting(Method):
    """Boosts random trees, with an ε for each person."""

    def module(self, arm: ArmSettings, shared: BaseModel) -> nn.Module:
        own = shared.settings_of(arm, PrivateTrees)
        return BoostedTrees(shared.task.outputs, own.rounds, own.max_depth)

    def plan(self, arm: ArmSettings, base_model: BaseModel) -> Arm:
        own = base_model.settings_of(arm, PrivateTrees)
        recipe = base_model.plain(arm)
        run = base_model.run_of(recipe)
        require_small_delta(own.delta, run.records)
        for_calibration = accounting.calibration_noise(own.epsilon, own.delta)
        # Rounds that see every record make up one Gaussian mechanism.
        as_one_step = own.delta, 1.0, 1, run.preprocessing_noise, for_calibration
        whole = accounting.noise_for(own.epsilon, *as_one_step)
        guarantee = Guarantee(
            epsilon=accounting.epsilon(whole, *as_one_step),
            delta=own.delta,
            noise=whole * math.sqrt(own.rounds),
            sampling_rate=1.0,
            steps=own.rounds,
            covers="training",
            unit="person" if run.people else None,
            preprocessing_noise=run.preprocessing_noise,
            calibration_noise=for_calibration,
        )
        encoder = base_model.task.encoder
        widths = tuple(column.width for column in getattr(encoder, "features", ()))
        boosting = BoostPrivately(
            own.shrinkage,
            guarantee.noise,
            for_calibration,
            widths or (1,) * math.prod(encoder.shape),
            recipe.class_weights,
        )
        stage = Stage("defended", boosting, {"initial": base_model.initial})
        return Arm(arm, base_model, stage, guarantee)


class Calibrated(Method):
    """Trains a built-in MLP from θ₀, with a defense, and calibrates it."""

    def plan(self, arm: ArmSettings, base_model: BaseModel) -> Arm:
        network = base_model.architecture.network
        if type(network.module) not in (MLP, SquashedMLP) or network.trainable:
            raise NotApplicableError(
                f"In arm {arm.name}, only a whole mlp or squashed_mlp can be calibrated. Use the "
                "procedure scratch."
            )
        recipe, teacher, guarantee = base_model.defended(arm, "members", calibrates=True)
        noise = guarantee.calibration_noise if guarantee else None
        changes_records = type(recipe.defense).training_set is not Defense.training_set
        if teacher or changes_records or (guarantee and not noise):
            raise UsageError(
                f"In arm {arm.name}, the defense cannot be followed by a calibration. Use the "
                "procedure scratch, or another defense, such as none or dpsgd."
            )
        needs = {"initial": base_model.initial}
        if not guarantee:
            needs["teacher"] = base_model.labeled_by_folds(recipe, libraries.FOLDS)
        stage = Stage("defended", TrainCalibrated(recipe, noise), needs)
        return Arm(arm, base_model, stage, guarantee)
