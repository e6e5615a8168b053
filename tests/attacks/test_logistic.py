import numpy as np
import pytest
from scipy import special

from entangle.attacks import combined, logistic


@pytest.mark.parametrize("leak", [0.0, 1.0, 30.0])
def test_the_steps_are_those_of_newtons_method_with_the_whole_hessian(leak):
    rng = np.random.RandomState(0)
    evidence = (rng.standard_t(3, (8, 2000)) + 3 * rng.randn(2000)).astype(np.float32)
    answers = leak * evidence[0] + rng.logistic(size=2000) > 0
    features = combined._features(evidence)
    exact = features.astype(float)
    weights = np.zeros(len(exact))
    for _ in range(logistic.NEWTON_STEPS):
        p = special.expit(weights @ exact)
        hessian = exact * p * (1 - p) @ exact.T + 3 * np.eye(len(exact))
        weights += np.linalg.solve(hessian, exact @ (answers - p) - 3 * weights)
    np.testing.assert_allclose(logistic.fit(features, answers) @ exact, weights @ exact, atol=0.01)


def test_the_features_are_a_one_the_evidence_and_each_product_once():
    evidence = np.sinh(np.array([[2.0], [3.0]], np.float32))
    expected = [1, *evidence[:, 0], 0.3 * 4, 0.3 * 6, 0.3 * 9]
    np.testing.assert_allclose(combined._features(evidence)[:, 0], expected, rtol=1e-5)
