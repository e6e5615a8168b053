"""Keeps each person's records together."""

import numpy as np

from entangle.data.limits import require_memory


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
