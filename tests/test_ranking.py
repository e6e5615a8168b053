import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from entangle.stats import ranking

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
