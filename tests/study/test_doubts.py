import numpy as np
import pytest

from entangle.attacks.design import membership_of
from entangle.data.dataset import Dataset
from entangle.measure import doubts
from entangle.stats.intervals import Estimate
from entangle.tasks.classification import quantity_as_classes

LABELS = np.arange(600) % 5


def logits_for(labels, classes, skill, models=1, seed=0):
    noise = np.random.RandomState(seed).normal(size=(models, len(labels), classes))
    return noise + skill * np.eye(classes)[labels]


@pytest.mark.parametrize(("auc", "doubted"), [(0.23, True), (0.46, False), (0.8, False)])
def test_only_an_auc_clearly_below_a_half_looks_inverted(auc, doubted):
    draws = auc + 0.02 * np.random.RandomState(0).normal(size=200)
    design = membership_of(np.eye(2, dtype=bool))
    assert len(doubts.inverted_membership(design, Estimate(auc, draws))) == doubted


@pytest.mark.parametrize("order", [[1, 2, 3, 4, 0], [4, 3, 2, 1, 0], [0, 1, 2, 4, 3]])
def test_the_model_whose_columns_are_in_another_order_is_named(order):
    logits = logits_for(LABELS, 5, 3, models=3)
    logits[2] = logits[2][:, order]
    (doubt,) = doubts.mismatched_columns("logits", logits, LABELS)
    moved = [(column, label) for column, label in enumerate(order) if column != label]
    assert any(
        f"model 2, column {c} mostly wins for the label {y}," in doubt.text for c, y in moved
    )


def test_labels_from_one_are_noticed_where_a_spare_column_hides_them():
    assert doubts.mismatched_columns("logits", logits_for(LABELS, 6, 3), LABELS + 1)


def test_the_other_class_of_two_is_noticed_even_if_one_is_rare():
    labels = (np.arange(1000) % 10 == 0).astype(int)
    assert doubts.mismatched_columns("logits", logits_for(1 - labels, 2, 2), labels)


@pytest.mark.parametrize("skill", [0, 0.2, 3])
@pytest.mark.parametrize("classes", [2, 5, 100])
def test_many_honest_models_raise_no_doubt_however_weak(classes, skill):
    labels = np.arange(300) % classes
    assert not doubts.mismatched_columns("logits", logits_for(labels, classes, skill, 32), labels)


@pytest.mark.parametrize("bias", [1.5, -5])
def test_a_model_that_favors_or_ignores_a_rare_class_raises_no_doubt(bias):
    labels = (np.arange(2000) % 10 == 0).astype(int)
    logits = logits_for(labels, 2, 0.5) + np.array([0, bias])
    assert not doubts.mismatched_columns("logits", logits, labels)


def test_a_rare_class_that_is_always_taken_for_a_common_one_raises_no_doubt():
    labels = np.repeat([0, 1, 2], [900, 900, 200])
    logits = logits_for(labels, 3, 1) + np.outer(labels == 2, [9, 0, 0]) - np.array([0, 0, 99])
    assert not doubts.mismatched_columns("logits", logits, labels)


@pytest.mark.parametrize(
    ("values", "doubted"),
    [
        (np.random.RandomState(0).lognormal(3, 1, 500).round(), True),
        (np.random.RandomState(0).lognormal(3, 1, 500).round() * 1e-7, True),
        (np.arange(500) % 100, False),
        (np.arange(12), False),
        (np.array([f"x{i}" for i in range(50)]), False),
    ],
)
def test_thinly_spread_numbers_look_like_a_quantity(values, doubted):
    classes, labels = np.unique_inverse(values)
    dataset = Dataset(np.zeros((len(labels), 1)), labels, tuple(map(str, classes)), labels)
    assert len(quantity_as_classes(dataset)) == doubted
