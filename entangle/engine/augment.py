"""Random crops and flips, on the device."""

import jax
import jax.numpy as jnp

from entangle.types import Array


def crop_and_flip(key: Array, images: Array) -> Array:
    """Shifts each image by up to an eighth of its size, filling with black, and mirrors half."""
    count, height, width, _ = images.shape
    margin = min(height, width) // 8
    padded = jnp.pad(images, ((0, 0), (margin, margin), (margin, margin), (0, 0)))
    shift_key, flip_key = jax.random.split(key)
    shifts = jax.random.randint(shift_key, (count, 2), 0, 2 * margin + 1)

    def crop(image: Array, shift: Array) -> Array:
        return jax.lax.dynamic_slice(image, (shift[0], shift[1], 0), images.shape[1:])

    cropped = jax.vmap(crop)(padded, shifts)
    flips = jax.random.bernoulli(flip_key, shape=(count, 1, 1, 1))
    return jnp.where(flips, mirror(cropped), cropped)


def mirror(images: Array) -> Array:
    """Flips a batch of images left to right."""
    return images[:, :, ::-1]


def shift(images: Array, pixels: Array) -> Array:
    """Moves a batch of images down and to the right, repeating the edge that comes into view."""
    down, across = (jnp.clip(jnp.arange(size) - pixels, 0, size - 1) for size in images.shape[1:3])
    return images[:, down][:, :, across]
