import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from entangle.attacks.threshold import error_zone, window_comparison

TEXTS = st.lists(st.tuples(st.integers(-5, 5), st.booleans()), min_size=1, max_size=45)


@given(TEXTS)
def test_wbc_counts_each_window_of_the_counted_tokens(text):
    gains, counted = map(np.array, zip(*text, strict=True))
    kept = gains[counted].tolist()
    sizes = [min(size, len(kept)) for size in (2, 3, 4, 6, 9, 13, 18, 25, 32, 40)]
    shares = [
        np.mean([sum(kept[start : start + size]) > 0 for start in range(len(kept) - size + 1)])
        for size in sizes
    ]
    expected = np.mean(shares)
    assert window_comparison(gains[None], counted) == pytest.approx([expected], abs=1e-8)


def test_wbc_breaks_a_tie_by_the_mean_gain():
    low, high = window_comparison(np.array([[1.0, 1, 1], [1, 2, 1]]), np.ones(3, bool))
    assert high > low == pytest.approx(1)


def test_ez_mia_ranks_as_the_ratio_does_and_no_loss_ranks_lowest():
    gains = np.array([[1.0, -2, 50, 50], [4, -2, -50, -50], [0.1, 0, -50, -50]])
    counted, is_right = np.array([1, 1, 1, 0], bool), np.array([0, 0, 1, 0], bool)
    assert error_zone(gains, counted, is_right) == pytest.approx([1 / 3, 2 / 3, 0])


@pytest.mark.parametrize("is_right", [[1, 1, 1], [1, 0, 1], [0, 1, 1]])
def test_ez_mia_ranks_a_text_with_under_two_errors_lowest(is_right):
    assert error_zone(np.array([3.0, -1, 2]), np.ones(3, bool), np.array(is_right, bool)) == 0
