"""Takes a user's records as one pytree or as an iterable of batches, and tells the two apart."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator

import jax
import numpy as np

from entangle.errors import UsageError
from entangle.numerics import trees
from entangle.types import PyTree

_NOTHING = object()


@dataclasses.dataclass(frozen=True)
class Batches:
    """Records that arrive one batch at a time.

    Attributes:
        name: What errors call them.
        first: The first batch, which was read to check the model on it.
        rest: The other batches of the first pass.
        source: What they came from. Unless it is an iterator, it can be read again.
        check: Refuses a later batch, or returns it.
    """

    name: str
    first: PyTree
    rest: Iterator[PyTree]
    source: Iterable[PyTree]
    check: Callable[[PyTree], PyTree] = lambda batch: batch

    def __iter__(self) -> Iterator[PyTree]:
        """Makes the first pass."""
        return itertools.chain([self.first], map(self._checked, self.rest))

    def for_steps(self, steps: int) -> Iterator[PyTree]:
        """Yields a batch for each step, in as many passes as that takes."""
        batches = iter(self)
        for step in range(steps):
            batch = next(batches, _NOTHING)
            if batch is _NOTHING:
                batches = map(self._checked, self.source)
                batch = next(batches, _NOTHING)
            if batch is _NOTHING:
                raise UsageError(
                    f"The iterator of the {self.name} is exhausted after {step} of {steps} steps, "
                    "each of which takes one batch. Lower steps, or pass something that can be "
                    "read again, such as a list or a data loader."
                )
            yield batch

    def _checked(self, batch: PyTree) -> PyTree:
        return self.check(_as_arrays(batch, self.name))


def read(name: str, records: PyTree, use: Callable[[PyTree], object]) -> PyTree | Batches:
    """Returns the records as one pytree of arrays, or as `Batches`.

    A list or tuple of like items can be either. `use(batch)` then decides, by raising for a batch
    that the model does not take.
    """
    if not _holds_batches(name, records, use):
        return _as_arrays(records, name)
    rest = iter(records)
    first = next(rest, _NOTHING)
    if first is _NOTHING:
        raise UsageError(
            f"There is no batch in the {name}. An iterator is exhausted after one pass, so make a "
            "new one for each call."
        )
    return Batches(name, _as_arrays(first, name), rest, records)


def sample(records: PyTree | Batches) -> PyTree:
    """The records that are at hand: all of one pytree, or the first of some batches."""
    return records.first if isinstance(records, Batches) else records


def _holds_batches(name: str, records: PyTree, use: Callable[[PyTree], object]) -> bool:
    if type(records) not in (list, tuple):
        is_container = not jax.tree_util.all_leaves([records])
        return isinstance(records, Iterable) and not is_container and not hasattr(records, "shape")
    forms = {(jax.tree.structure(item), *map(np.ndim, jax.tree.leaves(item))) for item in records}
    if len(forms) != 1:
        return not records

    def fits(batch: PyTree) -> bool:
        try:
            use(_as_arrays(batch, name))
        except Exception:  # The user's program. It runs again on the reading that is chosen.
            return False
        return True

    fits_whole = fits(records)
    fits_apart = fits(records[0])
    if fits_whole and fits_apart:
        raise UsageError(
            f"The {name} could be {len(records)} batches, or the parts of one set of records, and "
            "the model takes both. Pass batches as iter(batches), and the parts of one set in a "
            "dict."
        )
    if fits_whole or fits_apart:
        return fits_apart
    return isinstance(records, list)  # Both fail, so report the failure of the usual reading.


def _as_arrays(records: PyTree, name: str) -> PyTree:
    records = jax.tree.map(lambda x: x if isinstance(x, jax.Array) else np.asarray(x), records)
    for path, leaf in trees.named_leaves(records).items():
        if not leaf.ndim or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OSUMm"):
            raise UsageError(
                f"In the {name}, {path or 'the value'} is no array of numbers with a row for each "
                "record. Pass a pytree of such arrays, or an iterable of such pytrees."
            )
    lengths = list(dict.fromkeys(map(len, jax.tree.leaves(records))))
    if len(lengths) > 1:
        raise UsageError(
            f"The arrays of the {name} have {lengths[0]} and {lengths[1]} rows. Give each of them "
            "one row for each record."
        )
    if not any(lengths):
        raise UsageError(f"Nothing is in the {name}, or in one batch. Pass at least one record.")
    return records
