"""Continual learning: further tasks after the first, with weights anchored to the first's model.

A later task is the reference set with its features in another order (Kirkpatrick et al. 2017). It
is as hard as the first, and holds no member, so any leak that remains is the first task's.
"""

from typing import Annotated

import jax
import jax.numpy as jnp
import optax
from flax import struct

from entangle import masks
from entangle.components import AMOUNT, COUNT, Component, Trait, one_of
from entangle.defenses.base import Defense, Step
from entangle.engine.stages import Data, Loop, Model, Procedure, Stage
from entangle.engine.train import Trainer
from entangle.models.network import Network
from entangle.numerics import trees
from entangle.plan.arm import Arm, Method
from entangle.plan.base_model import BaseModel
from entangle.procedures import Training
from entangle.report.additions import Additions
from entangle.settings.arms import ArmSettings
from entangle.tasks.readings import querying
from entangle.types import Array, PyTree, Variables

LATEST_TASK_ACCURACY = "latest_task_accuracy"
ADDITIONS = Additions(
    figures={LATEST_TASK_ACCURACY: "accuracy on the latest task"},
    procedures={"continual": "goes on to train the model on other tasks"},
)
_BATCH_SIZE = 64


class Sequence(Component):
    """The settings of an arm with the procedure `"continual"`.

    Attributes:
        later_tasks: How many tasks follow the first.
        anchor: `"frozen"` holds the arm's `rate` of the weights still, chosen by its `score`.
            `"ewc"` pulls every weight back by its Fisher information, and `"none"` does neither.
        stiffness: With `"ewc"`, the mean strength of that pull.
    """

    requires = (Trait.CLASS_LABELS, Trait.REAL_INPUTS)

    later_tasks: Annotated[int, COUNT] = 1
    anchor: Annotated[str, one_of("frozen", "ewc", "none")] = "frozen"
    stiffness: Annotated[float, AMOUNT] = 0.1

    def ignored_settings(self) -> tuple[str, ...]:
        return () if self.anchor == "ewc" else ("stiffness",)


class Elastic(Defense):
    """Adds Σ stiffness × (w - origin)² / 2 to the loss. Both are pytrees like the weights."""

    origin: PyTree = struct.field(pytree_node=True, default=None)
    stiffness: PyTree = struct.field(pytree_node=True, default=None)

    def gradient(
        self, step: Step, params: PyTree, state: Variables, drawn: Array
    ) -> tuple[PyTree, Variables]:
        gradient, updated = super().gradient(step, params, state, drawn)
        pull = jax.tree.map(jnp.multiply, self.stiffness, optax.tree.sub(params, self.origin))
        return optax.tree.add(gradient, pull), updated


class LearnTask(Training):
    """Trains the `previous` model on one later task.

    Attributes:
        task: Its number, from 1.
        count: If given, so many weights at the top of the ranking are frozen.
        stiffness: If given, the ranking is scaled to this mean, and pulls toward the base model.
    """

    task: int
    count: int | None = None
    stiffness: float | None = None

    def loop(
        self,
        key: Array,
        network: Network,
        data: Data,
        initial: Model,
        base: Model,
        previous: Model,
        ranking: PyTree = None,
    ) -> Loop:
        recipe = self.recipe
        records = permuted(data.known[0], self.task), data.known[1]
        if self.stiffness is not None:
            scale = self.stiffness * trees.size(ranking) / (optax.tree.sum(ranking) + 1e-30)
            # A stiffer spring would throw its weight past the origin in one step.
            most = jnp.inf if recipe.learning_rate is None else 1 / recipe.learning_rate
            springs = jax.tree.map(lambda each: jnp.minimum(scale * each, most), ranking)
            recipe = recipe.replace(defense=Elastic(base["variables"]["params"], springs))

        def trainer(frozen: PyTree) -> Trainer:
            task_key = jax.random.fold_in(key, self.task)
            return Trainer(task_key, network, recipe, records, records, frozen)

        def begin() -> PyTree:
            frozen = None if self.count is None else masks.top_count(ranking, self.count)
            return frozen, trainer(frozen).begin(previous["variables"])

        return Loop(
            trainer(None).steps,
            begin,
            lambda state, first, last: (state[0], trainer(state[0]).advance(state[1], first, last)),
            lambda state: {"variables": state[1].variables},
            trainer(None).epochs(lambda state: state[1]),
        )


class QueryLatestTask(Procedure):
    """Reads which test records a model gets right, with their features in a later task's order."""

    task: int

    def __call__(self, key: Array, network: Network, data: Data, model: Model) -> dict[str, Array]:
        def predict(inputs: Array) -> Array:
            return network.apply(model["variables"], permuted(inputs, self.task)).argmax(-1)

        predicted = trees.in_batches(predict, data.test[0], _BATCH_SIZE)
        return {LATEST_TASK_ACCURACY: predicted == data.test[1]}


def permuted(inputs: Array, task: int) -> Array:
    """Returns inputs with their features in the order of a later task, the same for all models."""
    flat = jnp.reshape(inputs, (len(inputs), -1))
    order = jax.random.permutation(jax.random.fold_in(jax.random.key(0), task), flat.shape[1])
    return flat[:, order].reshape(inputs.shape)


class Continual(Method):
    """Trains the base model on later tasks. Arms that differ in their number share the stages."""

    def plan(self, arm: ArmSettings, base_model: BaseModel) -> Arm:
        sequence = base_model.settings_of(arm, Sequence)
        recipe = base_model.with_own_pace(arm, base_model.plain(arm)).replace(on_reference=True)
        needs = {"initial": base_model.initial, "base": base_model.trained}
        count = None
        stiffness = None
        if sequence.anchor == "frozen":
            needs["ranking"] = base_model.scores(arm.score.name, arm)
            count = base_model.count(arm.rewind.rate, needs["ranking"])
        elif sequence.anchor == "ewc":
            needs["ranking"] = base_model.scores("fisher", arm)
            stiffness = sequence.stiffness
        model = base_model.trained
        for task in range(1, sequence.later_tasks + 1):
            learning = LearnTask(recipe, task, count, stiffness)
            model = Stage("defended", learning, {**needs, "previous": model})
        latest = querying(model, QueryLatestTask(sequence.later_tasks))
        return Arm(arm, base_model, model, figures=(latest,), alters_reference=True)
