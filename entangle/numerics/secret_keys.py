"""Random keys that nobody can guess, for the models that are published.

JAX's default keys hold 64 bits, few enough to try them all. These hold 256, and draw from the
cipher ChaCha20 (RFC 8439). JAX's own `threefry4x32` would serve, but XLA takes minutes to compile
a few of its splits in a row on CPU.
"""

import functools
import math
import secrets

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np

from entangle.types import Array

_CONSTANTS = np.frombuffer(b"expand 32-byte k", "<u4")
#: The first word of the nonce, which keeps the uses of one key apart.
_SPLIT, _FOLD_IN, _BITS = range(3)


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
