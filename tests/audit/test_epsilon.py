import numpy as np
import pytest
from scipy import stats

from entangle.audit import epsilon
from entangle.audit.splits import in_pairs

MEMBERSHIP = in_pairs(0, np.arange(8), 400)


def test_without_delta_the_p_value_is_a_binomial_tail():
    assert epsilon.p_value(100, 100, 75, np.log(3), 0) == pytest.approx(
        stats.binom.sf(74, 100, 0.75)
    )


def test_delta_is_paid_for_as_the_theorem_says():
    def tail(right):
        return stats.binom.sf(right - 1, 100, 2 / 3)

    slack = max((tail(75 - i) - tail(75)) / i for i in range(1, 76))
    expected = tail(75) + 2 * 1000 * 1e-4 * slack
    assert epsilon.p_value(1000, 100, 75, np.log(2), 1e-4) == pytest.approx(expected)


@pytest.mark.parametrize("true", [0.0, 1.0])
def test_the_bound_rarely_exceeds_the_epsilon_of_a_laplace_mechanism(true):
    def bound(seed):
        signals = true * MEMBERSHIP + np.random.RandomState(seed).laplace(size=MEMBERSHIP.shape)
        return epsilon.lower_bound(seed, signals[..., None], MEMBERSHIP, 0).value

    bounds = np.array([bound(seed) for seed in range(40)])
    assert np.mean(bounds > true) <= 0.05
    assert (np.median(bounds) > 0.1) == (true > 0)


def test_a_model_that_gives_everything_away_reaches_the_ceiling():
    found = epsilon.lower_bound(0, MEMBERSHIP[..., None] * 1.0, MEMBERSHIP, 0)
    chance = (0.05 / 3) ** (1 / 400)  # Of each of 400 right guesses.
    expected = np.log(chance / (1 - chance)) / 2
    assert found.value == found.ceiling == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("delta", [0, 1e-5, 1e-4])
def test_the_bound_is_refuted_at_the_delta_of_a_swap_and_a_little_more_is_not(delta):
    def chance(bound):
        """Of 400 right guesses in 400, where a swap is (2ε, (1 + e^ε) δ)-private."""
        tails = stats.binom.sf(399 - np.arange(401), 400, 1 / (1 + np.exp(-2 * bound)))
        slack = max((tails[1:] - tails[0]) / np.arange(1, 401))
        return tails[0] + 2 * 400 * (1 + np.exp(bound)) * delta * slack

    found = epsilon.lower_bound(0, MEMBERSHIP[..., None] * 1.0, MEMBERSHIP, delta).value
    assert chance(found) < 0.05 / 3 < chance(found + 1e-3)


def test_an_attack_that_cannot_tell_any_two_records_apart_refutes_nothing():
    assert epsilon.lower_bound(0, np.zeros((8, 400, 1)), MEMBERSHIP, 1e-5).value == 0
