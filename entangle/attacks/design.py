"""The contract by which attacks learn who trained on what. `audit.membership` implements it."""

import abc
import dataclasses
import functools
from collections.abc import Iterator
from typing import ClassVar

import numpy as np

from entangle.attacks.shadows import Moments, require, sides_of
from entangle.errors import UsageError
from entangle.stats.intervals import Resamples


@dataclasses.dataclass(frozen=True)
class Membership(abc.ABC):
    """Which records each model saw, which models are whose shadows, and what a resample draws.

    Each model with both members and non-members is a target in turn. Its shadows are the models
    whose members say nothing about its own.

    Attributes:
        is_member: `[models, records]` booleans.
        limit: Use only this many shadows for each target, if given.
        people: If records belong to people, a number for each record's person.
        paired: Whether every model has exactly one partner, which trained on the other records.
    """

    paired: ClassVar[bool]

    is_member: np.ndarray
    limit: int | None = None
    people: np.ndarray | None = None

    @property
    @abc.abstractmethod
    def independent(self) -> bool:
        """Whether counting a record's IN shadows says nothing about the target."""

    @abc.abstractmethod
    def among(self, models: np.ndarray, records: np.ndarray | slice = slice(None)) -> "Membership":
        """Returns the membership of only some models, on only some records."""

    @functools.cached_property
    def units(self) -> np.ndarray:
        """A number for each model, shared by models with equal or complementary members."""
        patterns: dict[bytes, int] = {}
        rows = np.packbits(self.is_member ^ self.is_member[:, :1], axis=1)
        return np.array([patterns.setdefault(row.tobytes(), len(patterns)) for row in rows])

    @functools.cached_property
    def targets(self) -> np.ndarray:
        """The models that are attacked. By default, all that can be."""
        return self.two_sided

    @functools.cached_property
    def two_sided(self) -> np.ndarray:
        """The models that have both members and non-members."""
        return np.flatnonzero(self.is_member.any(1) & ~self.is_member.all(1))

    @functools.cached_property
    def groups(self) -> list[np.ndarray]:
        """The targets that share their shadows: in a paired design, the pairs."""
        return [np.flatnonzero(self.units == unit) for unit in np.unique(self.units[self.targets])]

    @functools.cached_property
    def unequal(self) -> bool:
        """Whether the targets differ in how many members they have."""
        return bool(np.ptp(self.is_member[self.targets].sum(1)))

    def shadows(self, group: np.ndarray) -> np.ndarray:
        """Returns the shadows of a group of targets."""
        others = np.flatnonzero(self.units != self.units[group[0]])
        if self.limit is not None and self.limit > len(others):
            raise UsageError(
                f"The attacks ask for {self.limit} shadow models, but the {len(self.units)} models "
                f"leave each target {len(others)}. Lower audit.shadows or train more models."
            )
        return others[: self.limit]

    def require(self, attack: str, *, online: bool, each: int = 1) -> None:
        """Raises unless the targets have the shadows that an attack needs."""
        for group in self.groups[:1] if self.paired else self.groups:
            sides = sides_of(self.is_member[self.shadows(group)])
            require(sides, attack, online=online, each=each)

    def moments(self, values: np.ndarray) -> Iterator[tuple[np.ndarray, Moments]]:
        """Yields each group of targets, with the mean and spread of its shadows' values."""
        for group in self.groups:
            models = self.shadows(group)
            yield group, Moments.of(values[models], sides_of(self.is_member[models]))

    @functools.cached_property
    def keeps_people_whole(self) -> bool:
        """Whether there are people, and each model has either all of a person's records or none."""
        if self.people is None:
            return False
        _, first, person = np.unique(self.people, return_index=True, return_inverse=True)
        return bool((self.is_member == self.is_member[:, first[person]]).all())

    def resamples(
        self, seed: int, records: int, count: int, people: np.ndarray | None = None
    ) -> Resamples:
        """Draws bootstrap resamples of the targets, and of some records or else their `people`.

        Partners stay together.
        """
        return Resamples.draw(seed, self.units[self.targets], records, count, people)
