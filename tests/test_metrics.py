import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score, roc_curve

from entangle import UsageError
from entangle.metrics import auc, tpr_at_fpr

SCORES = st.lists(st.integers(-5, 5), min_size=1, max_size=30)


def joined(members, others):
    return np.r_[members, others], np.arange(len(members) + len(others)) < len(members)


@given(SCORES, SCORES, st.floats(0, 1))
def test_metrics_match_scikit_learn(members, others, fpr):
    scores, is_member = joined(members, others)
    fprs, tprs, _ = roc_curve(is_member, scores, drop_intermediate=False)
    assert auc(scores, is_member) == pytest.approx(roc_auc_score(is_member, scores))
    assert tpr_at_fpr(scores, is_member, fpr) == pytest.approx(
        tprs[fprs <= fpr * (1 + 1e-12)].max()
    )


def test_a_huge_score_hides_nothing():
    table = joined([3, 1e12], [1, 2])
    assert (auc(*table), tpr_at_fpr(*table, 0)) == (1, 1)


def test_tied_scores_are_never_split():
    table = [9, 9, 5, 5], [1, 0, 1, 0]
    assert (auc(*table), tpr_at_fpr(*table, 0)) == (0.5, 0)


def test_low_rates_are_not_interpolated():
    table = joined([999.5, 950.5], np.arange(1, 1001))
    assert (tpr_at_fpr(*table, 0.001), tpr_at_fpr(*table, 0.1)) == (0.5, 1)


def test_low_loss_means_member():
    losses, is_member = joined([0.1, 0.2, 5], [1, 2, 3])
    assert tpr_at_fpr(-losses, is_member, 0) == 2 / 3


def test_a_rate_that_floats_round_down_still_allows_its_false_positives():
    assert tpr_at_fpr(*joined([71.5], np.arange(1, 101)), 0.29) == 1


@pytest.mark.parametrize(
    ("scores", "is_member", "message"),
    [
        ([1, np.nan], [1, 0], "NaN"),
        ([1, 2], [1, 1], "one non-member"),
        ([1, 2], [1, 0, 0], "shape"),
        ([1, 2], [1, -1], "True and False"),
    ],
)
def test_bad_input_gives_no_figure(scores, is_member, message):
    with pytest.raises(UsageError, match=message):
        auc(scores, is_member)
