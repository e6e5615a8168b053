import jax
import numpy as np
import pytest
from scipy.special import softmax

from entangle.defenses import DEFENSES, Defense, RelaxLoss
from entangle.defenses.base import TrainingRun
from entangle.engine.train import Recipe, train
from entangle.models.classifiers import MLP
from entangle.models.network import Network

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
rng = np.random.RandomState(0)
Y = np.arange(120) % 10
X = (rng.normal(size=(120, 10)) + 6 * np.eye(10)[Y]).astype(np.float32)


def test_the_engine_is_sgd_with_momentum_decay_and_a_cosine_schedule():
    network = Network(MLP(10, widths=()))
    start = network.init(KEY, X)
    layer = start["params"]["Dense_0"]
    weights, velocity = np.vstack([layer["kernel"], layer["bias"]]), 0
    inputs = np.c_[X, np.ones(120)]
    for step in range(4):
        gradient = inputs.T @ (softmax(inputs @ weights, axis=1) - np.eye(10)[Y]) / 120
        velocity = 0.9 * velocity + gradient + 0.01 * weights
        weights = weights - 0.1 * (1 + np.cos(np.pi * step / 4)) / 2 * velocity
    recipe = Recipe(Defense(), 4, 0.1, batch_size=120, momentum=0.9, weight_decay=0.01)
    layer = train(KEY, network, recipe, start, (X, Y), (X, Y))["params"]["Dense_0"]
    np.testing.assert_allclose(np.vstack([layer["kernel"], layer["bias"]]), weights, atol=1e-5)


def test_each_cut_divides_the_learning_rate_by_ten():
    optimizer = Recipe(Defense(), 5, 2.0, batch_size=1, cuts=(0.5, 0.8)).transformation(2)
    state, rates = optimizer.init(np.float32(0)), []
    for _ in range(10):
        update, state = optimizer.update(np.float32(1), state)
        rates.append(-float(update))
    assert rates == pytest.approx([2] * 5 + [0.2] * 3 + [0.02] * 2)


# tests/test_forgetting.py has the one that needs records to forget.
@pytest.mark.parametrize("name", [name for name in DEFENSES if name != "neggrad"])
def test_every_defense_learns_respects_the_mask_and_compiles_once(name):
    network, traces = Network(MLP(10, widths=(32,))), []
    start = network.init(KEY, X)
    frozen = jax.tree.map(lambda w: np.arange(w.size).reshape(w.shape) % 5 == 0, start["params"])

    @jax.jit
    def run(recipe):
        traces.append(1)
        return train(KEY, network, recipe, start, (X[:90], Y[:90]), (X[90:], Y[90:]), frozen)

    hidden = network.hidden_layers(start["params"])
    defense = DEFENSES[name]().calibrated(TrainingRun(10, 90, 30, 90, hidden_layers=hidden))
    recipe = Recipe(defense, 30, 0.05, batch_size=30, momentum=0.9, weight_decay=1e-3)
    trained = run(recipe)
    assert np.mean(network.apply(trained, X).argmax(1) == Y) > 0.6  # Chance is 0.1.
    ships = defense.without_sinks(jax.tree.map(np.ones_like, start))
    leaves = map(jax.tree.leaves, (start, trained, frozen, ships))
    for before, after, held, kept in zip(*leaves, strict=True):
        assert ((before == after) == held)[kept > 0].all()
    run(recipe.replace(epochs=1, defense=jax.tree.map(lambda x: type(x)(x / 2), recipe.defense)))
    assert len(traces) == 1


@pytest.mark.parametrize("alpha", [0.5, 1.0])
@pytest.mark.parametrize("form", [{"upper": 0.3}, {"form": "constant"}])
def test_relaxloss_holds_the_training_loss_at_alpha(alpha, form):
    network = Network(MLP(10, widths=(32,)))
    recipe = Recipe(RelaxLoss(alpha, **form), 60, 0.02, batch_size=30, momentum=0.9)
    logits = network.apply(train(KEY, network, recipe, network.init(KEY, X), (X, Y), (X, Y)), X)
    loss = -np.log(softmax(logits, axis=1)[np.arange(120), Y]).mean()
    assert loss == pytest.approx(alpha, abs=0.08)
