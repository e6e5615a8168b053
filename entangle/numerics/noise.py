"""Draws the numbers of `jax.random.normal`, faster on CPU.

There, JAX runs the rounds of its generator in a loop, which passes over memory in each turn.
Written out, they fuse into one pass. The generator is Threefry-2x32 (Salmon et al. 2011).
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from entangle.types import Array

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)


def normal(key: Array, shape: tuple[int, ...], dtype: Any = jnp.float32) -> Array:
    """Returns standard normal noise."""
    is_default = jax.random.key_impl(key) == "threefry2x32" and dtype == jnp.float32
    is_default &= jax.config.values["jax_threefry_partitionable"]
    if not is_default or jax.default_backend() != "cpu" or math.prod(shape) >= 2**32:
        return jax.random.normal(key, shape, dtype)
    bits = _threefry(jax.random.key_data(key), lax.iota(jnp.uint32, math.prod(shape)))
    # The top 23 bits become the fraction of a float from 1 to 2.
    unit = lax.bitcast_convert_type(bits >> 9 | np.float32(1).view(np.uint32), jnp.float32) - 1
    above_minus_one = np.nextafter(np.float32(-1), np.float32(0))
    return (np.float32(math.sqrt(2)) * lax.erf_inv(2 * unit + above_minus_one)).reshape(shape)


def _threefry(key: Array, counters: Array) -> Array:
    words = key[0], key[1], key[0] ^ key[1] ^ _PARITY
    left, right = words[0], counters + words[1]
    for group in range(1, 6):
        for distance in _ROTATIONS[(group - 1) % 2]:
            left += right
            right = (right << distance | right >> (32 - distance)) ^ left
        left += words[group % 3]
        right += words[(group + 1) % 3] + np.uint32(group)
    return left ^ right
