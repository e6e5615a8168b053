"""GPT-2 (Radford et al. 2019). The default sizes give a small model that reads bytes."""

import functools
import re
from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp

from entangle.models.family import Family
from entangle.models.hub.files import ModelFiles
from entangle.models.layers import Block
from entangle.numerics.products import product
from entangle.types import Array, Json


class GPT2(Family):
    """A language model that gives the logits of the next token at each position.

    Padding tokens are negative and come last, so causal attention hides them from every real
    position.

    Attributes:
        classes: The size of the vocabulary.
        width: The size of each token's vector.
        depth: The number of transformer blocks.
        heads: The number of attention heads in a block.
        positions: The longest sequence that it can read. By default, the length of its input.
        dtype: The type to compute in. The weights stay float32.
        untied: Whether the output layer has weights of its own, and not the token embedding's.
    """

    takes: ClassVar[str] = "texts"
    architecture = "GPT2LMHeadModel"
    prefix = "transformer."
    default_targets = ("c_attn",)  # One layer gives the queries, the keys and the values.

    classes: int
    width: int = 128
    depth: int = 2
    heads: int = 4
    positions: int | None = None
    dtype: str = "float32"
    untied: bool = False

    @classmethod
    def options_of(cls, files: ModelFiles) -> Json:
        config = files.config
        files.assume(config, activation_function="gelu_new", layer_norm_epsilon=1e-5)
        files.assume(config, scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
        files.assume(config, n_inner=4 * config["n_embd"], add_cross_attention=False)
        sizes = {
            "width": int(config["n_embd"]),
            "depth": int(config["n_layer"]),
            "heads": int(config["n_head"]),
            "positions": int(config["n_positions"]),
        }
        return sizes if config.get("tie_word_embeddings", True) else sizes | {"untied": True}

    def name_of(self, path: tuple[str, ...]) -> str:
        name = re.sub(r"\b(h|attn|mlp)_", r"\1.", ".".join(path))
        return re.sub(r"\.(kernel|scale|embedding)$", ".weight", name)

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        length = tokens.shape[1]
        small = nn.initializers.normal(0.02)
        words = nn.Embed(self.classes, self.width, self.dtype, embedding_init=small, name="wte")
        places = nn.Embed(
            self.positions or length, self.width, self.dtype, embedding_init=small, name="wpe"
        )
        x = words(jnp.maximum(tokens, 0)) + places(jnp.arange(length))
        for index in range(self.depth):
            block = Block(self.heads, causal=True, dtype=self.dtype, name=f"h_{index}")
            x = block(x, functools.partial(self._adapt, f"h_{index}"))
        x = nn.LayerNorm(epsilon=1e-5, dtype=self.dtype, name="ln_f")(x)
        if self.untied:
            return self.linear("lm_head", x, self.classes, bias=False)
        return words.attend(x)

    def _adapt(self, block: str, layer: str, x: Array, y: Array) -> Array:
        name = self.name_of((block, layer))
        if not self.is_adapted(name):
            return y
        return y + functools.reduce(product, self.adapter(name, x.shape[-1:], y.shape[-1]), x)
