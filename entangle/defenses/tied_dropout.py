"""Sinks inside a network: hidden units that only a few records use, and that are then removed."""

import dataclasses
from typing import Annotated, Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from entangle.components.base import FILLED_IN, Trait
from entangle.components.rules import FRACTION
from entangle.defenses.base import Defense, Step, TrainingRun
from entangle.errors import NotApplicableError, UsageError
from entangle.types import Array, PyTree, Variables


class TiedDropout(Defense):
    """Example-tied dropout (Maini et al. 2023): each record trains the same few extra units.

    In each hidden dense layer the first units are always on, and the others are sinks. At the end,
    all weights into and out of the sinks are set to zero, so what ships is a plain network.

    Attributes:
        shared_units: The share of a layer's units that are always on, and that ship.
        own_units: The chance that a record uses any one of the sinks.
    """

    shared_units: Annotated[float, FRACTION] = 0.2
    own_units: Annotated[float, FRACTION] = 0.1
    hidden_layers: tuple[tuple[str, str], ...] = dataclasses.field(
        default=(), kw_only=True, repr=False, metadata=FILLED_IN
    )

    def check(self, run: TrainingRun) -> None:
        if not run.hidden_layers:
            raise NotApplicableError(
                "Sinks of hidden units need a built-in model whose hidden dense layers all train: "
                "mlp, cnn, vit or gpt2. For any other, use the defense logit_sink."
            )
        if not self.shared_units:
            raise UsageError("shared_units must be above 0, or no unit would ship.")

    def calibrated(self, run: TrainingRun) -> Self:
        return self.replace(hidden_layers=run.hidden_layers)

    def units_of(self, rows: Array, layer: int, width: int) -> Array:
        """Returns `[rows, width]` booleans: the units that each record uses, in every epoch."""
        key = jax.random.key(layer)
        own = jax.vmap(lambda row: jax.random.uniform(jax.random.fold_in(key, row), (width,)))(rows)
        return self._is_shared(width) | (own < self.own_units)

    def gradient(
        self, step: Step, params: PyTree, state: Variables, drawn: Array
    ) -> tuple[PyTree, Variables]:
        numbers = {layer: number for number, (layer, _) in enumerate(self.hidden_layers)}

        def drop(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
            outputs, path = call(*args, **kwargs), "/".join(context.module.path)
            if context.method_name != "__call__" or path not in numbers:
                return outputs
            used = self.units_of(drawn, numbers[path], outputs.shape[-1])
            # This comes before the activation, but ReLU and GELU both keep a zero.
            return outputs * jnp.expand_dims(used, range(1, outputs.ndim - 1))

        with nn.intercept_methods(drop):
            return super().gradient(step, params, state, drawn)

    def without_sinks(self, variables: Variables) -> Variables:
        weights = flatten_dict(variables["params"], sep="/")
        for layer, reader in self.hidden_layers:
            ships = self._is_shared(len(weights[f"{layer}/bias"]))
            weights[f"{layer}/kernel"] *= ships
            weights[f"{layer}/bias"] *= ships
            weights[f"{reader}/kernel"] *= ships[:, None]
        return {**variables, "params": unflatten_dict(weights, sep="/")}

    def _is_shared(self, width: int) -> Array:
        return jnp.arange(width) < jnp.maximum(jnp.round(self.shared_units * width), 1)


class MemSinks(TiedDropout):
    """The same for a language model, after MemSinks (arXiv 2507.09937).

    The sinks are in each block's MLP, and all of a text's tokens use the same ones.

    Attributes:
        shared_units: The share of an MLP's units that are always on, and that ship.
        own_units: The chance that a text uses any one of the sinks.
    """

    requires = (Trait.NEXT_TOKENS,)

    shared_units: Annotated[float, FRACTION] = 0.7
    own_units: Annotated[float, FRACTION] = 0.3
