"""One calling convention for any Flax linen module."""

import dataclasses
import inspect
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from entangle.convolutions import fast_in_loops
from entangle.types import ApplyFn, Array, PyTree, Variables

#: The usual names of a module's mode argument, with the value that means "training".
MODE_ARGUMENTS = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


@dataclasses.dataclass(frozen=True, eq=False)
class Network:
    """A module that maps a batch of inputs to logits.

    It hashes by identity, so it can be static under `jit` whatever the module's fields hold.
    uint8 images reach the module as floats from 0 to 1.
    """

    module: nn.Module

    def init(self, key: Array, inputs: Array) -> Variables:
        """Fresh variables, equal to those of `module.init(key, inputs)`."""
        return dict(self.module.init(key, _as_floats(inputs), **self._mode(training=False)))

    def apply(self, variables: Variables, inputs: Array) -> Array:
        """Logits in evaluation mode."""

        def forward(variables: Variables, inputs: Array) -> Any:
            return self.module.apply(variables, inputs, **self._mode(training=False))

        return fast_in_loops(forward)(variables, _as_floats(inputs)).astype(jnp.float32)

    def apply_training(
        self, params: PyTree, state: Variables, inputs: Array, key: Array
    ) -> tuple[Array, Variables]:
        """Logits in training mode, and the updated state."""

        def forward(variables: Variables, inputs: Array, key: Array) -> Any:
            # Flax falls back to the "params" stream for any other that a layer asks for.
            rngs = {"dropout": key, "params": jax.random.fold_in(key, 1)}
            mode = self._mode(training=True)
            return self.module.apply(variables, inputs, rngs=rngs, mutable=list(state), **mode)

        logits, updated = fast_in_loops(forward)(
            {**state, "params": params}, _as_floats(inputs), key
        )
        return logits.astype(jnp.float32), dict(updated)

    def apply_fn(self, variables: Variables) -> ApplyFn:
        """`apply` as a function of the weights alone, as the scorers take it."""
        return lambda params, inputs: self.apply({**variables, "params": params}, inputs)

    def _mode(self, *, training: bool) -> dict[str, Any]:
        accepted = inspect.signature(self.module.__call__).parameters
        return {name: on == training for name, on in MODE_ARGUMENTS.items() if name in accepted}


def split_state(variables: Variables) -> tuple[PyTree, Variables]:
    """The weights, and the other collections."""
    return variables["params"], {name: v for name, v in variables.items() if name != "params"}


def layer_kind(path: str) -> str:
    """The kind of layer that a weight belongs to, told from its path in the pytree."""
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


def _as_floats(inputs: Array) -> Array:
    return inputs.astype(jnp.float32) / 255 if inputs.dtype == jnp.uint8 else inputs
