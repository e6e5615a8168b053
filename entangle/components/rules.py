"""The checks on a single setting, whether it is a config field or a component's own."""

import itertools
import math
import numbers
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from entangle.errors import UsageError


class Rule(NamedTuple):
    """The values that a setting accepts.

    Attributes:
        kind: The type that a flag is parsed as, and that a value is converted to.
        demand: Completes the sentence "It must be ...".
        accepts: Tests a value of the right type.
        describes_data: Whether the value follows from the data, and so holds for every arm.
    """

    kind: type
    demand: str
    accepts: Callable[[Any], bool] = lambda _: True
    describes_data: bool = False

    def check(self, name: str, value: Any) -> Any:
        """Returns the value as its plain type, so that 1 and 1.0 are the same setting."""
        if self.kind is tuple:
            items = value if isinstance(value, tuple | list) else [value]
            # `--flag=a,b` arrives as one string.
            parts = (re.split(r"\s*,\s*", i) if isinstance(i, str) else [i] for i in items)
            value = tuple(itertools.chain(*parts))
        broad = {int: numbers.Integral, float: numbers.Real}.get(self.kind, self.kind)
        fits = isinstance(value, broad) and (self.kind in (bool, object) or type(value) is not bool)
        if not (fits and self.accepts(value)):
            raise UsageError(f"{name} is {value!r}, but must be {self.demand}.")
        return value if self.kind is object else self.kind(value)


TEXT = Rule(str, "text")
FLAG = Rule(bool, "True or False")
ANYTHING = Rule(object, "anything")
WHOLE = Rule(int, "a whole number, 0 or more", lambda n: 0 <= n < 2**31)
COUNT = Rule(int, "a whole number, 1 or more", lambda n: 1 <= n < 2**31)
INTEGER = Rule(int, "a whole number")
NUMBER = Rule(float, "a finite number", math.isfinite)
POSITIVE = Rule(float, "a positive number", lambda x: 0 < x < math.inf)
AMOUNT = Rule(float, "a number, 0 or more", lambda x: 0 <= x < math.inf)
FRACTION = Rule(float, "from 0 to 1 (for 5%, write 0.05)", lambda x: 0 <= x <= 1)
SIZE = Rule(float, "a share below 1, or a whole count", lambda x: 0 <= x < 1 or x % 1 == 0 < x)
COLUMN = Rule(object, "a column's name or index", lambda x: isinstance(x, str) or type(x) is int)
NAMES = Rule(tuple, "a tuple of names", lambda xs: all(isinstance(x, str) for x in xs))
SHARES = Rule(
    tuple,
    "a tuple of shares between 0 and 1, such as (0.5, 0.8)",
    lambda xs: all(isinstance(x, float) and 0 < x < 1 for x in xs),
)
WIDTHS = Rule(
    tuple, "a tuple of positive whole numbers", lambda xs: all(type(x) is int and x > 0 for x in xs)
)


def one_of(*names: str) -> Rule:
    """The rule for a choice among a few names."""
    return Rule(str, " or ".join(map(repr, names)), lambda name: name in names)
