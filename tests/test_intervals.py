import hypothesis
import numpy as np
import pytest
from hypothesis import strategies
from scipy import stats
from sklearn.metrics import roc_auc_score, roc_curve

from entangle.audit.splits import in_pairs
from entangle.stats.intervals import Estimate, Resamples, highest
from entangle.stats.ranking import Ranking, Sides

MEMBERSHIP = in_pairs(0, np.arange(8), 400)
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


def test_the_roc_curve_and_the_tpr_are_those_of_scikit_learn():
    scores, limits = noisy_scores(0), np.array([0.01, 0.3, 0.7])
    fprs, tprs, _ = roc_curve(MEMBERSHIP.ravel(), scores.ravel(), drop_intermediate=False)
    expected, ranking = [tprs[fprs <= limit].max() for limit in limits], Ranking(SIDES, scores)
    np.testing.assert_allclose(ranking.roc(limits), expected)
    np.testing.assert_allclose([ranking.tpr(limit).value for limit in limits], expected)


def test_auc_draws_are_within_a_tenth_of_their_spread_of_literal_resampling():
    scores = noisy_scores(0)
    expected = [roc_auc_score(*resample) for resample in literal_resamples(scores)]
    found = Ranking(SIDES, scores).auc()
    assert found.value == pytest.approx(roc_auc_score(MEMBERSHIP.ravel(), scores.ravel()))
    np.testing.assert_allclose(found.draws[:30], expected, atol=np.std(expected) / 10)


def test_intervals_cover_the_true_auc():
    truth = stats.norm.cdf(1 / np.sqrt(2))
    figures = [Ranking(SIDES, noisy_scores(seed)).auc().interval() for seed in range(60)]
    assert np.mean([f.low <= truth <= f.high for f in figures]) >= 0.95
    assert max(f.high - f.low for f in figures) < 0.08


def test_a_rate_with_under_ten_false_positives_is_unresolved():
    assert Ranking(SIDES, noisy_scores(0)).tpr(9.9 / 1600) is None
    assert Ranking(SIDES, noisy_scores(0)).tpr(10 / 1600) is not None


def test_paired_differences_cancel_shared_noise():
    values = noisy_scores(0)
    difference = (RESAMPLES.mean(values + 0.01) - RESAMPLES.mean(values)).interval()
    assert vars(difference) == pytest.approx({"value": 0.01, "low": 0.01, "high": 0.01})


def test_balanced_rates_equal_scikit_learns_with_each_models_sides_weighted_alike():
    members = np.random.RandomState(1).rand(8, 400) < np.linspace(0.3, 0.7, 8)[:, None]
    scores = noisy_scores(0) + members + np.arange(8)[:, None] / 4
    weights = 1 / np.where(members, members.sum(1, keepdims=True), (~members).sum(1, keepdims=True))
    given, ranking = (
        (members.ravel(), scores.ravel()),
        Ranking(Sides(RESAMPLES, members, True), scores),
    )
    assert ranking.auc().value == pytest.approx(
        roc_auc_score(*given, sample_weight=weights.ravel())
    )
    for draw in range(5):
        counts = weights * np.outer(RESAMPLES.models[draw], RESAMPLES.records[draw])
        fprs, tprs, _ = roc_curve(*given, sample_weight=counts.ravel(), drop_intermediate=False)
        assert ranking.tpr(0.05).draws[draw] == pytest.approx(tprs[fprs <= 0.05].max())


def test_an_aucs_error_adds_those_from_resampling_records_alone_and_models_alone():
    scores = noisy_scores(0) + MEMBERSHIP * np.repeat([0, 0.1, 0.2, 0.3], 2)[:, None]
    many = Resamples.draw(0, np.arange(8) // 2, 400, 2000)
    apart = (
        Resamples(np.ones_like(many.models), many.records),
        Resamples(many.models, np.ones_like(many.records)),
    )
    variance = sum(Ranking(Sides(each, MEMBERSHIP), scores).auc().draws.var() for each in apart)
    found = Ranking(Sides(many, MEMBERSHIP), scores).auc()
    assert found.error == pytest.approx(np.sqrt(variance), rel=0.03)


@pytest.mark.parametrize(("distinct", "error"), [(1, None), (10, None), (10, 0.009)])
def test_the_highest_rates_bound_is_sidaks_for_independent_rates(distinct, error):
    draws = np.random.RandomState(0).normal(0.5, 0.01, (distinct, 20_000))
    found = highest(Estimate(0.5, draws[rate % distinct], error=error) for rate in range(10))
    multiple = stats.norm.ppf(0.975 ** (1 / distinct))
    assert found.interval().low == pytest.approx(0.5 - multiple * (error or 0.01), abs=5e-4)


@hypothesis.given(strategies.lists(strategies.integers(0, 50), min_size=1, max_size=5))
def test_the_highest_rates_bound_is_a_rate_and_never_above_all_their_own(successes):
    rng = np.random.RandomState(0)
    rates = [Estimate(count / 50, rng.binomial(50, count / 50, 100) / 50) for count in successes]
    found = highest(rates).interval()
    assert found.value == max(successes) / 50
    assert 0 <= found.low <= max(rate.interval().low for rate in rates)


def test_an_interval_leaves_out_two_and_a_half_percent_of_the_draws_on_each_side():
    found = Estimate(0.5, np.linspace(0, 1, 1001)).interval()
    assert (found.value, found.low, found.high) == pytest.approx((0.5, 0.025, 0.975))
