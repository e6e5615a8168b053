"""Where the values of one array fall among those of another.

A binary search is several times as fast when the values that it looks up ascend too.
"""

import numpy as np

#: For each value, how many values of another array are below it, and how many are not above it.
Places = tuple[np.ndarray, np.ndarray]


def count_below(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each value, the number of `others` that are smaller. Neither needs to be sorted."""
    order, counts = np.argsort(values), np.empty(len(values), int)
    counts[order] = np.searchsorted(np.sort(others), values[order])
    return counts


def places(values: np.ndarray, others: np.ndarray) -> Places:
    """The places of `values` among `others`. Both must ascend, and `others` must not be empty."""
    low = np.searchsorted(others, values)
    high, is_tied = low.copy(), ~(values < others.take(low, mode="clip"))
    high[is_tied] = np.searchsorted(others, values[is_tied], side="right")
    return low, high


def inverse(found: Places, size: int) -> Places:
    """Turns the places of one array among `size` others into the places of the others in it."""
    low, high = (np.bincount(each, minlength=size + 1)[:size].cumsum() for each in found[::-1])
    return low, high
