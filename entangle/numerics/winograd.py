"""3 × 3 convolutions on CPU by Winograd's F(4 × 4, 3 × 3), with a quarter of the multiplications.

A tile of 6 × 6 inputs and the kernel are each transformed to 36 points. At each point the channels
mix by one matrix product, and a last transform gives 4 × 4 outputs (Lavin and Gray 2016). The
transforms are matrix products too, since XLA runs those far faster than sums of slices. The batch
goes through in blocks that stay in the cache.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from entangle.types import Array

Padding = tuple[tuple[int, int], tuple[int, int]]
_TILE = 4
_POINTS = 6
#: A block has about this many tiles, or more if the kernel is so large that reading it dominates.
_BLOCK_TILES = 96
#: With fewer channels or images than these, the transforms cost more than they save.
_LEAST_CHANNELS = 16
_LEAST_IMAGES = 8


def _evaluation(terms: int) -> np.ndarray:
    """Evaluates a polynomial at five points and infinity. These points round less than ±2 do."""
    finite = np.vander([0, 1, -1, 0.5, -2], terms, increasing=True)
    return np.vstack([finite, np.eye(terms)[-1]])


_OF_INPUTS = np.linalg.inv(_evaluation(_POINTS)).T.round(12).astype(np.float32)
_OF_OUTPUTS = _evaluation(_TILE).astype(np.float32)
_OF_KERNEL = np.kron(_evaluation(3), _evaluation(3)).astype(np.float32)


def suits(images: Array, kernel: Array) -> bool:
    """Whether this is the faster way for a convolution with a stride of 1."""
    batch, height, width, _ = images.shape
    channels = min(kernel.shape[2:])
    return (
        kernel.shape[:2] == (3, 3)
        and images.dtype in (jnp.float32, jnp.bfloat16)
        and not jax.export.is_symbolic_dim(batch)
        and batch >= _LEAST_IMAGES
        and channels >= _LEAST_CHANNELS
        and 3 <= min(height, width) <= max(height, width) <= min(2 * channels, 64)
        and batch * _tiles(height) * _tiles(width) >= channels
    )


def convolve(images: Array, kernel: Array, padding: Padding) -> Array:
    """Convolves NHWC images with an HWIO kernel."""
    (top, bottom), (left, right) = padding
    size = images.shape[1] + top + bottom - 2, images.shape[2] + left + right - 2
    mixers = _kernel_points(kernel)

    def convolve_block(block: Array) -> Array:
        return _pixels(_points(block, _OF_INPUTS, (top, left), size) @ mixers, size)

    blocks = lax.map(convolve_block, _split(images, _block_size(images, kernel)))
    return _joined(blocks, images)


def gradients(
    images: Array, kernel: Array, cotangent: Array, padding: Padding
) -> tuple[Array, Array]:
    """The gradients of `convolve` for its images and its kernel.

    The first is a convolution of the cotangent with the flipped kernel. The second reuses the
    cotangent's points.
    """
    size = images.shape[1], images.shape[2]
    margins = 2 - padding[0][0], 2 - padding[1][0]
    mixers = _kernel_points(kernel[::-1, ::-1].swapaxes(2, 3))

    def add_block(total: Array, blocks: tuple[Array, Array]) -> tuple[Array, Array]:
        inputs = _points(blocks[0], _OF_OUTPUTS, (0, 0), size)
        errors = _points(blocks[1], _OF_INPUTS, margins, size)
        return total + inputs.mT @ errors, _pixels(errors @ mixers, size)

    block_size = _block_size(images, kernel)
    blocks = _split(images, block_size), _split(cotangent, block_size)
    to_mixers, to_images = lax.scan(add_block, jnp.zeros_like(mixers.mT), blocks)
    to_flipped = jnp.tensordot(_OF_KERNEL.T, to_mixers, 1).reshape(kernel.shape)
    return _joined(to_images, images), to_flipped[::-1, ::-1].astype(kernel.dtype)


def _tiles(pixels: int) -> int:
    return math.ceil(pixels / _TILE)


def _block_size(images: Array, kernel: Array) -> int:
    """How many images go through at once. A divisor of the batch saves filling the last block."""
    batch, height, width, _ = images.shape
    tiles = max(_BLOCK_TILES, *kernel.shape[2:])
    best = min(math.ceil(tiles / (_tiles(height) * _tiles(width))), batch)
    near = range(math.ceil(best / 2), 2 * best + 1)
    return min(near, key=lambda size: (-batch % size, abs(size - best)))


def _split(images: Array, block_size: int) -> Array:
    filled = jnp.pad(images, ((0, -len(images) % block_size), (0, 0), (0, 0), (0, 0)))
    return filled.reshape(-1, block_size, *images.shape[1:]).astype(jnp.float32)


def _joined(blocks: Array, like: Array) -> Array:
    return blocks.reshape(-1, *blocks.shape[2:])[: len(like)].astype(like.dtype)


def _kernel_points(kernel: Array) -> Array:
    """`[points, inputs, outputs]`."""
    return jnp.tensordot(_OF_KERNEL, kernel.reshape(9, *kernel.shape[2:]), 1)


def _points(
    block: Array, transform: np.ndarray, margins: tuple[int, int], size: tuple[int, int]
) -> Array:
    """`[points, tiles, channels]`, for the tiles that cover an output of that size."""
    count, height, width, channels = block.shape
    down = _along_axis(transform, height, margins[0], _tiles(size[0]))
    across = _along_axis(transform, width, margins[1], _tiles(size[1]))
    # Fused with the reshape, the loop's slice of the batch is copied one number at a time.
    block = lax.optimization_barrier(block)
    rows = _times_each(down, block.reshape(count, height, -1))
    rows = rows.reshape(count, _POINTS, -1, width, channels).transpose(1, 3, 2, 0, 4)
    return _times_each(across, rows.reshape(_POINTS, width, -1)).reshape(_POINTS**2, -1, channels)


def _along_axis(transform: np.ndarray, pixels: int, margin: int, tiles: int) -> np.ndarray:
    """`[points × tiles, pixels]`: pads an axis, cuts it into tiles and transforms each."""
    places = np.arange(transform.shape[1]) + _TILE * np.arange(tiles)[:, None] - margin
    chosen = places[..., None] == np.arange(pixels)
    return np.einsum("pi,tix->ptx", transform, chosen).reshape(-1, pixels)


def _pixels(points: Array, size: tuple[int, int]) -> Array:
    """Turns `[points, tiles, channels]` into a block of images of that size."""
    down, across = map(_tiles, size)
    channels = points.shape[-1]
    rows = jnp.matmul(_OF_OUTPUTS.T, points.reshape(_POINTS, -1))
    tiles = _times_each(_OF_OUTPUTS.T, rows.reshape(_TILE, _POINTS, -1))
    tiles = tiles.reshape(_TILE, _TILE, across, down, -1, channels).transpose(4, 3, 0, 2, 1, 5)
    return tiles.reshape(-1, down * _TILE, across * _TILE, channels)[:, : size[0], : size[1]]


def _times_each(matrix: np.ndarray, stack: Array) -> Array:
    """`matrix @ stack`. Without the copies of the matrix, XLA would transpose the stack twice."""
    return lax.batch_matmul(jnp.broadcast_to(matrix, (len(stack), *matrix.shape)), stack)
