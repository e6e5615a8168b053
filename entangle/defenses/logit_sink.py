"""The logit sink: the simplest place outside a network in which a record can be memorized."""

from typing import Annotated

import jax
import jax.numpy as jnp

from entangle.components.base import Trait
from entangle.components.rules import AMOUNT
from entangle.defenses.base import Defense, Step
from entangle.numerics import trees
from entangle.types import Array, PyTree, Variables

_SINKS = "logit_sinks"
#: One step at this rate takes up any error, and a higher power could overflow.
_FASTEST = 100.0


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
        (inputs, targets), offsets = trees.take(step.members, drawn), state[_SINKS]["offsets"]

        def objective(params: PyTree, own: Array) -> tuple[Array, PyTree]:
            logits, updated = step.forward(params, state, inputs, step.key)
            loss = self.loss(step.weighted(logits, targets) + own, targets, step.epoch)
            return loss, (jax.vmap(self.example_loss)(logits, targets), updated)

        differentiate = jax.grad(objective, (0, 1), has_aux=True)
        (gradient, slopes), (bare, updated) = differentiate(params, offsets[drawn])
        rates = self.strength * (bare / jnp.log(offsets.shape[-1])) ** self.focus
        # The loss is a mean over the batch, and an offset's step must not depend on its size.
        moved = offsets.at[drawn].add(-jnp.minimum(rates, _FASTEST)[:, None] * len(drawn) * slopes)
        return gradient, {**updated, _SINKS: {"offsets": moved}}
