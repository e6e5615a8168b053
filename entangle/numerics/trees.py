"""Small helpers over pytrees of arrays."""

import math
import re
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from entangle.errors import UsageError
from entangle.types import PyTree


def size(tree: PyTree) -> int:
    """The number of elements in all leaves."""
    return sum(math.prod(np.shape(leaf)) for leaf in jax.tree.leaves(tree))


def is_integer(leaf: ArrayLike | jax.ShapeDtypeStruct) -> bool:
    """Whether a leaf holds whole numbers or flags, and so has no gradient."""
    return not jnp.issubdtype(jnp.result_type(leaf), jnp.inexact)


def zero_integers(tree: PyTree) -> PyTree:
    """Puts float zeros in place of integer leaves, and of the gradients that JAX gives them."""
    return jax.tree.map(lambda leaf: jnp.zeros(np.shape(leaf)) if is_integer(leaf) else leaf, tree)


def length(tree: PyTree) -> int:
    """The number of records in a pytree, which is the length of its leaves' first axis."""
    return len(jax.tree.leaves(tree)[0])


def take(tree: PyTree, index: ArrayLike | slice | Sequence[int]) -> PyTree:
    """Indexes every leaf along its first axis."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def concatenate(*sets: PyTree) -> PyTree:
    """Joins sets of records along the first axis."""
    return jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *sets)


def named_leaves(tree: PyTree) -> dict[str, PyTree]:
    """The leaves in order, under paths such as `Dense_0/kernel`."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="/"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def is_bias(path: jax.tree_util.KeyPath) -> bool:
    """Whether a weight's name is `bias` or `b`, or ends in `_bias` or `.bias`."""
    name = jax.tree_util.keystr(path, simple=True, separator="/")
    # NNX and linen's partitioning keep an array one level down, as its `value`.
    return bool(re.search(r"((^|[/._])bias|(^|/)b)(/\.?(raw_)?value)?$", name))


def without_biases(scores: PyTree) -> PyTree:
    """Puts False in place of the biases' scores, which marks them as never to be picked."""
    return jax.tree.map_with_path(
        lambda path, score: jnp.zeros_like(score, bool) if is_bias(path) else score, scores
    )


def check_alike(params: PyTree, other: PyTree, name: str, *, flags: bool = False) -> None:
    """Raises a `UsageError` unless `other` has the structure and shapes of `params`.

    The message calls `other` by `name`. With `flags`, one scalar may stand for a whole array, as
    it may in a mask.
    """
    leaves = named_leaves(params)
    other_leaves = named_leaves(other)
    remedy = f"Build {name} from the same model, and pass the same part of its variables."
    if len({jax.tree.structure(params), jax.tree.structure(other)}) > 1:
        stray = sorted(leaves.keys() ^ other_leaves.keys())
        cause = f"only one of them has {stray[0]!r}" if stray else "their containers differ"
        raise UsageError(f"{name} does not match params: {cause}. {remedy}")
    for path, leaf in leaves.items():
        shape = np.shape(other_leaves[path])
        if shape != np.shape(leaf) and not (flags and shape == ()):
            raise UsageError(
                f"{name} does not match params: {path!r} has shape {shape}, "
                f"not {np.shape(leaf)}. {remedy}"
            )


def in_batches(function: Callable[[PyTree], PyTree], records: PyTree, batch_size: int) -> PyTree:
    """Applies a function to the records batch by batch, and joins the results.

    All batches have the same size, at most `batch_size`, so the function compiles once.
    """
    total = length(records)
    batches = -(-total // batch_size)
    per_batch = -(-total // batches)
    rows = jnp.minimum(jnp.arange(batches * per_batch), total - 1).reshape(batches, per_batch)
    records = jax.tree.map(jnp.asarray, records)
    results = jax.lax.map(lambda batch: function(take(records, batch)), rows)
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:total], results)
