import hypothesis
import numpy as np
import pytest
from hypothesis import strategies

from entangle.stats import tradeoff
from entangle.stats.intervals import Estimate


def least(points, budgets):
    costs, leaks = np.array(points, float).T[..., None]
    curve = costs, leaks, np.array(budgets, float)
    return tradeoff.leak_between(tradeoff.best_pairs(*curve), *curve)[:, 0].tolist()


def test_the_curve_joins_points_and_ignores_those_above_it():
    points = [(0, 0.9), (2, 0.88), (4, 0.7), (8, 0.75)]
    assert least(points, [0, 2, 4, 9]) == pytest.approx([0.9, 0.8, 0.7, 0.7])


def test_a_line_averages_to_its_middle():
    costs, leaks = ([Estimate(v, np.full(3, v)) for v in pair] for pair in ((0, 0.1), (0.9, 0.5)))
    assert tradeoff.mean_least_leak(costs, leaks, 0.1).value == pytest.approx(0.7)


def measured(rng, costs, leak_at):
    """A series that starts at an exact baseline, with noise that its resamples know of."""

    def noisy(truth, error):
        value = rng.normal(truth, error)
        return Estimate(value, rng.normal(value, error, 100))

    leaks = [noisy(0.9, 0), *(noisy(leak_at(cost), 0.01) for cost in costs)]
    return tradeoff.mean_least_leak([noisy(0, 0), *(noisy(c, 0.003) for c in costs)], leaks, 0.1)


@pytest.mark.parametrize(
    ("long", "short", "leak_at"),
    [
        ([-0.02] * 8, [-0.02] * 2, lambda cost: 0.6),
        (np.linspace(0.015, 0.12, 8), [0.06, 0.12], lambda cost: 0.9 - 2 * cost),
    ],
    ids=["flat", "sloped"],
)
def test_a_longer_series_of_equal_merit_does_not_win(long, short, leak_at):
    rng = np.random.default_rng(0)
    gaps = [
        (measured(rng, long, leak_at) - measured(rng, short, leak_at)).interval()
        for _ in range(100)
    ]
    assert np.mean([gap.low <= 0 <= gap.high for gap in gaps]) >= 0.92
    # Choosing and measuring on the same figures would give about -0.008.
    assert abs(np.mean([gap.value for gap in gaps])) < 0.004


def test_a_series_that_is_really_better_wins():
    rng, costs = np.random.default_rng(0), [-0.02] * 8
    gap = measured(rng, costs[:2], lambda cost: 0.54) - measured(rng, costs, lambda cost: 0.6)
    assert gap.interval().high < 0


unit = strategies.integers(0, 20)


@hypothesis.given(strategies.lists(strategies.tuples(unit, unit), min_size=1, max_size=6))
def test_neither_more_budget_nor_another_point_raises_the_leak(points):
    fewer, more = (np.array(least([(0, 20), *p], range(21))) for p in (points[1:], points))
    assert (np.diff(more) <= 1e-9).all()
    assert (more <= fewer + 1e-9).all()


def test_a_budget_outside_the_chosen_pair_gets_the_leak_of_the_nearer_point():
    # A pair is chosen on other figures than it is measured on, so it may miss the budget.
    costs, leaks, budgets = np.c_[[2.0, 4.0]], np.c_[[0.9, 0.7]], np.array([1.0, 3.0, 8.0])
    pairs = np.broadcast_to(np.arange(2)[:, None, None], (2, 3, 1))
    found = tradeoff.leak_between(pairs, costs, leaks, budgets)
    np.testing.assert_allclose(found[:, 0], [0.9, 0.8, 0.7])


@pytest.mark.parametrize(
    ("costs", "falls", "gap"),
    [
        ((2, 2), (10, 7), -3),
        ((2, 1), (10, 7), 2),  # Half of the first one's cost buys half of its fall.
        ((1, 4), (3, 8), -1),
        ((-1, 2), (1, 8), -1),  # At no cost, the second is the baseline.
        ((-1, 0), (1, 3), 2),
    ],
)
def test_two_points_are_compared_at_the_smaller_cost(costs, falls, gap):
    sides = ([Estimate(x, np.full(3, float(x))) for x in side] for side in (costs, falls))
    result = tradeoff.gap_at_equal_cost(*sides)
    assert [result.value, *result.draws] == pytest.approx([gap] * 4)
