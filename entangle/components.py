"""What defenses, scores and attacks share: their settings, the rules for those, and labels."""

import dataclasses
import enum
import functools
import inspect
import itertools
import math
import numbers
import re
from collections.abc import Callable, Sequence
from typing import (
    Annotated,
    Any,
    ClassVar,
    NamedTuple,
    Self,
    dataclass_transform,
    get_args,
    get_origin,
)

import jax
import numpy as np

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


def class_of(value: object) -> type:
    """Returns a class itself, or an instance's class."""
    return value if isinstance(value, type) else type(value)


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
        changed = [f.name for f in shown if label(getattr(value, f.name)) != label(f.default)]
        return _call(type(value).__name__, {name: getattr(value, name) for name in changed})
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


def distinct_labels(values: Sequence[object]) -> list[str]:
    """Labels several values, numbering the objects that would share a label, as lambdas do."""
    labels = [label(value) for value in values]
    return [
        text
        if is_plain(value) or labels.count(text) == 1
        else f"{text}#{labels[:n].count(text) + 1}"
        for n, (text, value) in enumerate(zip(labels, values, strict=True))
    ]


def _call(name: str, arguments: dict[str, object]) -> str:
    listed = ", ".join(f"{key}={label(value)}" for key, value in arguments.items())
    return f"{name}({listed})" if listed else name


#: The metadata of a field that a study fills in. It is no setting, and no user passes it.
FILLED_IN = {"pytree_node": False, "is_setting": False}


class Trait(enum.StrEnum):
    """Something that a component can require of the data. Each task says which it offers."""

    CLASS_LABELS = "one label a record"
    ONE_TARGET = "one label or target a record"
    PROBABILITIES = "outputs that are probabilities"
    REAL_INPUTS = "inputs that are real numbers"
    NEXT_TOKENS = "a token to predict at each position"
    #: An arm offers this one, by `forget=True`.
    FORGOTTEN = "records to forget"


@dataclass_transform(frozen_default=True)
@dataclasses.dataclass(frozen=True)
class Component:
    """A frozen dataclass whose fields are its settings. A subclass needs no decorator.

    It is also a pytree. Fields annotated as `float` or as an array are traced, so that a sweep over
    them compiles once, and the others are static. `flax.struct.field` overrides that, and
    `Annotated[float, rule]` says which values a field accepts.

    Attributes:
        requires: What the data must offer.
        program_hash: For a user's own component, a hash of what it computes. It is static, so an
            edit misses JAX's caches as well as the store.
    """

    requires: ClassVar[tuple[Trait, ...]] = ()

    program_hash: str | None = dataclasses.field(
        default=None, kw_only=True, repr=False, metadata=FILLED_IN
    )

    def __init_subclass__(cls) -> None:
        _refuse_traps(cls)
        fields = dataclasses.fields(dataclasses.dataclass(frozen=True)(cls))
        traced = [field.name for field in fields if _is_traced(field)]
        static = [field.name for field in fields if field.name not in traced]
        jax.tree_util.register_dataclass(cls, traced, static)

    def replace(self, **changes: Any) -> Self:
        """Returns a copy with some fields changed."""
        return dataclasses.replace(self, **changes)

    def ignored_settings(self) -> tuple[str, ...]:
        """Names the settings that have no effect, given the others. A study refuses them."""
        return ()


def setting_fields(component: Component | type[Component]) -> list[dataclasses.Field[object]]:
    """Lists the fields that a user can set."""
    return [f for f in dataclasses.fields(component) if f.metadata.get("is_setting", True)]


def settings_of(component: Component) -> dict[str, Any]:
    """Returns the settings that have a value and an effect."""
    values = {field.name: getattr(component, field.name) for field in setting_fields(component)}
    ignored = component.ignored_settings()
    return {name: v for name, v in values.items() if v is not None and name not in ignored}


def rule_of(field: dataclasses.Field[object]) -> Rule:
    """Returns the rule in a field's annotation, or else the one that its type implies."""
    stated = [mark for mark in getattr(field.type, "__metadata__", ()) if isinstance(mark, Rule)]
    if stated:
        return stated[0]
    return {"float": NUMBER, "int": INTEGER}.get(_type_name(field), ANYTHING)


def _refuse_traps(cls: type[Component]) -> None:
    """Raises for ways of writing a subclass that would be ignored, or would fail obscurely."""
    inherited = {f.name for f in dataclasses.fields(cls)}
    annotated = inspect.get_annotations(cls)
    own = vars(cls).keys() & {"__init__", "__post_init__"}
    if own:
        raise UsageError(
            f"{cls.__name__} defines {own.pop()}. List its settings as fields, such as "
            "`strength: float = 0.1`. A defense can test their values in its `check`."
        )
    for name in inherited & vars(cls).keys() - annotated.keys():
        raise UsageError(
            f"{cls.__name__}.{name} would be ignored. To change a default, give its type too, as "
            f"in `{name}: float = ...`."
        )
    for name in annotated.keys() - inherited:
        if hasattr(cls.__mro__[1], name) and "ClassVar" not in str(annotated[name]):
            raise UsageError(
                f"{cls.__name__}.{name} means something to Entangle, and cannot be a setting. "
                "Rename it, or to set Entangle's own, leave out the type."
            )


def _is_traced(field: dataclasses.Field[object]) -> bool:
    is_numeric = re.fullmatch(r"float|(ND)?Array(Like)?(\[.*)?|ndarray.*", _type_name(field))
    return field.metadata.get("pytree_node", bool(is_numeric))


def _type_name(field: dataclasses.Field[object]) -> str:
    """The bare name of a field's type, since a user's annotations may be strings."""
    kind = get_args(field.type)[0] if get_origin(field.type) is Annotated else field.type
    text = kind.__name__ if isinstance(kind, type) else str(kind)
    return re.sub(r"\w+\.|Optional\[|\]$| \| None", "", text)
