"""Which client each record of the pool would belong to, and what a client trains on in a round."""

import jax
import jax.numpy as jnp

from entangle.engine.procedure import Data
from entangle.numerics import trees
from entangle.types import Array

#: By label, each client gets this many stretches of the sorted records (McMahan et al. 2017).
SHARDS = 2


def homes(data: Data, clients: int) -> Array:
    """Returns `[clients, most rows]`: each client's rows of the pool, padded with -1.

    They are the same for every model, and so say nothing about who is a member. People are dealt
    out whole. Without people, each client gets few of the classes.
    """
    key, records = jax.random.key(0), trees.length(data.pool)
    if data.people is not None:
        people = jax.random.permutation(key, jnp.asarray(data.people))
        # Dealt in order of size, no client gets more than one person's rows above its share.
        by_size = _padded(people[jnp.argsort((people < 0).sum(1))], clients)
        rows = by_size.reshape(-1, clients, people.shape[1]).swapaxes(0, 1).reshape(clients, -1)
        return -jnp.sort(-rows, axis=1)[:, : records // clients + people.shape[1]]
    tie_key, deal_key = jax.random.split(key)
    order = jnp.lexsort([jax.random.permutation(tie_key, records), jnp.asarray(data.pool[1])])
    # Filled column by column, the shards differ in size by one at most.
    is_real = _padded(jnp.arange(records), SHARDS * clients).reshape(-1, SHARDS * clients).T >= 0
    shards = jnp.where(is_real, order[is_real.ravel().cumsum().reshape(is_real.shape) - 1], -1)
    return jax.random.permutation(deal_key, shards).reshape(clients, -1)


def local_rows(key: Array, home: Array, is_member: Array, count: int) -> Array:
    """Draws `count` of one client's members, and repeats some only if it has fewer.

    All clients must take as many steps to train side by side. One with no member gets only -1.
    """
    has = (home >= 0) & is_member[home]
    shuffled = jnp.where(has, home, -1)[jnp.argsort(jax.random.uniform(key, home.shape) - has)]
    return shuffled[jnp.arange(count) % jnp.maximum(has.sum(), 1)]


def _padded(rows: Array, multiple: int) -> Array:
    widths = [(0, -len(rows) % multiple)] + [(0, 0)] * (rows.ndim - 1)
    return jnp.pad(rows, widths, constant_values=-1)
