"""Short names for users' values, which stay the same from one run to the next."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np


def is_plain(value: Any) -> bool:
    """Whether JSON can hold a value as it is."""
    if type(value) in (tuple, list):
        return all(map(is_plain, value))
    return value is None or isinstance(value, bool | int | float | str | np.generic)


def label(value: Any) -> str:
    """Names a value as its user would write it, and never by its address in memory.

    >>> label(functools.partial(round, ndigits=2)), label((64, 32))
    ('round(ndigits=2)', '(64, 32)')
    """
    if is_plain(value):
        return str(value)
    if type(value) in (tuple, list):
        return f"({', '.join(map(label, value))})"
    if isinstance(value, dict):
        return ",".join(f"{key}:{label(item)}" for key, item in value.items())
    if hasattr(value, "get_params") and not isinstance(value, type):  # It prints its own settings.
        return re.sub(r" at 0x\w+", "", " ".join(repr(value).split()))
    if isinstance(value, functools.partial):
        return _call(label(value.func), value.keywords)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        shown = [field for field in dataclasses.fields(value) if field.repr]
        given = {f.name: v for f in shown if label(v := getattr(value, f.name)) != label(f.default)}
        return _call(type(value).__name__, given)
    return getattr(value, "__name__", type(value).__name__).strip("<>")


def recorded(value: Any) -> Any:
    """Returns a value as results hold it: itself if it is plain, and else its label."""
    if isinstance(value, dict):
        return {str(key): recorded(item) for key, item in value.items()}
    if not is_plain(value):
        return label(value)
    if isinstance(value, tuple | list):
        return tuple(map(recorded, value))
    return value.item() if isinstance(value, np.generic) else value


def distinct_labels(values: Sequence[Any]) -> list[str]:
    """Labels several values, numbering the objects that would share a label, as lambdas do."""
    labels = [label(value) for value in values]
    return [
        text
        if is_plain(value) or labels.count(text) == 1
        else f"{text}#{labels[:n].count(text) + 1}"
        for n, (text, value) in enumerate(zip(labels, values, strict=True))
    ]


def _call(name: str, arguments: dict[str, Any]) -> str:
    listed = ", ".join(f"{key}={label(value)}" for key, value in arguments.items())
    return f"{name}({listed})" if listed else name
