"""The quantile attack and the blind baseline."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import roc_auc_score

from entangle.audit.shadowless import FOLDS, WIDEST, CrossFitting, allowing_for_folds
from entangle.stats.intervals import Estimate


def fitting(inputs, is_member, people=None):
    return CrossFitting.of(inputs, np.zeros((len(inputs), 1)), is_member, people)


@given(st.lists(st.tuples(st.integers(1, 4), st.booleans()), min_size=1, max_size=30))
def test_a_person_is_in_one_fold_and_each_side_is_dealt_evenly(listed):
    sizes, sides = map(np.array, zip(*listed, strict=True))
    people = np.repeat(np.arange(len(sizes)), sizes)
    folds = fitting(np.zeros((len(people), 1)), sides[people], people).folds
    of_person = folds[np.cumsum(sizes) - 1]
    assert (folds == of_person[people]).all()
    for side in (sides, ~sides):
        assert np.ptp(np.bincount(of_person[side], minlength=FOLDS)) <= 1


def test_the_quantile_attack_removes_what_the_record_alone_explains():
    """With that gone, the two sides are unit Gaussians 1 apart, whose AUC is Φ(1/√2)."""
    rng, is_member = np.random.RandomState(0), np.arange(4000) % 2 == 0
    is_easy = rng.rand(4000) < 0.5
    signal = 6 * is_easy + is_member + rng.randn(4000)
    prepared = fitting(is_easy[:, None], is_member)
    auc = roc_auc_score(is_member, prepared.above_quantile(signal, 0.5))
    assert auc == pytest.approx(stats.norm.cdf(0.5**0.5), abs=0.02)
    assert roc_auc_score(is_member, signal) < 0.65
    flagged = prepared.above_quantile(signal, 0.99) > 0
    assert flagged[~is_member].mean() == pytest.approx(0.01, abs=0.006)


def test_no_record_is_scored_by_a_learner_that_saw_its_person():
    """A person's rows are equal here, so one that was fitted on would stand out."""
    rng, people = np.random.RandomState(0), np.repeat(np.arange(200), 20)
    inputs, signal = rng.randn(200, 5)[people], rng.randn(200)[people]
    prepared = fitting(inputs, people % 2 == 0, people)
    errors = abs(prepared.above_quantile(signal, 0.5))
    for scores in (errors, prepared.blind_scores()):
        assert roc_auc_score(prepared.is_member, scores) == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("width", [3, 100])
def test_the_blind_baseline_finds_a_shift_between_the_sides(width):
    is_member = np.arange(1000) < 700
    inputs = np.random.RandomState(0).randn(1000, width) + 3 * is_member[:, None] / width**0.5
    auc = roc_auc_score(is_member, fitting(inputs, is_member).blind_scores())
    assert auc == pytest.approx(stats.norm.cdf(3 / 2**0.5), abs=0.03)


def test_the_blind_baselines_variance_is_doubled():
    widened = allowing_for_folds(Estimate(0.5, np.array([0.4, 0.5, 0.6])))
    assert (widened.value, widened.draws.mean(), widened.draws.var()) == pytest.approx(
        (0.5, 0.5, 2 * 0.02 / 3)
    )


def test_a_wide_input_keeps_its_directions_of_most_variance_wherever_its_mean_is():
    spread = np.r_[np.full(WIDEST, 10), np.zeros(12)]
    inputs = np.random.RandomState(0).randn(500, WIDEST + 12) * spread + 1000 * (spread == 0)
    features = fitting(inputs, np.arange(500) < 250).features
    assert features.var(0).sum() == pytest.approx(inputs.var(0).sum(), rel=1e-3)
