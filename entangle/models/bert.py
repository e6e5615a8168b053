"""Encoders in the style of BERT (Devlin et al. 2019), and sentence encoders built on them."""

from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from entangle.models.family import ACTIVATIONS, Classifier, activation_of
from entangle.models.hub import ModelFiles, of_model, pooling_of
from entangle.types import Array, Json


class _Names(NamedTuple):
    """What one variant calls its class, its blocks, and the layers in a block."""

    stem: str
    block: str
    projections: tuple[str, str, str, str]
    mlp: tuple[str, str]
    norms: tuple[str, str]


_BERT = _Names(
    "Bert",
    "encoder.layer",
    (
        "attention.self.query",
        "attention.self.key",
        "attention.self.value",
        "attention.output.dense",
    ),
    ("intermediate.dense", "output.dense"),
    ("attention.output.LayerNorm", "output.LayerNorm"),
)
_NAMES = {
    "bert": _BERT,
    "roberta": _BERT._replace(stem="Roberta"),
    "xlm-roberta": _BERT._replace(stem="XLMRoberta"),
    "distilbert": _Names(
        "DistilBert",
        "transformer.layer",
        ("attention.q_lin", "attention.k_lin", "attention.v_lin", "attention.out_lin"),
        ("ffn.lin1", "ffn.lin2"),
        ("sa_layer_norm", "output_layer_norm"),
    ),
}
_DISTILBERT_KEYS = {
    "dim": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "hidden_dim": "intermediate_size",
    "activation": "hidden_act",
}


class BERT(Classifier):
    """Classifies a text, whose padding tokens are negative. The default sizes are a small model's.

    Attributes:
        variant: Its `model_type`.
        hidden: The width inside an MLP, by default four times `width`.
        positions: The longest sequence that it can read.
        first_position: The row of the position embedding that the first token gets.
        token_types: The rows of the embedding of token types. Every token is of the first.
        pooling: `mean`, `max` or `cls`, for a sentence encoder with a linear head. With None, it
            has the head that `transformers` gives its variant.
        normalized: Whether a sentence encoder scales its vector to length 1.
        has_pooler: Whether BERT's dense layer on the first token is pretrained, and not new.
        dtype: The type in which large matrices are multiplied.
    """

    takes: ClassVar[str] = "labeled texts"

    classes: int
    vocabulary: int
    positions: int
    variant: str = "bert"
    width: int = 128
    depth: int = 2
    heads: int = 4
    hidden: int | None = None
    first_position: int = 0
    token_types: int = 0
    epsilon: float = 1e-12
    activation: str = "gelu"
    pooling: str | None = "mean"
    normalized: bool = False
    has_pooler: bool = False
    dtype: str = "float32"

    @classmethod
    def options_of(cls, files: ModelFiles) -> Json:
        config = {_DISTILBERT_KEYS.get(key, key): value for key, value in files.config.items()}
        files.assume(
            config, position_embedding_type="absolute", is_decoder=False, add_cross_attention=False
        )
        variant = config["model_type"]
        pooling, normalized = pooling_of(files)
        first = config.get("pad_token_id", 1) + 1 if "roberta" in variant else 0
        return {
            "variant": variant,
            "vocabulary": int(config["vocab_size"]),
            "positions": int(config["max_position_embeddings"]) - first,
            "width": int(config["hidden_size"]),
            "depth": int(config["num_hidden_layers"]),
            "heads": int(config["num_attention_heads"]),
            "hidden": int(config["intermediate_size"]),
            "first_position": first,
            "token_types": 0 if variant == "distilbert" else int(config.get("type_vocab_size", 2)),
            "epsilon": float(config.get("layer_norm_eps", 1e-12)),
            "activation": activation_of(files, config.get("hidden_act", "gelu")),
            "pooling": pooling,
            "normalized": normalized,
            "has_pooler": any(n.endswith("pooler.dense.weight") for n in of_model(files)),
        }

    @property
    def architecture(self) -> str:
        ending = "Model" if self.pooling else "ForSequenceClassification"
        return _NAMES[self.variant].stem + ending

    @property
    def prefix(self) -> str:
        return "" if self.pooling else f"{self.variant.removeprefix('xlm-')}."

    @property
    def default_targets(self) -> tuple[str, ...]:
        query, _, value, _ = _NAMES[self.variant].projections
        return query, value

    @property
    def head(self) -> tuple[str, ...]:
        if self.pooling or (self.variant == "bert" and self.has_pooler):
            return ("classifier",)
        first = {"bert": "pooler.dense", "distilbert": "pre_classifier"}.get(self.variant)
        return (first, "classifier") if first else ("classifier.dense", "classifier.out_proj")

    def features(self, inputs: Array) -> Array:
        names = _NAMES[self.variant]
        is_token = inputs >= 0
        x = self._embed(jnp.maximum(inputs, 0))
        for block in (f"{names.block}.{index}." for index in range(self.depth)):
            attended = self._attend([block + name for name in names.projections], x, is_token)
            x = self.layer_norm(block + names.norms[0], x + attended, self.epsilon)
            hidden = self.linear(block + names.mlp[0], x, self.hidden or 4 * self.width)
            x += self.linear(block + names.mlp[1], ACTIVATIONS[self.activation](hidden), self.width)
            x = self.layer_norm(block + names.norms[1], x, self.epsilon)
        return self._pool(x, is_token[..., None])

    def logits(self, features: Array) -> Array:
        *inner, last = self.head
        for name in inner:
            squash = nn.relu if self.variant == "distilbert" else jnp.tanh
            features = squash(self.linear(name, features, self.width))
        return self.linear(last, features, self.classes)

    def _embed(self, tokens: Array) -> Array:
        def table(name: str, rows: int) -> Array:
            return self.weight(f"embeddings.{name}_embeddings.weight", rows, self.width)

        places = table("position", self.first_position + self.positions)[self.first_position :]
        x = jnp.take(table("word", self.vocabulary), tokens, axis=0) + places[: tokens.shape[1]]
        if self.token_types:
            x += table("token_type", self.token_types)[0]
        return self.layer_norm("embeddings.LayerNorm", x, self.epsilon)

    def _attend(self, names: list[str], x: Array, is_token: Array) -> Array:
        query, key, value = (
            self.linear(name, x, self.width).reshape(*x.shape[:2], self.heads, -1)
            for name in names[:3]
        )
        attended = jax.nn.dot_product_attention(query, key, value, mask=is_token[:, None, None])
        return self.linear(names[3], attended.reshape(x.shape), self.width)

    def _pool(self, x: Array, is_token: Array) -> Array:
        pooled = x[:, 0]
        if self.pooling == "mean":
            pooled = x.mean(1, where=is_token)
        elif self.pooling == "max":
            pooled = x.max(1, where=is_token, initial=-jnp.inf)
        elif not self.pooling and len(self.head) == 1:
            pooled = jnp.tanh(self.linear("pooler.dense", pooled, self.width))
        if self.pooling and self.normalized:
            pooled /= jnp.maximum(jnp.linalg.norm(pooled, axis=-1, keepdims=True), 1e-12)
        return pooled
