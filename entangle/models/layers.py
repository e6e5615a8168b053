"""The layers and blocks that several models share."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from entangle.numerics.convolutions import is_tuning, pads_channels, stored
from entangle.types import Array


def normalize(x: Array, kind: str, dtype: str, train: bool) -> Array:
    """Adds BatchNorm to the calling module if `kind` is `"batch"`, and else GroupNorm."""
    if kind == "batch":
        return nn.BatchNorm(not train, momentum=0.9, dtype=dtype)(x)
    return nn.GroupNorm(math.gcd(max(x.shape[-1] // 8, 1), 32, x.shape[-1]), dtype=dtype)(x)


def convolve(
    images: Array, kernel: Array, strides: Sequence[int], *args: Any, **options: Any
) -> Array:
    """`lax.conv_general_dilated` with the channels last. It may pad three channels to four.

    On CPU, XLA's kernel can take three times as long for three channels as for four. With a stride
    of 1, `fast_in_loops` does not use that kernel.
    """
    is_replaced = is_tuning() and max(strides) == 1
    if images.shape[-1] == 3 and pads_channels.get() and not is_replaced:
        images = jnp.pad(images, ((0, 0), (0, 0), (0, 0), (0, 1)))
        kernel = jnp.pad(kernel, ((0, 0), (0, 0), (0, 1), (0, 0)))
    return jax.lax.conv_general_dilated(images, kernel, strides, *args, **options)


def halve(x: Array) -> Array:
    """2 × 2 max pooling, with a gradient that is much faster on CPU than `nn.max_pool`'s."""
    batch, height, width, channels = x.shape
    if min(height, width) < 2:
        return x
    even = x[:, : height // 2 * 2, : width // 2 * 2]
    windows = even.reshape(batch, height // 2, 2, width // 2, 2, channels)
    # Storing the windows of a cropped image would copy it.
    return stored(_peaks(stored(windows) if even.shape == x.shape else windows))


@jax.custom_jvp
def _peaks(windows: Array) -> Array:
    return functools.reduce(jnp.maximum, _corners(windows))


@_peaks.defjvp
def _peaks_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (windows,) = primals
    peaks = _peaks(windows)
    ties = sum((corner == peaks).astype(peaks.dtype) for corner in _corners(windows))
    passed = jnp.where(windows == peaks[:, :, None, :, None], tangents[0], 0)
    return peaks, passed.sum((2, 4)) / ties


def _corners(windows: Array) -> list[Array]:
    return [windows[:, :, row, :, column] for row in (0, 1) for column in (0, 1)]


class Block(nn.Module):
    """Self-attention, then an MLP, each after a LayerNorm and added to its input."""

    heads: int
    causal: bool
    dtype: str = "float32"

    @nn.compact
    def __call__(
        self, x: Array, adapt: Callable[[str, Array, Array], Array] | None = None
    ) -> Array:
        """`adapt(name, inputs, outputs)` may change what a dense layer gives."""

        def dense(name: str, x: Array, outputs: int) -> Array:
            y = nn.Dense(outputs, dtype=self.dtype, name=name)(x)
            return adapt(name, x, y) if adapt else y

        width = x.shape[-1]
        norm = functools.partial(nn.LayerNorm, epsilon=1e-5, dtype=self.dtype)
        projected = dense("attn_c_attn", norm(name="ln_1")(x), 3 * width)
        parts = jnp.split(projected.reshape(*x.shape[:2], 3 * self.heads, -1), 3, axis=2)
        attended = jax.nn.dot_product_attention(*parts, is_causal=self.causal)
        x = x + dense("attn_c_proj", attended.reshape(x.shape), width)
        hidden = nn.gelu(dense("mlp_c_fc", norm(name="ln_2")(x), 4 * width))
        return x + dense("mlp_c_proj", hidden, width)
