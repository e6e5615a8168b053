"""ResNets for large images (He et al. 2016), as `timm` and `transformers` store them."""

from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from entangle.models.family import Classifier
from entangle.models.hub.files import ModelFiles
from entangle.models.hub.preprocessing import image_steps
from entangle.types import Array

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
    def options_of(cls, files: ModelFiles) -> dict[str, Any]:
        config, steps = files.config, image_steps(files)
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
        last, wide = len(self.depths) - 1, (1,) if self.bottleneck else (0, 1)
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
        width, stride = self.widths[stage], 2 if stage and not block else 1
        shapes = [(width, 3, stride), (width, 3, 1)]
        if self.bottleneck:
            shapes = [(width // _EXPANSION, 1, 1), (width // _EXPANSION, 3, stride), (width, 1, 1)]
        y = x
        for index, shape in enumerate(shapes):
            y = self._normalized(
                self._layer(stage, block, index), nn.relu(y) if index else y, *shape
            )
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


def _timm_layers(files: ModelFiles) -> dict[str, Any]:
    depths, bottleneck = TIMM_RESNETS[files.config["architecture"]]
    given = dict(files.config.get("model_args") or {})
    widths, depths = given.pop("channels", (64, 128, 256, 512)), given.pop("layers", depths)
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


def _transformers_layers(files: ModelFiles) -> dict[str, Any]:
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
