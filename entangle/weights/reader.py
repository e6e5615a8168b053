"""Reads a user's weights, from memory or from any of the usual formats, and checks them."""

import importlib.util
import json
import os
import re
from pathlib import Path

import jax
import numpy as np
from flax import serialization

from entangle import files
from entangle.data.arrays import as_array, read_npz
from entangle.errors import UsageError, cause_of
from entangle.messages import Notice, note, some, warning
from entangle.models.fine_tunes import FineTune
from entangle.numerics import trees
from entangle.plan.architecture import Architecture
from entangle.progress import say
from entangle.store import checkpoints
from entangle.types import PathLike, PyTree, Variables
from entangle.weights import subtrees
from entangle.weights.subtrees import Search

MISSING_INITIAL = (
    "Rewinding needs the weights that training started from. Pass them as --initial=PATH; or "
    "--initial=seed:N, if they came from module.init(jax.random.key(N), ...) or nnx.Rngs(N); or "
    "--initial=fresh, to rewind to a new random draw, which is not the paper's method."
)


def load(
    given: PathLike | PyTree,
    model: Architecture,
    name: str,
    state: Variables | None = None,
    *,
    notices: list[Notice] | None = None,
) -> Variables:
    """Finds the model's variables in a checkpoint, and tells the user what it chose.

    Args:
        given: A pytree, a train state, or a path that may end in `#subtree`.
        model: The model whose variables they must be.
        name: What messages call the checkpoint.
        state: Fills in collections that the checkpoint lacks, such as batch statistics.
        notices: Receives all that the user is told.

    Raises:
        UsageError: If the checkpoint cannot be read, does not match the model, or is ambiguous.
    """
    return _load(given, model, name, state, notices, is_initial=False)


def initial(
    given: PathLike | PyTree,
    model: Architecture,
    inputs: np.ndarray,
    fresh: Variables,
    *,
    notices: list[Notice] | None = None,
) -> Variables:
    """θ₀ from `seed:N`, `fresh`, or anything that `load` takes. A folder of steps gives step 0."""
    if isinstance(given, str) and given == "fresh":
        return fresh
    if isinstance(given, str) and given.startswith("seed:"):
        if not given[5:].isdecimal():
            raise UsageError(f"The initial weights are {given!r}. Write a seed as seed:0.")
        return model.network.init(jax.random.key(int(given[5:])), inputs[:1])
    return _load(given, model, "The initial checkpoint", fresh, notices, is_initial=True)


def doubts(start: Variables, trained: Variables) -> list[Notice]:
    """What speaks against `start` being where training began. Raises if it cannot be."""
    arrays = zip(*(jax.tree.leaves(v["params"]) for v in (start, trained)), strict=True)
    pairs = [(then.ravel(), now.ravel()) for then, now in jax.device_get(list(arrays))]
    if all(np.array_equal(*pair) for pair in pairs):
        raise UsageError(
            f"The initial weights equal the checkpoint, so nothing would move. {MISSING_INITIAL}"
        )
    largest = max(pairs, key=lambda pair: pair[0].size)
    then, now = (array.astype(np.float32) for array in largest)  # Sums in bfloat16 stall.
    if then.std() and now.std() and np.corrcoef(then, now)[0, 1] < 3 / np.sqrt(then.size):
        text = (
            "The checkpoint shows no trace of these initial weights. Long training under weight "
            "decay does that, but so does a wrong file or seed."
        )
        return [warning("unrelated_initial_weights", text)]
    return []


def _load(
    given: PathLike | PyTree,
    model: Architecture,
    name: str,
    state: Variables | None,
    notices: list[Notice] | None,
    *,
    is_initial: bool,
) -> Variables:
    shapes = model.network.to_module(model.shapes)
    choice = ""
    told = list[Notice]()
    if isinstance(given, str | os.PathLike):
        path, choice = _split_choice(given)
        tuned = FineTune.at(path) or FineTune.bare(path) if model.source else None
        if model.source and tuned:
            start = model.pretrained or {}
            return tuned.variables(model.source, model.network, model.shapes, start)
        folder = path.parent if path.name == "model" else path
        if model.network.frozen and (folder / "serving.json").is_file():
            raise UsageError(
                f"{path} has the frozen weights too. Pass the same model's folder adapter, "
                "transformers or timm instead."
            )
        given = _read(path, name, initial=is_initial, notices=told)
    stored = subtrees.flatten(given)
    if not any(stored):
        raise UsageError(f"{name} holds no dictionary of weights. Give the module's variables.")
    search = Search(name, stored, {kind: subtrees.flatten(shapes[kind]) for kind in shapes}, told)
    variables = _collect(search, choice, shapes, model.network.to_module(state or {}))
    for notice in told:
        say(notice.text)
    if notices is not None:
        notices += told
    return model.network.from_module(variables)


def _collect(search: Search, choice: str, shapes: Variables, fallback: Variables) -> Variables:
    """Every collection of the module, from the checkpoint or else from `fallback`."""
    params = search.params(choice)
    variables = {}
    for kind, wanted in shapes.items():
        place = params if kind == "params" else search.state(kind, params)
        if place is not None:
            variables[kind] = _arrays(search, kind, place, wanted)
        elif kind in fallback or not search.wanted[kind]:
            variables[kind] = jax.device_get(fallback.get(kind, wanted))
        else:
            raise UsageError(
                f"{search.name} has the model's weights, but not its {kind}. Save or pass both, "
                f"as {{'params': ..., {kind!r}: ...}} or as the whole of nnx.state(model)."
            )
    return variables


def _arrays(search: Search, kind: str, place: subtrees.Name, shapes: PyTree) -> PyTree:
    """One collection, in the module's own containers and types."""
    copies = set[int]()

    def convert(path: jax.tree_util.KeyPath, expected: jax.ShapeDtypeStruct) -> np.ndarray:
        name = place + subtrees.name_of(path)
        array = np.asarray(search.stored[name])
        what = f"{search.name}'s {subtrees.spell(name)!r}"
        if not np.isfinite(array).all():
            raise UsageError(f"{what} holds NaN or infinite weights. Use an earlier checkpoint.")
        if array.ndim > expected.ndim:
            copies.add(len(array))
            array = _one_copy(array, what, may_differ=kind != "params")
        converted = np.asarray(array).astype(expected.dtype)
        if trees.is_integer(expected) and not np.array_equal(converted, array):
            raise UsageError(
                f"{what} holds numbers that are not {expected.dtype}, as the model's are. Check "
                "that training left them alone."
            )
        return converted

    arrays = jax.tree.map_with_path(convert, shapes)
    if copies:
        taken = "one of them" if kind == "params" else "their mean"
        text = (
            f"{search.name} has a copy of its {kind} for each device, {max(copies)} in all. "
            f"Using {taken}."
        )
        search.notices.append(note("replicated_weights", text, collection=kind, copies=max(copies)))
    return arrays


def _one_copy(copies: np.ndarray, what: str, *, may_differ: bool) -> np.ndarray:
    """Undoes replication. Each device keeps batch statistics of its own, but the same weights."""
    if (copies == copies[0]).all():
        return copies[0]
    if not may_differ:
        raise UsageError(
            f"{what} stacks {len(copies)} arrays that differ, as an ensemble's do. Save or pass "
            "one model, such as jax.tree.map(lambda w: w[0], params)."
        )
    return copies.mean(0, dtype=np.float64)


#: Orbax writes this file into each step, beside the step's items.
_STEP_METADATA = "_CHECKPOINT_METADATA"
#: As in `12`, `step_0012`, `checkpoint_0.5` and `epoch3.msgpack`.
_STEP = re.compile(r"(?P<prefix>.*?)(?P<number>\d+(\.\d+)?)(\.(msgpack|npz|safetensors))?")


def _pick_step(folder: Path, name: str, *, initial: bool, notices: list[Notice]) -> Path:
    """Returns the latest step, or step 0 if `initial`, or the folder itself if it has no steps.

    orbax's own listing would miss steps that are files, and take a cut copy of a step for whole.
    """
    unfinished = []
    numbers = {}
    series = {}
    for entry in sorted(folder.iterdir()):
        step = _STEP.fullmatch(entry.name)
        if _is_unfinished(entry):
            unfinished.append(entry.name)
        # A log such as events.out.tfevents.17 also ends in a number.
        elif step and (entry.is_dir() or "." not in step["prefix"]):
            numbers[entry] = float(step["number"])
            series[step["prefix"]] = entry.name
    if unfinished and not numbers:
        raise UsageError(
            f"{folder} holds only saves that never finished: {some(unfinished)}. Wait for "
            "training to write a checkpoint, or give another."
        )
    if not numbers:
        return folder
    if len(series) > 1:
        raise UsageError(
            f"{folder} holds several series of steps, such as {some(list(series.values()))}. "
            "Give the path of one step."
        )
    steps = sorted(numbers, key=numbers.__getitem__)
    if not initial:
        text = f"{name} is {steps[-1].name!r}, the latest step in its folder."
        if unfinished:
            text += f" Saving never finished for {some(unfinished)}."
        notices.append(note("latest_step", text, step=steps[-1].name, unfinished=unfinished))
        return steps[-1]
    # Old steps are usually deleted, so the earliest that is left has already seen the members.
    if numbers[steps[0]]:
        raise UsageError(
            f"{folder} has no step 0, and rewinding to weights that were already trained keeps "
            "some of their leak. Pass --initial=seed:N, or if the earliest step was saved before "
            f"any training, --initial={steps[0]}."
        )
    text = (
        f"{name} is {steps[0].name!r}, step 0 in its folder. That is right only if it was saved "
        "before the first update."
    )
    notices.append(note("initial_step", text, step=steps[0].name))
    return steps[0]


def _is_unfinished(path: Path) -> bool:
    """Whether orbax or Flax is still writing this checkpoint, or was stopped while it did."""
    if ".orbax-checkpoint-tmp" in path.name or path.name == "checkpoint_tmp":
        return True
    # In cloud storage orbax renames nothing, so a copy from there has only its metadata to tell.
    if (path / "commit_success.txt").exists():
        return False
    try:
        return json.loads((path / _STEP_METADATA).read_bytes())["commit_timestamp_nsecs"] is None
    except (OSError, ValueError, KeyError):
        return False


_FORMATS = (
    "Give an orbax checkpoint's folder, Flax msgpack, or an .npz or .safetensors file with names "
    "like Dense_0/kernel. Pickles are never opened."
)


def _split_choice(given: PathLike) -> tuple[Path, str]:
    """Splits `PATH#subtree` in two, unless a file or folder has that whole name."""
    whole = files.local_path(given)
    path, _, choice = str(whole).rpartition("#")
    return (Path(path), choice) if path and not whole.exists() else (whole, "")


def _read(path: Path, name: str, *, initial: bool, notices: list[Notice]) -> PyTree:
    """Returns a checkpoint's pytree. From a folder of steps, it reads the one that is meant."""
    try:
        if path.is_dir() and not ((path / _STEP_METADATA).exists() or _holds_pytree(path)):
            path = _pick_step(path, name, initial=initial, notices=notices)
        return _read_folder(path) if path.is_dir() else _read_file(path)
    except UsageError:
        raise
    except Exception as error:  # Each library has its own errors for a damaged file.
        cause = cause_of(error)[:200]
        raise UsageError(f"Cannot read weights from {path}: {cause}. {_FORMATS}") from error


def _read_file(path: Path) -> PyTree:
    if path.suffix.lower() == ".npz":
        return {key: as_array(array, key) for key, array in read_npz(path).items()}
    if path.suffix.lower() == ".safetensors":
        if not importlib.util.find_spec("safetensors"):
            raise UsageError(f"Reading {path} needs a library. Run: pip install safetensors")
        from safetensors.flax import load_file

        return load_file(path)
    return serialization.msgpack_restore(path.read_bytes())


def _read_folder(folder: Path) -> PyTree:
    checkpoints.require_plain_path(folder)
    if _is_unfinished(folder):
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


def _holds_pytree(folder: Path) -> bool:
    # An item that is a single array has the same metadata file, and a folder named checkpoint.
    is_one_array = (folder / "checkpoint").is_dir()
    return (folder / "_METADATA").is_file() and not is_one_array
