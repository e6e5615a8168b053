"""A Flax module as the engine uses it: its modes, and its trained and frozen weights."""

import dataclasses
import functools
import inspect
import math
import operator
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

import flax.core
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from entangle.numerics import precision, trees
from entangle.numerics.convolutions import fast_in_loops
from entangle.types import ApplyFn, Array, PyTree, Variables

#: The usual names of a module's mode, with the value that means "training".
MODE_NAMES = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


def imported(name: str) -> object:
    """Imports `package:name`, also from the working directory, which a command's path lacks."""
    sys.path.append("")
    name = name.replace(".py:", ":")  # Its file's name is as good.
    try:
        return pkgutil.resolve_name(name)
    finally:
        sys.path.pop()


def arguments(module: nn.Module, *, training: bool) -> dict[str, bool]:
    """The arguments that give the mode to the module's `__call__`."""
    accepted = inspect.signature(module.__call__).parameters
    return {name: on == training for name, on in MODE_NAMES.items() if name in accepted}


def fields(module: nn.Module) -> dict[str, bool | None]:
    """The module's fields that hold a mode, with their values."""
    names = [field.name for field in dataclasses.fields(module) if field.name in MODE_NAMES]
    values = {name: getattr(module, name) for name in names}
    return {name: value for name, value in values.items() if isinstance(value, bool | None)}


def switched(module: nn.Module, *, training: bool) -> nn.Module:
    """The module with its mode fields set, or the module itself if it has none to set."""
    if not training:
        module = _with_layers_evaluating(module)
    # Beside a mode argument, a field is a setting of its own, such as frozen batch statistics.
    if arguments(module, training=training):
        return module
    return _with_fields(module, {name: MODE_NAMES[name] == training for name in fields(module)})


def _with_layers_evaluating(module: nn.Module) -> nn.Module:
    """Switches the layers that were built in training mode, such as those of a `Sequential`.

    A layer that was built in evaluation mode may be frozen on purpose, so it is never switched.
    """
    copies: dict[int, nn.Module] = {}  # A layer that is used twice must go on sharing its weights.

    def held_by(parent: nn.Module) -> dict[str, object]:
        names = (field.name for field in dataclasses.fields(parent) if field.init)
        return {name: switch(getattr(parent, name)) for name in names if name != "parent"}

    def switch(value: PyTree) -> object:
        if type(value) in (list, tuple):
            items = [switch(item) for item in value]
            return value if all(map(operator.is_, items, value)) else type(value)(items)
        if not isinstance(value, nn.Module):
            return value
        if id(value) not in copies:
            off = {name: not on for name, on in fields(value).items() if on == MODE_NAMES[name]}
            copies[id(value)] = _with_fields(value, held_by(value) | off)
        return copies[id(value)]

    return _with_fields(module, held_by(module))


def _with_fields(module: nn.Module, values: dict[str, Any]) -> nn.Module:
    changed = {name: value for name, value in values.items() if value is not getattr(module, name)}
    return module.clone(**changed) if changed else module


#: The collection of parameters that are never trained, scored or masked.
FIXED = "fixed"


@dataclasses.dataclass(frozen=True, eq=False)
class Network:
    """Wraps a Flax module that maps a batch of inputs to logits.

    It sets the module's own argument or field for training or evaluation mode, and scales uint8
    images to floats from 0 to 1. It hashes by identity, so it can be a static argument under `jit`
    whatever the module's fields hold. Integer parameters move to the `"fixed"` collection.

    Attributes:
        module: The Flax linen module.
        trainable: If given, only the weights whose path contains one of these strings are trained.
            They stay in `"params"`, and the others move to the `"fixed"` collection.
        frozen: The module's variables that are the same for all models, and so are in no model's
            own variables. Under `jit`, pass them as an argument and call `holding`, or they would
            be copied into the program.
        takes_features: Whether only a head trains, so that `features` can stand in for the inputs.
    """

    module: nn.Module
    trainable: tuple[str, ...] | None = None
    frozen: Variables | None = None
    takes_features: bool = False

    def holding(self, frozen: Variables | None) -> "Network":
        """Returns the same network, with traced or placed arrays as its `frozen` variables."""
        return self if frozen is None else dataclasses.replace(self, frozen=frozen)

    def init(self, key: Array, inputs: Array | np.ndarray) -> Variables:
        """Draws initial variables, with the same values as `module.init(key, inputs)`."""
        module, mode = self._in_mode(training=False)
        return self.from_module(module.init(key, as_floats(inputs), **mode))

    def from_module(self, variables: PyTree) -> Variables:
        """Converts the module's variables to plain dictionaries, with fixed weights set apart."""
        variables = flax.core.unfreeze(nn.unbox(variables))
        if self.frozen:
            own = flatten_dict(variables)
            shared = flatten_dict(self.frozen)
            variables = unflatten_dict({path: own[path] for path in own if path not in shared})
        weights = flatten_dict(variables.get("params", {}))
        trained_weights = {
            path: weight for path, weight in weights.items() if self._trains(path, weight)
        }
        fixed = {path: weight for path, weight in weights.items() if path not in trained_weights}
        if not fixed:
            return variables
        return variables | {"params": unflatten_dict(trained_weights), FIXED: unflatten_dict(fixed)}

    @staticmethod
    def to_module(variables: Variables) -> Variables:
        """Undoes `from_module`."""
        if FIXED not in variables:
            return variables
        weights = flatten_dict(variables[FIXED]) | flatten_dict(variables["params"])
        others = {name: value for name, value in variables.items() if name != FIXED}
        return {**others, "params": unflatten_dict(weights)}

    def whole(self, variables: Variables) -> Variables:
        """Returns all that the module takes: a model's own variables, and the frozen ones."""
        own = self.to_module(variables)
        return merged(self.frozen, own) if self.frozen else own

    @precision.full()
    def features(self, inputs: Array) -> Array:
        """Returns what the frozen backbone hands to the head."""
        backbone: Callable[..., PyTree] = functools.partial(
            self.module.apply, stop_at_features=True
        )
        return fast_in_loops(backbone)(self.frozen, as_floats(inputs))

    @precision.full()
    def apply(self, variables: Variables, inputs: Array) -> Array:
        """Logits in evaluation mode, and at full precision, as are any gradients through them."""
        if self.frozen:
            return _pretrained_logits(self.module, self.whole(variables), as_floats(inputs))

        def forward(variables: Variables, inputs: Array) -> PyTree:
            module, mode = self._in_mode(training=False)
            return module.apply(variables, inputs, **mode)

        logits = fast_in_loops(forward)(self.to_module(variables), as_floats(inputs))
        return logits.astype(jnp.float32)

    @precision.full()
    def run_module(self, variables: Variables, inputs: Array) -> PyTree:
        """Calls the module in evaluation mode with nothing around it, for watching its layers."""
        module, mode = self._in_mode(training=False)
        return module.apply(self.whole(variables), as_floats(inputs), **mode)

    def apply_training(
        self, params: PyTree, state: Variables, inputs: Array, key: Array
    ) -> tuple[Array, Variables]:
        """Logits in training mode, and the updated state."""
        if self.frozen:  # A pretrained family has only one mode.
            whole = self.whole({**state, "params": params})
            return _pretrained_logits(self.module, whole, as_floats(inputs)), state

        def forward(variables: Variables, inputs: Array, key: Array) -> PyTree:
            # Flax falls back to the "params" stream for any other that a layer asks for.
            rngs = {"dropout": key, "params": jax.random.fold_in(key, 1)}
            module, mode = self._in_mode(training=True)
            return module.apply(variables, inputs, rngs=rngs, mutable=list(state), **mode)

        variables = self.to_module({**state, "params": params})
        logits, updated = fast_in_loops(forward)(variables, as_floats(inputs), key)
        return logits.astype(jnp.float32), {**state, **updated}

    def apply_fn(self, variables: Variables) -> ApplyFn:
        """Returns `apply_fn(params, inputs)` for the scores, closing over the other variables."""
        return lambda params, inputs: self.apply({**variables, "params": params}, inputs)

    def vector_layers(self, params: PyTree) -> tuple[str, ...]:
        """Names the dense layers whose per-example gradients can be stored as two vectors."""
        if not getattr(self.module, "dense_on_vectors", False):
            return ()
        return tuple(name for name in params if name.startswith("Dense") and len(params[name]) == 2)

    def hidden_layers(self, params: PyTree) -> tuple[tuple[str, str], ...]:
        """Pairs the path of each hidden dense layer with that of the layer that reads its units.

        It knows our own models' layers, and lists a pair only if all of its weights train.
        """
        trained = set(trees.named_leaves(params))
        pairs = [(f"{block}/mlp_c_fc", f"{block}/mlp_c_proj") for block in params]
        if getattr(self.module, "dense_on_vectors", False):
            pairs += [(f"Dense_{i}", f"Dense_{i + 1}") for i in range(len(params))]
        whole = (
            p for p in pairs if {f"{p[0]}/kernel", f"{p[0]}/bias", f"{p[1]}/kernel"} <= trained
        )
        return () if self.frozen else tuple(whole)

    def _in_mode(self, *, training: bool) -> tuple[nn.Module, dict[str, Any]]:
        module = switched(self.module, training=training)
        return module, arguments(module, training=training)

    def _trains(self, path: tuple[object, ...], weight: PyTree) -> bool:
        name = "/".join(map(str, path))
        is_chosen = self.trainable is None or any(part in name for part in self.trainable)
        leaves = jax.tree.leaves(weight)
        return is_chosen and not (leaves and all(map(trees.is_integer, leaves)))


@functools.partial(jax.jit, static_argnums=0)  # Tracing a deep model takes seconds, so do it once.
def _pretrained_logits(module: Any, variables: Variables, inputs: Array) -> Array:
    return fast_in_loops(module.apply)(variables, inputs).astype(jnp.float32)


def merged(first: Variables, second: Variables) -> Variables:
    """Joins two sets of variables. Where both have one, the second's counts."""
    return unflatten_dict(flatten_dict(first) | flatten_dict(second))


def split_state(variables: Variables) -> tuple[PyTree, Variables]:
    """Splits variables into the trainable weights and the rest, such as batch statistics."""
    return variables["params"], {name: v for name, v in variables.items() if name != "params"}


def mismatch(expected: PyTree, actual: PyTree) -> str | None:
    """Says how a pytree differs from another in its structure or its shapes, if it does."""
    wanted = trees.named_leaves(expected)
    given = trees.named_leaves(actual)
    if len({jax.tree.structure(expected), jax.tree.structure(actual)}) > 1:
        strays = sorted(wanted.keys() ^ given.keys())
        return f"only one of them has {strays[0]!r}" if strays else "their containers differ"
    for path, leaf in wanted.items():
        if np.shape(given[path]) != np.shape(leaf):
            return f"{path!r} has shape {np.shape(given[path])}, not {np.shape(leaf)}"
    return None


def layer_kind(path: str) -> str:
    """Guesses a weight's kind of layer, such as `"conv"` or `"norm"`, from its path."""
    for kind, marks in LAYER_KINDS.items():
        if any(mark in path.lower() for mark in marks):
            return kind
    return "linear"


#: Checked in order, so a norm inside an attention block is a norm.
LAYER_KINDS = {
    "norm": ("norm", "ln_", "bn"),
    "embedding": ("embed", "wte", "wpe"),
    "attention": ("attention", "attn"),
    "conv": ("conv",),
    "mlp": ("mlp",),
}


def sample_inputs(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Returns three made-up records, which are always the same."""
    values = np.arange(3 * math.prod(shape)).reshape(-1, *shape) * 37 % 251
    # Pixels take any byte, and every vocabulary has the tokens 0 and 1.
    return {"uint8": values, "int32": values % 2}.get(dtype, values / 125 - 1).astype(dtype)


def flattened(inputs: np.ndarray) -> np.ndarray:
    """Returns records as an estimator takes them: one row of floats for each."""
    return np.asarray(as_floats(inputs)).reshape(len(inputs), -1)


def as_floats(inputs: Array | np.ndarray) -> Any:
    """Scales uint8 images to floats from 0 to 1, and leaves other inputs as they are."""
    return inputs.astype(jnp.float32) / 255 if inputs.dtype == jnp.uint8 else inputs
