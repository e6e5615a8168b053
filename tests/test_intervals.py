import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import roc_auc_score, roc_curve

from entangle.audit import splits
from entangle.intervals import Resamples
from entangle.ranking import Ranking, Sides

MEMBERSHIP = splits.membership(0, np.arange(8), 400)
RESAMPLES = Resamples.draw(0, np.arange(8) // 2, 400, 200)
SIDES = Sides(RESAMPLES, MEMBERSHIP)


def literal_resamples(scores, count=30):
    for models, records in zip(RESAMPLES.models[:count], RESAMPLES.records, strict=False):
        rows = np.ix_(np.repeat(np.arange(8), models), np.repeat(np.arange(400), records))
        yield MEMBERSHIP[rows].ravel(), scores[rows].ravel()


def noisy_scores(seed):
    return np.round(np.random.RandomState(seed).normal(size=(8, 400)) + MEMBERSHIP, 1)


def test_pairs_are_resampled_together():
    assert (RESAMPLES.models[:, ::2] == RESAMPLES.models[:, 1::2]).all()
    assert set(RESAMPLES.models.sum(1)) == {8}
    assert set(RESAMPLES.records.sum(1)) == {400}


@pytest.mark.parametrize("fpr", [0.01, 0.7, 1.0])
def test_tpr_draws_equal_literal_resampling(fpr):
    scores, expected = noisy_scores(0), []
    for resample in literal_resamples(scores):
        fprs, tprs, _ = roc_curve(*resample, drop_intermediate=False)
        expected.append(tprs[fprs <= fpr].max())
    np.testing.assert_allclose(Ranking(SIDES, scores).tpr(fpr).draws[:30], expected)


def test_auc_draws_are_within_a_tenth_of_their_spread_of_literal_resampling():
    scores = noisy_scores(0)
    expected = [roc_auc_score(*resample) for resample in literal_resamples(scores)]
    found = Ranking(SIDES, scores).auc()
    assert found.value == pytest.approx(roc_auc_score(MEMBERSHIP.ravel(), scores.ravel()))
    np.testing.assert_allclose(found.draws[:30], expected, atol=np.std(expected) / 10)


def test_intervals_cover_the_true_auc():
    truth = stats.norm.cdf(1 / np.sqrt(2))
    figures = [Ranking(SIDES, noisy_scores(seed)).auc().figure() for seed in range(60)]
    assert np.mean([f["low"] <= truth <= f["high"] for f in figures]) >= 0.95
    assert max(f["high"] - f["low"] for f in figures) < 0.08


def test_a_rate_with_under_ten_false_positives_is_unresolved():
    assert Ranking(SIDES, noisy_scores(0)).tpr(9.9 / 1600) is None
    assert Ranking(SIDES, noisy_scores(0)).tpr(10 / 1600) is not None


def test_paired_differences_cancel_shared_noise():
    values = noisy_scores(0)
    difference = (RESAMPLES.mean(values + 0.01) - RESAMPLES.mean(values)).figure()
    assert difference == pytest.approx({"value": 0.01, "low": 0.01, "high": 0.01})
