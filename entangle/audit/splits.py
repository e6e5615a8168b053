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
_ORDER, _CANARIES, _MEMBERS, _KNOWN = range(4)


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
    if dataset.kind != "texts":  # Those get a secret instead.
        shifts = np.random.RandomState([seed, _CANARIES]).randint(1, classes, planted)
        labels[:planted] = (labels[:planted] + shifts) % classes
    return Splits(rows[0], rows[1], rows[2], labels, np.arange(pool_size) < planted)


@dataclasses.dataclass(frozen=True)
class Assignment:
    """Which records each model may use.

    Attributes:
        pool: The size of the pool.
        reference: The size of the reference set.
        validation: How many records at the reference set's end no model ever uses.
    """

    seed: int
    pool: int
    reference: int
    validation: int

    @classmethod
    def of(cls, seed: int, splits: Splits, validation: float) -> "Assignment":
        """`validation` is a share of the reference set, or a count."""
        reference = len(splits.reference)
        held_out = _count(validation, reference)
        if not 0 < held_out < reference:
            raise UsageError(
                f"data.validation holds out {held_out} of the {reference} reference records. "
                "It must hold out some, and leave some."
            )
        return cls(seed, len(splits.pool), reference, held_out)

    @property
    def audited(self) -> int:
        """How many records at the reference set's start are used by only half of the models.

        That lets the same attacks measure what a defense gives away about the reference set.
        """
        return (self.reference - self.validation) // 8 * 2

    def members(self, models: np.ndarray) -> np.ndarray:
        """`[models, pool]`: who trains on what."""
        return membership(self.seed, models, self.pool)

    def known(self, models: np.ndarray) -> np.ndarray:
        """`[models, reference]`: the non-members that each model's scorer and defense get."""
        flags = np.tile(np.arange(self.reference)[::-1] >= self.validation, (len(models), 1))
        flags[:, : self.audited] = membership(self.seed, models, self.audited, _KNOWN)
        return flags


def membership(seed: int, models: np.ndarray, records: int, stream: int = _MEMBERS) -> np.ndarray:
    """`[models, records]`: models 2i and 2i + 1 split the records between them.

    A model's row depends on its index alone, so more models leave the earlier ones as they are.
    """
    rows = []
    for pair, side in zip(*np.divmod(models, 2), strict=True):
        order = np.random.RandomState([seed, stream, pair]).permutation(records)
        rows.append(order % 2 == side)
    return np.stack(rows)


def has_twin(inputs: np.ndarray) -> np.ndarray:
    """Which records have the same input as another, which blurs their membership."""
    digests = [hashlib.blake2b(record.tobytes(), digest_size=16).digest() for record in inputs]
    _, group, sizes = np.unique(digests, return_inverse=True, return_counts=True)
    return sizes[group] > 1


def _count(size: float, total: int) -> int:
    return round(size * total) if size < 1 else int(size)
