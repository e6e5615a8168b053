"""Pretrained vision transformers: ViT (Dosovitskiy et al. 2021) and DINOv2 (Oquab et al. 2024)."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from entangle.models.family import ACTIVATIONS, Classifier, activation_of
from entangle.models.hub.files import ModelFiles
from entangle.models.hub.preprocessing import image_steps
from entangle.numerics.products import product
from entangle.types import Array

#: `transformers` 5 renames these layers as it loads a file, and PEFT saves the new names.
_RENAMED = {
    "attention.attention.query": "attention.q_proj",
    "attention.attention.key": "attention.k_proj",
    "attention.attention.value": "attention.v_proj",
    "attention.output.dense": "attention.o_proj",
}
_RENAMED_IN_VIT = {
    "encoder.layer.": "layers.",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
}


class ImageNetViT(Classifier):
    """Classifies an image of any size, to which it stretches its position embedding.

    Attributes:
        variant: Its `model_type`.
        hidden: The width inside an MLP.
        patch: The side of a patch, in pixels.
        grid: How many patches a side the position embedding has.
        mean: Subtracted from each channel of the image.
        std: Divides each channel.
        dtype: The type in which large matrices are multiplied.
    """

    takes: ClassVar[str] = "images"

    classes: int
    variant: str
    width: int
    depth: int
    heads: int
    hidden: int
    patch: int
    grid: int
    epsilon: float
    activation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    dtype: str = "float32"

    @classmethod
    def options_of(cls, files: ModelFiles) -> dict[str, Any]:
        config, steps = files.config, image_steps(files)
        files.assume(config, qkv_bias=True, use_swiglu_ffn=False, num_channels=3)
        is_vit, width = config["model_type"] == "vit", int(config["hidden_size"])
        return {
            "variant": config["model_type"],
            "width": width,
            "depth": int(config["num_hidden_layers"]),
            "heads": int(config["num_attention_heads"]),
            "hidden": int(config["intermediate_size"] if is_vit else width * config["mlp_ratio"]),
            "patch": int(config["patch_size"]),
            "grid": config["image_size"] // config["patch_size"],
            "epsilon": float(config["layer_norm_eps"]),
            "activation": activation_of(files, config["hidden_act"]),
            "mean": steps.mean,
            "std": steps.std,
        }

    @property
    def architecture(self) -> str:
        return f"{'ViT' if self.variant == 'vit' else 'Dinov2'}ForImageClassification"

    @property
    def prefix(self) -> str:
        return f"{self.variant}."

    @property
    def default_targets(self) -> tuple[str, ...]:
        return "query", "value"

    @property
    def head(self) -> tuple[str, ...]:
        return ("classifier",)

    def peft_name(self, name: str) -> str:
        for old, new in (_RENAMED | (_RENAMED_IN_VIT if self.variant == "vit" else {})).items():
            name = name.replace(old, new)
        return name

    def features(self, inputs: Array) -> Array:
        x = self._embed((inputs - jnp.array(self.mean)) / jnp.array(self.std))
        for index in range(self.depth):
            x = self._block(f"encoder.layer.{index}.", x)
        x = self.layer_norm("layernorm", x, self.epsilon)
        if self.variant == "vit":
            return x[:, 0]
        return jnp.concatenate([x[:, 0], x[:, 1:].mean(1)], -1)

    def logits(self, features: Array) -> Array:
        return self.linear("classifier", features, self.classes)

    def _embed(self, images: Array) -> Array:
        side, (count, height, width, channels) = self.patch, images.shape
        rows, columns = height // side, width // side
        if not rows or not columns:
            raise ValueError(f"Raise data.image_size to at least one patch, {side} pixels.")
        tiles = images[:, : rows * side, : columns * side].reshape(
            count, rows, side, columns, side, -1
        )
        patches = tiles.transpose(0, 1, 3, 5, 2, 4).reshape(count, rows * columns, -1)
        name = "embeddings.patch_embeddings.projection"
        kernel = self.weight(f"{name}.weight", self.width, channels, side, side)
        x = product(patches, kernel.reshape(self.width, -1)) + self.weight(
            f"{name}.bias", self.width
        )
        places = self.weight("embeddings.position_embeddings", 1, 1 + self.grid**2, self.width)
        table = places[0, 1:].reshape(self.grid, self.grid, -1)
        if (rows, columns) != table.shape[:2]:
            down, across = _bicubic(self.grid, rows), _bicubic(self.grid, columns)
            table = jnp.einsum("ri,cj,ijw->rcw", down, across, table)
        first = self.weight("embeddings.cls_token", 1, 1, self.width) + places[:, :1]
        return jnp.concatenate([first.repeat(count, 0), x + table.reshape(-1, self.width)], 1)

    def _block(self, block: str, x: Array) -> Array:
        norms, mlp = ("norm1", "norm2"), ("mlp.fc1", "mlp.fc2")
        if self.variant == "vit":
            norms = "layernorm_before", "layernorm_after"
            mlp = "intermediate.dense", "output.dense"
        *inputs, output = (block + name for name in _RENAMED)
        y = self.layer_norm(block + norms[0], x, self.epsilon)
        parts = (
            self.linear(n, y, self.width).reshape(*x.shape[:2], self.heads, -1) for n in inputs
        )
        y = self.linear(output, jax.nn.dot_product_attention(*parts).reshape(x.shape), self.width)
        x += self._scaled(f"{block}layer_scale1", y)
        y = self.layer_norm(block + norms[1], x, self.epsilon)
        y = ACTIVATIONS[self.activation](self.linear(block + mlp[0], y, self.hidden))
        return x + self._scaled(f"{block}layer_scale2", self.linear(block + mlp[1], y, self.width))

    def _scaled(self, name: str, x: Array) -> Array:
        return x if self.variant == "vit" else x * self.weight(f"{name}.lambda1", self.width)


def _bicubic(before: int, after: int) -> np.ndarray:
    """The `[after, before]` matrix of PyTorch's bicubic interpolation. JAX's has another kernel."""
    centers = (np.arange(after) + 0.5) * before / after - 0.5
    taps = np.floor(centers).astype(int)[:, None] + np.arange(-1, 3)
    x, a = abs(taps - centers[:, None]), -0.75
    weights = np.where(x <= 1, ((a + 2) * x - (a + 3)) * x**2 + 1, a * (((x - 5) * x + 8) * x - 4))
    matrix = np.zeros((after, before), np.float32)
    np.add.at(matrix, (np.arange(after)[:, None], taps.clip(0, before - 1)), weights)
    return matrix
