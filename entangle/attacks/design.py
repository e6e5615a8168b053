"""The design of an audit: which models trained on which records, and which are whose shadows.

Most attacks read the shadows through `Moments`: for each record, the mean and the spread of its
signal in the shadows that did not train on it (OUT), and in those that did (IN).
"""

import abc
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from entangle.errors import UsageError
from entangle.metrics import as_membership
from entangle.stats.intervals import Resamples

#: The two sides of a record's shadows, as indices.
OUT, IN = range(2)
#: A seed that no user is likely to have drawn their members with.
_DROPPING_SEED = (0x5EED, 0xD209)


class Moments(NamedTuple):
    """A summary of some shadows' values, each `[2, records, queries]`: OUT first, then IN."""

    number: np.ndarray  # `[2, 1, 1]` if it is the same for all records.
    mean: np.ndarray
    squares: np.ndarray  # The sum of squared deviations from the mean.

    @classmethod
    def of(cls, values: np.ndarray, sides: np.ndarray) -> "Moments":
        """Summarizes `[shadows, records, queries]` values, given `[2, shadows, records]` flags."""
        used = sides[..., None]
        number = used.sum(1, dtype=np.float64)
        mean = (used * values).sum(1, dtype=np.float64) / np.maximum(number, 1)
        return cls(number, mean, (used * (values - mean[:, None]) ** 2).sum(1))

    @classmethod
    def of_pair(cls, values: np.ndarray, is_in: np.ndarray) -> "Moments":
        """`of` for two complementary models, given the first one's members."""
        rows = np.stack([is_in, ~is_in]) * len(is_in) + np.arange(len(is_in))
        mean = np.concatenate(values).take(rows, axis=0).astype(np.float64)
        return cls(np.ones((2, 1, 1)), mean, np.broadcast_to(0.0, mean.shape))

    def merge(self, other: "Moments") -> "Moments":
        """The summary of both sets together (Chan's update, which cannot cancel)."""
        number = self.number + other.number
        gap = other.mean - self.mean
        share = other.number / np.maximum(number, 1)
        mean = gap * share
        squares = np.multiply(gap, mean, out=gap)
        squares *= self.number
        squares += self.squares
        squares += other.squares
        mean += self.mean
        return Moments(number, mean, squares)

    def centers(self) -> np.ndarray:
        """The means; a record that lacks one side gets the other's, plus the typical gap."""
        seen = self.number > 0
        if seen.all():
            return self.mean
        both = (seen[IN] & seen[OUT])[:, 0]
        if not both.any():
            return np.where(seen, self.mean, self.mean[::-1])
        gap = np.mean(self.mean[IN, both] - self.mean[OUT, both], axis=0)
        return np.where(seen, self.mean, np.stack([self.mean[IN] - gap, self.mean[OUT] + gap]))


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

    def among(self, models: np.ndarray, records: np.ndarray | slice = slice(None)) -> "Membership":
        """Returns the membership of only some models, on only some records."""
        return membership_of(self.is_member[models][:, records])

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

    def require(self, attack: str, *, online: bool, at_least: int = 1) -> None:
        """Raises unless the targets have the shadows that an attack needs."""
        for group in self.groups[:1] if self.paired else self.groups:
            sides = sides_of(self.is_member[self.shadows(group)])
            require(sides, attack, online=online, at_least=at_least)

    def moments(self, values: np.ndarray) -> Iterator[tuple[np.ndarray, Moments]]:
        """Yields each group of targets, with the mean and spread of its shadows' values."""
        for group in self.groups:
            models = self.shadows(group)
            yield group, Moments.of(values[models], sides_of(self.is_member[models]))

    @functools.cached_property
    def keeps_people_whole(self) -> bool:
        """Whether there are people, and each target has all of a person's records or none."""
        if self.people is None:
            return False
        _, first, person = np.unique(self.people, return_index=True, return_inverse=True)
        is_member = self.is_member[self.targets]
        return bool((is_member == is_member[:, first[person]]).all())

    def resamples(
        self, seed: int, records: int, count: int, people: np.ndarray | None = None
    ) -> Resamples:
        """Draws bootstrap resamples of the targets, and of some records or else their `people`.

        Partners stay together.
        """
        return Resamples.draw(seed, self.units[self.targets], records, count, people)


class Pairs(Membership):
    """Models in pairs that split the records between them, so each record is IN for half."""

    paired = True
    independent = True

    def moments(self, values: np.ndarray) -> Iterator[tuple[np.ndarray, Moments]]:
        if self.limit is not None or len(self.groups) < 2:
            yield from super().moments(values)
            return

        def summarize(pair: np.ndarray) -> Moments:
            return Moments.of_pair(values[pair], self.is_member[pair[0]])

        # Joining the pairs before a target with those after it takes linear time in all, and
        # unlike subtracting from a total, never touches the target's own numbers.
        after = list(itertools.accumulate(map(summarize, self.groups[:0:-1]), Moments.merge))
        before = summarize(self.groups[0])
        yield self.groups[0], after.pop()
        for group in self.groups[1:]:
            yield group, before.merge(after.pop()) if after else before
            before = before.merge(summarize(group))


class Unpaired(Membership):
    """Any other design, such as coin flips, or a fixed number of IN models for each record."""

    paired = False

    @functools.cached_property
    def independent(self) -> bool:
        # With free draws, the counts vary as much as coin flips would make them.
        counts = self.is_member.sum(0)
        chances = self.is_member.mean(1)
        excess = counts.var() / np.sum(chances * (1 - chances)) - 1
        return bool(abs(excess) < min(4 * np.sqrt(2 / len(counts)), 0.5))


class OneTarget(Membership):
    """One given model, which comes first. Any others are its shadows, and are not attacked."""

    paired = False

    @functools.cached_property
    def targets(self) -> np.ndarray:
        return np.arange(1)

    @functools.cached_property
    def groups(self) -> list[np.ndarray]:
        return [self.targets]

    @functools.cached_property
    def independent(self) -> bool:
        shadows = self.is_member[self.shadows(self.targets)]
        return bool(shadows.any()) and membership_of(shadows).independent


def membership_of(
    is_member: np.ndarray, limit: int | None = None, people: np.ndarray | None = None
) -> Membership:
    """Returns the design that a `[models, records]` table of booleans follows."""
    free = Unpaired(is_member, limit, people)
    paired = len(free.targets) == len(is_member) and all(
        len(group) == 2 and is_member[group, 0].sum() == 1 for group in free.groups
    )
    return Pairs(is_member, limit, people) if paired else free


def outside_the_design(design: Membership) -> np.ndarray:
    """Marks the records that a design with a fixed IN count leaves out: always IN, or never.

    Left in, they would hide the design, and so let the counts give membership away.
    """
    targets = len(design.targets)
    counts = design.is_member[design.targets].sum(0)
    constant = counts % targets == 0
    others = counts[~constant]
    slack = 1 if targets > 5 else 0
    return constant & bool(targets > 2 and others.size and np.ptp(others) <= slack)


def sides_of(is_in: np.ndarray) -> np.ndarray:
    """`[2, shadows, records]`: which shadows count as OUT, and as IN, for each record.

    Where a design fixes each record's total IN count, one IN shadow fewer means that the target
    is a member. Counts that barely vary are the mark of that, and are cut to the same number.
    """
    sides = np.stack([~is_in, is_in])
    counts = sides.sum(1)
    if 0 < np.ptp(counts[IN]) <= (2 if len(is_in) > 4 else 1):
        # Always dropping the last shadow would show too, wherever models differ in confidence.
        rng = np.random.RandomState(_DROPPING_SEED)
        kept = counts.min(1, keepdims=True)
        while (counts > kept).any():
            dropped = np.where(counts > kept, rng.random_sample(counts.shape) * counts // 1 + 1, 0)
            sides &= np.cumsum(sides, axis=1, dtype=np.int32) != dropped[:, None]
            counts = sides.sum(1)
    return sides


def require(sides: np.ndarray, attack: str, *, online: bool, at_least: int = 1) -> None:
    """Raises unless most records have `at_least` shadows on each side that the attack reads."""
    outs, ins = (int(count) for count in np.median(sides.sum(1), axis=-1))
    if outs < at_least or (online and ins < at_least):
        needed = f"{at_least} IN and {at_least} OUT" if online else f"{at_least} OUT"
        raise UsageError(
            f"{attack} needs at least {needed} shadow models a record, but has {ins} IN and "
            f"{outs} OUT once the target and its partner are set aside. Train more models."
        )


def checked_signals(
    target: ArrayLike, shadows: ArrayLike, is_in: ArrayLike | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Checks a user's signals, and returns them with a query axis and the shadows' sides."""
    target = np.asarray(target, np.float64)
    shadows = np.asarray(shadows, np.float64)
    table = shadows.shape[:2]
    is_in = np.zeros(table, bool) if is_in is None else as_membership(is_in, "is_in")
    if target.ndim not in (1, 2) or shadows.shape[1:] != target.shape or is_in.shape != table:
        raise UsageError(
            f"The shapes {target.shape}, {shadows.shape} and {is_in.shape} do not fit. Pass the "
            "target's signals as [records], and the shadows' and is_in as [shadows, records]."
        )
    if not target.size or not (np.isfinite(target).all() and np.isfinite(shadows).all()):
        raise UsageError("The signals are empty or not finite. Check whether training diverged.")
    if target.ndim == 1:
        return target[:, None], shadows[..., None], sides_of(is_in)
    return target, shadows, sides_of(is_in)
