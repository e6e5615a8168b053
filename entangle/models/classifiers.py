"""The built-in classifiers, which train from scratch."""

import math
from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import ArrayLike

from entangle.models import layers
from entangle.models.layers import Block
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


class SquashedMLP(MLP):
    """An MLP that first draws in the long tails of standardized inputs. It keeps 0 and 1."""

    @staticmethod
    def squashed(inputs: ArrayLike) -> Array:
        """Returns what the first layer gets."""
        return jnp.arcsinh(2 * inputs) / math.asinh(2)

    def __call__(self, inputs: Array) -> Array:
        return super().__call__(self.squashed(inputs))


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
        for width in self.widths:
            convolution = nn.Conv(
                width,
                (3, 3),
                use_bias=False,
                dtype=self.dtype,
                conv_general_dilated=layers.convolve,
            )
            x = layers.halve(convolution(x))
            x = nn.relu(layers.normalize(x, self.norm, self.dtype, train))
        x = nn.relu(nn.Dense(64, dtype=self.dtype)(x.reshape(len(x), -1)))
        return nn.Dense(self.classes, dtype=self.dtype)(x)


class ResNet18(nn.Module):
    """An image classifier made of stages of two residual blocks each.

    Attributes:
        classes: The number of outputs.
        widths: The number of channels in each stage. Each after the first halves the resolution.
        norm: `"batch"` for BatchNorm, or `"group"` for GroupNorm.
        dtype: The type to compute in. The weights stay float32.
    """

    takes: ClassVar[str] = "images"

    classes: int
    widths: tuple[int, ...] = (64, 128, 256, 512)
    norm: str = "batch"
    dtype: str = "float32"

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        def unit(x: Array, width: int, window: int = 3, stride: int = 1) -> Array:
            shape = (window, window)
            padding = window // 2
            x = nn.Conv(width, shape, stride, padding, use_bias=False, dtype=self.dtype)(x)
            return layers.normalize(x, self.norm, self.dtype, train)

        x = nn.relu(unit(x, self.widths[0]))
        for stage, width in enumerate(self.widths):
            for stride in (2 if stage else 1, 1):
                change = unit(nn.relu(unit(x, width, stride=stride)), width)
                x = nn.relu(change + (x if stride == 1 else unit(x, width, 1, stride)))
        return nn.Dense(self.classes, dtype=self.dtype)(x.mean((1, 2)))


class ViT(nn.Module):
    """An image classifier that runs a transformer on square patches, and averages over them.

    Attributes:
        classes: The number of outputs.
        width: The size of each patch's vector.
        depth: The number of transformer blocks.
        heads: The number of attention heads in a block.
        patch: The side of a patch, in pixels.
        dtype: The type to compute in. The weights stay float32.
    """

    takes: ClassVar[str] = "images"

    classes: int
    width: int = 192
    depth: int = 6
    heads: int = 4
    patch: int = 4
    dtype: str = "float32"

    @nn.compact
    def __call__(self, images: Array) -> Array:
        patch = self.patch, self.patch
        x = nn.Conv(self.width, patch, patch, dtype=self.dtype, name="patch_embedding")(images)
        x = x.reshape(len(x), -1, self.width)
        positions = self.param("position_embedding", nn.initializers.normal(0.02), x.shape[1:])
        x = x + positions.astype(self.dtype)
        for index in range(self.depth):
            x = Block(self.heads, causal=False, dtype=self.dtype, name=f"h_{index}")(x)
        x = nn.LayerNorm(dtype=self.dtype)(x).mean(1)
        return nn.Dense(self.classes, dtype=self.dtype)(x)
