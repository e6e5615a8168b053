"""Weights that never train, stored once however many models and stages have them.

Each set is a file that is named by its hash. A block lists the names, and its checkpoint keeps only
the weights' places in the model.
"""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from flax import serialization

from entangle import files
from entangle.models.network import FIXED
from entangle.numerics import trees
from entangle.store.base import DamagedError
from entangle.types import PyTree

FOLDER = "frozen"


def set_apart(folder: Path, results: PyTree) -> tuple[PyTree, list[str]]:
    """Stores any frozen weights of stacked models. Returns the rest, and each model's name."""
    if not (stacked := results.get("variables", {}).get(FIXED)):
        return results, []
    names: list[str] = []
    for row in range(trees.length(stacked)):
        content = serialization.msgpack_serialize(trees.named_leaves(trees.take(stacked, row)))
        name = _name(content)
        if name not in names and not _is_whole(folder / name):
            with files.staged(folder / name, private=True) as draft:
                draft.write_bytes(content)
        names.append(name)
    return _with(results, jax.tree.map(lambda _: np.zeros(len(names), bool), stacked)), names


def put_back(folder: Path, results: PyTree, names: Sequence[str]) -> PyTree:
    """Undoes `set_apart`."""
    if not names:
        return results
    read = {name: _read(folder / name) for name in set(names)}
    places = results["variables"][FIXED]
    stacked = [np.stack([read[n][path] for n in names]) for path in trees.named_leaves(places)]
    return _with(results, jax.tree.unflatten(jax.tree.structure(places), stacked))


def _with(results: PyTree, frozen: PyTree) -> PyTree:
    return {**results, "variables": {**results["variables"], FIXED: frozen}}


def _is_whole(path: Path) -> bool:
    return path.exists() and _name(path.read_bytes()) == path.name


def _read(path: Path) -> PyTree:
    if not _is_whole(path):
        raise DamagedError(path)
    return serialization.msgpack_restore(path.read_bytes())


def _name(content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()[:32]}.msgpack"
