"""Takes a user's weights, in memory or on disk, and checks them against the network."""

import os
from typing import Any

import jax
import numpy as np

from entangle.errors import UsageError
from entangle.models.fine_tunes import FineTune
from entangle.numerics import trees
from entangle.plan.architecture import Architecture
from entangle.progress import say
from entangle.types import PyTree, Variables
from entangle.weights import files, subtrees
from entangle.weights.subtrees import Search

MISSING_INITIAL = (
    "Rewinding needs the weights that training started from. Pass them as --initial=PATH; or "
    "--initial=seed:N, if they were module.init(jax.random.key(N), ...); or --initial=fresh, to "
    "rewind to a new random draw, which is not the paper's method."
)


def load(
    given: Any,
    model: Architecture,
    name: str,
    state: Variables | None = None,
    *,
    notes: list[str] | None = None,
) -> Variables:
    """Finds the model's variables in a checkpoint, and tells the user what it chose.

    The rules are in docs/reference/checkpoints.md.

    Args:
        given: A pytree, a train state, or a path that may end in `#subtree`.
        model: The model whose variables they must be.
        name: What messages call the checkpoint.
        state: Fills in collections that the checkpoint lacks, such as batch statistics.
        notes: Receives each sentence that the user is told.

    Raises:
        UsageError: If the checkpoint cannot be read, does not match the model, or is ambiguous.
    """
    return _load(given, model, name, state, notes, is_initial=False)


def initial(
    given: Any,
    model: Architecture,
    inputs: np.ndarray,
    fresh: Variables,
    *,
    notes: list[str] | None = None,
) -> Variables:
    """θ₀ from `seed:N`, `fresh`, or anything that `load` takes. A folder of steps gives step 0."""
    if isinstance(given, str) and given == "fresh":
        return fresh
    if isinstance(given, str) and given.startswith("seed:"):
        if not given[5:].isdecimal():
            raise UsageError(f"The initial weights are {given!r}. Write a seed as seed:0.")
        return model.network.init(jax.random.key(int(given[5:])), inputs[:1])
    return _load(given, model, "The initial checkpoint", fresh, notes, is_initial=True)


def doubts(start: Variables, trained: Variables) -> list[str]:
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
        return [
            "The checkpoint shows no trace of these initial weights. Long training under weight "
            "decay does that, but so does a wrong file or seed."
        ]
    return []


def _load(
    given: Any,
    model: Architecture,
    name: str,
    state: Variables | None,
    notes: list[str] | None,
    *,
    is_initial: bool,
) -> Variables:
    shapes, choice, told = model.network.to_module(model.shapes), "", list[str]()
    if isinstance(given, str | os.PathLike):
        path, choice = files.split_choice(given)
        if model.source and (tuned := FineTune.at(path) or FineTune.bare(path)):
            return tuned.variables(
                model.source, model.network, model.shapes, model.pretrained or {}
            )
        ours = path.parent if path.name == "model" else path
        if model.network.frozen and (ours / "serving.json").is_file():
            raise UsageError(
                f"{path} has the frozen weights too. Pass the same model's folder adapter, "
                "transformers or timm instead."
            )
        given = files.read(path, name, initial=is_initial, notes=told)
    stored = subtrees.flatten(given)
    if not any(stored):
        raise UsageError(f"{name} holds no dictionary of weights. Give the module's variables.")
    search = Search(name, stored, {kind: subtrees.flatten(shapes[kind]) for kind in shapes}, told)
    variables = _collect(search, choice, shapes, model.network.to_module(state or {}))
    for note in told:
        say(note)
    if notes is not None:
        notes += told
    return model.network.from_module(variables)


def _collect(search: Search, choice: str, shapes: Variables, fallback: Variables) -> Variables:
    """Every collection of the module, from the checkpoint or else from `fallback`."""
    params, variables = search.params(choice), {}
    for kind, wanted in shapes.items():
        place = params if kind == "params" else search.state(kind, params)
        if place is not None:
            variables[kind] = _arrays(search, kind, place, wanted)
        elif kind in fallback or not search.wanted[kind]:
            variables[kind] = jax.device_get(fallback.get(kind, wanted))
        else:
            raise UsageError(
                f"{search.name} has the model's weights, but not its {kind}. Save or pass both, "
                f"as {{'params': ..., {kind!r}: ...}}."
            )
    return variables


def _arrays(search: Search, kind: str, place: subtrees.Name, shapes: PyTree) -> PyTree:
    """One collection, in the module's own containers and types."""
    copies = set[int]()

    def convert(path: jax.tree_util.KeyPath, expected: jax.ShapeDtypeStruct) -> np.ndarray:
        name = place + subtrees.name_of(path)
        array, what = np.asarray(search.stored[name]), f"{search.name}'s {subtrees.spell(name)!r}"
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
        search.notes.append(
            f"{search.name} has a copy of its {kind} for each device, {max(copies)} in all. "
            f"Using {taken}."
        )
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
