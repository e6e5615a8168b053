"""Runs a Flax NNX model as a linen module, so that nothing else needs to tell the two apart.

Flax's own bridge sets no mode, and its keys include integers, which a checkpoint turns into text.
"""

import dataclasses
import inspect
from collections.abc import Callable, Iterable
from typing import Self, cast

import flax
import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict

from entangle.models.network import MODE_NAMES, arguments
from entangle.numerics import trees
from entangle.types import Array, PyTree, Variables

Build = Callable[..., PyTree]
Path = tuple[str, ...]

#: The last has all that is neither a weight, a batch statistic nor a random stream.
COLLECTIONS = "params", "batch_stats", "state"


@dataclasses.dataclass(frozen=True, eq=False)
class Blueprint:
    """An NNX model without its values.

    Attributes:
        name: The name of its class.
        build: Makes a new model from `rngs`. A model that came ready-made has none.
        collections: The shapes of its variables, by linen's name for their kind.
        streams: The shapes of its random streams, which are never stored.
    """

    name: str
    build: Build | None
    graph: nnx.GraphDef[nnx.Module]
    collections: dict[str, nnx.State]
    streams: nnx.State

    @classmethod
    def of(cls, given: nnx.Module | Build) -> Self:
        """Reads a model, or the one that a function builds."""
        build = None if isinstance(given, nnx.Module) else given
        model = _built(build, jax.random.key(0)) if build else given
        if not isinstance(model, nnx.Module):
            raise TypeError(f"it takes rngs, but its result is of type {type(model).__name__}")
        graph, *parts = nnx.split(model, _is_random, nnx.Param, nnx.BatchStat, ...)
        streams, *shapes = jax.eval_shape(lambda values: values, parts)
        collections = dict(zip(COLLECTIONS, shapes, strict=True))
        return cls(type(model).__name__, build, graph, collections, streams)

    def draw(self, key: Array) -> Variables:
        """Returns the variables of `build(rngs=nnx.Rngs(key))`, or blanks if nothing builds it."""
        if self.build is None:
            return unflatten_dict({name: _blank(like) for name, like in _named(self.collections)})
        return self.read(_built(self.build, key))

    def read(self, model: nnx.Module) -> Variables:
        """Returns a model's variables, without any that a call has added, as `sow` does."""
        # Under `jit`, NNX leaves a plain array out of the state.
        values = {_spelled(path): value for path, value in nnx.iter_graph(model)}
        values |= _named(nnx.state(model))
        names = (name for name, _ in _named(self.collections))
        return unflatten_dict({name: jnp.asarray(values[name[1:]]) for name in names})

    def filled(self, variables: Variables, key: Array) -> nnx.Module:
        """Returns a new model with these values, whose streams all start from the key."""
        values = flatten_dict(variables)

        def value_at(path: jax.tree_util.KeyPath, _: object) -> Array:
            return jnp.asarray(values[_name(path)])

        collections = jax.tree.map_with_path(value_at, self.collections)
        shapes, structure = jax.tree.flatten(self.streams)
        with jax.ensure_compile_time_eval():  # An exported model then holds no random operations.
            streams = [
                jax.random.split(jax.random.fold_in(key, index), like.shape)
                if _is_key(like)
                else jnp.zeros_like(like)
                for index, like in enumerate(shapes, 1)
            ]
        return nnx.merge(self.graph, *collections.values(), jax.tree.unflatten(structure, streams))


class FromNNX(nn.Module):
    """Each call runs a new copy of the model, so the user's own objects never change."""

    blueprint: Blueprint

    def __call__(self, inputs: Array, train: bool) -> Array:
        if self.is_initializing():
            # `make_rng` would change the key, and `seed:N` must mean `nnx.Rngs(N)`.
            self._store(self.blueprint.draw(cast(PyTree, self.scope).rngs["params"].as_jax_rng()))
        with jax.ensure_compile_time_eval():
            key = self.make_rng("dropout") if self.has_rng("dropout") else jax.random.key(0)
        model: PyTree = self.blueprint.filled(dict(self.variables), key)
        _set_mode(model, training=train)
        for path, layer in nnx.iter_graph(model):
            if isinstance(layer, nnx.Linear):
                layer.dot_general = self._watched(_spelled(path), layer.dot_general)
        given: dict[str, object] = {**arguments(model, training=train)}
        if "rngs" in inspect.signature(model.__call__).parameters:
            with jax.ensure_compile_time_eval():
                given["rngs"] = nnx.Rngs(jax.random.fold_in(key, 0))
        outputs = model(inputs, **given)
        if not self.is_initializing():
            self._store(self.blueprint.read(model))
        return outputs

    def linear(self, path: Path, inputs: Array, product: Callable[[Array], Array]) -> Array:
        """Every `nnx.Linear` multiplies through this, where linen's interceptors can see it."""
        return product(inputs)

    @nn.nowrap
    def _watched(self, path: Path, multiply: Callable[..., Array]) -> Callable[..., Array]:
        def dot_general(inputs: Array, *others: object, **options: object) -> Array:
            return self.linear(path, inputs, lambda given: multiply(given, *others, **options))

        return dot_general

    @nn.nowrap
    def _store(self, variables: Variables) -> None:
        for kind in filter(self.is_mutable_collection, variables):
            for name, value in variables[kind].items():
                self.put_variable(kind, name, value)


def _built(build: Build, key: Array) -> nnx.Module:
    # A study places whole models on the devices itself, and so has no mesh to shard them over.
    with flax.config.temp_flip_flag("always_shard_variable", False):
        return build(rngs=nnx.Rngs(key))


def _is_random(_: object, value: object) -> bool:
    return isinstance(value, nnx.RngState) or any(map(_is_key, jax.tree.leaves(value)))


def _is_key(leaf: object) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _spelled(path: Iterable[object]) -> Path:
    return tuple(map(str, path))


def _name(path: jax.tree_util.KeyPath) -> Path:
    """A leaf's path as text, without the `value` under which a variable keeps its array."""
    keys = (key for key in path if key != jax.tree_util.GetAttrKey("value"))
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def _named(tree: PyTree) -> list[tuple[Path, Array]]:
    return [(_name(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree)]


def _blank(like: Array) -> Array:
    """With NaN, weights that only stand in for others can never pass for a model's start."""
    return jnp.zeros_like(like) if trees.is_integer(like) else jnp.full_like(like, jnp.nan)


def _set_mode(model: nnx.Module, *, training: bool) -> None:
    for _, layer in nnx.iter_graph(model):
        if isinstance(layer, nnx.Module):
            for name, on in MODE_NAMES.items():
                if isinstance(vars(layer).get(name), bool):
                    setattr(layer, name, on == training)
    # The model's own methods come last, since they may keep some layers frozen.
    switch = type(model).train if training else type(model).eval
    switch(model)
