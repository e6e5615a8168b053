"""Orbax checkpoints of NumPy pytrees."""

import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np

from entangle.types import PyTree


@functools.cache
def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # Slow, and a finished study never needs it.

    # Only the leading host saves, so it must not wait for the others.
    alone = ocp.options.MultiprocessingOptions(primary_host=0, active_processes={0})
    return ocp.StandardCheckpointer(multiprocessing_options=alone)


def save(path: Path, tree: PyTree) -> None:
    """Writes a checkpoint to a new folder, and returns once it is whole."""
    _checkpointer().save(path.absolute(), jax.tree.map(np.asarray, tree))
    _checkpointer().wait_until_finished()


def load(path: Path) -> PyTree:
    """Reads a checkpoint into NumPy arrays, whatever devices it was saved from."""
    layout = _checkpointer().metadata(path.absolute()).item_metadata.tree
    target = jax.tree.map(lambda leaf: np.empty(leaf.shape or (), leaf.dtype), layout)
    return _checkpointer().restore(path.absolute(), target)
