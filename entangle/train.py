"""The one training engine, for base models, fine-tuning, teachers and shadows alike."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct

from entangle import masks, trees
from entangle.defenses.base import Defense, Step
from entangle.models.network import Network, split_state
from entangle.types import Array, Examples, PyTree, Variables


class Recipe(struct.PyTreeNode):
    """How to train. The numbers are traced, so only a static field's change compiles anew.

    Attributes:
        optimizer: The name of an optax optimizer, a function from a learning-rate schedule to a
            transformation, or a finished transformation.
        momentum: Passed to a named optimizer, if given.
        weight_decay: Passed to a named optimizer that takes it, or else added to the gradient.
    """

    defense: Defense
    epochs: int
    learning_rate: float
    batch_size: int = struct.field(pytree_node=False)
    optimizer: str | Callable[..., Any] | optax.GradientTransformation = struct.field(
        pytree_node=False, default="sgd"
    )
    momentum: float | None = None
    weight_decay: float | None = None

    def transformation(self, steps_per_epoch: int) -> optax.GradientTransformation:
        """The optimizer, under a cosine schedule that spans the whole run."""
        if isinstance(self.optimizer, optax.GradientTransformation):
            return self.optimizer
        total = jnp.maximum(self.epochs * steps_per_epoch, 1)

        def schedule(step: Array) -> Array:
            return self.learning_rate * (1 + jnp.cos(jnp.pi * step / total)) / 2

        if callable(self.optimizer):
            return self.optimizer(schedule)
        make = getattr(optax, self.optimizer)
        options = {} if self.momentum is None else {"momentum": self.momentum}
        if self.weight_decay is None:
            return make(schedule, **options)
        if "weight_decay" in inspect.signature(make).parameters:
            return make(schedule, weight_decay=self.weight_decay, **options)
        return optax.chain(optax.add_decayed_weights(self.weight_decay), make(schedule, **options))


def train(
    key: Array,
    network: Network,
    recipe: Recipe,
    variables: Variables,
    members: Examples,
    reference: Examples,
    frozen: PyTree = None,
) -> Variables:
    """Trains from `variables` in one compiled loop, holding the `frozen` weights still."""
    members, reference = jax.tree.map(jnp.asarray, (members, reference))
    records = trees.length(members)
    batch_size = min(recipe.batch_size, records)
    optimizer = recipe.transformation(records // batch_size)
    if frozen is not None:
        optimizer = masks.freeze(optimizer, frozen)

    def run_epoch(epoch: Array, carry: PyTree) -> PyTree:
        def run_step(carry: PyTree, inputs: tuple[Array, Array]) -> tuple[PyTree, None]:
            (params, state, moments), (step_key, drawn) = carry, inputs
            step = Step(step_key, epoch, batch_size, members, reference, network.apply_training)
            gradient, state = recipe.defense.gradient(step, params, state, drawn)
            updates, moments = optimizer.update(gradient, moments, params)
            return (optax.apply_updates(params, updates), state, moments), None

        draw_key, steps_key = jax.random.split(jax.random.fold_in(key, epoch))
        batches = recipe.defense.draw(draw_key, records, batch_size)
        return jax.lax.scan(run_step, carry, (jax.random.split(steps_key, len(batches)), batches))[
            0
        ]

    params, state = split_state(variables)
    start = params, state, optimizer.init(params)
    params, state, _ = jax.lax.fori_loop(0, recipe.epochs, run_epoch, start)
    return {**state, "params": params}
