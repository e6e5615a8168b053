"""The steps of the method for one model: initialize, train, score, and rewind."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from entangle import _deprecated, masks, scorers
from entangle.components.base import settings_of
from entangle.engine.procedure import Data, Model, Procedure
from entangle.engine.stages import describe
from entangle.engine.train import Recipe, reestimate_statistics, train
from entangle.models.network import Network
from entangle.numerics import trees
from entangle.types import Array, Examples, PyTree, Variables


class Initialize(Procedure):
    """Draws θ₀."""

    def __call__(self, key: Array, network: Network, data: Data) -> Model:
        return {"variables": data.pretrained or network.init(key, data.pool[0][:1])}


class Training(Procedure):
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

    def _training_set(self, data: Data, teacher: dict[str, Array] | None) -> Examples:
        own = data.known if self.recipe.on_reference else data.members
        return self.recipe.defense.training_set(own, data.known, teacher and teacher["logits"])


class Train(Training):
    """Trains from θ₀: the base model, a defense from scratch, or early stopping."""

    def __call__(
        self, key: Array, network: Network, data: Data, initial: Model, teacher: Any = None
    ) -> Model:
        records, start = self._training_set(data, teacher), initial["variables"]
        people = self._people(data)
        return {
            "variables": train(key, network, self.recipe, start, records, data.known, None, people)
        }


class LabelByFolds(Procedure):
    """Gives each member the logits of a teacher that trained on the other folds.

    Where records belong to people, that teacher saw none of the person's rows.
    """

    recipe: Recipe
    folds: int = struct.field(pytree_node=False)

    def __call__(self, key: Array, network: Network, data: Data, initial: Model) -> PyTree:
        members = jax.tree.map(jnp.asarray, data.members)
        records = trees.length(members)
        order, size = jax.random.permutation(key, records), -(-records // self.folds)
        margin = 0
        if (people := data.member_people) is not None:
            # Each person's rows are adjacent, so leaving out a margin around a fold leaves out
            # all who reach into it, and every teacher still has as many rows.
            listed, margin = jax.random.permutation(key, people).ravel(), people.shape[1] - 1
            order = listed[jnp.flatnonzero(listed >= 0, size=records)]

        def teach(fold: Array) -> tuple[Array, Array]:
            left_out, rows = jnp.split(jnp.roll(order, -fold * size), [size])
            rows = rows[margin : len(rows) - margin]
            fold_key, others = jax.random.fold_in(key, fold), trees.take(members, rows)
            teacher = train(
                fold_key, network, self.recipe, initial["variables"], others, data.known
            )
            return left_out, _logits(network, teacher, members[0][left_out])

        rows, logits = jax.lax.map(teach, jnp.arange(self.folds))
        # The last fold wraps around, and the records that it repeats are dropped.
        return {"logits": jnp.concatenate(logits)[jnp.argsort(rows.ravel()[:records])]}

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

    def __call__(
        self,
        key: Array,
        network: Network,
        data: Data,
        initial: Model,
        base: Model,
        ranking: PyTree,
        teacher: Any = None,
    ) -> Model:
        ranking = jax.tree.map(lambda score: jnp.where(self.lowest, -score, score), ranking)
        mask = masks.top_count(ranking, self.count)
        origin = jax.tree.map(
            lambda w: jnp.where(self.to_zero, 0, w), initial["variables"]["params"]
        )
        start = {
            **base["variables"],
            "params": masks.rewind(base["variables"]["params"], origin, mask),
        }
        frozen = masks.frozen_weights(mask, self.train)
        records = self._training_set(data, teacher)
        tuned = train(
            key, network, self.recipe, start, records, data.known, frozen, self._people(data)
        )
        tuned = reestimate_statistics(key, network, tuned, records[0], self.recipe.batch_size)
        return {"variables": tuned, "mask": mask}


def __getattr__(name: str) -> Any:
    return (
        _deprecated.score_functions() if name == "SCORERS" else _deprecated.forward(__name__, name)
    )
