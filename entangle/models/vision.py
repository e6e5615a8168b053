"""Pretrained image classifiers, as `timm` and `transformers` store them.

They are ResNet (He et al. 2016), ViT (Dosovitskiy et al. 2021) and DINOv2 (Oquab et al. 2024).
"""

from typing import ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from entangle.models.family import ACTIVATIONS, Classifier, activation_of
from entangle.models.hub import ModelFiles, image_steps
from entangle.numerics.products import product
from entangle.types import Array, Json

#: BatchNorm's running statistics. They are not `batch_stats`, since training never updates them.
STATISTICS = "statistics"
#: By `timm`'s name: the blocks in each stage, and whether they are bottlenecks.
TIMM_RESNETS = {
    "resnet18": ((2, 2, 2, 2), False),
    "resnet34": ((3, 4, 6, 3), False),
    "resnet26": ((2, 2, 2, 2), True),
    "resnet50": ((3, 4, 6, 3), True),
    "resnet101": ((3, 4, 23, 3), True),
    "resnet152": ((3, 8, 36, 3), True),
}
_EXPANSION = 4
_Layer = tuple[str, str]


class ImageNetResNet(Classifier):
    """Classifies an image. BatchNorm keeps its pretrained statistics, so records never mix.

    Attributes:
        variant: `timm` or `transformers`, which name the layers differently.
        stem: The channels of the first convolution.
        widths: The channels that each stage gives.
        depths: The blocks in each stage.
        mean: Subtracted from each channel of the image.
        std: Divides each channel.
    """

    takes: ClassVar[str] = "images"

    classes: int
    variant: str
    stem: int
    widths: tuple[int, ...]
    depths: tuple[int, ...]
    bottleneck: bool
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def options_of(cls, files: ModelFiles) -> Json:
        config = files.config
        steps = image_steps(files)
        layers = _timm_layers(files) if "architecture" in config else _transformers_layers(files)
        return layers | {"mean": steps.mean, "std": steps.std}

    @property
    def architecture(self) -> str | None:
        return None if self.variant == "timm" else "ResNetForImageClassification"

    @property
    def prefix(self) -> str:
        return "" if self.variant == "timm" else "resnet."

    @property
    def default_targets(self) -> tuple[str, ...]:
        """It has no attention, so these are the 3 × 3 convolutions of its last stage."""
        last = len(self.depths) - 1
        wide = (1,) if self.bottleneck else (0, 1)
        return tuple(self._layer(last, b, i)[0] for b in range(self.depths[last]) for i in wide)

    @property
    def head(self) -> tuple[str, ...]:
        return ("fc" if self.variant == "timm" else "classifier.1",)

    def features(self, inputs: Array) -> Array:
        x = (inputs - jnp.array(self.mean)) / jnp.array(self.std)
        stem = ("conv1", "bn1") if self.variant == "timm" else _paired("embedder.embedder")
        x = nn.relu(self._normalized(stem, x, self.stem, 7, 2))
        x = nn.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage, depth in enumerate(self.depths):
            for block in range(depth):
                x = self._block(stage, block, x)
        return x.mean((1, 2))

    def logits(self, features: Array) -> Array:
        return self.linear(self.head[0], features, self.classes)

    def _block(self, stage: int, block: int, x: Array) -> Array:
        width = self.widths[stage]
        stride = 2 if stage and not block else 1
        shapes = [(width, 3, stride), (width, 3, 1)]
        if self.bottleneck:
            shapes = [(width // _EXPANSION, 1, 1), (width // _EXPANSION, 3, stride), (width, 1, 1)]
        y = x
        for index, shape in enumerate(shapes):
            if index:
                y = nn.relu(y)
            y = self._normalized(self._layer(stage, block, index), y, *shape)
        if stride > 1 or x.shape[-1] != width:
            x = self._normalized(self._layer(stage, block, None), x, width, 1, stride)
        return nn.relu(x + y)

    def _normalized(self, names: _Layer, x: Array, outputs: int, side: int, stride: int) -> Array:
        x = self.convolution(names[0], x, outputs, side, stride)
        mean = self.variable(STATISTICS, f"{names[1]}.running_mean", jnp.zeros, outputs).value
        variance = self.variable(STATISTICS, f"{names[1]}.running_var", jnp.ones, outputs).value
        return self.affine(names[1], (x - mean) * jax.lax.rsqrt(variance + 1e-5))

    def _layer(self, stage: int, block: int, index: int | None) -> _Layer:
        """Names a block's convolution and its BatchNorm, or with no index, its shortcut's."""
        if self.variant != "timm":
            part = "shortcut" if index is None else f"layer.{index}"
            return _paired(f"encoder.stages.{stage}.layers.{block}.{part}")
        name = f"layer{stage + 1}.{block}"
        if index is None:
            return f"{name}.downsample.0", f"{name}.downsample.1"
        return f"{name}.conv{index + 1}", f"{name}.bn{index + 1}"


def _paired(name: str) -> _Layer:
    return f"{name}.convolution", f"{name}.normalization"


def _timm_layers(files: ModelFiles) -> Json:
    depths, bottleneck = TIMM_RESNETS[files.config["architecture"]]
    given = dict(files.config.get("model_args") or {})
    widths = given.pop("channels", (64, 128, 256, 512))
    depths = given.pop("layers", depths)
    for key in given.keys() - {"num_classes", "in_chans", "global_pool"}:
        raise files.unsupported(f"{key} in its model_args")
    files.assume(files.config | given, global_pool="avg", in_chans=3)
    return {
        "variant": "timm",
        "stem": 64,
        "widths": tuple(width * (_EXPANSION if bottleneck else 1) for width in widths),
        "depths": tuple(depths),
        "bottleneck": bottleneck,
    }


def _transformers_layers(files: ModelFiles) -> Json:
    config = files.config
    files.assume(config, downsample_in_first_stage=False, downsample_in_bottleneck=False)
    files.assume(config, hidden_act="relu", num_channels=3)
    return {
        "variant": "transformers",
        "stem": int(config["embedding_size"]),
        "widths": tuple(config["hidden_sizes"]),
        "depths": tuple(config["depths"]),
        "bottleneck": config["layer_type"] == "bottleneck",
    }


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
    default_targets = "query", "value"
    head = ("classifier",)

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
    def options_of(cls, files: ModelFiles) -> Json:
        config = files.config
        steps = image_steps(files)
        files.assume(config, qkv_bias=True, use_swiglu_ffn=False, num_channels=3)
        is_vit = config["model_type"] == "vit"
        width = int(config["hidden_size"])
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
        side = self.patch
        count, height, width, channels = images.shape
        rows = height // side
        columns = width // side
        if not rows or not columns:
            raise ValueError(f"Raise data.image_size to at least one patch, {side} pixels.")
        cropped = images[:, : rows * side, : columns * side]
        tiles = cropped.reshape(count, rows, side, columns, side, -1)
        patches = tiles.transpose(0, 1, 3, 5, 2, 4).reshape(count, rows * columns, -1)
        name = "embeddings.patch_embeddings.projection"
        kernel = self.weight(f"{name}.weight", self.width, channels, side, side)
        x = product(patches, kernel.reshape(self.width, -1))
        x += self.weight(f"{name}.bias", self.width)
        places = self.weight("embeddings.position_embeddings", 1, 1 + self.grid**2, self.width)
        table = places[0, 1:].reshape(self.grid, self.grid, -1)
        if (rows, columns) != table.shape[:2]:
            down = _bicubic(self.grid, rows)
            across = _bicubic(self.grid, columns)
            table = jnp.einsum("ri,cj,ijw->rcw", down, across, table)
        first = self.weight("embeddings.cls_token", 1, 1, self.width) + places[:, :1]
        return jnp.concatenate([first.repeat(count, 0), x + table.reshape(-1, self.width)], 1)

    def _block(self, block: str, x: Array) -> Array:
        norms = ("norm1", "norm2")
        mlp = ("mlp.fc1", "mlp.fc2")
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
    x = abs(taps - centers[:, None])
    a = -0.75
    weights = np.where(x <= 1, ((a + 2) * x - (a + 3)) * x**2 + 1, a * (((x - 5) * x + 8) * x - 4))
    matrix = np.zeros((after, before), np.float32)
    np.add.at(matrix, (np.arange(after)[:, None], taps.clip(0, before - 1)), weights)
    return matrix
