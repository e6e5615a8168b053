"""Keeps computations valid on a mesh with explicit axes, where shardings are part of the types."""

import contextlib
from collections.abc import Callable

import jax
from jax.sharding import PartitionSpec

from entangle.types import Array, PyTree


def on_mesh_of(*arrays: PyTree) -> contextlib.AbstractContextManager[object]:
    """Enters the arrays' explicit mesh, for a caller who has not entered one."""
    if jax.sharding.get_abstract_mesh().empty:
        for leaf in jax.tree.leaves(arrays):
            if isinstance(leaf, jax.Array) and jax.typeof(leaf).sharding.mesh.explicit_axes:
                return jax.sharding.use_abstract_mesh(jax.typeof(leaf).sharding.mesh)
    return contextlib.nullcontext()


def is_explicit() -> bool:
    """Whether the mesh that was entered has explicit axes."""
    return bool(jax.sharding.get_abstract_mesh().explicit_axes)


def replicated(function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
    """Calls a function that knows nothing of shardings. Every device gets its small result."""
    if not is_explicit():
        return function(*arguments)
    axes = jax.sharding.get_abstract_mesh().explicit_axes
    return jax.sharding.auto_axes(function, axes=axes, out_sharding=PartitionSpec())(*arguments)


def like(array: Array, other: object) -> Array:
    """Gives an array the sharding of another, unless the compiler has yet to choose that."""
    is_traced = isinstance(other, jax.core.Tracer)
    sharding = getattr(jax.typeof(other) if is_traced else other, "sharding", None)
    if not isinstance(sharding, jax.sharding.NamedSharding):
        return array
    if not is_traced and not isinstance(array, jax.core.Tracer):
        return jax.device_put(array, sharding)
    if sharding.mesh.explicit_axes:
        return jax.sharding.reshard(array, sharding)
    return array if is_traced else jax.lax.with_sharding_constraint(array, sharding)
