"""A network that learns small photographs in a few epochs, after Jordan's airbench."""

import math
from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from entangle.models import layers
from entangle.types import Array

#: How much a photograph varies along each 2 × 2 Haar pattern, relative to the flat one.
_PATTERN_SPREADS = (1, 1 / 6, 1 / 6, 1 / 20)
#: How much its brightness varies along the flat pattern, for pixels from 0 to 1.
_BRIGHTNESS_SPREAD = 0.8
#: Keeps the faintest patterns from magnifying the noise of rounding and compression.
_NOISE = 0.01


class Airbench(nn.Module):
    """An image classifier that trains best with Muon.

    A fixed layer whitens 2 × 2 patches. Each block is then a convolution, 2 × 2 max pooling and a
    second convolution, with a normalization layer and a GELU after both. A linear head reads each
    channel's maximum.

    Attributes:
        classes: The number of outputs.
        widths: The number of channels in each block.
        norm: `"batch"` for BatchNorm, or `"group"` for GroupNorm.
        dtype: The type to compute in. The weights stay float32.
    """

    takes: ClassVar[str] = "images"

    classes: int
    widths: tuple[int, ...] = (32, 64, 64)
    norm: str = "batch"
    dtype: str = "float32"

    @nn.compact
    def __call__(self, images: Array, train: bool = False) -> Array:
        def convolve(x: Array, width: int) -> Array:
            return nn.Conv(
                width,
                (3, 3),
                use_bias=False,
                dtype=self.dtype,
                kernel_init=_near_identity,
                conv_general_dilated=layers.convolve,
            )(x)

        def activate(x: Array) -> Array:
            return nn.gelu(layers.normalize(x, self.norm, self.dtype, train))

        x = whiten(images).astype(self.dtype)
        x = nn.gelu(jnp.concatenate([x, -x], axis=-1))
        for width in self.widths:
            x = activate(layers.halve(convolve(x, width)))
            x = activate(convolve(x, width))
        features = x.max((1, 2))
        # Muon's steps have the same size at any width, so a wider head needs a smaller factor.
        factor = 2 / math.sqrt(features.shape[-1])
        return nn.Dense(self.classes, use_bias=False, dtype=self.dtype)(factor * features)


def whiten(images: Array) -> Array:
    """Gives each 2 × 2 patch of a photograph as roughly uncorrelated values of unit size.

    The filters are constants, and not fitted to any records, so they can leak nothing.
    """
    padding = "VALID" if min(images.shape[1:3]) > 1 else "SAME"
    filters = whitening_filters(images.shape[-1])
    centered = images.astype(jnp.float32) - 0.5
    return layers.convolve(
        centered, jnp.asarray(filters), (1, 1), padding, dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def whitening_filters(channels: int) -> np.ndarray:
    """Each Haar pattern in each color of a cosine basis, divided by its usual spread.

    For RGB, those colors are brightness, red against blue, and green against purple.
    """
    haar = np.array([[1, 1], [1, -1]]) / math.sqrt(2)
    order = np.arange(channels)
    colors = np.cos(np.pi * np.outer(order + 0.5, order) / channels)
    colors /= np.linalg.norm(colors, axis=0)
    basis = np.kron(np.kron(haar, haar), colors)
    spreads = np.kron(_PATTERN_SPREADS, _BRIGHTNESS_SPREAD / (1 + order) ** 2)
    return (basis / np.hypot(spreads, _NOISE)).reshape(2, 2, channels, -1).astype(np.float32)


def _near_identity(key: Array, shape: tuple[int, ...], dtype: jnp.dtype) -> Array:
    """Filters that start by passing their inputs on, plus noise.

    Without the noise most of θ₀ would be zero. Rewinding would then be removal, and anyone could
    read the mask off the weights.
    """
    noise = nn.initializers.lecun_normal()(key, shape, dtype)
    return (0.5 * noise).at[1, 1].add(jnp.eye(shape[2], shape[3], dtype=dtype))
