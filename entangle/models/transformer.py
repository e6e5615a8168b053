"""The transformer block, with GPT-2's names for its weights."""

import functools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp

from entangle.types import Array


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
