"""The defenses that give each record a place to be memorized in, and remove it afterward.

That place, the sink, is an offset on the logits in `LogitSink`, and some hidden units in
`TiedDropout` and `MemSinks`. What ships is a plain network.
"""

import dataclasses
from typing import Annotated, Self

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from entangle.components import AMOUNT, FILLED_IN, FRACTION, Trait
from entangle.defenses.base import Defense, Step, TrainingRun
from entangle.errors import NotApplicableError, UsageError
from entangle.numerics import trees
from entangle.numerics.example_gradients import changing_outputs
from entangle.types import Array, PyTree, Variables

#: The Flax collection that holds the offsets during training.
_SINKS = "logit_sinks"
#: One step at this rate takes up any error, and a higher power could overflow.
_HIGHEST_RATE = 100.0


class LogitSink(Defense):
    """Gives each record a trainable offset on its logits, and drops the offsets at the end.

    An offset learns only from its own record. Where the network keeps getting a record wrong, as it
    does an outlier, the offset takes up the error, and the network no longer has to.

    Attributes:
        strength: The learning rate of the offsets, each on its own record's loss. More defends
            more, and much more stops the network from learning at all.
        focus: Multiplies a record's rate by its loss without the offset, over that of guessing, to
            this power. Outliers then sink fast, and the network keeps learning from the others.
    """

    requires = (Trait.CLASS_LABELS,)

    strength: Annotated[float, AMOUNT] = 0.5
    focus: Annotated[float, AMOUNT] = 0.0

    def with_sinks(self, variables: Variables, outputs: tuple[int, ...]) -> Variables:
        return {**variables, _SINKS: {"offsets": jnp.zeros(outputs)}}

    def without_sinks(self, variables: Variables) -> Variables:
        return {name: value for name, value in variables.items() if name != _SINKS}

    def gradient(
        self, step: Step, params: PyTree, state: Variables, drawn: Array
    ) -> tuple[PyTree, Variables]:
        inputs, targets = trees.take(step.members, drawn)
        offsets = state[_SINKS]["offsets"]

        def objective(params: PyTree, own_offsets: Array) -> tuple[Array, PyTree]:
            logits, updated = step.forward(params, state, inputs, step.key)
            loss = self.loss(step.weighted(logits, targets) + own_offsets, targets, step.epoch)
            return loss, (jax.vmap(self.example_loss)(logits, targets), updated)

        differentiate = jax.grad(objective, (0, 1), has_aux=True)
        (gradient, slopes), (bare_losses, updated) = differentiate(params, offsets[drawn])
        rates = self.strength * (bare_losses / jnp.log(offsets.shape[-1])) ** self.focus
        # The loss is a mean over the batch, and an offset's step must not depend on its size.
        changes = -jnp.minimum(rates, _HIGHEST_RATE)[:, None] * len(drawn) * slopes
        moved = offsets.at[drawn].add(changes)
        return gradient, {**updated, _SINKS: {"offsets": moved}}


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

        def drop(path: str, inputs: Array, outputs: Array) -> Array:
            used = self.units_of(drawn, numbers[path], outputs.shape[-1])
            # This comes before the activation, but ReLU and GELU both keep a zero.
            return outputs * jnp.expand_dims(used, range(1, outputs.ndim - 1))

        with changing_outputs(numbers, drop):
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
