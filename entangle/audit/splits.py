"""Splits a data set into the pool, the reference set and the test set.

Draws use `RandomState`, whose streams NumPy keeps fixed, because stored models depend on them.
"""

import dataclasses
import hashlib

import numpy as np

from entangle.audit.people import in_matched_twos, numbered, rows_of_each
from entangle.data.dataset import Dataset
from entangle.engine.procedure import Data
from entangle.errors import UsageError

MIN_POOL = 20
MIN_HELD_OUT = 5
#: The random stream of the records' order.
_ORDER = 0


@dataclasses.dataclass(frozen=True)
class Splits:
    """Indices into a data set, by role.

    Attributes:
        pool: The audited records. Each model trains on half of them.
        reference: Known non-members, which scorers and defenses may use.
        test: Measures accuracy, and is RMIA's population.
        is_canary: Which records of the pool become canaries. They come first.
        people: If records belong to people, the person of each of the data set's records.
    """

    pool: np.ndarray
    reference: np.ndarray
    test: np.ndarray
    is_canary: np.ndarray
    people: np.ndarray | None = None

    def data(self, dataset: Dataset) -> Data:
        """Returns the records themselves, before any canary is planted."""
        sets = self.pool, self.reference, self.test
        pool, reference, test = ((dataset.inputs[rows], dataset.labels[rows]) for rows in sets)
        people = self.people_of(self.pool)
        return Data(pool, reference, test, people=None if people is None else rows_of_each(people))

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
    cuts = np.searchsorted(np.cumsum(np.bincount(people)[order]), ends, side="right")
    cuts[:2] -= cuts[:2] % 2
    pool, reference, test, _ = np.split(table[order], cuts)
    if len(pool) < MIN_POOL or min(len(reference), len(test)) < MIN_HELD_OUT:
        raise UsageError(
            f"data.group finds {len(table)} people, which gives {len(pool)} to the pool, "
            f"{len(reference)} for reference and {len(test)} for testing. An audit needs at least "
            f"{MIN_POOL}, {MIN_HELD_OUT} and {MIN_HELD_OUT}. Check that the column names people. "
            "To report leakage by a column's values, use audit.by."
        )
    return [in_matched_twos(pool), in_matched_twos(reference), test[test >= 0]]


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


def count_of(size: float, total: int) -> int:
    """Reads a size below 1 as a share of the total, and any other as a count."""
    return round(size * total) if size < 1 else int(size)
