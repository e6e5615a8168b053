import dataclasses

import numpy as np
import pytest
from scipy import special
from sklearn.calibration import calibration_curve

from entangle.measure import reliability
from entangle.measure.assessment import assess
from entangle.report.search import good_for
from entangle.results import Search
from entangle.stats.intervals import Estimate
from entangle.tasks.utility import Responses, Sample


def average(table, where):
    return Estimate(table[where].mean(), table[where].mean() + np.array([-0.01, 0.01]))


def test_the_curve_is_scikit_learns_and_the_summary_puts_it_into_words(make):
    rng = np.random.RandomState(0)
    chances = rng.uniform(0, 0.4, 2000)
    is_rare = rng.rand(2000) < chances
    signal = np.where(is_rare, 1, -1) * special.logit(chances)
    responses = Responses(signal[None, :, None], ~is_rare[None])
    counted = np.arange(2000) < 1000
    sample = Sample(responses, 1 - is_rare, counted[None], average)
    curve = reliability.measure(sample, ["admitted", "home"])
    observed, predicted = calibration_curve(
        is_rare[counted], chances[counted], n_bins=10, strategy="quantile"
    )
    assert curve.predicted == pytest.approx(predicted)
    assert [each.value for each in curve.observed] == pytest.approx(observed)

    search = Search(0.03, {}, "mine", reliability={"mine": curve})
    said = " ".join(good_for(assess(dataclasses.replace(make.visits(), frontier=search))))
    assert "never predicts the class “admitted”" in said
    assert f"ranks highest, about {100 * observed[-1]:.0f} in 100 have it" in said


def test_a_class_that_is_never_predicted_and_wrong_probabilities_are_named(make):
    targets = np.arange(300) % 3
    scores = np.log(np.where(np.eye(3)[targets.clip(max=1)], 0.9, 0.05))[None]
    responses = Responses(np.zeros((1, 300, 1)), targets[None] < 2, scores)
    sample = Sample(responses, targets, np.ones((1, 300), bool), average)
    search = Search(0.03, {}, "mine", reliability={"mine": reliability.measure(sample, [*"abc"])})
    said = " ".join(good_for(assess(dataclasses.replace(make.visits(), frontier=search))))
    assert "about 67 times in 100, but hardly ever predicts 1 of the classes" in said
    assert "its probability is measurably off" in said
