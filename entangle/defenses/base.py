"""What a defense is. Each method's default is plain training."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
from flax import struct

from entangle import losses, trees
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


class Defense(struct.PyTreeNode):
    """A way to train: how batches are drawn, and how their gradient is formed.

    A defense's fields are pytree leaves, so new numbers compile nothing.
    """

    #: Whether it makes sense when each record is a sequence of predictions.
    for_sequences: ClassVar[bool] = True

    def objection(self, classes: int) -> str | None:
        """Why these settings cannot work for this many classes, if they cannot."""
        return None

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
