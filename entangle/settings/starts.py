"""Finds the arms that others start from, for whatever keeps only a part of a config's arms."""

from collections.abc import Iterable

from entangle.types import Json


def with_their_starts(config: Json, names: Iterable[str]) -> set[str]:
    """Returns the keys of `config["arms"]` for some arms, and for all that these may start from."""
    shared = config.get("rewind", {}).get("start_from")
    arms = config["arms"]
    needed: set[str] = set()
    waiting = list(names)
    while waiting:
        name = waiting.pop()
        for series in arms.keys() - needed:
            if f"{name}:".startswith(f"{series}:"):
                needed.add(series)
                start = arms[series].get("start_from", shared) or ()
                waiting += start if isinstance(start, tuple | list) else [start]
    return needed
