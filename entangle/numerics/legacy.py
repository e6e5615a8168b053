"""The forms in which earlier releases traced a user's code. They are hashed, and never run.

Stored stages are keyed by the traced program, with our own code in it. So a faster form of an
operation must not reach that trace. Even the names of these functions are part of the hash.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from entangle.types import Array

#: True while a program is traced for its hash.
for_hash = jax.make_user_context(False)

Pair = tuple[int, int]
_LAYOUT = ("NHWC", "HWIO", "NHWC")
_FEW_CHANNELS = 16
_NEIGHBORS = 4


def _in_any_layout(
    layout: lax.ConvDimensionNumbers,
    strides: Pair,
    padding: tuple[Pair, Pair],
    images: Array,
    kernel: Array,
) -> Array:
    """Transposes a convolution's operands to the fast layout, and its result back."""
    batch, features, *spatial = layout.lhs_spec
    outputs, inputs, *window = layout.rhs_spec
    result = _convolve(
        images.transpose(batch, *spatial, features),
        kernel.transpose(*window, inputs, outputs),
        strides,
        padding,
    )
    batch, features, *spatial = layout.out_spec
    return jnp.moveaxis(result, range(4), (batch, *spatial, features))


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _convolve(images: Array, kernel: Array, strides: Pair, padding: tuple[Pair, Pair]) -> Array:
    return _widened(images, kernel, strides, padding)


def _widened(
    images: Array, kernel: Array, strides: Pair, padding: Sequence[Pair], dilation: Pair = (1, 1)
) -> Array:
    """Computes a convolution, widening it if it has too few channels for XLA's fast kernel.

    To widen it, several neighboring output columns are computed at once, as extra channels.
    """
    columns = images.shape[2] + sum(padding[1]) - kernel.shape[1] + 1
    together = 1 << (_FEW_CHANNELS // kernel.shape[3]).bit_length()
    plain = strides == dilation == (1, 1) and columns % together == 0
    if not plain or max(kernel.shape[2:]) > _FEW_CHANNELS:
        return lax.conv_general_dilated(images, kernel, strides, padding, dilation, None, _LAYOUT)
    wide = lax.optimization_barrier(_shifted_right(kernel, 1, together))
    result = lax.conv_general_dilated(images, wide, (1, together), padding, None, None, _LAYOUT)
    return result.reshape(*result.shape[:2], columns, -1)


def _shifted_right(array: Array, axis: int, copies: int) -> Array:
    """Shifts copies of an array by 0, 1, ... along an axis, and joins them as channels."""
    margins = [[(0, 0)] * array.ndim for _ in range(copies)]
    for shift, margin in enumerate(margins):
        margin[axis] = shift, copies - 1 - shift
    return jnp.concatenate([jnp.pad(array, margin) for margin in margins], axis=-1)


def _forward(
    images: Array, kernel: Array, strides: Pair, padding: tuple[Pair, Pair]
) -> tuple[Array, tuple[Array, Array]]:
    return _convolve(images, kernel, strides, padding), (images, kernel)


def _backward(
    strides: Pair, padding: tuple[Pair, Pair], saved: tuple[Array, Array], cotangent: Array
) -> tuple[Array, Array]:
    images, kernel = saved
    # The barrier keeps XLA from folding the transpose back into the convolution's layout.
    flipped = lax.optimization_barrier(kernel[::-1, ::-1].swapaxes(2, 3))
    margins = [
        (window - 1 - before, size + before - 1 - (steps - 1) * stride)
        for window, (before, _), size, steps, stride in zip(
            kernel.shape[:2], padding, images.shape[1:3], cotangent.shape[1:3], strides, strict=True
        )
    ]
    to_images = _widened(cotangent, flipped, (1, 1), margins, strides)
    return to_images, _kernel_gradient(images, cotangent, kernel.shape, strides, padding)


def _kernel_gradient(
    images: Array, cotangent: Array, shape: Sequence[int], strides: Pair, padding: tuple[Pair, Pair]
) -> Array:
    """The kernel's gradient as a matrix product, which stays fast under `vmap` too."""
    rows, columns, inputs, outputs = shape
    cotangent = lax.optimization_barrier(cotangent)  # Or each shifted copy computes it again.
    if inputs < 8 and strides[1] == 1 and cotangent.shape[2] % _NEIGHBORS == 0:
        # With few inputs, patches are cheap. One wider patch serves several neighboring outputs.
        window = rows, columns + _NEIGHBORS - 1
        patches = _patches(images, window, (strides[0], _NEIGHBORS), padding)
        wide = _product(patches, cotangent).reshape(*window, inputs, _NEIGHBORS, outputs)
        by_neighbor = (wide[:, i : i + columns, :, i] for i in range(_NEIGHBORS))
        return functools.reduce(jnp.add, by_neighbor)
    # Shifting the images down and the cotangent right copies far less than whole patches would.
    moved = columns if strides[1] == 1 else 1
    patches = _patches(images, (rows, columns // moved), strides, padding)
    product = _product(patches, _shifted_right(cotangent, 2, moved))
    return product.reshape(rows, -1, inputs, moved, outputs).swapaxes(2, 3).reshape(shape)


def _product(patches: Array, cotangent: Array) -> Array:
    flat = patches.reshape(-1, patches.shape[-1])
    return flat.T @ cotangent.reshape(len(flat), -1)


def _patches(
    images: Array, window: tuple[int, ...], strides: Pair, padding: tuple[Pair, Pair]
) -> Array:
    """`[batch, rows, columns, window × channels]`: what the kernel sees at each position."""
    padded = jnp.pad(images, ((0, 0), *padding, (0, 0)))
    batch, height, width, channels = padded.shape
    rows = height - window[0] + 1
    columns = width - window[1] + 1
    shifts = [
        lax.slice(padded, (0, i, j, 0), (batch, i + rows, j + columns, channels), (1, *strides, 1))
        for i in range(window[0])
        for j in range(window[1])
    ]
    return jnp.concatenate(shifts, axis=-1)


_convolve.defvjp(_forward, _backward)


convolution = _in_any_layout
