"""A small vision transformer (Dosovitskiy et al. 2021)."""

from typing import ClassVar

import flax.linen as nn

from entangle.models.transformer import Block
from entangle.types import Array


class ViT(nn.Module):
    """An image classifier that runs a transformer on square patches, and averages over them.

    Attributes:
        classes: The number of outputs.
        width: The size of each patch's vector.
        depth: The number of transformer blocks.
        heads: The number of attention heads in a block.
        patch: The side of a patch, in pixels.
        dtype: The type to compute in. The weights stay float32.
    """

    takes: ClassVar[str] = "images"

    classes: int
    width: int = 192
    depth: int = 6
    heads: int = 4
    patch: int = 4
    dtype: str = "float32"

    @nn.compact
    def __call__(self, images: Array) -> Array:
        patch = self.patch, self.patch
        x = nn.Conv(self.width, patch, patch, dtype=self.dtype, name="patch_embedding")(images)
        x = x.reshape(len(x), -1, self.width)
        positions = self.param("position_embedding", nn.initializers.normal(0.02), x.shape[1:])
        x = x + positions.astype(self.dtype)
        for index in range(self.depth):
            x = Block(self.heads, causal=False, dtype=self.dtype, name=f"h_{index}")(x)
        x = nn.LayerNorm(dtype=self.dtype)(x).mean(1)
        return nn.Dense(self.classes, dtype=self.dtype)(x)
