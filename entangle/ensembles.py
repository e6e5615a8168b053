"""Trains an ensemble of teachers, and keeps them so that a student can ask about any inputs."""

import functools

import jax
import jax.numpy as jnp
from flax import struct
from flax.traverse_util import flatten_dict, unflatten_dict

from entangle.defenses.base import Taught
from entangle.engine.procedure import Data, Loop, LoopProcedure, Model, in_rounds
from entangle.engine.train import Recipe, Trainer
from entangle.models.network import FIXED, Network
from entangle.numerics import trees
from entangle.types import Array, PyTree, Scalar, Variables

_BATCH_SIZE = 256


class TrainEnsemble(LoopProcedure):
    """Gives the teachers' trained variables by path, with the teachers along the first axis.

    Attributes:
        folds: Each teacher leaves out one fold of the members. A single teacher leaves out none.
        with_reference: Whether each trains on the known non-members too.
    """

    recipe: Recipe
    folds: int = struct.field(pytree_node=False)
    with_reference: bool = struct.field(pytree_node=False)

    def loop(self, key: Array, network: Network, data: Data, initial: Model) -> Loop:
        members, start = jax.tree.map(jnp.asarray, data.members), initial["variables"]
        order = jax.random.permutation(key, trees.length(members))
        left_out = len(order) // self.folds if self.folds > 1 else 0

        def trainer_of(fold: Scalar) -> Trainer:
            records = trees.take(members, jnp.roll(order, -fold * left_out)[left_out:])
            if self.with_reference:
                records = jax.tree.map(lambda *sets: jnp.concatenate(sets), records, data.known)
            return Trainer(jax.random.fold_in(key, fold), network, self.recipe, records, data.known)

        first_trainer = trainer_of(0)
        length = first_trainer.steps + 1  # A fold's last step keeps its teacher.

        def begin() -> PyTree:
            kept = jax.tree.map(lambda leaf: jnp.stack([leaf] * self.folds), _by_path(start))
            return first_trainer.begin(start), kept

        def teach(fold: Array, first: Array, last: Array, state: PyTree) -> PyTree:
            trainer, (teacher, kept) = trainer_of(fold), state
            teacher = trainer.advance(teacher, first, jnp.minimum(last, trainer.steps))

            def keep() -> PyTree:
                trained = _by_path(teacher.variables)
                return trainer.begin(start), {p: kept[p].at[fold].set(trained[p]) for p in kept}

            return jax.lax.cond(last == length, keep, lambda: (teacher, kept))

        return Loop(
            self.folds * length,
            begin,
            lambda state, first, last: in_rounds(teach, length, first, last, state),
            lambda state: state[1],
        )

    def passes(self) -> float:
        return (
            max(self.folds - 1, 1) + self.with_reference * self.folds / 2
        ) * self.recipe.passes()

    def models_kept(self) -> int:
        return self.folds


def taught_by(key: Array, network: Network, initial: Variables, kept: dict[str, Array]) -> Taught:
    """Returns what a student gets from the result of `TrainEnsemble`."""
    paths = {"/".join(path): path for path in flatten_dict(initial)}

    def of_one(inputs: Array, trained: dict[str, Array]) -> Array:
        variables = initial | unflatten_dict({paths[name]: leaf for name, leaf in trained.items()})
        return trees.in_batches(functools.partial(network.apply, variables), inputs, _BATCH_SIZE)

    return Taught(lambda inputs: jax.lax.map(functools.partial(of_one, inputs), kept).mean(0), key)


def _by_path(variables: Variables) -> dict[str, Array]:
    """The variables that training changes."""
    return flatten_dict({name: v for name, v in variables.items() if name != FIXED}, sep="/")
