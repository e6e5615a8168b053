"""Randomness that is fit for privacy: Gaussian noise, and keys that nobody can guess.

`jax.random.normal` makes a float32 from 23 random bits, and so never passes 5.4 deviations. An
output beyond that could come only from the record that the noise should hide. `normal` takes 63.

JAX's default keys hold 64 bits, few enough to try them all. Those of published models hold 256,
and draw from the cipher ChaCha20 (RFC 8439). JAX's own `threefry4x32` would serve, but XLA takes
minutes to compile a few of its splits in a row on CPU.
"""

import functools
import math
import secrets

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from entangle.types import Array

#: The noise ends at 9.1 deviations, and its tails are still finely drawn at so many.
REACH = 8.5
#: A minimax fit, from the highest power down. It gives the quantile to a relative 6e-8.
_ABOVE = (
    -8.8775346e-7,
    -1.4033988e-4,
    -1.4261606e-4,
    -0.021415135,
    0.065686814,
    -0.9789287,
    1.5707965,
)
_BELOW = 1.2134933e-7, 3.609329e-5, 4.6586155e-4, 0.004365012, 0.041976072, 0.12643944, 1.0
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_PARITY = np.uint32(0x1BD11BDA)
_CONSTANTS = np.frombuffer(b"expand 32-byte k", "<u4")
#: The first word of the nonce, which keeps the uses of one key apart.
_SPLIT, _FOLD_IN, _BITS = range(3)


def normal(key: Array, shape: tuple[int, ...], dtype: DTypeLike = jnp.float32) -> Array:
    """Returns standard normal noise."""
    # The barrier keeps it flat, since XLA draws what a row leaves of a vector one by one.
    flat = lax.optimization_barrier(from_bits(*_two_words(key, (math.prod(shape),))))
    return flat.reshape(shape).astype(dtype)


def from_bits(high: Array, low: Array) -> Array:
    """Turns two random uint32 into a normal number. The highest bit is its sign."""
    # A float resolves a small probability finely, but not one near 1, so both tails use the lower.
    below_half = (high << 1 >> 1).astype(jnp.float32) + (low.astype(jnp.float32) + 0.5) * 2.0**-32
    # A CPU overlaps the turns of two short loops better than those of one long one.
    signed = lax.optimization_barrier(jnp.where(high >> 31, -below_half, below_half))
    return jnp.sign(signed) * _lower_quantile(jnp.abs(signed) * 2.0**-32)


def _lower_quantile(chance: Array) -> Array:
    """The normal quantile of a chance from 2^-65 to a half.

    `ndtri` evaluates three branches for every number. This is one form for the whole range, in
    which the fitted part fades in the tails, and its rounding with it.
    """
    depth = -jnp.log(4 * chance * (1 - chance))
    fitted = _polynomial(_ABOVE, depth) / _polynomial(_BELOW, depth)
    return (2 * chance - 1) * jnp.sqrt(2 * depth + fitted)


def _polynomial(coefficients: tuple[float, ...], x: Array) -> Array:
    """Written out, since `jnp.polyval` is a scan."""
    total = jnp.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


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
            right = _rotated(right, distance) ^ left
        left += words[group % 3]
        right += words[(group + 1) % 3] + np.uint32(group)
    return left, right


def secret_seed() -> np.ndarray:
    """Returns eight words from the system's source of randomness."""
    return np.frombuffer(secrets.randbits(256).to_bytes(32), np.uint32)


def key_of(seed: Array | np.ndarray) -> Array:
    """Returns the key for a `secret_seed`, for any function of `jax.random`."""
    return jax.random.wrap_key_data(jnp.asarray(seed), impl=_CHACHA)


@functools.partial(jax.jit, static_argnums=2)
def blocks(key: Array, nonce: Array, count: int) -> Array:
    """Returns the first `[count, 16]` words of the cipher's stream."""
    start = jnp.concatenate([_CONSTANTS, key, jnp.zeros(1, jnp.uint32), nonce])
    start = jnp.tile(start[:, None], count).at[12].set(jnp.arange(count, dtype=jnp.uint32))

    def one_round(index: Array, rows: list[Array]) -> list[Array]:
        # Turning the rows lines up the diagonals as columns, and turning them back undoes that.
        turn = 1 - 2 * (index % 2)
        mixed = _quarter_rounds(*rows)
        return [row[(jnp.arange(4) + turn * place) % 4] for place, row in enumerate(mixed)]

    rows = jax.lax.fori_loop(0, 20, one_round, jnp.split(start, 4))
    return (jnp.concatenate(rows) + start).T


def _quarter_rounds(a: Array, b: Array, c: Array, d: Array) -> list[Array]:
    for first, second in ((16, 12), (8, 7)):
        a += b
        d = _rotated(d ^ a, first)
        c += d
        b = _rotated(b ^ c, second)
    return [a, b, c, d]


def _rotated(words: Array, distance: int) -> Array:
    return words << distance | words >> (32 - distance)


def _words(key: Array, use: int, data: Array | int, shape: tuple[int, ...]) -> Array:
    count = math.prod(shape)
    nonce = jnp.array([use, data, 0], jnp.uint32)
    return blocks(key, nonce, -(-count // 16)).ravel()[:count].reshape(shape)


def _random_bits(key: Array, width: int, shape: tuple[int, ...]) -> Array:
    if width == 64:
        return jax.lax.bitcast_convert_type(_words(key, _BITS, 0, (*shape, 2)), jnp.uint64)
    return _words(key, _BITS, 0, shape).astype(f"uint{width}")


_CHACHA = jax.extend.random.define_prng_impl(
    key_shape=(8,),
    seed=lambda number: jnp.full(8, number, jnp.uint32),
    split=lambda key, shape: _words(key, _SPLIT, 0, (*shape, 8)),
    fold_in=lambda key, data: _words(key, _FOLD_IN, data, (8,)),
    random_bits=_random_bits,
    name="chacha20",
    tag="cha",
)
