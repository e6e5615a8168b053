import hypothesis
import numpy as np
import pytest
from hypothesis import strategies

from entangle.audit import tradeoff
from entangle.intervals import Estimate


def least(points, budgets):
    costs, leaks = np.array(points, float).T[..., None]
    return tradeoff.least_leak(costs, leaks, np.array(budgets, float))[:, 0].tolist()


def test_the_curve_joins_points_and_ignores_those_above_it():
    points = [(0, 0.9), (2, 0.88), (4, 0.7), (8, 0.75)]
    assert least(points, [0, 2, 4, 9]) == pytest.approx([0.9, 0.8, 0.7, 0.7])


def test_a_line_averages_to_its_middle():
    costs, leaks = ([Estimate(v, np.full(3, v)) for v in pair] for pair in ((0, 0.1), (0.9, 0.5)))
    assert tradeoff.mean_least_leak(costs, leaks, 0.1).value == pytest.approx(0.7)


unit = strategies.integers(0, 20)


@hypothesis.given(strategies.lists(strategies.tuples(unit, unit), min_size=1, max_size=6))
def test_neither_more_budget_nor_another_point_raises_the_leak(points):
    fewer, more = (np.array(least([(0, 20), *p], range(21))) for p in (points[1:], points))
    assert (np.diff(more) <= 1e-9).all()
    assert (more <= fewer + 1e-9).all()
