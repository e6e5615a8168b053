"""Finds the highest entries of several arrays, without sorting them.

`highest` takes only sums and elementwise steps, so a sharded array stays where it is.
"""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from entangle.types import Array, Scalar


def highest(arrays: Sequence[Array], count: Scalar, sizes: Sequence[int] = ()) -> list[Array]:
    """Marks the `count` highest entries. Ties go to the earlier one, and NaN ranks lowest.

    With `sizes`, each entry of an array counts for so many, and it marks the fewest that reach
    `count`.
    """
    if not arrays:
        return []
    common = jnp.result_type(*arrays)
    ranks = [_ordered_bits(array.astype(common)) for array in arrays]
    count = jnp.asarray(count, int)

    # Three numbers order all entries: the value, then how many arrays follow, then how many entries
    # of its own array do. The last entry to take is found bit by bit, from the top.
    def reaching(cutoff: Array) -> list[Array]:
        marks = []
        for index, rank in enumerate(ranks):
            later = len(ranks) - 1 - index
            wins_tie = (later > cutoff[1]) | (
                (later == cutoff[1]) & (_following(rank) >= cutoff[2])
            )
            marks.append((rank > cutoff[0]) | ((rank == cutoff[0]) & wins_tie))
        return marks

    def decide(cutoff: Array, bit: Array) -> tuple[Array, None]:
        held = jnp.stack([marks.sum() for marks in reaching(cutoff | bit)]) * np.array(sizes or 1)
        # Counting down cannot overflow, as the total of a large model would.
        lacking, _ = jax.lax.scan(lambda left, n: (jnp.maximum(left - n, 0), None), count, held)
        return jnp.where(lacking == 0, cutoff | bit, cutoff), None

    dtype = ranks[0].dtype
    largest = np.iinfo(dtype).max, len(ranks) - 1, max(rank.size for rank in ranks)
    bits = [
        np.eye(3, dtype=dtype)[place] << shift
        for place, number in enumerate(largest)
        for shift in reversed(range(number.bit_length()))
    ]
    cutoff, _ = jax.lax.scan(decide, jnp.zeros(3, dtype), jnp.asarray(np.stack(bits)))
    return [marks & (count > 0) for marks in reaching(cutoff)]


def highest_joined(arrays: Sequence[Array], count: Scalar) -> list[Array]:
    """Like `highest`, for arrays on one device. Joining them compiles several times as fast."""
    if not arrays:
        return []
    [marks] = highest([jnp.concatenate([array.ravel() for array in arrays])], count)
    pieces = jnp.split(marks, list(itertools.accumulate(array.size for array in arrays))[:-1])
    return [piece.reshape(array.shape) for piece, array in zip(pieces, arrays, strict=True)]


def _following(array: Array) -> Array:
    """How many entries follow each one in the flattened array, sharded as the array is."""
    counts = array * 0  # A constant would not have its sharding.
    for axis, length in enumerate(array.shape):
        later = array.shape[axis + 1 :]
        steps = (max(length - 1, 0) - jnp.arange(length, dtype=array.dtype)) * math.prod(later)
        counts += steps.reshape(length, *[1] * len(later))
    return counts


def _ordered_bits(values: Array) -> Array:
    """Maps numbers to unsigned integers that have the same order, with NaN lowest."""
    values = values.astype(jnp.promote_types(values.dtype, jnp.float32))
    width = 8 * values.dtype.itemsize
    bits = jax.lax.bitcast_convert_type(values, jnp.dtype(f"uint{width}"))
    sign = jnp.array(1 << (width - 1), bits.dtype)
    ordered = jnp.where(values < 0, ~bits, bits | sign)
    return jnp.where(jnp.isnan(values), 0, ordered)
