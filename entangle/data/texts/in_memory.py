"""Takes texts and chats that a caller passes from Python."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from entangle.data.arrays import from_arrays
from entangle.data.texts.reader import Texts
from entangle.data.texts.records import Fields


def as_texts(given: Sequence[Any]) -> Texts | None:
    """Takes texts, chats, or `(texts, labels[, people])`. It returns None for other data."""
    if all(isinstance(item, str) for item in given) or all(map(is_chat, given)):
        return listed(given)
    texts = given[0]
    is_flat = isinstance(texts, list | tuple) or getattr(texts, "ndim", None) == 1
    if len(given) not in (2, 3) or not (is_flat and any(isinstance(text, str) for text in texts)):
        return None
    labeled = from_arrays(np.arange(len(texts))[:, None], *given[1:])
    return dataclasses.replace(
        listed(list(texts)), labels=labeled.labels, classes=labeled.classes, people=labeled.people
    )


def listed(items: Sequence[object]) -> Texts:
    """Takes strings, or chats."""
    return Fields("text").gather({row: {"text": item} for row, item in enumerate(items)}, "row")


def is_chat(item: object) -> bool:
    """Whether a value is a list of messages."""
    return isinstance(item, list | tuple) and all(isinstance(message, dict) for message in item)
