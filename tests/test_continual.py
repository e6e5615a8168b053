import jax
import numpy as np
import pytest
from scipy.special import softmax

import entangle
from entangle import procedures, scorers
from entangle.defenses import Defense
from entangle.engine.stages import Data
from entangle.engine.train import Recipe
from entangle.models.classifiers import MLP
from entangle.models.network import Network
from entangle.scenarios import continual
from entangle.study.run import checked_plan

KEY = jax.random.key(0)
X = np.random.RandomState(0).randn(20, 6).astype(np.float32)
Y = np.arange(20) % 3
NETWORK = Network(MLP(3, widths=()))
DATA = Data((X[:10], Y[:10]), (X[10:], Y[10:]), (X, Y))


def matrix(params):
    return np.vstack([params["Dense_0"]["kernel"], params["Dense_0"]["bias"]])


def model(seed):
    return {"variables": NETWORK.init(jax.random.key(seed), X)}


def gradients(weights, inputs, labels):
    inputs = np.c_[inputs, np.ones(len(inputs))]
    return inputs[:, :, None] * (softmax(inputs @ weights, axis=1) - np.eye(3)[labels])[:, None]


def test_each_task_has_its_own_order_of_the_features():
    orders = [continual.permuted(np.arange(12).reshape(1, 3, 4), task) for task in (1, 1, 2)]
    assert sorted(orders[0].ravel().tolist()) == list(range(12))
    assert (orders[0] == orders[1]).all()
    assert (orders[0] != orders[2]).any()


def test_fisher_is_the_mean_square_of_the_members_gradients():
    computed = procedures.Score("fisher", scorers.Fisher())(KEY, NETWORK, DATA, model(0), model(1))
    expected = gradients(matrix(model(1)["variables"]["params"]), *DATA.pool) ** 2
    np.testing.assert_allclose(matrix(computed), expected.mean(0), rtol=1e-4)


@pytest.mark.parametrize("anchor", [{}, {"count": 5}, {"stiffness": 2.0}, {"stiffness": 8.0}])
def test_a_later_task_matches_a_calculation_by_hand(anchor):
    base = model(0)
    previous = model(1)
    ranking = jax.tree.map(abs, model(2)["variables"]["params"])
    learning = continual.LearnTask(Recipe(Defense(), 1, 0.1, batch_size=10), 2, **anchor)
    computed = learning(KEY, NETWORK, DATA, None, base, previous, ranking)["variables"]["params"]
    base_model, start = (matrix(each["variables"]["params"]) for each in (base, previous))
    scores = matrix(ranking)
    step = gradients(start, continual.permuted(X[10:], 2), Y[10:]).mean(0)
    step += np.minimum(anchor.get("stiffness", 0) * scores / scores.mean(), 10) * (
        start - base_model
    )
    if "count" in anchor:
        step[scores >= np.sort(scores.ravel())[-5]] = 0
    np.testing.assert_allclose(matrix(computed), start - 0.1 * step, atol=1e-6)


def test_the_latest_task_is_tested_in_its_own_order():
    computed = continual.QueryLatestTask(2)(KEY, NETWORK, DATA, model(0))["latest_task_accuracy"]
    logits = continual.permuted(X, 2) @ model(0)["variables"]["params"]["Dense_0"]["kernel"]
    np.testing.assert_array_equal(computed, logits.argmax(1) == Y)


def test_a_longer_sequence_goes_on_from_a_shorter_one(config):
    config.arms.later = entangle.arm("continual", later_tasks=(1, 2))
    arms = checked_plan(config).arms
    first, second = (arms[f"later:later_tasks={count}"].model for count in (1, 2))
    assert second.needs["previous"].key == first.key
    assert first.needs["previous"].key == arms["undefended"].model.key


def test_a_regression_has_no_later_tasks(config):
    config.data.task = "regression"
    config.data.label = "x0"
    config.arms.later = entangle.arm("continual")
    with pytest.raises(entangle.UsageError, match="procedure continual needs one label a record"):
        checked_plan(config)
