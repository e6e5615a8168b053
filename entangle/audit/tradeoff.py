"""Compares defenses at equal utility, since any of them leaks less by learning less."""

from collections.abc import Sequence

import numpy as np

from entangle.intervals import Estimate


def least_leak(costs: np.ndarray, leaks: np.ndarray, budgets: np.ndarray) -> np.ndarray:
    """For each budget, the least leakage on a straight line between any two points within it.

    `costs` and `leaks` are `[points, resamples]`, and the result is `[budgets, resamples]`.
    """
    budget = budgets[:, None, None, None]
    near, far, near_leak, far_leak = costs[:, None], costs[None], leaks[:, None], leaks[None]
    spans = far > np.maximum(near, budget)
    along = np.where(spans, (budget - near) / np.where(spans, far - near, 1), 0)
    reached = near_leak + along * (far_leak - near_leak)
    return np.where(near <= budget, reached, np.inf).min((1, 2))


def mean_least_leak(
    costs: Sequence[Estimate], leaks: Sequence[Estimate], largest_budget: float
) -> Estimate:
    """The mean of `least_leak` over budgets from 0 to the largest. One cost must be zero."""
    cost, leak = (np.array([[e.value, *e.draws] for e in each]) for each in (costs, leaks))
    means = least_leak(cost, leak, np.linspace(0, largest_budget, 21)).mean(0)
    return Estimate(float(means[0]), means[1:])
