import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from entangle.attacks import influence, suite
from entangle.attacks.signals import Signals, signal
from entangle.audit.membership import in_pairs, membership_of

MEMBERS = in_pairs(0, np.arange(8), 600)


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
    found = influence.matches(inputs, errors, changes, is_in)[0]
    np.testing.assert_allclose(found, np.array([0.5, -1.0]) * 3 * 2 / 1.5**2)
