import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from entangle.stats import ranking
from entangle.stats.intervals import Resamples

# Few distinct values make ties common.
VALUES = st.lists(st.sampled_from([-np.inf, -1.0, 0.0, 0.5, 2.0, np.inf]), min_size=1, max_size=12)


def by_every_pair(values, others):
    pairs = np.array(values)[:, None], np.array(others)
    return np.greater(*pairs).sum(1), np.greater_equal(*pairs).sum(1)


@given(VALUES, VALUES)
def test_counts_agree_with_comparing_every_pair(values, others):
    counts = ranking.count_below(np.array(values), np.array(others))
    np.testing.assert_array_equal(counts, by_every_pair(values, others)[0])


@given(VALUES, VALUES)
def test_places_and_their_inverse_agree_with_comparing_every_pair(values, others):
    values, others = np.sort(values), np.sort(others)
    places = ranking.places_among(values, others)
    np.testing.assert_array_equal(places, by_every_pair(values, others))
    np.testing.assert_array_equal(
        ranking.inverse(places, len(others)), by_every_pair(others, values)
    )


# These differ only in the last bits, which `Order` first replaces.
NEIGHBORS = [sign * (1 + steps * 2.0**-52) for sign in (-1, 1) for steps in range(4)]
CLOSE = st.sampled_from([*NEIGHBORS, -np.inf, -5e-324, -0.0, 0.0, 5e-324, 3.0, np.inf])


@given(st.lists(CLOSE, min_size=1, max_size=20))
def test_the_order_tells_apart_values_that_differ_in_their_last_bit(values):
    values = np.array(values)
    order = ranking.Order.of(values)
    ascending = values[order.entries]
    np.testing.assert_array_equal(ascending, np.sort(values))
    ranks = np.arange(len(values))
    ranks[order.close] = order.firsts
    np.testing.assert_array_equal(ranks, by_every_pair(ascending, values)[0])


@given(st.lists(CLOSE, min_size=12, max_size=12))
def test_the_auc_agrees_with_comparing_every_pair(values):
    scores = np.reshape(values, (2, 6))
    is_member = np.arange(12).reshape(2, 6) % 3 == 0
    sides = ranking.Sides(Resamples.draw(0, np.arange(2), 6, 5), is_member)
    expected = np.mean(by_every_pair(scores[is_member], scores[~is_member])) / 8
    assert ranking.Ranking(sides, scores).auc().value == pytest.approx(expected)


@pytest.mark.parametrize("share", [0.0, 0.02, 0.5])
def test_a_total_counts_each_marked_entry_as_often_as_it_is_drawn(share):
    marked = np.random.RandomState(0).rand(4, 1100) < share
    drawn = Resamples.draw(0, np.arange(4), 1100, 7)
    expected = np.einsum("sm,sr,mr->s", drawn.models, drawn.records, marked, dtype=float)
    np.testing.assert_array_equal(drawn.total(marked), expected)
