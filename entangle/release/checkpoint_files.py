"""Reads all that a checkpoint holds: an orbax folder, Flax msgpack, an .npz or safetensors."""

import importlib.util
import os
from pathlib import Path
from typing import Any

from flax import serialization

from entangle import files
from entangle.data.arrays import as_array, read_npz
from entangle.errors import UsageError
from entangle.release import checkpoint_steps
from entangle.store import checkpoints

_FORMATS = (
    "Give an orbax checkpoint's folder, Flax msgpack, or an .npz or .safetensors file with names "
    "like Dense_0/kernel. Pickles are never opened."
)


def split_choice(given: str | os.PathLike[str]) -> tuple[Path, str]:
    """Splits `PATH#subtree` in two, unless a file or folder has that whole name."""
    whole = files.local_path(given)
    path, _, choice = str(whole).rpartition("#")
    return (Path(path), choice) if path and not whole.exists() else (whole, "")


def read(path: Path, name: str, *, initial: bool, notes: list[str]) -> Any:
    """Returns a checkpoint's pytree. From a folder of steps, it reads the one that is meant."""
    try:
        if path.is_dir() and not _is_one_checkpoint(path):
            path = checkpoint_steps.pick(path, name, initial=initial, notes=notes)
        return _read_folder(path) if path.is_dir() else _read_file(path)
    except UsageError:
        raise
    except Exception as error:  # Each library has its own errors for a damaged file.
        cause = f"{type(error).__name__}: {str(error)[:200].rstrip('.')}"
        raise UsageError(f"Cannot read weights from {path}: {cause}. {_FORMATS}") from error


def _read_file(path: Path) -> Any:
    if path.suffix.lower() == ".npz":
        return {key: as_array(array, key) for key, array in read_npz(path).items()}
    if path.suffix.lower() == ".safetensors":
        if not importlib.util.find_spec("safetensors"):
            raise UsageError(f"Reading {path} needs a library. Run: pip install safetensors")
        from safetensors.flax import load_file

        return load_file(path)
    return serialization.msgpack_restore(path.read_bytes())


def _read_folder(folder: Path) -> Any:
    checkpoints.require_plain_path(folder)
    if checkpoint_steps.is_unfinished(folder):
        raise UsageError(f"The save of {folder} never finished. Give an earlier step.")
    # A CheckpointManager keeps a step's one item in a subfolder.
    for tree in (folder / "default", folder):
        if _holds_pytree(tree):
            return checkpoints.load_any(tree)
    items = [item for item in sorted(folder.iterdir()) if _holds_pytree(item)]
    if not items:
        raise UsageError(
            f"Cannot read weights from {folder}: it holds no orbax checkpoint and no numbered "
            f"steps. {_FORMATS}"
        )
    return {item.name: checkpoints.load_any(item) for item in items}


def _is_one_checkpoint(folder: Path) -> bool:
    return (folder / checkpoint_steps.STEP_METADATA).exists() or _holds_pytree(folder)


def _holds_pytree(folder: Path) -> bool:
    # An item that is a single array has the same metadata file, and a folder named checkpoint.
    is_one_array = (folder / "checkpoint").is_dir()
    return (folder / "_METADATA").is_file() and not is_one_array
