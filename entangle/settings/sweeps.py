"""What a tuple of values in a config's numeric field stands for."""

import itertools
from collections.abc import Mapping, Sequence

from entangle.errors import UsageError
from entangle.settings.fields import FIELDS

SEED = "seed"
#: A tuple in one of these sections makes series of the arms, within one study.
OF_ARMS = "model.", "train.", "score.", "rewind.", "finetune."
#: These change the records or the audit, so that no figure of one value pairs with another's.
OF_STUDIES = "data.", "audit.", "frontier."


def is_numeric(path: str) -> bool:
    """Whether a path is that of a field whose value is one number."""
    return path in FIELDS and FIELDS[path].rule.kind in (int, float)


def values_of(path: str, given: object) -> tuple[object, ...]:
    """Checks a field's value, or each of the values that it is to take in turn."""
    rule = FIELDS[path].rule
    if not (is_numeric(path) and isinstance(given, tuple | list | range)):
        return (rule.check(path, given),)
    values = tuple(rule.check(path, value) for value in given)
    if not values:
        raise UsageError(f"{path} is an empty tuple. Give it at least one value.")
    if len(set(values)) < len(values):
        raise UsageError(f"{path} is {values}, which repeats a value. Give each once.")
    return tuple(sorted(values)) if path == SEED else values


def grid(swept: Mapping[str, Sequence[object]]) -> list[dict[str, object]]:
    """Lists every combination of some fields' values. With no fields, there is one.

    >>> grid({"a": (1, 2), "b": (3,)})
    [{'a': 1, 'b': 3}, {'a': 2, 'b': 3}]
    """
    return [dict(zip(swept, values, strict=True)) for values in itertools.product(*swept.values())]
