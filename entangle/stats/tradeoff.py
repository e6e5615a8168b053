"""Compares defenses at equal utility, since any of them leaks less by learning less.

A series of arms is a set of points, each with a cost in utility and a leak. Arrays of them are
`[points, resamples]`, and results are `[budgets, resamples]`.
"""

from collections.abc import Sequence

import numpy as np

from entangle.stats.intervals import Estimate

#: How many budgets the mean is taken over.
_BUDGETS = 21


def best_pairs(costs: np.ndarray, leaks: np.ndarray, budgets: np.ndarray) -> np.ndarray:
    """For each budget, the two points whose straight line reaches the least leak within it.

    Both are the same point where no line does better. The result has the two along a first axis.
    """
    budget = budgets[:, None, None, None]
    near, far, near_leak, far_leak = costs[:, None], costs[None], leaks[:, None], leaks[None]
    spans = far > np.maximum(near, budget)
    along = np.where(spans, (budget - near) / np.where(spans, far - near, 1), 0)
    allowed = (near <= budget) & (spans | np.eye(len(costs), dtype=bool)[..., None])
    reached = np.where(allowed, near_leak + along * (far_leak - near_leak), np.inf)
    best = reached.reshape(len(budgets), -1, costs.shape[1]).argmin(1)
    return np.stack(np.divmod(best, len(costs)))


def leak_between(
    pairs: np.ndarray, costs: np.ndarray, leaks: np.ndarray, budgets: np.ndarray
) -> np.ndarray:
    """The leak at each budget on the line between two points, which ends at those points."""
    resamples = np.arange(costs.shape[1])
    (near, far), (near_leak, far_leak) = costs[pairs, resamples], leaks[pairs, resamples]
    along = np.clip((budgets[:, None] - near) / np.where(far == near, 1, far - near), 0, 1)
    return near_leak + along * (far_leak - near_leak)


def mean_least_leak(
    costs: Sequence[Estimate], leaks: Sequence[Estimate], largest_budget: float
) -> Estimate:
    """The least leak within a budget, averaged over budgets from 0 up. One cost must be zero.

    The least of many noisy points is low by luck, which would favor the longer series. So the
    points that a resample measures are chosen on its mirror image, which counts the models and
    records that the resample left out. The two errors are independent where the resamples' spread
    is the true one.
    """
    budgets = np.linspace(0, largest_budget, _BUDGETS)
    values = np.array([[each.value for each in side] for side in (costs, leaks)])[..., None]
    draws = np.array([[each.draws for each in side] for side in (costs, leaks)])
    noise = draws - np.nanmean(draws, axis=-1, keepdims=True)
    (mirror_cost, mirror_leak), (cost, leak) = values - noise, values + noise
    pairs = best_pairs(mirror_cost, mirror_leak, budgets)
    means = leak_between(pairs, cost, leak, budgets).mean(0)
    return Estimate(float(np.nanmean(means)), means)
