"""A convolutional network small enough to audit on a laptop."""

from typing import Any, ClassVar

import flax.linen as nn

from entangle.models import layers
from entangle.types import Array


class CNN(nn.Module):
    """A small image classifier with convolutional blocks and one hidden dense layer.

    Each block is a 3 × 3 convolution, 2 × 2 max pooling, a normalization layer and a ReLU.

    Attributes:
        classes: The number of outputs.
        widths: The number of channels in each block.
        norm: `"group"` for GroupNorm, or `"batch"` for BatchNorm.
        dtype: The type to compute in. The weights stay float32.
    """

    takes: ClassVar[str] = "images"
    dense_on_vectors: ClassVar[bool] = True

    classes: int
    widths: tuple[int, ...] = (16, 32)
    norm: str = "group"
    dtype: str = "float32"

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        options: dict[str, Any] = {"dtype": self.dtype, "conv_general_dilated": layers.convolve}
        for width in self.widths:
            x = layers.halve(nn.Conv(width, (3, 3), use_bias=False, **options)(x))
            x = nn.relu(layers.normalize(x, self.norm, self.dtype, train))
        x = nn.relu(nn.Dense(64, dtype=self.dtype)(x.reshape(len(x), -1)))
        return nn.Dense(self.classes, dtype=self.dtype)(x)
