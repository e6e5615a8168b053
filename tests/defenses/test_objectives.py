import jax
import numpy as np
import pytest
from scipy.special import softmax

from entangle.defenses import CCL, RelaxLoss

LOGITS, LABELS = np.log([[0.5, 0.4, 0.1], [0.1, 0.8, 0.1]]), np.array([0, 1])
P = softmax(LOGITS, axis=1)
DESCENT = (P - np.eye(3)[LABELS]) / 2  # The mean cross-entropy is 0.458.


def test_ccl_follows_its_formula():
    p = np.array([0.5, 0.8])
    expected = 2 * np.mean(0.3 * -np.log(p) - 0.7 * np.exp(p))
    assert CCL(alpha=0.3, beta=2.0).loss(LOGITS, LABELS, 0) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("alpha", "epoch", "expected"),
    [
        (0.1, 0, DESCENT),
        (0.1, 1, DESCENT),
        (1.0, 0, -DESCENT),
        (1.0, 1, (P - [[0.5, 0.25, 0.25], [0.2, 0.6, 0.2]]) / 2),
    ],
)
def test_relaxloss_descends_ascends_or_flattens(alpha, epoch, expected):
    gradient = jax.grad(RelaxLoss(alpha=alpha, upper=0.6).loss)(LOGITS, LABELS, epoch)
    np.testing.assert_allclose(gradient, expected, atol=1e-6)
