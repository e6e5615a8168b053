"""Picks one step from a folder that a training run saved its checkpoints in."""

import json
import re
from pathlib import Path

from entangle.data.messages import some
from entangle.errors import UsageError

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
