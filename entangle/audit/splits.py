"""Splits a data set into the pool, the reference set and the test set.

Draws use `RandomState`, whose streams NumPy keeps fixed, because stored models depend on them.
"""

import dataclasses
import hashlib

import numpy as np

from entangle.data.dataset import Dataset
from entangle.engine.procedure import Data
from entangle.errors import UsageError

MIN_POOL, MIN_HELD_OUT = 20, 5
_ORDER = 0


@dataclasses.dataclass(frozen=True)
class Splits:
    """Indices into a data set, by role.

    Attributes:
        pool: The audited records. Each model trains on half of them.
        reference: Known non-members, which scorers and defenses may use.
        test: Measures accuracy, and is RMIA's population.
        is_canary: Which records of the pool become canaries. They come first.
    """

    pool: np.ndarray
    reference: np.ndarray
    test: np.ndarray
    is_canary: np.ndarray

    def data(self, dataset: Dataset) -> Data:
        """Returns the records themselves, before any canary is planted."""
        sets = self.pool, self.reference, self.test
        pool, reference, test = ((dataset.inputs[rows], dataset.labels[rows]) for rows in sets)
        return Data(pool, reference, test)


def split(
    seed: int, records: int, pool: float, reference: float, test: float | None, canaries: float
) -> Splits:
    """Splits so many records at random.

    A size below 1 is a share (for canaries, of the pool) and any other a count. With no size, the
    test set takes the rest.
    """
    pool_size, reference_size = count_of(pool, records) // 2 * 2, count_of(reference, records)
    rest = records - pool_size - reference_size
    test_size = max(rest, 0) if test is None else count_of(test, records)
    sizes = f"a pool of {pool_size}, {reference_size} for reference and {test_size} for testing"
    if test_size > rest:
        raise UsageError(
            f"The data has {records} records, too few for {sizes}. Lower data.pool, "
            "data.reference or data.test; a value below 1 is a share of the data."
        )
    if pool_size < MIN_POOL or min(reference_size, test_size) < MIN_HELD_OUT:
        raise UsageError(
            f"The data's {records} records give {sizes}, but an audit needs at least {MIN_POOL}, "
            f"{MIN_HELD_OUT} and {MIN_HELD_OUT}. Add records, or change data.pool, data.reference "
            "and data.test."
        )
    planted = count_of(canaries, pool_size)
    if planted > pool_size // 2:
        raise UsageError(
            f"{planted} canaries would be over half the pool of {pool_size}. Lower audit.canaries."
        )
    rows = np.split(shuffled(seed, records), np.cumsum([pool_size, reference_size, test_size]))
    return Splits(rows[0], rows[1], rows[2], np.arange(pool_size) < planted)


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
