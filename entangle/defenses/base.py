"""What a defense is. Each method's default is plain training."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import jax
from flax import struct

from entangle.numerics import losses, trees
from entangle.types import Array, Examples, PyTree, Variables


class Step(NamedTuple):
    """What the training engine hands a defense for one step."""

    key: Array
    epoch: Array
    batch_size: int
    members: Examples
    reference: Examples
    #: `forward(params, state, inputs, key) -> (logits, state)`, augmented and in training mode.
    forward: Callable[[PyTree, Variables, Array, Array], tuple[Array, Variables]]
    #: As from `Network.vector_layers`.
    vector_layers: tuple[str, ...] = ()


class Setting(NamedTuple):
    """What a defense is about to train, and for how long."""

    classes: int
    records: int
    batch_size: int
    steps: int
    has_batch_norm: bool = False


class Defense(struct.PyTreeNode):
    """A way to train: how batches are drawn, how their gradient is formed, and what is released.

    A defense's fields are pytree leaves, so new numbers compile nothing.
    """

    #: Whether it makes sense when each record is a sequence of predictions.
    for_sequences: ClassVar[bool] = True
    #: Whether it trains on the reference set, whose records then need an audit of their own.
    uses_reference: ClassVar[bool] = False
    #: Whether `release` changes the outputs.
    masks_outputs: ClassVar[bool] = False
    #: Roughly how many plain steps one of its steps costs.
    cost: ClassVar[float] = 1.0

    def objection(self, setting: Setting) -> str | None:
        """Why it cannot work in this setting, if it cannot."""
        return None

    def calibrated(self, setting: Setting) -> Self:
        """The same defense, with any number that follows from the setting filled in."""
        return self

    def guarantee(self, setting: Setting) -> dict[str, Any] | None:
        """What it proves about the training that it does, if anything."""
        return None

    def training_set(self, members: Examples, reference: Examples, taught: Any) -> Examples:
        """What to train on. `taught` is a teacher's logits, for a defense that has one."""
        return members

    def draw(self, key: Array, records: int, batch_size: int) -> Array:
        """One epoch's batches, along the first axis. The records left over differ each epoch."""
        steps = records // batch_size
        return jax.random.permutation(key, records)[: steps * batch_size].reshape(steps, -1)

    def loss(self, logits: Array, targets: Array, epoch: Array) -> Array:
        """The loss of a batch."""
        return jax.vmap(losses.cross_entropy)(logits, targets).mean()

    def gradient(
        self, step: Step, params: PyTree, state: Variables, drawn: Array
    ) -> tuple[PyTree, Variables]:
        """The gradient for one batch from `draw`, and the model's updated state."""
        inputs, targets = trees.take(step.members, drawn)

        def objective(params: PyTree) -> tuple[Array, Variables]:
            logits, updated = step.forward(params, state, inputs, step.key)
            return self.loss(logits, targets, step.epoch), updated

        return jax.grad(objective, has_aux=True)(params)

    def release(self, logits: Array, random_logits: Array) -> Array:
        """What users of the model see, given also its logits on as many random inputs."""
        return logits
