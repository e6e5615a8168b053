"""Queries a language model, keeping a few numbers a text and never its logits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from entangle.audit.queries import BATCH_SIZE, Query
from entangle.models.network import Network
from entangle.numerics import losses, trees
from entangle.types import Array, Examples, Variables

#: The share of a text's tokens that Min-K% keeps.
LOWEST = 0.2
_MOST_LOGITS = 2**24
#: On CPU, reading so many logits at a time is four times as fast as reading a whole batch's.
_LOGITS_IN_CACHE = 2**18


class QueryText(Query):
    """φ is the log-odds of a text's likelihood per token, exp(-L).

    Attributes:
        by_token: Whether it also keeps each token's log-probability, and whether that was highest.
    """

    by_token: bool | None = struct.field(pytree_node=False, default=None)

    def read(self, network: Network, variables: Variables, records: Examples) -> dict[str, Array]:
        def read_batch(batch: Examples) -> dict[str, Array]:
            found = _read_tokens(network.apply(variables, batch[0]), batch[1])
            kept = {"_log_p": found.log_p, "_is_right": found.is_right} if self.by_token else {}
            return jax.vmap(_summarize)(found, batch[1]) | kept

        each = jax.eval_shape(network.apply, variables, records[0][:1]).size
        return trees.in_batches(read_batch, records, min(BATCH_SIZE, max(_MOST_LOGITS // each, 1)))


class _Tokens(NamedTuple):
    """What a model says of the true token at each position.

    Attributes:
        standardized: `log_p`, in standard deviations from what the model itself would expect.
        is_right: Whether it is the model's first choice.
    """

    log_p: Array
    standardized: Array
    is_right: Array


def _read_tokens(logits: Array, labels: Array) -> _Tokens:
    def read(position: tuple[Array, Array]) -> _Tokens:
        logits, label = position
        log_p, chosen = jax.nn.log_softmax(logits), losses.label_log_probability(logits, label)
        center = (jnp.exp(log_p) * log_p).sum()
        spread = jnp.sqrt(jnp.maximum((jnp.exp(log_p) * (log_p - center) ** 2).sum(), 1e-12))
        return _Tokens(chosen, (chosen - center) / spread, logits.argmax() == label)

    size, flat = logits.shape[-1], jnp.ravel(labels)
    together = max(_LOGITS_IN_CACHE // size, 1) if jax.default_backend() == "cpu" else len(flat)
    found = jax.lax.map(read, (jnp.asarray(logits).reshape(-1, size), flat), batch_size=together)
    return jax.tree.map(lambda values: values.reshape(labels.shape), found)


def _summarize(found: _Tokens, labels: Array) -> dict[str, Array]:
    counted = labels >= 0
    loss = jnp.maximum(-losses.mean_where(found.log_p, counted), 1e-12)

    def mean_of_lowest(values: Array) -> Array:
        kept = jnp.arange(len(values)) < jnp.maximum(jnp.floor(LOWEST * counted.sum() + 1e-4), 1)
        return losses.mean_where(jnp.sort(jnp.where(counted, values, jnp.inf)), kept)

    return {
        "": (-loss - jnp.log(-jnp.expm1(-loss)))[None],
        "_surprise": loss * counted.sum(),
        "_tokens": counted.sum(),
        "_correct": found.is_right.sum(),
        "_min_k": mean_of_lowest(found.log_p),
        "_min_k_plus": mean_of_lowest(found.standardized),
    }
