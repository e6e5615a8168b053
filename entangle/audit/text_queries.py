"""Queries a language model, keeping a few numbers a text and never its logits."""

import jax
import jax.numpy as jnp

from entangle.audit.queries import BATCH_SIZE, Query
from entangle.models.network import Network
from entangle.numerics import losses, trees
from entangle.types import Array, Examples, Variables

#: The share of a text's tokens that Min-K% keeps.
LOWEST = 0.2
_MOST_LOGITS = 2**24


class QueryText(Query):
    """φ is the log-odds of a text's likelihood per token, exp(-L)."""

    def read(self, network: Network, variables: Variables, records: Examples) -> dict[str, Array]:
        def read_batch(batch: Examples) -> dict[str, Array]:
            return jax.vmap(read_text)(network.apply(variables, batch[0]), batch[1])

        each = jax.eval_shape(network.apply, variables, records[0][:1]).size
        return trees.in_batches(read_batch, records, min(BATCH_SIZE, max(_MOST_LOGITS // each, 1)))


def read_text(logits: Array, labels: Array) -> dict[str, Array]:
    """One text's numbers, from its `[positions, vocabulary]` logits."""
    counted, log_p = labels >= 0, jax.nn.log_softmax(logits)
    chosen = losses.label_log_probability(logits, labels)
    center = (jnp.exp(log_p) * log_p).sum(-1)
    variance = (jnp.exp(log_p) * (log_p - center[:, None]) ** 2).sum(-1)
    loss = jnp.maximum(-losses.mean_where(chosen, counted), 1e-12)

    def mean_of_lowest(values: Array) -> Array:
        kept = jnp.arange(len(values)) < jnp.maximum(jnp.floor(LOWEST * counted.sum() + 1e-4), 1)
        return losses.mean_where(jnp.sort(jnp.where(counted, values, jnp.inf)), kept)

    return {
        "": (-loss - jnp.log(-jnp.expm1(-loss)))[None],
        "_surprise": loss * counted.sum(),
        "_tokens": counted.sum(),
        "_correct": (logits.argmax(-1) == labels).sum(),
        "_min_k": mean_of_lowest(chosen),
        "_min_k_plus": mean_of_lowest((chosen - center) / jnp.sqrt(jnp.maximum(variance, 1e-12))),
    }
