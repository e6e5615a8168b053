"""Finds and reads the files of a checkpoint, in any of the usual formats."""

import importlib.util
import json
import os
import re
from pathlib import Path
from typing import Any

from flax import serialization

from entangle import files
from entangle.data.arrays import as_array, read_npz
from entangle.errors import UsageError
from entangle.messages import some
from entangle.store import checkpoints

#: Orbax writes this file into each step, beside the step's items.
STEP_METADATA = "_CHECKPOINT_METADATA"
#: As in `12`, `step_0012`, `checkpoint_0.5` and `epoch3.msgpack`.
_STEP = re.compile(r"(?P<prefix>.*?)(?P<number>\d+(\.\d+)?)(\.(msgpack|npz|safetensors))?")


def pick(folder: Path, name: str, *, initial: bool, notes: list[str]) -> Path:
    """Returns the latest step, or step 0 if `initial`, or the folder itself if it has no steps."""
    entries = sorted(folder.iterdir())
    unfinished = [entry.name for entry in entries if is_unfinished(entry)]
    steps = {
        entry: step
        for entry in entries
        # A log such as events.out.tfevents.17 also ends in a number.
        if (step := _STEP.fullmatch(entry.name)) and (entry.is_dir() or "." not in step["prefix"])
        if entry.name not in unfinished
    }
    if not steps:
        if unfinished:
            raise UsageError(
                f"{folder} holds only saves that never finished: {some(unfinished)}. Wait for "
                "training to write a checkpoint, or give another."
            )
        return folder
    if len(series := {step["prefix"]: entry.name for entry, step in steps.items()}) > 1:
        raise UsageError(
            f"{folder} holds several series of steps, such as {some(list(series.values()))}. "
            "Give the path of one step."
        )
    ordered = sorted(steps, key=lambda entry: float(steps[entry]["number"]))
    first, last = ordered[0], ordered[-1]
    if not initial:
        skipped = f" Saving never finished for {some(unfinished)}." if unfinished else ""
        notes.append(f"{name} is {last.name!r}, the latest step in its folder.{skipped}")
        return last
    # Old steps are usually deleted, so the earliest that is left has already seen the members.
    if float(steps[first]["number"]):
        raise UsageError(
            f"{folder} has no step 0, and rewinding to weights that were already trained keeps "
            "some of their leak. Pass --initial=seed:N, or if the earliest step was saved before "
            f"any training, --initial={first}."
        )
    notes.append(
        f"{name} is {first.name!r}, step 0 in its folder. That is right only if it was saved "
        "before the first update."
    )
    return first


def is_unfinished(path: Path) -> bool:
    """Whether orbax or Flax is still writing this checkpoint, or was stopped while it did."""
    if ".orbax-checkpoint-tmp" in path.name or path.name == "checkpoint_tmp":
        return True
    # In cloud storage orbax renames nothing, so a copy from there has only its metadata to tell.
    if (path / "commit_success.txt").exists():
        return False
    try:
        return json.loads((path / STEP_METADATA).read_bytes())["commit_timestamp_nsecs"] is None
    except (OSError, ValueError, KeyError):
        return False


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
            path = pick(path, name, initial=initial, notes=notes)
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
    if is_unfinished(folder):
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
    return (folder / STEP_METADATA).exists() or _holds_pytree(folder)


def _holds_pytree(folder: Path) -> bool:
    # An item that is a single array has the same metadata file, and a folder named checkpoint.
    is_one_array = (folder / "checkpoint").is_dir()
    return (folder / "_METADATA").is_file() and not is_one_array
