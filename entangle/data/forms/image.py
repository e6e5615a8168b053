"""Records that are images."""

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True)
class ImageForm:
    """Images of one height, width and number of channels."""

    shape: tuple[int, ...]
    kind: Literal["image"] = "image"
