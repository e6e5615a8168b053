"""GPT-2 (Radford et al. 2019). The default sizes give a small model that reads bytes."""

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp

from entangle.models.transformer import Block
from entangle.types import Array


class GPT2(nn.Module):
    """A language model that gives the logits of the next token at each position.

    The output layer shares its weights with the token embedding, and there is no dropout. Padding
    tokens are negative and come last, so causal attention hides them from every real position.

    Attributes:
        classes: The size of the vocabulary.
        width: The size of each token's vector.
        depth: The number of transformer blocks.
        heads: The number of attention heads in a block.
        positions: The longest sequence that it can read. By default, the length of its input.
        dtype: The type to compute in. The weights stay float32.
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
