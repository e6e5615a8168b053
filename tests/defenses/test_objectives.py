import jax
import numpy as np
import pytest
from scipy.optimize import approx_fprime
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
    gradient = jax.grad(RelaxLoss(alpha, 0.6, "constant").loss)(LOGITS, LABELS, epoch)
    np.testing.assert_allclose(gradient, expected, atol=1e-6)


def flattened_loss(logits, form, upper):
    """An odd epoch's loss below α, record by record. Nothing in it is held constant."""
    total = 0
    for p, label in zip(softmax(logits, axis=1), LABELS, strict=True):
        kept = min(p[label], upper)
        flat = -kept * np.log(p[label]) - (1 - kept) * np.log(np.delete(p, label)).mean()
        total += flat if form == "tables" else (p.argmax() != label) * flat + np.log(p[label])
    return total / len(LABELS)


@pytest.mark.parametrize("form", ["tables", "images"])
@pytest.mark.parametrize("upper", [0.25, 0.6, 1.0])
def test_the_authors_forms_let_the_gradient_through_the_flattened_labels(form, upper):
    logits = np.log([[0.3, 0.6, 0.1], [0.15, 0.8, 0.05]])  # The first record is misclassified.
    expected = approx_fprime(logits.ravel(), lambda z: flattened_loss(z.reshape(2, 3), form, upper))
    value, gradient = jax.value_and_grad(RelaxLoss(1.0, upper, form).loss)(logits, LABELS, 1)
    assert value == pytest.approx(flattened_loss(logits, form, upper), abs=1e-6)
    np.testing.assert_allclose(gradient.ravel(), expected, atol=1e-5)
