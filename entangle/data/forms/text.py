"""Records that are texts."""

import dataclasses
from typing import Literal

TOKENIZER = "tokenizer.json"


@dataclasses.dataclass(frozen=True)
class TextForm:
    """Texts that are cut or padded to `length` tokens."""

    length: int
    vocabulary: int
    start: int
    pretrained: bool
    column: str = "text"
    separator: str | None = None
    charset: str | None = None
    kind: Literal["text"] = "text"
