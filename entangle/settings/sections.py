"""How config fields are declared, so that each is written once and is read as a typed attribute."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Generic, Self, TypeVar, overload

from entangle.components.rules import Rule

T = TypeVar("T")


@dataclasses.dataclass
class Field(Generic[T]):
    """One config field.

    Attributes:
        default: None leaves the choice to whatever uses the field.
        meaning: Its entry in the reference.
        takes_code: Whether its value may be a user's function or object.
        path: Its name in a config, such as `train.epochs`.
    """

    default: T
    rule: Rule
    meaning: str
    takes_code: bool = False
    path: str = ""

    def __set_name__(self, section: type["Section"], name: str) -> None:
        self.path = f"{section.prefix}{name}"

    @overload
    def __get__(self, section: None, owner: type) -> Self: ...

    @overload
    def __get__(self, section: "Section", owner: type) -> T: ...

    def __get__(self, section: "Section | None", owner: type) -> Any:
        return self if section is None else section.read(self.path)


class Section:
    """Some fields of a config. Reading one counts as using it, so none is silently ignored."""

    prefix: ClassVar[str] = ""

    def __init__(self, read: Callable[[str], Any]):
        self.read = read

    @classmethod
    def fields(cls) -> list[Field[Any]]:
        """Lists the section's fields."""
        return [field for field in vars(cls).values() if isinstance(field, Field)]
