"""Names every leaf of a checkpoint in one way, whatever held it and however it was saved."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

#: The parts of a leaf's path, such as `("params", "Dense_0", "kernel")`.
Name = tuple[str, ...]
Leaves = dict[Name, Any]


def parse(text: str) -> Name:
    """Splits a path that is written as `a/b`, `a.b` or `['a']['b']`."""
    return tuple(re.findall(r"[^/.\[\]']+", text))


def spell(name: Name) -> str:
    """Writes a path as `a/b`."""
    return "/".join(name)


def name_of(path: jax.tree_util.KeyPath) -> Name:
    """The name of the leaf at a path in a pytree."""
    return _unboxed(_parts(path))


def flatten(tree: Any) -> Leaves:
    """Names the leaves of any pytree, or of a plain object that has `params`."""
    if jax.tree_util.all_leaves([tree]) and hasattr(tree, "params"):
        tree = vars(tree)
    return {_unboxed(name): leaf for name, leaf in _walk(tree, ())}


def below(leaves: Leaves, place: Name) -> Leaves:
    """The leaves of one subtree, named from there."""
    depth = len(place)
    return {name[depth:]: leaf for name, leaf in leaves.items() if name[:depth] == place}


def is_numeric(leaf: Any) -> bool:
    """Whether a leaf holds numbers or flags, and not text, a random key or an object."""
    if not hasattr(leaf, "dtype"):
        return isinstance(leaf, int | float | complex)
    return jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == bool


def _walk(node: Any, name: Name) -> Iterator[tuple[Name, Any]]:
    if isinstance(node, Mapping):  # JAX would sort the keys, and they may be of mixed types.
        for key, child in node.items():
            yield from _walk(child, name + parse(str(key)))
        return
    for path, child in jax.tree.leaves_with_path(node, is_leaf=lambda each: each is not node):
        yield from _walk(child, name + _parts(path)) if path else [(name, child)]


def _parts(path: jax.tree_util.KeyPath) -> Name:
    return parse(jax.tree_util.keystr(path, simple=True, separator="/"))


def _unboxed(name: Name) -> Name:
    """An NNX variable and a partitioned linen one keep their array under `value`."""
    while name[-1:] == ("value",):
        name = name[:-1]
    return name
