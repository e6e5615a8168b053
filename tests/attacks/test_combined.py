import numpy as np
from scipy import stats
from sklearn.linear_model import LogisticRegression

from entangle.attacks import combined
from entangle.attacks.design import Moments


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
    np.testing.assert_allclose(combined._logistic(features, answers), theirs.coef_[0], atol=1e-3)
