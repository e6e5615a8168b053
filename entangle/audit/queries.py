"""Queries a finished model, keeping a few numbers a record."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax import struct

from entangle import trees
from entangle.attacks.signals import log_odds
from entangle.models.network import Network
from entangle.procedures import Data, Model, Procedure
from entangle.types import Array, Examples, PyTree

SETS = ("pool", "reference", "test")


def in_batches(function: Callable[[PyTree], PyTree], records: PyTree, batch_size: int) -> PyTree:
    """Applies a function of a batch to any number of records, compiling it once."""
    total = trees.length(records)
    batches = -(-total // batch_size)
    size = -(-total // batches)
    rows = jnp.minimum(jnp.arange(batches * size), total - 1).reshape(batches, size)
    results = jax.lax.map(lambda batch: function(trees.take(records, batch)), rows)
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:total], results)


class Query(Procedure):
    """Reads `SET` (φ, `[records, queries]`) and `SET_correct` for each set of records."""

    batch_size: int = struct.field(pytree_node=False, default=256)

    def __call__(self, key: Array, network: Network, data: Data, model: Model) -> dict[str, Array]:
        def read(batch: Examples) -> tuple[Array, Array]:
            inputs, labels = batch
            logits = network.apply(model["variables"], inputs)
            return log_odds(jnp, logits, labels)[:, None], logits.argmax(-1) == labels

        signals = {}
        for name in SETS:
            signals[name], signals[f"{name}_correct"] = in_batches(
                read, getattr(data, name), self.batch_size
            )
        return signals

    def passes(self) -> float:
        return 1.0
