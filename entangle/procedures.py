"""What can be done to one model.

A procedure is a pytree of settings and a pure function, `procedure(key, network, data, **earlier)`,
where `earlier` holds the results of the procedures that it builds on. The audit maps it over
models without knowing what it does.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from entangle import masks, scores
from entangle.engine.train import Recipe, reestimate_statistics, train
from entangle.models.network import Network
from entangle.numerics import trees
from entangle.types import Array, Examples, PyTree, Variables

#: `{"variables": ...}`, with a `"mask"` if weights were chosen.
Model = dict[str, PyTree]


class Data(NamedTuple):
    """The records of an audit, and which of them one model may use.

    Attributes:
        pretrained: The variables that every model starts from, if they are not drawn afresh.
    """

    pool: Examples
    reference: Examples
    test: Examples
    pretrained: Variables | None = None
    member_rows: Any = None
    reference_rows: Any = None

    @property
    def members(self) -> Examples:
        return _chosen(self.pool, self.member_rows)

    @property
    def known(self) -> Examples:
        """The known non-members."""
        return _chosen(self.reference, self.reference_rows)


def _chosen(records: Examples, rows: Any) -> Examples:
    return records if rows is None else trees.take(records, rows)


class Procedure(struct.PyTreeNode):
    """The base of all procedures."""

    def __call__(self, *args: Any, **earlier: Any) -> PyTree:
        raise NotImplementedError

    def passes(self) -> float:
        """Its cost in epochs of plain training, roughly; for progress and for comparing arms."""
        return 0.0


class HostProcedure(Procedure):
    """One that runs in NumPy, and takes only the earlier results."""


class Initialize(Procedure):
    """Draws θ₀."""

    def __call__(self, key: Array, network: Network, data: Data) -> Model:
        return {"variables": data.pretrained or network.init(key, data.pool[0][:1])}


class Train(Procedure):
    """Trains from θ₀: the base model, a defense from scratch, or early stopping."""

    recipe: Recipe

    def __call__(
        self, key: Array, network: Network, data: Data, initial: Model, teacher: Any = None
    ) -> Model:
        records = _training_set(self.recipe, data, teacher)
        start = initial["variables"]
        return {"variables": train(key, network, self.recipe, start, records, data.known)}

    def passes(self) -> float:
        return self.recipe.passes()


def _training_set(recipe: Recipe, data: Data, teacher: dict[str, Array] | None) -> Examples:
    own = data.known if recipe.on_reference else data.members
    return recipe.defense.training_set(own, data.known, teacher and teacher["logits"])


class LabelByFolds(Procedure):
    """Gives each member the logits of a teacher that trained on the other folds."""

    recipe: Recipe
    folds: int = struct.field(pytree_node=False)

    def __call__(self, key: Array, network: Network, data: Data, initial: Model) -> PyTree:
        members = jax.tree.map(jnp.asarray, data.members)
        records = trees.length(members)
        order, size = jax.random.permutation(key, records), -(-records // self.folds)

        def teach(fold: Array) -> tuple[Array, Array]:
            left_out, rows = jnp.split(jnp.roll(order, -fold * size), [size])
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
    """Scores a trained model's weights. Settings left at None take the scorer's defaults."""

    name: str = struct.field(pytree_node=False)
    steps: int | None = None
    unlearning: float | None = None
    learning_rate: float | None = None
    batch_size: int | None = struct.field(pytree_node=False, default=None)
    reduce: str | None = struct.field(pytree_node=False, default=None)
    chunk_size: int | None = struct.field(pytree_node=False, default=None)

    def __call__(
        self, key: Array, network: Network, data: Data, initial: Model, base: Model
    ) -> PyTree:
        available = {
            **{name: value for name, value in vars(self).items() if value is not None},
            "key": key,
            "apply_fn": network.apply_fn(base["variables"]),
            "init_apply_fn": network.apply_fn(initial["variables"]),
            "params": base["variables"]["params"],
            "init_params": initial["variables"]["params"],
            "members": data.members,
            "reference": data.known[0],
            "inputs": data.pool[0][:1],
        }
        wanted = arguments_of(self.name) & available.keys()
        return SCORERS[self.name](**{name: available[name] for name in wanted})

    def passes(self) -> float:
        return {"privacy": 5.0, "learnability": 1.0}.get(self.name, 0.0)


SCORERS: dict[str, Callable[..., PyTree]] = {
    "privacy": scores.privacy_scores,
    "learnability": scores.learnability_scores,
    "movement": scores.movement_scores,
    "magnitude": scores.magnitude_scores,
    "synflow": scores.synflow_scores,
    "random": scores.random_scores,
}


def arguments_of(scorer: str) -> set[str]:
    """The names of a scorer's arguments."""
    return set(inspect.signature(SCORERS[scorer]).parameters)


class Rewind(Procedure):
    """Resets the weights at one end of a ranking, then fine-tunes.

    Attributes:
        count: How many weights to reset.
        train: Whether the `"rest"` are fine-tuned, or the `"critical"` ones that were reset.
        to_zero: Reset to zero instead of θ₀, as removal and pruning do.
        lowest: Reset the lowest scores instead of the highest, as pruning does.
    """

    recipe: Recipe
    count: int
    train: str = struct.field(pytree_node=False, default="rest")
    to_zero: bool = False
    lowest: bool = False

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
        records = _training_set(self.recipe, data, teacher)
        tuned = train(key, network, self.recipe, start, records, data.known, frozen)
        tuned = reestimate_statistics(key, network, tuned, records[0], self.recipe.batch_size)
        return {"variables": tuned, "mask": mask}

    def passes(self) -> float:
        return self.recipe.passes()
