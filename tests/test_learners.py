"""The models for tables, against their libraries and against formulas."""

import jax
import jax.numpy as jnp
import lightgbm
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from entangle.engine.stages import Data
from entangle.learners import calibration, gradients, libraries
from entangle.learners.private_boosting import BoostPrivately
from entangle.models.boosted_trees import BoostedTrees, variables_of
from entangle.models.network import Network

KEY = jax.random.key(0)


def drawn(records, outputs, seed=0):
    """Returns inputs, targets and the true outputs. Only the first two inputs matter."""
    rng = np.random.RandomState(seed)
    inputs = rng.normal(size=(records, 6)).astype(np.float32)
    truth = np.c_[inputs[:, 0] - 1.5, np.zeros(records), inputs[:, 1]][:, :outputs]
    if outputs == 1:
        return inputs, (truth[:, 0] + rng.normal(size=records)).astype(np.float32), truth
    return inputs, (truth + rng.gumbel(size=truth.shape)).argmax(1), truth


def loss_of(outputs, targets):
    if outputs.shape[1] == 1:
        return np.mean((outputs[:, 0] - targets) ** 2)
    return log_loss(targets, special.softmax(np.asarray(outputs, float), axis=1))


def test_a_tree_leads_each_record_to_its_leaf():
    features = np.array([[[0, 1, 0]]])
    thresholds = np.array([[[0.0, 5, 2]]])
    variables = variables_of(
        features, thresholds, np.array([[[1.0, 2, 3, 4]]]), np.array([0, 10.0])
    )
    inputs = np.array([[0.0, 5], [-1, 6], [2, 9], [3, 0]])
    outputs = BoostedTrees(2, 1, 2).apply(variables, inputs)
    assert outputs.tolist() == [[0, 11], [0, 12], [0, 13], [0, 14]]


@pytest.mark.parametrize("outputs", [1, 2, 3])
def test_the_module_predicts_what_lightgbm_does(outputs):
    inputs, targets, _ = drawn(300, outputs)
    inputs[:, 0] = inputs[:, 0] > 0  # LightGBM treats a split at zero apart.
    module = BoostedTrees(outputs, 12, 4)
    problem = libraries.Problem(inputs, targets, None, outputs, [], 0)
    parameters = libraries.Boosting(max_depth=4)._parameters(problem, module.shape[1])
    booster = lightgbm.train(parameters, lightgbm.Dataset(libraries.on_grid(inputs), targets), 10)
    arrays = libraries._complete(booster.dump_model(), module)
    others = drawn(200, outputs, seed=1)[0]
    ours = jax.jit(module.apply)(variables_of(*arrays, np.zeros(outputs)), others)
    expected = booster.predict(libraries.on_grid(others), raw_score=True).reshape(200, -1)
    np.testing.assert_allclose(ours[:, -module.shape[1] :], expected, atol=1e-5)
    steps = np.arcsinh(arrays[1][arrays[1] != 0].astype(float)) * 64
    np.testing.assert_allclose(steps % 1, 0.5, atol=1e-3)  # No threshold is anybody's own value.


def test_calibration_is_a_logistic_regression_on_the_margin():
    _, targets, truth = drawn(4000, 2)
    wrong = (3 * truth + [0, 4]).astype(np.float32)
    factor, shift = calibration.fit(KEY, wrong, targets, np.ones(4000))
    expected = LogisticRegression().fit(np.diff(wrong), targets, np.full(4000, 100))
    assert factor == pytest.approx(expected.coef_.item(), rel=0.02)
    assert shift[1] - shift[0] == pytest.approx(expected.intercept_.item(), abs=0.05)


def test_the_calibration_of_a_regression_is_least_squares():
    _, targets, truth = drawn(4000, 1)
    wrong = (0.4 * truth + 1).astype(np.float32)
    factor, shift = calibration.fit(KEY, wrong, targets, np.ones(4000))
    assert [factor, shift[0]] == pytest.approx(np.polyfit(wrong[:, 0], targets, 1), rel=0.02)


def test_a_private_calibration_is_noisy_and_near_the_truth():
    _, targets, truth = drawn(4000, 3)
    wrong = (4 * truth + [3, 0, -2]).astype(np.float32)
    fits = [
        calibration.fit(key, wrong, targets, np.ones(4000), 3.0) for key in jax.random.split(KEY)
    ]
    assert fits[0].factor != fits[1].factor
    for factor, shift in fits:
        assert loss_of(factor * wrong + shift, targets) < 1.01 * loss_of(truth, targets)


def test_a_private_calibration_spreads_its_noise_over_all_its_steps(monkeypatch):
    multipliers = []

    def spy(key, rows, weights, bins, count, bound, noise):
        multipliers.append(noise)
        return rows[:1]

    monkeypatch.setattr(gradients, "noisy_sums", spy)
    calibration.fit.__wrapped__(KEY, jnp.ones((4, 2)), np.zeros(4, int), np.ones(4), 3.0)
    assert (calibration._STEPS / multipliers[0] ** 2) ** -0.5 == pytest.approx(3)


@given(st.lists(st.floats(width=32), min_size=12, max_size=12), st.sampled_from([None, (0.5, 4.0)]))
def test_one_person_moves_the_sums_by_no_more_than_the_bound(values, class_weights):
    records = np.zeros((4, 1)), np.array([1, 1, 0, 1])
    data = Data(records, records, records, people=np.array([[0, 2, 3], [1, -1, -1]]))
    weights = gradients.weights(data, class_weights, by_person=True) * np.array([1, 0, 1, 1])
    rows = np.array(values, np.float32).reshape(4, 3)
    sums = gradients.noisy_sums(KEY, rows, weights, np.array([0, 0, 0, 1]), 2, 1.5, 0.0)
    assert np.linalg.norm(sums) <= 1.5 * (1 + 1e-6)


def test_the_noise_is_the_multiplier_times_the_bound():
    nothing = np.zeros((1, 2)), np.ones(1), np.zeros(1, int)
    assert gradients.noisy_sums(KEY, *nothing, 5000, 1.5, 2.0).std() == pytest.approx(3, rel=0.03)


@given(st.lists(st.integers(1, 4), min_size=5, max_size=40), st.integers(0, 99))
def test_folds_keep_people_whole_and_test_each_record_once(sizes, seed):
    persons = np.repeat(np.arange(len(sizes)), sizes)
    folds = libraries.folds(seed, persons % 2, persons)
    assert sorted(np.concatenate([tested for _, tested in folds])) == list(range(len(persons)))
    for fitted_on, tested in folds:
        assert {*persons[fitted_on]} == {*persons} - {*persons[tested]}


@pytest.mark.parametrize("outputs", [1, 2, 3])
@pytest.mark.parametrize(
    ("learner", "allowed"),
    [
        (libraries.Linear(), 1.02),
        (libraries.Linear("l1", 2.0), 1.02),
        (libraries.Boosting(2), 1.07),
    ],
)
def test_a_learner_comes_near_the_true_model_on_new_records(learner, allowed, outputs):
    members = drawn(1000, outputs)[:2]
    network = Network(learner.module(outputs))
    model = libraries.FitLearner(learner)(KEY, network, Data(members, members, members), None)
    inputs, targets, truth = drawn(3000, outputs, seed=1)
    ours = jax.jit(network.apply)(model["variables"], inputs)
    assert loss_of(ours, targets) < allowed * loss_of(truth, targets)


def test_squashing_fits_a_target_that_follows_the_inverse_hyperbolic_sine():
    inputs = np.random.RandomState(0).standard_cauchy((1000, 6)).astype(np.float32)
    targets = np.log(2 * inputs[:, 0].astype(float) + np.hypot(2.0 * inputs[:, 0], 1, dtype=float))
    members = inputs, targets.astype(np.float32)
    learner = libraries.Linear(squash=True)
    network = Network(learner.module(1))
    model = libraries.FitLearner(learner)(KEY, network, Data(members, None, None), None)
    np.testing.assert_allclose(network.apply(model["variables"], inputs)[:, 0], targets, atol=0.05)


@pytest.mark.parametrize("outputs", [1, 2])
def test_the_strongest_l1_penalty_keeps_only_the_input_that_matters(outputs):
    members = drawn(1000, outputs)[:2]
    learner = libraries.Linear("l1", 1e6)
    network = Network(learner.module(outputs))
    model = libraries.FitLearner(learner)(KEY, network, Data(members, None, None), None)
    assert np.flatnonzero(model["variables"]["params"]["Dense_0"]["kernel"].any(1)).tolist() == [0]


def test_a_class_that_no_member_has_still_gets_an_output():
    members = drawn(1000, 2)[:2]
    network = Network(libraries.Linear().module(3))
    model = libraries.FitLearner(libraries.Linear())(KEY, network, Data(members, None, None), None)
    assert jax.nn.softmax(network.apply(model["variables"], members[0]))[:, 2].mean() < 0.01


@pytest.mark.parametrize("outputs", [1, 2, 3])
def test_private_boosting_learns_with_splits_that_ignore_the_data(outputs):
    network = Network(BoostedTrees(outputs, 60, 3))
    boosting = BoostPrivately(1.0, 5.0, 2.0, (1,) * 6)
    fit = jax.jit(lambda members: boosting(KEY, network, Data(members, None, None), None))
    first, second = (fit(drawn(4000, outputs, seed)[:2])["variables"] for seed in (0, 2))
    assert jax.tree.all(jax.tree.map(np.array_equal, first["forks"], second["forks"]))
    inputs, targets, truth = drawn(3000, outputs, seed=1)
    assert loss_of(jax.jit(network.apply)(first, inputs), targets) < 1.12 * loss_of(truth, targets)
