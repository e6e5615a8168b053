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

from entangle import masks, scores, trees
from entangle.models.network import Network
from entangle.train import Recipe, train
from entangle.types import Array, Examples, PyTree

#: `{"variables": ...}`, with a `"mask"` if weights were chosen.
Model = dict[str, PyTree]


class Data(NamedTuple):
    """The records of an audit, and which of the pool one model trains on."""

    pool: Examples
    reference: Examples
    test: Examples
    member_rows: Any = None

    @property
    def members(self) -> Examples:
        return trees.take(self.pool, self.member_rows)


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
        return {"variables": network.init(key, data.pool[0][:1])}


class Train(Procedure):
    """Trains from θ₀: the base model, a defense from scratch, or early stopping."""

    recipe: Recipe

    def __call__(self, key: Array, network: Network, data: Data, initial: Model) -> Model:
        start = initial["variables"]
        return {"variables": train(key, network, self.recipe, start, data.members, data.reference)}

    def passes(self) -> float:
        return self.recipe.epochs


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
            "params": base["variables"]["params"],
            "init_params": initial["variables"]["params"],
            "members": data.members,
            "reference": data.reference[0],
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
        self, key: Array, network: Network, data: Data, initial: Model, base: Model, ranking: PyTree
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
        tuned = train(key, network, self.recipe, start, data.members, data.reference, frozen)
        return {"variables": tuned, "mask": mask}

    def passes(self) -> float:
        return self.recipe.epochs
