import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import roc_auc_score

from entangle.attacks import combined, logistic, suite
from entangle.attacks.design import Moments, membership_of
from entangle.attacks.signals import Signals, centered_signals, signal
from entangle.audit.splits import in_pairs

MEMBERS = in_pairs(0, np.arange(8), 600)
PAIRED = in_pairs(0, np.arange(8), 120)
LABELS = np.arange(120) % 3


def test_the_evidence_starts_with_the_likelihood_ratios_of_lira_and_rmia():
    rng = np.random.RandomState(0)
    # Of the three views, the first is a probability and the others are signals.
    target = rng.uniform(0.1, 0.9, (20, 3))
    means, variances = rng.uniform(0.1, 0.9, (2, 2, 20, 3))
    moments = Moments(np.full((2, 1, 1), 3), means, 2 * variances)
    (found,) = combined._evidence(target[None], moments, variances)
    outside, inside = stats.norm.logpdf(target, means, np.sqrt(variances))
    rmia = np.log(target / means.mean(0))[:, 0]
    np.testing.assert_allclose(np.sinh(found[:3]), [*(inside - outside).T[1:], 5 * rmia], atol=1e-5)


def test_the_regression_matches_scikit_learn():
    rng = np.random.RandomState(0)
    features = rng.normal(size=(5, 200)).astype(np.float32)
    answers = features[0] - features[1] + rng.logistic(size=200) > 0
    theirs = LogisticRegression(C=1 / 3, fit_intercept=False, tol=1e-8).fit(features.T, answers)
    np.testing.assert_allclose(logistic.fit(features, answers), theirs.coef_[0], atol=1e-3)


@pytest.fixture(scope="module")
def students():
    """Linear models that get a member's push in 30 of 60 directions, and noise in the others."""
    rng = np.random.RandomState(0)
    inputs, labels = rng.randn(600, 60).astype(np.float32), np.arange(600) % 6
    pushes = inputs.T @ (MEMBERS[..., None] * (np.eye(6)[labels] - 1 / 6)) / 100
    pushes[:, :30] = 0.3 * rng.randn(8, 30, 6)
    logits = (inputs @ pushes).astype(np.float32)
    phi = signal(logits, labels)[..., None]
    return Signals(phi, labels, extras={"logits": logits}, inputs=inputs)


def auc(name, signals, is_member):
    scores = suite.run(name, signals, membership_of(is_member))
    return roc_auc_score(is_member.ravel(), scores.ravel())


def test_it_finds_the_members_that_noise_hides_from_their_own_outputs(students):
    assert auc("combined", students, MEMBERS) < 0.6
    assert auc("influence", students, MEMBERS) > 0.68


def test_it_finds_nothing_in_made_up_membership(students):
    assert abs(auc("influence", students, in_pairs(1, np.arange(8), 600)) - 0.5) < 0.03


def test_it_never_reads_the_targets_membership(students):
    other = np.vstack([in_pairs(2, np.arange(2), 600), MEMBERS[2:]])
    scores = [suite.run("influence", students, membership_of(m))[:2] for m in (MEMBERS, other)]
    np.testing.assert_array_equal(*scores)


def test_a_match_is_the_push_times_the_change_weighted_by_gain_over_variance():
    inputs, errors = np.array([[1.0], [-2.0]]), np.array([[0.5], [0.5]])
    # The shadows' pushes are ±0.75, and they change by ±1.5, so the gain is 2.
    changes, is_in = np.array([3.0, 1.5, -1.5]).reshape(3, 1, 1), np.eye(2, dtype=bool)
    found = combined.matches(inputs, errors, changes, is_in)[0]
    np.testing.assert_allclose(found, np.array([0.5, -1.0]) * 3 * 2 / 1.5**2)


def scores(values, labels=LABELS, membership=PAIRED):
    found = np.full(membership.shape, np.nan)
    for group, each in combined.joint_scores(values, labels, membership_of(membership)):
        found[group] = each
    return found


def correlated(seed, membership=PAIRED):
    """Three signals that share most of their noise. Membership moves only the first."""
    rng, shape = np.random.RandomState(seed), membership.shape
    values = rng.normal(size=(shape[1], 3)) + 3 * rng.normal(size=(*shape, 1))
    return values + 0.2 * rng.normal(size=(*shape, 3)) + membership[..., None] * [1, 0, 0]


def by_the_formula(values, membership, target, shadows):
    s = np.array([[v[i] - v[y == LABELS].mean(0) for i, y in enumerate(LABELS)] for v in values])
    means, residuals = np.zeros((2, *s.shape[1:])), []
    for i in range(len(LABELS)):
        for side in (0, 1):
            rows = np.array([s[m, i] for m in shadows if membership[m, i] == side])
            means[side, i] = rows.mean(0)
            residuals += list(rows - rows.mean(0))
    covariance = np.cov(np.transpose(residuals), bias=True)
    covariance += 1e-4 * np.diag(covariance.diagonal())
    middle, gap = (means[0] + means[1]) / 2, means[1] - means[0]
    typical = LinearRegression().fit(middle, gap).predict(middle)
    d = gap + combined.SHRINKAGE * (typical - gap)
    return [(s[target, i] - middle[i]) @ np.linalg.solve(covariance, d[i]) for i in range(len(d))]


@pytest.mark.parametrize("target", [0, 3, 7])
def test_the_scores_are_those_of_the_formula(target):
    values, shadows = correlated(0), [m for m in range(8) if m // 2 != target // 2]
    expected = by_the_formula(values, PAIRED, target, shadows)
    np.testing.assert_allclose(scores(values)[target], expected, atol=1e-7)


def test_with_free_draws_every_other_model_is_a_shadow():
    membership = np.random.RandomState(0).rand(20, 120) < 0.5
    values = correlated(0, membership)
    expected = by_the_formula(values, membership, 0, range(1, 20))
    np.testing.assert_allclose(scores(values, membership=membership)[0], expected, atol=1e-7)


def test_noise_that_the_probes_share_is_canceled():
    values = correlated(0)
    alone, together = (
        roc_auc_score(PAIRED.ravel(), scores(each).ravel()) for each in (values[..., :1], values)
    )
    assert alone < 0.65 < 0.95 < together


def test_with_two_classes_the_repeated_signal_changes_nothing():
    labels, margin = LABELS % 2, np.random.RandomState(0).normal(size=PAIRED.shape) + 2 * PAIRED
    values = centered_signals(np, margin[..., None] * np.eye(2)[labels], labels)
    assert np.linalg.matrix_rank(values.reshape(-1, 2)) == 1
    np.testing.assert_allclose(scores(values, labels), scores(values[..., :1], labels), rtol=1e-3)


def test_a_targets_own_membership_is_never_read_in_a_free_design():
    membership = np.random.RandomState(0).rand(10, 120) < 0.5
    values, other = correlated(0, membership), membership.copy()
    other[4] = np.roll(other[4], 1)
    before, after = (scores(values, membership=each)[4] for each in (membership, other))
    np.testing.assert_array_equal(before, after)


@settings(max_examples=10)
@given(st.integers(0, 999), st.lists(st.floats(0.01, 100), min_size=3, max_size=3))
def test_neither_a_signals_unit_nor_a_models_bias_toward_a_class_matters(seed, units):
    values, bias = correlated(seed), np.random.RandomState(seed).normal(size=(8, 3, 3))
    changed = (values + 10 * bias[:, LABELS]) * units
    np.testing.assert_allclose(scores(changed), scores(values), atol=1e-3)


@pytest.mark.parametrize("models", [4, 6])
def test_it_is_skipped_with_fewer_than_six_models(models):
    design = membership_of(PAIRED[:models])
    chosen, skipped = suite.select(None, design, has_population=False, extras=["own"])
    assert ("joint" in chosen, "joint" in skipped) == (models == 6, models == 4)
