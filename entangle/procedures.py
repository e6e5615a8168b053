"""The steps of the method for one model: initialize, train, score, and rewind."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from entangle import ensembles, masks, scorers
from entangle.components import settings_of
from entangle.engine.procedure import Data, Loop, LoopProcedure, Model, Procedure, in_rounds
from entangle.engine.stages import describe
from entangle.engine.train import Recipe, Trainer, reestimate_statistics
from entangle.models.network import Network, merged, sample_inputs
from entangle.numerics import trees
from entangle.types import Array, Examples, PyTree, Scalar, Variables

#: Apart from the streams of the epochs, which count from 0.
_INPUTS_STREAM = 2**31 - 1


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

    def _people(self, data: Data) -> Array | None:
        return None if self.recipe.on_reference else data.member_people

    def _training_set(
        self, key: Array, network: Network, data: Data, initial: Model, teacher: Any
    ) -> Examples:
        defense, own = self.recipe.defense, data.known if self.recipe.on_reference else data.members
        if teacher and "logits" not in teacher:  # An ensemble is kept as weights.
            inputs_key = jax.random.fold_in(key, _INPUTS_STREAM)
            taught = ensembles.taught_by(inputs_key, network, initial["variables"], teacher)
        else:
            taught = teacher and teacher["logits"]
        return defense.training_set(own, data.known, taught)


class Train(Training):
    """Trains from θ₀: the base model, a defense from scratch, or early stopping."""

    def loop(
        self, key: Array, network: Network, data: Data, initial: Model, teacher: Any = None
    ) -> Loop:
        records = self._training_set(key, network, data, initial, teacher)
        trainer = Trainer(key, network, self.recipe, records, data.known, None, self._people(data))
        return Loop(
            trainer.steps,
            lambda: trainer.begin(initial["variables"]),
            trainer.advance,
            lambda state: {"variables": trainer.end(state)},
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
        order, size = jax.random.permutation(key, records), -(-records // self.folds)
        margin = 0
        if (people := data.member_people) is not None:
            # Each person's rows are adjacent, so leaving out a margin around a fold leaves out
            # all who reach into it, and every teacher still has as many rows.
            listed, margin = jax.random.permutation(key, people).ravel(), people.shape[1] - 1
            order = listed[jnp.flatnonzero(listed >= 0, size=records)]

        def of_fold(fold: Scalar) -> tuple[Trainer, Array]:
            left_out, rows = jnp.split(jnp.roll(order, -fold * size), [size])
            others = trees.take(members, rows[margin : len(rows) - margin])
            trainer = Trainer(
                jax.random.fold_in(key, fold), network, self.recipe, others, data.known
            )
            return trainer, members[0][left_out]

        any_trainer, inputs = of_fold(0)
        length = any_trainer.steps + 1  # A fold's last step labels the records that it left out.

        def begin() -> PyTree:
            like = jax.eval_shape(lambda: _logits(network, initial["variables"], inputs))
            logits = jnp.zeros((self.folds, *like.shape), like.dtype)
            return any_trainer.begin(initial["variables"]), logits

        def teach(fold: Array, start: Array, stop: Array, state: PyTree) -> PyTree:
            (trainer, inputs), (teacher, logits) = of_fold(fold), state
            teacher = trainer.advance(teacher, start, jnp.minimum(stop, trainer.steps))

            def label() -> PyTree:
                found = _logits(network, teacher.variables, inputs)
                return trainer.begin(initial["variables"]), logits.at[fold].set(found)

            return jax.lax.cond(stop == length, label, lambda: (teacher, logits))

        return Loop(
            self.folds * length,
            begin,
            lambda state, first, last: in_rounds(teach, length, first, last, state),
            # The last fold wraps around, and the records that it repeats are dropped.
            lambda state: {"logits": jnp.concatenate(state[1])[jnp.argsort(order)]},
        )

    def passes(self) -> float:
        return (self.folds - 1) * self.recipe.passes()


class LabelReference(Procedure):
    """Gives each known non-member the base model's logits."""

    def __call__(self, key: Array, network: Network, data: Data, base: Model) -> PyTree:
        return {"logits": _logits(network, base["variables"], data.known[0])}


def _logits(network: Network, variables: Variables, inputs: Array) -> Array:
    return trees.in_batches(lambda batch: network.apply(variables, batch), inputs, 256)


class Score(Procedure):
    """Scores a trained model's weights.

    Attributes:
        name: What the results call the score.
    """

    name: str = struct.field(pytree_node=False)
    score: scorers.Score

    @property
    def fingerprint(self) -> dict[str, Any]:
        """Stands for it in a stage's key. Ours are known by name, a user's by what it computes."""
        if self.score.program_hash:
            return {"type": "Score", "score": describe(self.score)}
        return {"type": "Score", "name": self.name, **settings_of(self.score)}

    def __call__(
        self, key: Array, network: Network, data: Data, initial: Model, base: Model
    ) -> PyTree:
        records = scorers.ScoringData(data.members, data.known)
        return self.on(key, network, records, initial["variables"], base["variables"])

    def on(
        self,
        key: Array,
        network: Network,
        records: scorers.ScoringData,
        initial: Variables,
        trained: Variables,
    ) -> PyTree:
        """Returns the scores as float32, whatever type the score gave them."""
        functions = network.apply_fn(trained), network.apply_fn(initial)
        given = scorers.ScoreInputs(trained["params"], initial["params"], key, records, *functions)
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.float32), self.score(given))

    def passes(self) -> float:
        return self.score.cost

    def users_code(self) -> str | None:
        return f"the score {self.name}" if self.score.program_hash else None


class Rewind(Training):
    """Resets the weights at one end of a ranking, then fine-tunes.

    Attributes:
        count: How many weights to reset.
        train: Whether the `"rest"` are fine-tuned, or the `"critical"` ones that were reset.
        to_zero: Reset to zero instead of θ₀, as removal and pruning do.
        lowest: Reset the lowest scores instead of the highest, as pruning does.
    """

    count: int
    train: str = struct.field(pytree_node=False, default="rest")
    to_zero: bool = False
    lowest: bool = False

    @property
    def has_mask(self) -> bool:
        return self.count > 0

    def loop(
        self,
        key: Array,
        network: Network,
        data: Data,
        initial: Model,
        base: Model,
        ranking: PyTree,
        teacher: Any = None,
    ) -> Loop:
        records = self._training_set(key, network, data, initial, teacher)
        people = self._people(data)

        def trainer(mask: PyTree) -> Trainer:
            frozen = None if mask is None else masks.frozen_weights(mask, self.train)
            return Trainer(key, network, self.recipe, records, data.known, frozen, people)

        def begin() -> PyTree:
            scores = jax.tree.map(lambda score: jnp.where(self.lowest, -score, score), ranking)
            mask = masks.top_count(scores, self.count)
            origin = jax.tree.map(
                lambda w: jnp.where(self.to_zero, 0, w), initial["variables"]["params"]
            )
            params = masks.rewind(base["variables"]["params"], origin, mask)
            return mask, trainer(mask).begin({**base["variables"], "params": params})

        def advance(state: PyTree, first: Scalar, last: Scalar) -> PyTree:
            mask, training = state
            return mask, trainer(mask).advance(training, first, last)

        def end(state: PyTree) -> Model:
            mask, training = state
            tuned, batch_size = trainer(None).end(training), self.recipe.batch_size
            tuned = reestimate_statistics(key, network, tuned, records[0], batch_size)
            return {"variables": tuned, "mask": mask}

        return Loop(trainer(None).steps, begin, advance, end)
