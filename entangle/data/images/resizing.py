"""Brings images to a pretrained model's size, in the way that its own preprocessing does."""

import dataclasses

import numpy as np
from PIL import Image

from entangle.data.limits import require_memory
from entangle.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Resizing:
    """How an image of any size becomes an RGB image of one size.

    Attributes:
        shorter_side: The image is scaled until its shorter side is this long, and cropped at the
            center. With None, it is stretched.
        filter: The name of Pillow's resampling filter.
        rounds_to_even: Whether a margin of a half pixel is rounded to an even number, as `timm`
            does, and not down.
    """

    height: int
    width: int
    shorter_side: int | None
    filter: str
    rounds_to_even: bool = False

    def __post_init__(self) -> None:
        if self.filter not in Image.Resampling.__members__:
            raise ValueError(f"Pillow has no filter {self.filter!r}")

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of a resized image's pixels."""
        return self.height, self.width, 3

    def to_side(self, side: int) -> "Resizing":
        """Returns the same steps for a square of another size, which shows as much of an image."""
        shorter = self.shorter_side and self.shorter_side * side // min(self.height, self.width)
        return dataclasses.replace(self, height=side, width=side, shorter_side=shorter)

    def apply(self, image: Image.Image) -> Image.Image:
        """Resizes one image."""
        resample = Image.Resampling[self.filter]
        if not self.shorter_side:
            return image.resize((self.width, self.height), resample)
        width, height = (self.shorter_side * side // min(image.size) for side in image.size)
        require_memory(4 * width * height, "Scaling a very narrow image", "Crop or remove it.")
        margins = (width - self.width) / 2, (height - self.height) / 2
        left, top = (round(each) if self.rounds_to_even else int(each) for each in margins)
        scaled = image.resize((width, height), resample)
        return scaled.crop((left, top, left + self.width, top + self.height))

    def apply_to_all(self, images: np.ndarray) -> np.ndarray:
        """Resizes `[images, height, width, channels]` bytes."""
        if images.dtype != np.uint8 or images.shape[3] not in (1, 3):
            raise UsageError(
                f"A pretrained model takes gray or RGB pixels from 0 to 255, and these are "
                f"{images.dtype} with {images.shape[3]} channels. Give them as uint8."
            )
        what = f"Holding {len(images):,} images of {self.width}×{self.height} pixels"
        remedy = "Set data.image_size to a smaller size, such as 64, or keep fewer images."
        require_memory(len(images) * self.height * self.width * 3, what, remedy)
        resized = np.empty((len(images), *self.shape), np.uint8)
        for index, pixels in enumerate(images):
            image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
            resized[index] = np.asarray(self.apply(image.convert("RGB")))
        return resized

    def in_words(self) -> str:
        """Says what `apply` does, as an instruction."""
        how, size = f"with Pillow's filter {self.filter}", f"{self.width}×{self.height} pixels"
        if not self.shorter_side:
            return f"stretch it to {size} {how}"
        return f"scale its shorter side to {self.shorter_side} {how}, and keep the central {size}"
