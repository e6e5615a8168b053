"""Boosted trees as a Flax module, so that they are audited, stored and exported as networks are."""

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import ArrayLike

from entangle.types import Array, Variables


class BoostedTrees(nn.Module):
    """A sum of complete binary trees. Each lists its forks level by level, from left to right.

    A record goes right where its input is above the fork's threshold.

    Attributes:
        classes: The number of outputs. Beyond two, each round has a tree for each class.
    """

    classes: int
    rounds: int
    depth: int

    @property
    def shape(self) -> tuple[int, int]:
        """The rounds, and the trees in each."""
        return self.rounds, self.classes if self.classes > 2 else 1

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        forks = *self.shape, 2**self.depth - 1
        features = self.variable("forks", "features", jnp.zeros, forks, jnp.int32).value
        thresholds = self.variable("forks", "thresholds", jnp.zeros, forks).value
        leaves = self.param("leaves", nn.initializers.zeros, (*self.shape, 2**self.depth))
        bias = self.param("bias", nn.initializers.zeros, (self.classes,))
        # With the records last, each fork is one comparison of whole vectors.
        columns = jnp.asarray(inputs).reshape(len(inputs), -1).T
        values = leaves[..., None]
        for level in reversed(range(self.depth)):
            own = slice(2**level - 1, 2 ** (level + 1) - 1)
            goes_right = columns[features[..., own]] > thresholds[..., own, None]
            # ONNX's converter gets the shapes of `jnp.where` wrong here.
            values = goes_right * values[:, :, 1::2] + ~goes_right * values[:, :, ::2]
        margins = values[:, :, 0].sum(0).T
        if self.classes == 2:  # The trees give the second class's lead.
            margins = jnp.concatenate([jnp.zeros_like(margins), margins], -1)
        return margins + bias


def variables_of(
    features: ArrayLike, thresholds: ArrayLike, leaves: Array, bias: Array
) -> Variables:
    """Arranges the arrays as the module takes them."""
    forks = {"features": features, "thresholds": thresholds}
    return {"forks": forks, "params": {"leaves": leaves, "bias": bias}}
