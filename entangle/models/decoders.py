"""Language models: GPT-2 (Radford et al. 2019), and those like Llama (Touvron et al. 2023).

The latter include SmolLM2, Qwen and Mistral. GPT-2's default sizes give a small model of bytes.
"""

import functools
import re
from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from entangle.models.family import ACTIVATIONS, Family, activation_of
from entangle.models.hub import ModelFiles
from entangle.models.layers import Block
from entangle.numerics.products import product
from entangle.types import Array, Json


def _rolled(x: Array, is_late: Array, steps: int) -> Array:
    """Moves the positions of the texts that begin one place late."""
    moved = jnp.concatenate([x[:, -steps:], x[:, :-steps]], 1)
    return jnp.where(is_late.reshape(-1, *[1] * (x.ndim - 1)), moved, x)


class GPT2(Family):
    """A language model that gives the logits of the next token at each position.

    Padding tokens are negative and come last, so causal attention hides them from every real
    position. A negative first token is passed over, as for a model that has no start token.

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
        is_late = tokens[:, 0] < 0
        tokens = _rolled(tokens, is_late, -1)
        small = nn.initializers.normal(0.02)
        words = nn.Embed(self.classes, self.width, self.dtype, embedding_init=small, name="wte")
        places = nn.Embed(
            self.positions or length, self.width, self.dtype, embedding_init=small, name="wpe"
        )
        x = words(jnp.maximum(tokens, 0)) + places(jnp.arange(length))
        for index in range(self.depth):
            block = Block(self.heads, causal=True, dtype=self.dtype, name=f"h_{index}")
            x = block(x, functools.partial(self._adapt, f"h_{index}"))
        x = nn.LayerNorm(epsilon=1e-5, dtype=self.dtype, name="ln_f")(_rolled(x, is_late, 1))
        if self.untied:
            return self.linear("lm_head", x, self.classes, bias=False)
        return self.adapted("lm_head", x, words.attend(x))

    def _adapt(self, block: str, layer: str, x: Array, y: Array) -> Array:
        return self.adapted(self.name_of((block, layer)), x, y)


_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
_MLP = ("gate_proj", "up_proj", "down_proj")


class Llama(Family):
    """A language model with rotary positions, RMSNorm, grouped queries and a gated MLP.

    Padding tokens are negative and come last, so causal attention hides them. A negative first
    token is passed over, as for a model that has no start token.

    Attributes:
        classes: The size of the vocabulary.
        variant: Its `model_type`.
        hidden: The width inside an MLP.
        key_heads: How many heads of keys and values the `heads` of queries share.
        frequencies: The angle per position by which each pair of a head's features turns.
        positions: The longest sequence that it can read.
        biased: The layers that have a bias.
        tied: Whether the output layer shares its weights with the embedding.
        dtype: The type in which large matrices are multiplied.
    """

    takes: ClassVar[str] = "texts"
    prefix = "model."
    default_targets = "q_proj", "v_proj"

    classes: int
    variant: str
    width: int
    depth: int
    hidden: int
    heads: int
    key_heads: int
    frequencies: tuple[float, ...]
    positions: int
    biased: tuple[str, ...]
    tied: bool
    epsilon: float
    activation: str
    dtype: str = "float32"

    @classmethod
    def options_of(cls, files: ModelFiles) -> Json:
        config = files.config
        variant = files.config["model_type"]
        files.assume(config, use_sliding_window=False, rope_interleaved=False)
        if "sliding_attention" in (config.get("layer_types") or ()) and variant != "mistral":
            raise files.unsupported("layers with sliding_attention")
        heads = int(config["num_attention_heads"])
        positions = config["max_position_embeddings"]
        if variant == "mistral":  # Within its window, a sliding attention is an ordinary one.
            positions = min(positions, config.get("sliding_window", 4096) or positions)
        biased: tuple[str, ...] = _ATTENTION if config.get("attention_bias") else ()
        if config.get("mlp_bias"):
            biased += _MLP
        head_size = config.get("head_dim") or config["hidden_size"] // heads
        return {
            "variant": variant,
            "width": int(config["hidden_size"]),
            "depth": int(config["num_hidden_layers"]),
            "hidden": int(config["intermediate_size"]),
            "heads": heads,
            "key_heads": int(config.get("num_key_value_heads") or heads),
            "frequencies": _frequencies(files, head_size),
            "positions": int(positions),
            "biased": _ATTENTION[:3] if variant == "qwen2" else biased,
            "tied": bool(config.get("tie_word_embeddings")),
            "epsilon": float(config.get("rms_norm_eps", 1e-6)),
            "activation": activation_of(files, config.get("hidden_act", "silu")),
        }

    @property
    def architecture(self) -> str:
        return f"{self.variant.capitalize()}ForCausalLM"

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        words = self.weight("embed_tokens.weight", self.classes, self.width)
        is_late = tokens[:, 0] < 0
        x = jnp.take(words, jnp.maximum(_rolled(tokens, is_late, -1), 0), axis=0)
        for layer in (f"layers.{index}" for index in range(self.depth)):
            x += self._attend(f"{layer}.self_attn", self._norm(f"{layer}.input_layernorm", x))
            x += self._mlp(f"{layer}.mlp", self._norm(f"{layer}.post_attention_layernorm", x))
        x = self._norm("norm", _rolled(x, is_late, 1))
        if self.tied:
            return self.adapted("lm_head", x, product(x, words, self.dtype))
        return self.linear("lm_head", x, self.classes, bias=False)

    def _attend(self, name: str, x: Array) -> Array:
        size = 2 * len(self.frequencies)

        def split(part: str, heads: int) -> Array:
            return self._project(name, part, x, heads * size).reshape(*x.shape[:2], heads, size)

        query = split("q_proj", self.heads)
        key = split("k_proj", self.key_heads)
        value = split("v_proj", self.key_heads)
        if self.variant == "qwen3":
            query = self._norm(f"{name}.q_norm", query)
            key = self._norm(f"{name}.k_norm", key)
        attended = jax.nn.dot_product_attention(
            self._rotated(query), self._rotated(key), value, is_causal=True
        )
        return self._project(name, "o_proj", attended.reshape(*x.shape[:2], -1), self.width)

    def _mlp(self, name: str, x: Array) -> Array:
        gate, value = (self._project(name, part, x, self.hidden) for part in _MLP[:2])
        hidden = ACTIVATIONS[self.activation](gate) * value
        return self._project(name, "down_proj", hidden, self.width)

    def _project(self, block: str, part: str, x: Array, outputs: int) -> Array:
        return self.linear(f"{block}.{part}", x, outputs, bias=part in self.biased)

    def _norm(self, name: str, x: Array) -> Array:
        scale = jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + self.epsilon)
        return self.affine(name, x * scale, bias=False)

    def _rotated(self, x: Array) -> Array:
        angles = np.outer(np.arange(x.shape[1]), self.frequencies)[:, None]
        cos = np.cos(angles).astype(np.float32)
        sin = np.sin(angles).astype(np.float32)
        first, second = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def _frequencies(files: ModelFiles, head_size: int) -> tuple[float, ...]:
    # `transformers` 5 moved all of these settings into `rope_parameters`.
    config = files.config
    rope = config | (config.get("rope_scaling") or config.get("rope_parameters") or {})
    files.assume(rope, partial_rotary_factor=1)
    plain = float(rope.get("rope_theta", 1e4)) ** -(np.arange(0, head_size, 2) / head_size)
    kind = rope.get("rope_type") or rope.get("type") or "default"
    match kind:
        case "default":
            return tuple(plain.tolist())
        case "linear":
            return tuple((plain / rope["factor"]).tolist())
        case "llama3":  # Long waves are slowed down, short ones are kept, and the rest blended.
            turns = rope["original_max_position_embeddings"] * plain / (2 * np.pi)
            kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
            return tuple((plain * (kept + (1 - kept) / rope["factor"])).tolist())
    raise files.unsupported(f"rope_type={kind!r}")
