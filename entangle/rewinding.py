"""The step of the method that resets some of a trained model's weights, and then fine-tunes."""

import jax
import jax.numpy as jnp
from flax import struct

from entangle import masks
from entangle.engine.stages import Data, Loop, Model
from entangle.engine.train import Trainer, reestimate_statistics
from entangle.models.network import Network
from entangle.procedures import Training
from entangle.types import Array, PyTree, Scalar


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
        teacher: PyTree = None,
    ) -> Loop:
        records = self._training_set(key, network, data, initial, teacher)
        people = self._people(data)

        def trainer(mask: PyTree) -> Trainer:
            frozen = None if mask is None else masks.frozen_weights(mask, self.train)
            return Trainer(key, network, self.recipe, records, data.known, frozen, people)

        def begin() -> PyTree:
            scores = jax.tree.map(lambda score: jnp.where(self.lowest, -score, score), ranking)
            mask = masks.top_count(scores, self.count)
            init_params = initial["variables"]["params"]
            origin = jax.tree.map(lambda w: jnp.where(self.to_zero, 0, w), init_params)
            params = masks.rewind(base["variables"]["params"], origin, mask)
            return mask, trainer(mask).begin({**base["variables"], "params": params})

        def advance(state: PyTree, first: Scalar, last: Scalar) -> PyTree:
            mask, training = state
            return mask, trainer(mask).advance(training, first, last)

        def end(state: PyTree) -> Model:
            mask, training = state
            tuned = trainer(None).end(training)
            tuned = reestimate_statistics(key, network, tuned, records[0], self.recipe.batch_size)
            return {"variables": tuned, "mask": mask}

        epochs = trainer(None).epochs(lambda state: state[-1])
        return Loop(trainer(None).steps, begin, advance, end, epochs)
