"""Finds a model's variables within a checkpoint, and converts their arrays."""

import collections
import dataclasses
import re
from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from entangle.errors import UsageError
from entangle.messages import Notice, note, some
from entangle.numerics import trees
from entangle.types import PyTree

#: The parts of a leaf's path, such as `("params", "Dense_0", "kernel")`.
Name = tuple[str, ...]
Leaves = dict[Name, PyTree]


def parse(text: str) -> Name:
    """Splits a path that is written as `a/b`, `a.b` or `['a']['b']`."""
    return tuple(re.findall(r"[^/.\[\]']+", text))


def spell(name: Name) -> str:
    """Writes a path as `a/b`."""
    return "/".join(name)


def name_of(path: jax.tree_util.KeyPath) -> Name:
    """The name of the leaf at a path in a pytree."""
    return _unboxed(_parts(path))


def flatten(tree: PyTree) -> Leaves:
    """Names the leaves of any pytree, or of a plain object that has `params`."""
    if jax.tree_util.all_leaves([tree]) and hasattr(tree, "params"):
        tree = vars(tree)
    leaves = {_unboxed(name): leaf for name, leaf in _walk(tree, ())}
    return {name: leaf for name, leaf in leaves.items() if not _is_of_a_stream(name, leaves)}


def below(leaves: Leaves, place: Name) -> Leaves:
    """The leaves of one subtree, named from there."""
    depth = len(place)
    return {name[depth:]: leaf for name, leaf in leaves.items() if name[:depth] == place}


def is_numeric(leaf: object) -> bool:
    """Whether a leaf holds numbers or flags, and not text, a random key or an object."""
    if not hasattr(leaf, "dtype"):
        return isinstance(leaf, int | float | complex)
    return jnp.issubdtype(leaf.dtype, jnp.number) or leaf.dtype == bool


def _walk(node: PyTree, name: Name) -> Iterator[tuple[Name, PyTree]]:
    if isinstance(node, nnx.Module):  # As a pytree, it would list a shared layer twice.
        node = nnx.state(node)
    if isinstance(node, Mapping):  # JAX would sort the keys, and they may be of mixed types.
        for key, child in node.items():
            yield from _walk(child, name + parse(str(key)))
        return
    for path, child in jax.tree.leaves_with_path(node, is_leaf=lambda each: each is not node):
        yield from _walk(child, name + _parts(path)) if path else [(name, child)]


def _is_of_a_stream(name: Name, leaves: Leaves) -> bool:
    """Whether a leaf is the key or the count of an NNX random stream, which is never needed."""
    pair = {(*name[:-1], "key"), (*name[:-1], "count")}
    return name in pair and all(each in leaves and trees.is_integer(leaves[each]) for each in pair)


def _parts(path: jax.tree_util.KeyPath) -> Name:
    return parse(jax.tree_util.keystr(path, simple=True, separator="/"))


def _unboxed(name: Name) -> Name:
    """An NNX variable and a partitioned linen one keep their array under `value`."""
    while name[-1:] == ("value",):
        name = name[:-1]
    return name


#: An optimizer's moments have the shapes of the weights, so only names tell the two apart.
_OPTIMIZER_STATE = re.compile(
    r"(^|[/_])(opt|optim|optimizer|tx|inner)_?states?(/|$)"
    r"|(^|/)(opt|optim|optimizer)($|/(?!(model|target|params)(/|$)))"
    r"|(^|/)(mu|nu|trace|momentum|sum_of_squares|e_g|e_x|(acc_)?grads)(/params)?$",
    re.IGNORECASE,
)


@dataclasses.dataclass(frozen=True)
class Search:
    """A search of one checkpoint for one module's variables.

    Attributes:
        name: What messages call the checkpoint.
        stored: The checkpoint's leaves.
        wanted: For each of the module's collections, the shapes of its leaves.
        notices: Receives a notice of each choice that the user should know of.
    """

    name: str
    stored: Leaves
    wanted: dict[str, Leaves]
    notices: list[Notice]

    def params(self, choice: str) -> Name:
        """Where the parameters are. `choice` narrows the search to a part of the checkpoint."""
        places = self._narrow(self._places("params"), parse(choice))
        matches = [place for place in places if not self._mismatch("params", place)]
        if not matches:
            raise self._no_match("params", places)
        shared = min(_shared_depth(matches[0], other) for other in matches)
        usual = [place for place in matches if set(place[shared:]) <= {"params"}]
        if len(usual) != 1:
            raise UsageError(
                f"{self.name} holds several sets of weights that match the model: "
                f"{_listed(matches)}. {_how_to_choose(matches[0])}"
            )
        place = usual[0]
        others = [other for other in matches if other != place]
        if others:
            text = (
                f"{self.name} holds several sets of weights that match the model. Using "
                f"{spell(place)!r}, and not {_listed(others)}. {_how_to_choose(others[0])}"
            )
            self.notices.append(note("several_weight_sets", text, subtree=spell(place)))
        elif set(place) - {"params"}:
            text = f"{self.name} has the model's weights under {spell(place)!r}."
            self.notices.append(note("weights_subtree", text, subtree=spell(place)))
        extras = list(self._extras(place))
        if extras:
            text = (
                f"{self.name} has entries among its weights that the model lacks. Leaving out "
                f"{_listed(extras)}."
            )
            self.notices.append(note("unused_entries", text, entries=list(map(spell, extras))))
        return place

    def state(self, kind: str, params: Name) -> Name | None:
        """Where the collection is that belongs with the parameters at `params`, if anywhere."""
        namesake = tuple(part.replace("params", kind) for part in params)

        def closeness(place: Name) -> tuple[bool, int, bool]:
            return place == namesake, _shared_depth(place, params), place[-1:] == (kind,)

        def may_hold_it(place: Name) -> bool:
            if place == params and self.wanted[kind].keys() & self.wanted["params"].keys():
                return False
            return place[-1:] == (kind,) or not self._mismatch(kind, place)

        places = [p for p in self._places(kind) if may_hold_it(p) and not _is_optimizer_state(p)]
        if not places:
            return None
        best = max(map(closeness, places))
        nearest = [place for place in places if closeness(place) == best]
        matches = [place for place in nearest if not self._mismatch(kind, place)]
        if not matches:
            raise self._no_match(kind, nearest)
        if len(matches) > 1:
            raise UsageError(
                f"{self.name} holds several sets of {kind}: {_listed(matches)}. Save or pass the "
                f"right one beside the weights, as {{'params': ..., {kind!r}: ...}}."
            )
        if matches[0] != namesake:
            subtree = spell(matches[0])
            text = f"{self.name} has the model's {kind} under {subtree!r}."
            self.notices.append(note("state_subtree", text, collection=kind, subtree=subtree))
        return matches[0]

    def _places(self, kind: str) -> list[Name]:
        """The subtrees that have any of the collection's names, those with the most first."""
        counts = collections.Counter(
            name[:depth]
            for name in self.stored
            for depth in range(len(name) + 1)
            if name[depth:] in self.wanted[kind]
        )
        return sorted(counts, key=lambda place: (-counts[place], "params" not in place, place))

    def _narrow(self, places: list[Name], choice: Name) -> list[Name]:
        """Keeps the places within the choice, and drops optimizer state that it does not name."""
        # A choice may leave out the start of its path, so `ema` also finds `state/ema`.
        for start in range(max(map(len, self.stored), default=0) + 1):
            end = start + len(choice)
            if any(name[start:end] == choice for name in self.stored):
                within = [place for place in places if place[start:end] == choice]
                return [place for place in within if not _is_optimizer_state(place[end:])]
        if not choice:
            return []
        matches = [p for p in self._narrow(places, ()) if not self._mismatch("params", p)]
        offer = f"The model matches {_listed(matches)}." if any(matches) else "Leave that out."
        raise UsageError(f"{self.name} has no part named {spell(choice)!r}. {offer}")

    def _mismatch(self, kind: str, place: Name) -> str | None:
        """Says how a subtree differs from the collection, if it does."""
        leaves = below(self.stored, place)
        leading_axes = set()
        for name, expected in self.wanted[kind].items():
            path = repr(spell(place + name))
            leaf = leaves.get(name)
            if leaf is None or not is_numeric(leaf):
                return f"it has no array {path}"
            shape = np.shape(leaf)
            # A replicated state has one more axis, of the same length in every array.
            leading = shape[:1] if len(shape) > expected.ndim else ()
            leading_axes.add(leading)
            if shape != leading + expected.shape or len(leading_axes) > 1 or leading == (0,):
                return f"{path} has shape {shape}, not {expected.shape}"
            if jnp.result_type(leaf) == np.bool_ and not trees.is_integer(expected):
                return f"{path} holds flags, not weights"
        for name, leaf in self._extras(place).items():
            # These would be a larger model's other layers, and not a step count or a label.
            if is_numeric(leaf) and np.ndim(leaf) and not trees.is_integer(leaf):
                return f"the model has no {spell(place + name)!r}"
        return None

    def _extras(self, place: Name) -> Leaves:
        """The leaves of a subtree that the module has no use for. NNX mixes the collections."""
        known = {name for names in self.wanted.values() for name in names}
        known |= {(other, *name) for other, names in self.wanted.items() for name in names}
        return {name: leaf for name, leaf in below(self.stored, place).items() if name not in known}

    def _no_match(self, kind: str, places: list[Name]) -> UsageError:
        if places:
            cause = self._mismatch(kind, places[0])
        else:
            first = spell(next(iter(self.wanted[kind])))
            cause = f"it has no weight {first!r} among {_listed(list(self.stored))}"
            if self._places(kind):
                cause = "only an optimizer's state, or a part that was not chosen, has its names"
        return UsageError(
            f"{self.name} does not match the model: {cause}. Set model.module or model.name to "
            "its model."
        )


def _is_optimizer_state(place: Name) -> bool:
    return bool(_OPTIMIZER_STATE.search(spell(place)))


def _shared_depth(one: Name, other: Name) -> int:
    return max(depth for depth in range(len(one) + 1) if one[:depth] == other[:depth])


def _listed(names: list[Name]) -> str:
    return some([spell(name) for name in names])


def _how_to_choose(place: Name) -> str:
    return f"To choose, end the path with #{spell(place)}, or in Python pass that subtree."
