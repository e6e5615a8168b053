"""The base class of defenses, scores and attacks."""

import dataclasses
import enum
import inspect
import re
from typing import Annotated, Any, ClassVar, Self, dataclass_transform, get_origin

import jax

from entangle.components.rules import ANYTHING, INTEGER, NUMBER, Rule
from entangle.errors import UsageError

#: The metadata of a field that a study fills in. It is no setting, and no user passes it.
FILLED_IN = {"pytree_node": False, "is_setting": False}


class Trait(enum.StrEnum):
    """Something that a component can require of the data. Each task says which it offers."""

    CLASS_LABELS = "one label a record"
    ONE_TARGET = "one label or target a record"
    PROBABILITIES = "outputs that are probabilities"
    REAL_INPUTS = "inputs that are real numbers"
    NEXT_TOKENS = "a token to predict at each position"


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


def setting_fields(component: Component | type[Component]) -> list[dataclasses.Field[Any]]:
    """Lists the fields that a user can set."""
    return [f for f in dataclasses.fields(component) if f.metadata.get("is_setting", True)]


def settings_of(component: Component) -> dict[str, Any]:
    """Returns the settings that have a value and an effect."""
    values = {field.name: getattr(component, field.name) for field in setting_fields(component)}
    ignored = component.ignored_settings()
    return {name: v for name, v in values.items() if v is not None and name not in ignored}


def rule_of(field: dataclasses.Field[Any]) -> Rule:
    """Returns the rule in a field's annotation, or else the one that its type implies."""
    stated = [mark for mark in getattr(field.type, "__metadata__", ()) if isinstance(mark, Rule)]
    return (
        stated[0] if stated else {"float": NUMBER, "int": INTEGER}.get(_type_name(field), ANYTHING)
    )


def _refuse_traps(cls: type[Component]) -> None:
    """Raises for ways of writing a subclass that would be ignored, or would fail obscurely."""
    inherited, annotated = {f.name for f in dataclasses.fields(cls)}, inspect.get_annotations(cls)
    if own := vars(cls).keys() & {"__init__", "__post_init__"}:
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


def _is_traced(field: dataclasses.Field[Any]) -> bool:
    is_numeric = re.fullmatch(r"float|(ND)?Array(Like)?(\[.*)?|ndarray.*", _type_name(field))
    return field.metadata.get("pytree_node", bool(is_numeric))


def _type_name(field: dataclasses.Field[Any]) -> str:
    """The bare name of a field's type, since a user's annotations may be strings."""
    kind: Any = field.type
    kind = kind.__origin__ if get_origin(kind) is Annotated else kind
    text = kind.__name__ if isinstance(kind, type) else str(kind)
    return re.sub(r"\w+\.|Optional\[|\]$| \| None", "", text)
