"""The transformer block, with GPT-2's names for its weights."""

import functools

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
    def __call__(self, x: Array) -> Array:
        width = x.shape[-1]
        norm = functools.partial(nn.LayerNorm, epsilon=1e-5, dtype=self.dtype)
        dense = functools.partial(nn.Dense, dtype=self.dtype)
        projected = dense(3 * width, name="attn_c_attn")(norm(name="ln_1")(x))
        parts = jnp.split(projected.reshape(*x.shape[:2], 3 * self.heads, -1), 3, axis=2)
        attended = jax.nn.dot_product_attention(*parts, is_causal=self.causal)
        x = x + dense(width, name="attn_c_proj")(attended.reshape(x.shape))
        hidden = nn.gelu(dense(4 * width, name="mlp_c_fc")(norm(name="ln_2")(x)))
        return x + dense(width, name="mlp_c_proj")(hidden)
