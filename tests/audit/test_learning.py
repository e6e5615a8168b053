import numpy as np
import pytest

from entangle.attacks.design import membership_of
from entangle.audit import learning
from entangle.audit.leakage import Auditor
from entangle.audit.splits import in_pairs

MEMBERS = in_pairs(0, np.arange(4), 400)
EVEN, SKEWED = np.arange(400) % 4, (np.arange(400) % 10 == 0).astype(int)
LUCK = np.random.RandomState(0).rand(4, 400)


def auditor(ordinary=400):
    return Auditor(membership_of(MEMBERS), {"records": np.arange(400) < ordinary}, 0, 200)


@pytest.mark.parametrize(
    ("labels", "predicted", "learned"),
    [
        pytest.param(EVEN, np.where(LUCK < 0.15, EVEN, 0), True, id="weak"),
        pytest.param(SKEWED, SKEWED ^ (LUCK < 0.25), True, id="less accurate than a constant"),
        pytest.param(2 * SKEWED, 2 * SKEWED + 0 * LUCK, True, id="a class without records"),
        pytest.param(0 * EVEN, LUCK < 0.1, True, id="one class cannot tell"),
        pytest.param(SKEWED, 0 * LUCK, False, id="the common class"),
        pytest.param(SKEWED, 0 * LUCK + 1, False, id="the rare class"),
        pytest.param(EVEN, 0 * LUCK + np.arange(4)[:, None], False, id="a constant each"),
        pytest.param(EVEN, 4 * LUCK // 1, False, id="guesses"),
        pytest.param(EVEN, np.where(MEMBERS, EVEN, 0), False, id="only memorized"),
    ],
)
def test_a_classifier_must_beat_every_constant_on_unseen_records(labels, predicted, learned):
    assert learning.classifier_learned(auditor(), predicted == labels, labels) is learned


@pytest.mark.parametrize(("evidence", "learned"), [(0, False), (0.5, True)])
def test_a_model_that_never_predicts_the_rare_class_can_still_rank_it(evidence, learned):
    odds = LUCK - 3 + evidence * SKEWED
    signal = np.where(SKEWED, odds, -odds)
    assert not learning.classifier_learned(auditor(), signal > 0, SKEWED)
    assert learning.ranks_two_classes(auditor(), signal, SKEWED) is learned


def test_only_ordinary_records_count():
    correct = np.tile((EVEN == 0) | (np.arange(400) >= 200), (4, 1))
    assert learning.classifier_learned(auditor(), correct, EVEN)
    assert not learning.classifier_learned(auditor(ordinary=200), correct, EVEN)


def test_the_unigram_model_is_smoothed_and_ignores_padding():
    texts, others = np.array([[0, 1, -1], [2, -1, -1]]), np.array([[0, 0, 1], [0, -1, -1]])
    expected = -np.log([4 / 7 * 2 / 7, 1 / 7])
    np.testing.assert_allclose(learning.unigram_surprise(texts, others, 3), expected)


def test_a_language_model_must_beat_the_unigram_model_on_unseen_texts():
    constant = np.full(400, 10.0)
    assert learning.language_model_learned(auditor(), 9 + LUCK, constant)
    assert not learning.language_model_learned(auditor(), 9.5 + LUCK - 9 * MEMBERS, constant)
