import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies
from scipy import special, stats

from entangle.defenses import HAMP, PAST, CrossFit, ReferenceDistillation, objectives
from entangle.defenses.base import Step

LOGITS = np.random.RandomState(0).randn(5, 4).astype("f")
LABELS = np.array([0, 1, 2, 3, 0])


@hypothesis.given(strategies.floats(0.05, 0.99), strategies.sampled_from([2, 10, 100]))
def test_hamps_labels_have_the_entropy_that_was_asked_for(gamma, classes):
    kept = float(jax.jit(objectives.label_probability, static_argnums=1)(gamma, classes))
    soft = [kept] + [(1 - kept) / (classes - 1)] * (classes - 1)
    assert kept > 1 / classes
    assert stats.entropy(soft) == pytest.approx(gamma * np.log(classes), abs=1e-4)


@pytest.mark.parametrize(("reduction", "divisor"), [(None, 1), ("sum", 1), ("mean", 4)])
def test_hamps_loss_is_a_divergence_minus_an_entropy(reduction, divisor):
    kept, p = float(objectives.label_probability(0.6, 4)), special.softmax(LOGITS, axis=1)
    soft = np.where(np.eye(4)[LABELS], kept, (1 - kept) / 3)
    expected = np.mean(stats.entropy(soft, p, axis=1) / divisor - 0.2 * stats.entropy(p, axis=1))
    assert HAMP(0.6, 0.2, reduction).loss(LOGITS, LABELS, 0) == pytest.approx(expected, abs=1e-4)


def test_hamp_releases_random_values_in_its_own_order():
    released = HAMP().release(jnp.array([[0.0, 9.0, 3.0]]), jnp.array([[2.0, 1.0, 4.0]]))
    assert released.tolist() == [[1.0, 4.0, 2.0]]


def test_past_weights_its_penalty_by_the_gap_between_the_gradients():
    rng = np.random.RandomState(1)
    weights, inside, outside = (rng.randn(*shape).astype("f") for shape in ((3, 4), (5, 3), (5, 3)))
    own, other = (
        x.T @ (special.softmax(x @ weights, axis=1) - np.eye(4)[LABELS]) / 5
        for x in (inside, outside)
    )
    gamma = abs(own - other) / abs(own - other).mean()
    sets = jax.tree.map(jnp.asarray, ((inside, LABELS), (outside, LABELS)))
    step = Step(jax.random.key(0), 0, 5, *sets, lambda w, state, x, _: (x @ w, state))
    found, _ = PAST(0.1, 2.5).gradient(step, weights, {}, jnp.arange(5))
    np.testing.assert_allclose(found, own + 0.1 * gamma**2.5 * np.sign(weights), atol=1e-5)


def test_students_train_on_their_teachers_labels():
    taught, members, reference = (
        jnp.log(jnp.array([[1.0, 9.0]])),
        ("m", jnp.array([0])),
        ("r", None),
    )
    inputs, soft = CrossFit(share=0.5).training_set(members, reference, taught)
    assert (inputs, soft.tolist()) == ("m", [pytest.approx([0.55, 0.45])])
    inputs, soft = ReferenceDistillation(2.0).training_set(members, reference, taught)
    assert (inputs, soft.tolist()) == ("r", [pytest.approx([0.25, 0.75])])


@pytest.mark.parametrize("student", [CrossFit, ReferenceDistillation])
def test_a_students_loss_is_the_cross_entropy_times_the_temperature(student):
    logits, soft = np.log([[0.25, 0.75]]), np.array([[0.4, 0.6]])
    expected = -3 * (0.4 * np.log(0.25) + 0.6 * np.log(0.75))
    assert student(temperature=3.0).loss(logits, soft, 0) == pytest.approx(expected)


def test_past_caps_a_weights_sensitivity_at_ten():
    # Of 20 features, only the first differs between the sets, so its gap is 20 times the mean.
    weights, inside, labels = jnp.ones((20, 2)), jnp.eye(20)[:1], jnp.zeros(1, int)
    sets = (inside, labels), (0 * inside, labels)
    step = Step(jax.random.key(0), 0, 1, *sets, lambda w, state, x, _: (x @ w, state))
    found, _ = PAST(strength=0.01, alpha=2.0).gradient(step, weights, {}, jnp.arange(1))
    expected = np.zeros((20, 2))
    expected[0] = np.array([-0.5, 0.5]) + 0.01 * 10**2
    np.testing.assert_allclose(found, expected, atol=1e-5)
