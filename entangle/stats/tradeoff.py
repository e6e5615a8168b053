"""Compares defenses at equal utility, since any defense can leak less by learning less.

Running a defense at several strengths gives a series of points. Each point has a *cost* (the
utility that it loses) and a *leak* (how well the attacks do). A *budget* is the highest cost that
is acceptable. Costs and leaks are `[points, resamples]` arrays.
"""

from collections.abc import Sequence

import numpy as np

from entangle.stats.intervals import Estimate

#: How many budgets the mean is taken over.
_BUDGETS = 21


def best_pairs(costs: np.ndarray, leaks: np.ndarray, budgets: np.ndarray) -> np.ndarray:
    """For each budget, finds the two points between which interpolation gives the least leak.

    Returns:
        `[2, budgets, resamples]` indices: a point within the budget, and one beyond it. Where a
        single point is best, both indices are that point's.
    """
    budget = budgets[:, None, None, None]
    near = costs[:, None]
    far = costs[None]
    spans = far > np.maximum(near, budget)
    along = np.where(spans, (budget - near) / np.where(spans, far - near, 1), 0)
    allowed = (near <= budget) & (spans | np.eye(len(costs), dtype=bool)[..., None])
    reached = np.where(allowed, leaks[:, None] + along * (leaks[None] - leaks[:, None]), np.inf)
    best = reached.reshape(len(budgets), -1, costs.shape[1]).argmin(1)
    return np.stack(np.divmod(best, len(costs)))


def leak_between(
    pairs: np.ndarray, costs: np.ndarray, leaks: np.ndarray, budgets: np.ndarray
) -> np.ndarray:
    """Interpolates the leak at each budget between the two points that `best_pairs` chose.

    Returns:
        `[budgets, resamples]` leaks. Nothing is extrapolated beyond the two points.
    """
    resamples = np.arange(costs.shape[1])
    near, far = costs[pairs, resamples]
    near_leak, far_leak = leaks[pairs, resamples]
    along = np.clip((budgets[:, None] - near) / np.where(far == near, 1, far - near), 0, 1)
    return near_leak + along * (far_leak - near_leak)


def mean_least_leak(
    costs: Sequence[Estimate], leaks: Sequence[Estimate], largest_budget: float
) -> Estimate:
    """Sums up a series in one number: its least leak within a budget, averaged over budgets.

    The lowest of many noisy points is low partly by luck, which would favor a longer series. So
    each resample measures points that were chosen on its mirror image: the estimate minus the
    resample's deviation, which stresses the models and records that the resample left out. If the
    resamples have the true spread, the errors of choosing and of measuring are independent.

    Args:
        costs: Each point's loss of utility. One must be zero, such as the undefended model's.
        leaks: Each point's leak.
        largest_budget: The budgets are evenly spaced from 0 to this.
    """
    budgets = np.linspace(0, largest_budget, _BUDGETS)
    values = np.array([[point.value for point in side] for side in (costs, leaks)])[..., None]
    draws = np.array([[point.draws for point in side] for side in (costs, leaks)])
    noise = draws - np.nanmean(draws, axis=-1, keepdims=True)
    mirror_cost, mirror_leak = values - noise
    cost, leak = values + noise
    means = leak_between(best_pairs(mirror_cost, mirror_leak, budgets), cost, leak, budgets).mean(0)
    return Estimate(float(np.nanmean(means)), means)


def gap_at_equal_cost(costs: Sequence[Estimate], falls: Sequence[Estimate]) -> Estimate:
    """Compares two single points at the smaller of their costs: the first's leak minus the other's.

    The costlier one is moved back along its line to the baseline. Mixing it with the baseline at
    random would reach that point, and a milder setting of its own may do better.

    Args:
        costs: What each loses in utility against the baseline.
        falls: By how much each leaks less than the baseline.
    """
    cost, fall = (np.array([[p.value, *p.draws] for p in side]) for side in (costs, falls))
    budget = np.maximum(cost.min(0), 0)
    first, second = fall * np.divide(budget, cost, out=np.ones_like(cost), where=cost > budget)
    gaps = second - first
    return Estimate(float(gaps[0]), gaps[1:])
