"""Takes a user's weights, in memory or on disk, and checks them against the network."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import serialization
from flax.traverse_util import unflatten_dict

from entangle.data.arrays import read_npz
from entangle.errors import UsageError
from entangle.models import pretrained
from entangle.numerics import trees
from entangle.store import checkpoints
from entangle.study.architecture import Architecture
from entangle.types import Variables

MISSING_INITIAL = (
    "Rewinding needs the weights that training started from. Pass them as --initial=PATH; or "
    "--initial=seed:N, if they were module.init(jax.random.key(N), ...); or --initial=fresh, to "
    "rewind to a new random draw, which is not the paper's method."
)


def load(given: Any, model: Architecture, name: str, state: Variables | None = None) -> Variables:
    """Variables from a pytree or a path. `state` fills in collections that they lack."""
    tree = _read(Path(given).expanduser(), model) if isinstance(given, str | os.PathLike) else given
    if hasattr(tree, "params"):  # A TrainState.
        tree = vars(tree)
    if not isinstance(tree, Mapping):
        raise UsageError(f"{name} holds no dictionary of weights. Give the module's variables.")
    if "params" not in tree:
        tree = {"params": tree}
    elif "params" in tree["params"]:
        tree = tree["params"]
    found = model.network.from_module({key: tree[key] for key in model.shapes if key in tree})
    variables = jax.tree.map(np.asarray, {**(state or {}), **found})
    try:
        trees.check_alike(model.shapes, variables, name)
    except UsageError as error:
        cause = str(error).partition(". ")[0].replace("match params", "match the model")
        raise UsageError(f"{cause}. Set model.module or model.name to its model.") from None
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(variables)):
        raise UsageError(f"{name} holds NaN or infinite weights. Use an earlier checkpoint.")
    return jax.tree.map(lambda leaf, shape: leaf.astype(shape.dtype), variables, model.shapes)


def initial(given: Any, model: Architecture, inputs: np.ndarray, fresh: Variables) -> Variables:
    """θ₀ from a pytree, a path, `seed:N` or `fresh`."""
    if isinstance(given, str) and given == "fresh":
        return fresh
    if isinstance(given, str) and given.startswith("seed:"):
        if not given[5:].isdecimal():
            raise UsageError(f"The initial weights are {given!r}. Write a seed as seed:0.")
        return model.network.init(jax.random.key(int(given[5:])), inputs[:1])
    return load(given, model, "The initial checkpoint", fresh)


def doubts(start: Variables, trained: Variables) -> list[str]:
    """What speaks against `start` being where training began. Raises if it cannot be."""
    arrays = zip(*(jax.tree.leaves(v["params"]) for v in (start, trained)), strict=True)
    pairs = [(then.ravel(), now.ravel()) for then, now in jax.device_get(list(arrays))]
    if all(np.array_equal(*pair) for pair in pairs):
        raise UsageError(
            f"The initial weights equal the checkpoint, so nothing would move. {MISSING_INITIAL}"
        )
    then, now = max(pairs, key=lambda pair: pair[0].size)
    if then.std() and now.std() and np.corrcoef(then, now)[0, 1] < 3 / np.sqrt(then.size):
        return [
            "The checkpoint shows no trace of these initial weights. Long training under weight "
            "decay does that, but so does a wrong file or seed."
        ]
    return []


def _read(path: Path, model: Architecture) -> Any:
    if (
        model.pretrained
        and (file := path / pretrained.WEIGHTS if path.is_dir() else path).is_file()
    ):
        return pretrained.read_weights(file, model.network.to_module(model.shapes)["params"])
    if path.suffix == ".npz":
        return unflatten_dict(read_npz(path), sep="/")
    if path.is_dir():
        checkpoints.require_plain_path(path)
    try:
        if not path.is_dir():
            return serialization.msgpack_restore(path.read_bytes())
        # A CheckpointManager keeps a step's one item in a subfolder.
        return checkpoints.load(path / "default" if (path / "default").is_dir() else path)
    except Exception as error:  # Each library has its own errors for a damaged file.
        raise UsageError(
            f"Cannot read weights from {path}: {type(error).__name__}: {str(error)[:200]} Give an "
            "orbax checkpoint's folder, Flax msgpack, or an .npz with names like Dense_0/kernel. "
            "Pickles are never opened."
        ) from error
