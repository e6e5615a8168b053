"""The three disjoint sets, the canaries, and each model's members.

Draws use `RandomState`, whose streams NumPy keeps fixed, because stored models depend on them.
"""

import dataclasses
import hashlib

import numpy as np

from entangle.data.dataset import Dataset
from entangle.errors import UsageError
from entangle.procedures import Data

MIN_POOL, MIN_HELD_OUT = 20, 5
_ORDER, _CANARIES, _MEMBERS = range(3)


@dataclasses.dataclass(frozen=True)
class Splits:
    """Indices into a data set, by role.

    Attributes:
        pool: The audited records. Each model trains on half of them.
        reference: Known non-members, which scorers and defenses may use.
        test: Measures accuracy, and is RMIA's population.
        pool_labels: The labels that models train on; a canary's is wrong.
        is_canary: Which records of the pool are canaries.
    """

    pool: np.ndarray
    reference: np.ndarray
    test: np.ndarray
    pool_labels: np.ndarray
    is_canary: np.ndarray

    def data(self, dataset: Dataset) -> Data:
        """The records themselves."""
        return Data(
            pool=(dataset.inputs[self.pool], self.pool_labels),
            reference=(dataset.inputs[self.reference], dataset.labels[self.reference]),
            test=(dataset.inputs[self.test], dataset.labels[self.test]),
        )


def split(
    seed: int, dataset: Dataset, pool: float, reference: float, test: float | None, canaries: float
) -> Splits:
    """Splits a data set at random.

    A size below 1 is a share (for canaries, of the pool) and any other a count. With no size, the
    test set takes the rest.
    """
    records = len(dataset.labels)
    pool_size, reference_size = _count(pool, records) // 2 * 2, _count(reference, records)
    rest = records - pool_size - reference_size
    test_size = max(rest, 0) if test is None else _count(test, records)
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
    planted = _count(canaries, pool_size)
    if planted > pool_size // 2:
        raise UsageError(
            f"{planted} canaries would be over half the pool of {pool_size}. Lower audit.canaries."
        )
    order = np.random.RandomState([seed, _ORDER]).permutation(records)
    rows = np.split(order, np.cumsum([pool_size, reference_size, test_size]))
    labels, classes = dataset.labels[rows[0]], len(dataset.classes)
    shifts = np.random.RandomState([seed, _CANARIES]).randint(1, classes, planted)
    labels[:planted] = (labels[:planted] + shifts) % classes
    return Splits(rows[0], rows[1], rows[2], labels, np.arange(pool_size) < planted)


def membership(seed: int, models: np.ndarray, records: int) -> np.ndarray:
    """`[models, records]`: models 2i and 2i + 1 split the pool between them.

    A model's row depends on its index alone, so more models leave the earlier ones as they are.
    """
    rows = []
    for pair, side in zip(*np.divmod(models, 2), strict=True):
        order = np.random.RandomState([seed, _MEMBERS, pair]).permutation(records)
        rows.append(order % 2 == side)
    return np.stack(rows)


def has_twin(inputs: np.ndarray) -> np.ndarray:
    """Which records have the same input as another, which blurs their membership."""
    digests = [hashlib.blake2b(record.tobytes(), digest_size=16).digest() for record in inputs]
    _, group, sizes = np.unique(digests, return_inverse=True, return_counts=True)
    return sizes[group] > 1


def _count(size: float, total: int) -> int:
    return round(size * total) if size < 1 else int(size)
