"""The intervals of pooled seeds."""

import runpy

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest
from scipy import stats

from entangle.stats import seeds
from entangle.stats.intervals import Estimate, Interval, highest


def noisy(value, spread, seed, count=20_000):
    return Estimate(value, np.random.RandomState(seed).normal(value, spread, count))


@pytest.mark.parametrize("values", [[0.5, 0.6], [0.5, 0.6, 0.58], [0.5, 0.6, 0.58, 0.52, 0.7]])
def test_with_no_noise_within_a_seed_it_is_the_t_interval(values):
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    drawn = seeds.pool([noisy(value, 0, 0) for value in values], 0.6).interval()
    exact = seeds.pool_intervals([Interval(value, value, value) for value in values], 0.6)
    assert (exact.low, exact.high) == pytest.approx(expected)
    assert (drawn.low, drawn.high) == pytest.approx(expected, abs=0.02 * np.ptp(expected))


@pytest.mark.parametrize(("overlap", "kept"), [(0.64, 0.8), (0.01, 0.5)])
def test_the_noise_of_shared_records_does_not_average_out(overlap, kept):
    pooled = seeds.pool([noisy(0.6, 0.01, seed) for seed in range(4)], overlap)
    assert pooled.draws.std() == pytest.approx(kept * 0.01, rel=0.02)


@hypothesis.given(st.lists(st.tuples(st.floats(0, 1), st.floats(0, 1)), min_size=2, max_size=6))
def test_a_difference_is_paired_by_seed(pairs):
    first = [noisy(pair[0], 0.1, seed, 100) for seed, pair in enumerate(pairs)]
    second = [noisy(pair[1], 0.2, 9 + seed, 100) for seed, pair in enumerate(pairs)]
    difference = seeds.pool(first, 0.6, (0, 1)) - seeds.pool(second, 0.6, (0, 1))
    expected = seeds.pool([a - b for a, b in zip(first, second, strict=True)], 0.6)
    np.testing.assert_allclose(difference.draws, expected.draws, atol=1e-9)


def test_the_worst_case_is_of_the_pooled_attacks_and_stays_a_share():
    by_seed = [(0.9, 0.5), (0.6, 0.8)]
    worst = [highest(noisy(rate, 0.01, 0) for rate in rates) for rates in by_seed]
    assert seeds.pool(worst, 0.6, (0, 1)).interval() == Interval(0.75, 0, 1)


@pytest.mark.slow
def test_it_covers_where_one_seed_and_averaging_do_not(root):
    script = runpy.run_path(str(root / "experiments/seed_coverage.py"))
    found = script["coverage"](script["CASES"]["split three times the rest"], 200)
    shares = {name: share for name, (share, _) in found.items()}
    assert min(shares[f"pooled, {count}"] for count in (2, 3, 5)) > 0.92
    assert max(shares["one seed"], shares["averaged, 3"]) < 0.7
