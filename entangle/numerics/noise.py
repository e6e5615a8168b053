"""Gaussian noise for differential privacy.

`jax.random.normal` makes a float32 from 23 random bits, and so never passes 5.4 deviations. An
output beyond that could come only from the record that the noise should hide. This takes 63 bits.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from entangle.types import Array

#: The noise ends at 9.1 deviations, and its tails are still finely drawn at so many.
REACH = 8.5
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


def normal(key: Array, shape: tuple[int, ...], dtype: DTypeLike = jnp.float32) -> Array:
    """Returns standard normal noise."""
    return from_bits(*_two_words(key, shape)).astype(dtype)


def from_bits(high: Array, low: Array) -> Array:
    """Turns two random uint32 into a normal number. The highest bit is its sign."""
    # A float resolves a small probability finely, but not one near 1, so both tails use the lower.
    below_half = (high << 1 >> 1).astype(jnp.float32) + (low.astype(jnp.float32) + 0.5) * 2.0**-32
    lower = jax.scipy.special.ndtri(below_half * 2.0**-32)
    return jnp.where(high >> 31, -lower, lower)


def _two_words(key: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    is_default = jax.random.key_impl(key) == "threefry2x32"
    if not is_default or math.prod(shape) >= 2**32:
        high, low = jax.random.bits(key, (2, *shape), jnp.uint32)
        return high, low
    counters = lax.iota(jnp.uint32, math.prod(shape)).reshape(shape)
    return _threefry(jax.random.key_data(key), counters)


def _threefry(key: Array, counters: Array) -> tuple[Array, Array]:
    """Threefry-2x32 (Salmon et al. 2011), which is JAX's own generator.

    On CPU, JAX runs its rounds in a loop, which passes over memory in each turn. Written out, they
    fuse into one pass.
    """
    words = key[0], key[1], key[0] ^ key[1] ^ _PARITY
    left = words[0]
    right = counters + words[1]
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            left += right
            right = (right << distance | right >> (32 - distance)) ^ left
        left += words[group % 3]
        right += words[(group + 1) % 3] + np.uint32(group)
    return left, right
