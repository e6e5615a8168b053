"""The steps of the method for one model: initialize, train, teach and score."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct
from flax.traverse_util import flatten_dict, unflatten_dict

from entangle import scorers
from entangle.components import settings_of
from entangle.defenses.base import Taught
from entangle.engine.stages import (
    Data,
    Loop,
    LoopProcedure,
    Model,
    Procedure,
    Rows,
    describe,
    in_rounds,
)
from entangle.engine.train import Recipe, Trainer
from entangle.models.network import FIXED, Network, merged, sample_inputs
from entangle.numerics import trees
from entangle.types import Array, Examples, Json, PyTree, Scalar, Variables

#: Apart from the streams of the epochs, which count from 0.
_INPUTS_STREAM = 2**31 - 1
_BATCH_SIZE = 256


class Initialize(Procedure):
    """Draws θ₀, or those parts of it that are not pretrained."""

    def __call__(self, key: Array, network: Network, data: Data) -> Model:
        # A module can initialize from its input, and θ₀ must not hold a record.
        records = data.pool[0]
        drawn = network.init(key, sample_inputs(records.shape[1:], str(records.dtype)))
        return {"variables": merged(drawn, data.pretrained) if data.pretrained else drawn}


class Training(LoopProcedure):
    """A procedure that ends in a trained model."""

    recipe: Recipe

    @property
    def has_mask(self) -> bool:
        """Whether it resets any weights."""
        return False

    def passes(self) -> float:
        return self.recipe.passes()

    def users_code(self) -> str | None:
        defense = self.recipe.defense
        return f"the defense {type(defense).__name__}" if defense.program_hash else None

    def _people(self, data: Data) -> Rows | None:
        return None if self.recipe.on_reference else data.member_people

    def _training_set(
        self, key: Array, network: Network, data: Data, initial: Model, teacher: PyTree
    ) -> Examples:
        records = data.known if self.recipe.on_reference else data.members
        if teacher and "logits" not in teacher:  # An ensemble is kept as weights.
            inputs_key = jax.random.fold_in(key, _INPUTS_STREAM)
            taught = taught_by(inputs_key, network, initial["variables"], teacher)
        else:
            taught = teacher and teacher["logits"]
        return self.recipe.defense.training_set(records, data.known, taught)


class Train(Training):
    """Trains from θ₀: the base model, a defense from scratch, or early stopping."""

    def loop(
        self, key: Array, network: Network, data: Data, initial: Model, teacher: PyTree = None
    ) -> Loop:
        records = self._training_set(key, network, data, initial, teacher)
        people = self._people(data)
        trainer = Trainer(
            key, network, self.recipe, records, data.known, None, people, data.forgotten
        )
        return Loop(
            trainer.steps,
            lambda: trainer.begin(initial["variables"]),
            trainer.advance,
            lambda state: {"variables": trainer.end(state)},
            trainer.epochs(),
        )


class LabelByFolds(LoopProcedure):
    """Gives each member the logits of a teacher that trained on the other folds.

    Where records belong to people, that teacher saw none of the person's rows.
    """

    recipe: Recipe
    folds: int = struct.field(pytree_node=False)

    def loop(self, key: Array, network: Network, data: Data, initial: Model) -> Loop:
        members = jax.tree.map(jnp.asarray, data.members)
        records = trees.length(members)
        order = jax.random.permutation(key, records)
        size = -(-records // self.folds)
        margin = 0
        people = data.member_people
        if people is not None:
            # Each person's rows are adjacent, so leaving out a margin around a fold leaves out
            # all who reach into it, and every teacher still has as many rows.
            listed = jax.random.permutation(key, people).ravel()
            order = listed[jnp.flatnonzero(listed >= 0, size=records)]
            margin = people.shape[1] - 1

        def trainer_of(fold: Scalar) -> Trainer:
            rows = jnp.roll(order, -fold * size)[size:]
            others = trees.take(members, rows[margin : len(rows) - margin])
            return Trainer(jax.random.fold_in(key, fold), network, self.recipe, others, data.known)

        def label(fold: Scalar, teacher: Variables) -> Array:
            left_out = jnp.roll(order, -fold * size)[:size]
            return logits_of(network, teacher, members[0][left_out])

        def empty() -> Array:
            like = jax.eval_shape(label, 0, initial["variables"])
            return jnp.zeros((self.folds, *like.shape), like.dtype)

        loop = _fold_loop(self.folds, initial["variables"], trainer_of, empty, label)
        # The last fold wraps around, and the records that it repeats are dropped.
        return loop._replace(
            end=lambda state: {"logits": jnp.concatenate(loop.end(state))[jnp.argsort(order)]}
        )

    def passes(self) -> float:
        return (self.folds - 1) * self.recipe.passes()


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

        return _fold_loop(self.folds, start, trainer_of, empty, lambda _, taught: _by_path(taught))

    def passes(self) -> float:
        on_reference = self.folds / 2 if self.with_reference else 0
        return (max(self.folds - 1, 1) + on_reference) * self.recipe.passes()

    def models_kept(self) -> int:
        return self.folds


class LabelReference(Procedure):
    """Gives each known non-member the base model's logits."""

    def __call__(self, key: Array, network: Network, data: Data, base: Model) -> PyTree:
        return {"logits": logits_of(network, base["variables"], data.known[0])}


class Score(Procedure):
    """Scores a trained model's weights.

    Attributes:
        name: What the results call the score.
    """

    name: str = struct.field(pytree_node=False)
    score: scorers.Score

    @property
    def fingerprint(self) -> Json:
        """Stands for it in a stage's key. Ours are known by name, a user's by what it computes."""
        if self.score.program_hash:
            return {"type": "Score", "score": describe(self.score)}
        return {"type": "Score", "name": self.name, **settings_of(self.score)}

    def __call__(
        self, key: Array, network: Network, data: Data, initial: Model, base: Model
    ) -> PyTree:
        records = scorers.ScoringData(data.members, data.known, data.forgotten)
        return self.on(key, network, records, initial["variables"], base["variables"])

    def on(
        self,
        key: Array,
        network: Network,
        records: scorers.ScoringData,
        initial: Variables,
        trained: Variables,
    ) -> PyTree:
        """Returns the scores as float32, whatever their type, and False for any left out."""
        functions = network.apply_fn(trained), network.apply_fn(initial)
        given = scorers.ScoreInputs(trained["params"], initial["params"], key, records, *functions)
        values = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.float32), self.score(given))
        return self.score.leaving_out(values)

    def passes(self) -> float:
        return self.score.cost

    def users_code(self) -> str | None:
        return f"the score {self.name}" if self.score.program_hash else None


def _fold_loop(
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
