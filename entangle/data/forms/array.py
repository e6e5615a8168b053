"""Records that are arrays of numbers."""

import dataclasses
from typing import Literal


@dataclasses.dataclass(frozen=True)
class ArrayForm:
    """Numbers that the model takes as they are."""

    shape: tuple[int, ...]
    kind: Literal["array"] = "array"
