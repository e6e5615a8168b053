"""Deals out a study's records: to the three sets, and then to the models.

`split` divides the data into the pool, the reference set and the test set. An `Assignment` gives
each pair of models the two halves of the pool. Both keep each person's records together.

Draws use `RandomState`, whose streams NumPy keeps fixed, because stored models depend on them.
"""

import dataclasses
import hashlib
from collections.abc import Iterator

import numpy as np

from entangle.data.dataset import Dataset
from entangle.data.limits import require_memory
from entangle.engine.stages import Data, Origin
from entangle.errors import UsageError
from entangle.messages import Notice
from entangle.types import Examples

MIN_POOL = 20
MIN_HELD_OUT = 5
#: Random streams. The canaries have 1 and 4.
_ORDER = 0
_MEMBERS = 2
_KNOWN = 3
_FORGOTTEN = 8


@dataclasses.dataclass(frozen=True)
class Splits:
    """Indices into a data set, by role.

    Attributes:
        pool: The audited records. Each model trains on half of them.
        reference: Known non-members, which scorers and defenses may use.
        test: Measures accuracy, and is RMIA's population.
        is_canary: Which records of the pool become canaries. They come first.
        people: If records belong to people, the person of each of the data set's records.
        forgotten: How many records at the pool's end are to be forgotten, in whole matched twos.
        notices: What the user should know about how they were dealt.
    """

    pool: np.ndarray
    reference: np.ndarray
    test: np.ndarray
    is_canary: np.ndarray
    people: np.ndarray | None = None
    forgotten: int = 0
    notices: tuple[Notice, ...] = ()

    @property
    def is_forgotten(self) -> np.ndarray:
        """Which records of the pool are to be forgotten."""
        return np.arange(len(self.pool))[::-1] < self.forgotten

    @property
    def is_ordinary(self) -> np.ndarray:
        """Which records of the pool are no canaries, and are not to be forgotten."""
        return ~(self.is_canary | self.is_forgotten)

    def data(self, dataset: Dataset) -> Data:
        """Returns the records themselves, before any canary is planted."""
        sets = self.pool, self.reference, self.test
        pool, reference, test = ((dataset.inputs[rows], dataset.labels[rows]) for rows in sets)
        people = self.people_of(self.pool)
        table = None if people is None else rows_of_each(people)
        return Data(pool, reference, test, people=table, origin=Origin(sets))

    def people_of(self, rows: np.ndarray) -> np.ndarray | None:
        """Numbers the people of some records from 0, if records belong to people."""
        return None if self.people is None else numbered(self.people[rows])


def split(
    seed: int,
    records: int,
    pool: float,
    reference: float,
    test: float | None,
    canaries: float,
    people: np.ndarray | None = None,
    strata: np.ndarray | None = None,
    sample: int | None = None,
) -> Splits:
    """Splits so many records at random.

    A size below 1 is a share (for canaries, of the pool) and any other a count. With no size, the
    test set takes the rest. Given `people`, all of a person's records go to one set. Given
    `strata`, such as the classes, each set gets its share of each. Given `sample`, shares and the
    rest are those of at most so many records.
    """
    sample = min(records, sample or records)
    pool_size = count_of(pool, sample) // 2 * 2
    reference_size = count_of(reference, sample)
    rest = records - pool_size - reference_size
    # Counts can use up the sample, and the test set then gets a fifth of its size on top.
    left = sample - pool_size - reference_size
    if max(pool, reference) >= 1:
        left = max(left, sample // 5)
    test_size = max(min(rest, left), 0) if test is None else count_of(test, sample)
    sizes = f"a pool of {pool_size}, {reference_size} for reference and {test_size} for testing"
    if test_size > rest:
        raise UsageError(
            f"The data has {records} records, too few for {sizes}. Lower data.pool, "
            "data.reference or data.test; a value below 1 is a share of the data."
        )
    if pool_size < MIN_POOL or min(reference_size, test_size) < MIN_HELD_OUT:
        raise UsageError(
            f"The data's {sample} records give {sizes}, but an audit needs at least {MIN_POOL}, "
            f"{MIN_HELD_OUT} and {MIN_HELD_OUT}. Add records, or change data.sample, data.pool, "
            "data.reference and data.test."
        )
    ends = np.cumsum([pool_size, reference_size, test_size])
    if people is not None:
        rows = _by_person(seed, numbered(people), strata, ends)
    else:
        order = shuffled(seed, records)
        rows = np.split(order if strata is None else _stratified(order, strata), ends)
    planted = count_of(canaries, len(rows[0]))
    if planted > len(rows[0]) // 2:
        raise UsageError(
            f"{planted} canaries would be over half the pool of {len(rows[0])}. Lower "
            "audit.canaries."
        )
    return Splits(rows[0], rows[1], rows[2], np.arange(len(rows[0])) < planted, people)


def _by_person(
    seed: int, people: np.ndarray, strata: np.ndarray | None, ends: np.ndarray
) -> list[np.ndarray]:
    table = rows_of_each(people)
    order = shuffled(seed, len(table))
    if strata is not None:  # A person counts toward their rarest stratum.
        rarity = np.argsort(np.argsort(np.bincount(strata)))[strata]
        order = _stratified(order, np.where(table >= 0, rarity[table], rarity.max()).min(1))
    by_rows = np.searchsorted(np.cumsum(np.bincount(people)[order]), ends, side="right")
    # One person with many rows can fill a set alone. The shares are then those of the people.
    by_people = ends * len(table) // len(people)
    for cuts in by_rows, by_people:
        cuts[:2] -= cuts[:2] % 2
        pool, reference, test, _ = np.split(table[order], cuts)
        if len(pool) >= MIN_POOL and min(len(reference), len(test)) >= MIN_HELD_OUT:
            return [in_matched_twos(pool), in_matched_twos(reference), test[test >= 0]]
    raise UsageError(
        f"data.group finds {len(table)} people, which gives {len(pool)} to the pool, "
        f"{len(reference)} for reference and {len(test)} for testing. An audit needs at least "
        f"{MIN_POOL}, {MIN_HELD_OUT} and {MIN_HELD_OUT}. Check that the column names people. "
        "To report leakage by a column's values, use audit.by."
    )


def _stratified(order: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Reorders shuffled items so that each stratum is spread evenly from start to end."""
    stratum = strata[order]
    sizes = np.bincount(stratum)
    by_stratum = np.argsort(stratum, stable=True)
    rank = np.empty(len(order))
    rank[by_stratum] = np.arange(len(order)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return order[np.argsort((rank + 0.5) / sizes[stratum], stable=True)]


def shuffled(seed: int, records: int) -> np.ndarray:
    """Returns the order in which records are dealt to the pool, the reference and the test set."""
    return np.random.RandomState([seed, _ORDER]).permutation(records)


def has_twin(inputs: np.ndarray) -> np.ndarray:
    """Which records have the same input as another, which blurs their membership."""
    digests = [hashlib.blake2b(record.tobytes(), digest_size=16).digest() for record in inputs]
    _, group, sizes = np.unique(digests, return_inverse=True, return_counts=True)
    return sizes[group] > 1


def places_in(known: Examples, records: Examples) -> np.ndarray:
    """Finds each record among some known ones, by its content. One that is not there gets -1."""

    def contents(examples: Examples) -> Iterator[int]:
        return (hash((x.tobytes(), y.tobytes())) for x, y in zip(*examples, strict=True))

    places = {content: place for place, content in enumerate(contents(known))}
    return np.array([places.get(content, -1) for content in contents(records)], int)


def count_of(size: float, total: int) -> int:
    """Reads a size below 1 as a share of the total, and any other as a count."""
    return round(size * total) if size < 1 else int(size)


@dataclasses.dataclass(frozen=True)
class Assignment:
    """Which records each model may use.

    Attributes:
        pool: The size of the pool.
        reference: The size of the reference set.
        validation: How many records at the reference set's end no model ever uses.
        pool_people: If records belong to people, those of the pool, numbered in matched twos.
        reference_people: Those of the reference set, likewise.
        forgotten: As in `Splits`. They are dealt apart, so that every model has as many of them.
    """

    seed: int
    pool: int
    reference: int
    validation: int
    pool_people: np.ndarray | None = None
    reference_people: np.ndarray | None = None
    forgotten: int = dataclasses.field(default=0, kw_only=True)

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
        sizes = len(splits.pool), reference, held_out
        return cls(seed, *sizes, pool_people, people, forgotten=splits.forgotten)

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
        people = self.pool_people
        parts = np.split(np.arange(self.pool), [self.pool - self.forgotten])
        halves = []
        for rows, stream in zip(parts, (_MEMBERS, _FORGOTTEN), strict=True):
            if rows.size:
                own = None if people is None else people[rows] - people[rows].min()
                halves.append(in_pairs(self.seed, models, len(rows), stream, own))
        return np.hstack(halves)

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


def numbered(people: np.ndarray) -> np.ndarray:
    """Replaces people's names with numbers from 0, in the order in which they first appear."""
    _, first, person = np.unique(people, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[person]


def rows_of_each(people: np.ndarray) -> np.ndarray:
    """Returns `[people, most rows]`: each person's rows, padded with -1. `people` is numbered."""
    sizes = np.bincount(people)
    order = np.argsort(people, stable=True)
    what = f"Listing {len(sizes):,} people, of whom one has {sizes.max():,} rows,"
    require_memory(16 * len(sizes) * int(sizes.max()), what, "Keep fewer rows of that person.")
    table = np.full((len(sizes), sizes.max()), -1, np.int32)
    table[np.arange(sizes.max()) < sizes[:, None]] = order
    return table


def in_matched_twos(table: np.ndarray) -> np.ndarray:
    """Lists the rows of some people, so that each is next to another with as many rows.

    Any split that parts every such two then gives both sides the same number of rows, which lets
    all models share one compiled program. A person who has no equal is cut to the size of the next
    smaller such person. If their number is odd, the smallest of them is left out.

    Args:
        table: Some of the rows of `rows_of_each`, in the order to keep as far as possible.
    """
    sizes = (table >= 0).sum(1)
    order = np.argsort(sizes, stable=True)
    ends = np.searchsorted(sizes[order], sizes[order], side="right")
    is_odd = (np.arange(len(order)) == ends - 1) & (np.bincount(sizes)[sizes[order]] % 2 == 1)
    unmatched = order[is_odd][is_odd.sum() % 2 :]
    twos = np.concatenate([order[~is_odd], unmatched]).reshape(-1, 2)
    twos = twos[np.argsort(twos.min(1))]
    kept = np.arange(table.shape[1]) < sizes[twos].min(1)[:, None, None]
    return table[twos][np.broadcast_to(kept, (*twos.shape, table.shape[1]))]


def mean_by_person(values: np.ndarray, people: np.ndarray) -> np.ndarray:
    """Turns `[models, records]` into `[models, people]`. `people` is numbered."""
    return np.stack([np.bincount(people, row) for row in values]) / np.bincount(people)
