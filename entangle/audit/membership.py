"""Who trained on what: the pairs that a study draws, and the designs that other tools bring.

Draws use `RandomState`, whose streams NumPy keeps fixed, because stored models depend on them.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

import numpy as np

from entangle.attacks.design import Membership, Moments
from entangle.audit.splits import Splits, count_of
from entangle.errors import UsageError

#: Random streams. The order of the records has 0, and the canaries have 1 and 4.
_MEMBERS = 2
_KNOWN = 3


def membership_of(
    is_member: np.ndarray, limit: int | None = None, people: np.ndarray | None = None
) -> Membership:
    """Returns the design that a `[models, records]` table of booleans follows."""
    free = Unpaired(is_member, limit, people)
    paired = len(free.targets) == len(is_member) and all(
        len(group) == 2 and is_member[group, 0].sum() == 1 for group in free.groups
    )
    return Pairs(is_member, limit, people) if paired else free


class Pairs(Membership):
    """Models in pairs that split the records between them, so each record is IN for half."""

    paired = True
    independent = True

    def among(self, models: np.ndarray, records: np.ndarray | slice = slice(None)) -> Membership:
        return membership_of(self.is_member[models][:, records])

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

    def among(self, models: np.ndarray, records: np.ndarray | slice = slice(None)) -> Membership:
        return membership_of(self.is_member[models][:, records])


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

    def among(self, models: np.ndarray, records: np.ndarray | slice = slice(None)) -> Membership:
        return membership_of(self.is_member[models][:, records])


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


@dataclasses.dataclass(frozen=True)
class Assignment:
    """Which records each model may use.

    Attributes:
        pool: The size of the pool.
        reference: The size of the reference set.
        validation: How many records at the reference set's end no model ever uses.
        pool_people: If records belong to people, those of the pool, numbered in matched twos.
        reference_people: Those of the reference set, likewise.
    """

    seed: int
    pool: int
    reference: int
    validation: int
    pool_people: np.ndarray | None = None
    reference_people: np.ndarray | None = None

    @classmethod
    def of(cls, seed: int, splits: Splits, validation: float) -> "Assignment":
        """`validation` is a share of the reference set, or a count."""
        reference = len(splits.reference)
        pool_people = splits.people_of(splits.pool)
        people = splits.people_of(splits.reference)
        held_out = reference - _whole_twos(reference - count_of(validation, reference), people)
        if not 0 < held_out < reference:
            raise UsageError(
                f"data.validation holds out {held_out} of the {reference} reference records. "
                "It must hold out some, and leave some."
            )
        return cls(seed, len(splits.pool), reference, held_out, pool_people, people)

    @property
    def audited(self) -> int:
        """How many records at the reference set's start are used by only half of the models.

        That lets the same attacks measure what a defense gives away about the reference set.
        """
        return _whole_twos((self.reference - self.validation) // 8 * 2, self.reference_people)

    @property
    def audited_people(self) -> np.ndarray | None:
        """The people of the `audited` records."""
        return None if self.reference_people is None else self.reference_people[: self.audited]

    def members(self, models: np.ndarray) -> np.ndarray:
        """`[models, pool]`: who trains on what."""
        return in_pairs(self.seed, models, self.pool, people=self.pool_people)

    def known(self, models: np.ndarray) -> np.ndarray:
        """`[models, reference]`: the non-members that each model's score and defense get."""
        flags = np.tile(np.arange(self.reference)[::-1] >= self.validation, (len(models), 1))
        halves = in_pairs(self.seed, models, self.audited, _KNOWN, self.audited_people)
        flags[:, : self.audited] = halves
        return flags


def in_pairs(
    seed: int,
    models: np.ndarray,
    records: int,
    stream: int = _MEMBERS,
    people: np.ndarray | None = None,
) -> np.ndarray:
    """`[models, records]`: models 2i and 2i + 1 split the records, or their people, between them.

    A model's row depends on its index alone, so more models leave the earlier ones as they are.
    """
    rows = []
    for pair, side in zip(*np.divmod(models, 2), strict=True):
        rng = np.random.RandomState([seed, stream, pair])
        if people is None:
            rows.append(rng.permutation(records) % 2 == side)
        else:  # Each side gets half of the people of each size, and so half of the rows.
            sizes = np.bincount(people)
            rank = np.argsort(np.lexsort([rng.permutation(len(sizes)), sizes]))
            rows.append(rank[people] % 2 == side)
    return np.stack(rows)


def _whole_twos(count: int, people: np.ndarray | None) -> int:
    """Lowers a number of leading records until it parts no person, and no two who are matched."""
    if people is None or not 0 < count < len(people):
        return count
    return int(np.searchsorted(people, people[count] // 2 * 2))
