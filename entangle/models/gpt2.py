"""GPT-2 (Radford et al. 2019). With its defaults, a small model for bytes."""

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp

from entangle.models.transformer import Block
from entangle.types import Array


class GPT2(nn.Module):
    """Next-token logits, from the embedding's own weights. It has no dropout.

    Padding is negative and comes last, so causal attention keeps it from every real position.
    """

    takes: ClassVar[str] = "texts"

    classes: int
    width: int = 128
    depth: int = 2
    heads: int = 4
    positions: int | None = None
    dtype: str = "float32"

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        length, small = tokens.shape[1], nn.initializers.normal(0.02)
        words = nn.Embed(self.classes, self.width, self.dtype, embedding_init=small, name="wte")
        places = nn.Embed(
            self.positions or length, self.width, self.dtype, embedding_init=small, name="wpe"
        )
        x = words(jnp.maximum(tokens, 0)) + places(jnp.arange(length))
        for index in range(self.depth):
            x = Block(self.heads, causal=True, dtype=self.dtype, name=f"h_{index}")(x)
        return words.attend(nn.LayerNorm(epsilon=1e-5, dtype=self.dtype, name="ln_f")(x))
