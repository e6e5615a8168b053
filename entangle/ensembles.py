"""Trains teachers fold by fold, and keeps an ensemble of them for a student to ask."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from flax.traverse_util import flatten_dict, unflatten_dict

from entangle.defenses.base import Taught
from entangle.engine.stages import Data, Loop, LoopProcedure, Model, in_rounds
from entangle.engine.train import Recipe, Trainer
from entangle.models.network import FIXED, Network
from entangle.numerics import trees
from entangle.types import Array, PyTree, Scalar, Variables

_BATCH_SIZE = 256


def fold_loop(
    folds: int,
    start: Variables,
    trainer_of: Callable[[Scalar], Trainer],
    empty: Callable[[], PyTree],
    keep: Callable[[Array, Variables], PyTree],
) -> Loop:
    """Trains each fold's teacher in turn from `start`, and gives what is kept of them, stacked.

    `keep(fold, variables)` returns that for one teacher, and `empty()` the arrays to stack it in.
    """
    first_trainer = trainer_of(0)
    length = first_trainer.steps + 1  # A fold's last step keeps its result.

    def teach(fold: Array, first: Array, last: Array, state: PyTree) -> PyTree:
        trainer = trainer_of(fold)
        teacher, kept = state
        teacher = trainer.advance(teacher, first, jnp.minimum(last, trainer.steps))

        def finish() -> PyTree:
            result = keep(fold, teacher.variables)
            stacked = jax.tree.map(lambda rows, row: rows.at[fold].set(row), kept, result)
            return trainer.begin(start), stacked

        return jax.lax.cond(last == length, finish, lambda: (teacher, kept))

    return Loop(
        steps=folds * length,
        begin=lambda: (first_trainer.begin(start), empty()),
        advance=lambda state, first, last: in_rounds(teach, length, first, last, state),
        end=lambda state: state[1],
    )


def logits_of(network: Network, variables: Variables, inputs: Array) -> Array:
    """Returns one teacher's logits, computed in batches."""
    return trees.in_batches(functools.partial(network.apply, variables), inputs, _BATCH_SIZE)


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
        members = jax.tree.map(jnp.asarray, data.members)
        start = initial["variables"]
        order = jax.random.permutation(key, trees.length(members))
        left_out = len(order) // self.folds if self.folds > 1 else 0

        def trainer_of(fold: Scalar) -> Trainer:
            records = trees.take(members, jnp.roll(order, -fold * left_out)[left_out:])
            if self.with_reference:
                records = trees.concatenate(records, data.known)
            return Trainer(jax.random.fold_in(key, fold), network, self.recipe, records, data.known)

        def empty() -> dict[str, Array]:
            return jax.tree.map(lambda leaf: jnp.stack([leaf] * self.folds), _by_path(start))

        return fold_loop(self.folds, start, trainer_of, empty, lambda _, taught: _by_path(taught))

    def passes(self) -> float:
        on_reference = self.folds / 2 if self.with_reference else 0
        return (max(self.folds - 1, 1) + on_reference) * self.recipe.passes()

    def models_kept(self) -> int:
        return self.folds


def taught_by(key: Array, network: Network, initial: Variables, kept: dict[str, Array]) -> Taught:
    """Returns what a student gets from the result of `TrainEnsemble`."""
    paths = {"/".join(path): path for path in flatten_dict(initial)}

    def of_one(inputs: Array, trained: dict[str, Array]) -> Array:
        variables = initial | unflatten_dict({paths[name]: leaf for name, leaf in trained.items()})
        return logits_of(network, variables, inputs)

    return Taught(lambda inputs: jax.lax.map(functools.partial(of_one, inputs), kept).mean(0), key)


def _by_path(variables: Variables) -> dict[str, Array]:
    """The variables that training changes."""
    return flatten_dict({name: v for name, v in variables.items() if name != FIXED}, sep="/")
