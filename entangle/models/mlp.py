"""A multilayer perceptron."""

from typing import ClassVar

import flax.linen as nn

from entangle.types import Array


class MLP(nn.Module):
    """A classifier that flattens its inputs and passes them through dense layers with ReLU.

    Attributes:
        classes: The number of outputs.
        widths: The size of each hidden layer. With none, the model is linear.
        dtype: The type to compute in. The weights stay float32.
    """

    dense_on_vectors: ClassVar[bool] = True

    classes: int
    widths: tuple[int, ...] = (256, 128)
    dtype: str = "float32"

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        x = inputs.reshape(len(inputs), -1)
        for width in self.widths:
            x = nn.relu(nn.Dense(width, dtype=self.dtype)(x))
        return nn.Dense(self.classes, dtype=self.dtype)(x)
