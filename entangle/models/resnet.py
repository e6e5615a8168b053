"""ResNet-18 (He et al. 2016), with the 3 × 3 stem that suits 32 × 32 images."""

from typing import ClassVar

import flax.linen as nn

from entangle.models import layers
from entangle.types import Array


class ResNet18(nn.Module):
    """An image classifier made of stages of two residual blocks each.

    Attributes:
        classes: The number of outputs.
        widths: The number of channels in each stage. Each after the first halves the resolution.
        norm: `"batch"` for BatchNorm, or `"group"` for GroupNorm.
        dtype: The type to compute in. The weights stay float32.
    """

    takes: ClassVar[str] = "images"

    classes: int
    widths: tuple[int, ...] = (64, 128, 256, 512)
    norm: str = "batch"
    dtype: str = "float32"

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        def unit(x: Array, width: int, window: int = 3, stride: int = 1) -> Array:
            shape, padding = (window, window), window // 2
            x = nn.Conv(width, shape, stride, padding, use_bias=False, dtype=self.dtype)(x)
            return layers.normalize(x, self.norm, self.dtype, train)

        x = nn.relu(unit(x, self.widths[0]))
        for stage, width in enumerate(self.widths):
            for stride in (2 if stage else 1, 1):
                change = unit(nn.relu(unit(x, width, stride=stride)), width)
                x = nn.relu(change + (x if stride == 1 else unit(x, width, 1, stride)))
        return nn.Dense(self.classes, dtype=self.dtype)(x.mean((1, 2)))
