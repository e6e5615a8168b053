import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import entangle
from entangle.audit.inspection import MeasureEntanglement
from entangle.defenses import LogitSink, MemSinks, TiedDropout
from entangle.defenses.base import Step, TrainingRun
from entangle.engine.train import Recipe, train
from entangle.errors import NotApplicableError
from entangle.models.classifiers import MLP
from entangle.models.decoders import GPT2
from entangle.models.network import Network
from entangle.study.run import Study

KEY = jax.random.key(0)
X, Y = np.random.RandomState(0).randn(12, 5).astype(np.float32), np.arange(12) % 3


@pytest.mark.parametrize("focus", [0.0, 2.0])
def test_the_logit_sink_matches_a_calculation_by_hand(focus):
    network = Network(MLP(3, widths=()))
    start = network.init(KEY, X)
    inputs, offsets = np.c_[X, np.ones(12)], np.zeros((12, 3))
    weights = np.vstack([start["params"]["Dense_0"][name] for name in ("kernel", "bias")])
    for _ in range(3):
        bare = -log_softmax(inputs @ weights, axis=1)[np.arange(12), Y]
        errors = np.exp(log_softmax(inputs @ weights + offsets, axis=1)) - np.eye(3)[Y]
        offsets = offsets - 0.7 * ((bare / np.log(3)) ** focus)[:, None] * errors
        weights = weights - 0.1 * inputs.T @ errors / 12
    recipe = Recipe(LogitSink(0.7, focus), 3, 0.1, batch_size=12, cuts=())
    trained = train(KEY, network, recipe, start, (X, Y), (X, Y))
    assert trained.keys() == {"params"}
    layer = trained["params"]["Dense_0"]
    np.testing.assert_allclose(np.vstack([layer["kernel"], layer["bias"]]), weights, atol=1e-5)


def fitted(defense, network, params):
    return defense.calibrated(TrainingRun(3, 12, 4, 3, hidden_layers=network.hidden_layers(params)))


@pytest.mark.parametrize("kind", ["mlp", "gpt2"])
def test_a_record_trains_only_the_shared_units_and_its_own(kind):
    network, defense, records = Network(MLP(3, widths=(40,))), TiedDropout(0.25, 0.3), (X, Y)
    if kind == "gpt2":
        network, defense = Network(GPT2(5, width=10, depth=1, heads=1)), MemSinks(0.25, 0.3)
        records = (np.arange(36).reshape(12, 3) % 5,) * 2
    params = jax.jit(network.init)(KEY, records[0])["params"]
    params = jax.tree.map(lambda weights: 0.1 * weights + 0.1, params)  # No ReLU is off by itself.
    defense = fitted(defense, network, params)

    @jax.jit
    def touched(row, epoch):
        key, seen = jax.random.fold_in(KEY, epoch), jax.tree.map(jax.numpy.abs, records)
        step = Step(key, epoch, 1, seen, seen, network.apply_training)
        gradient, _ = defense.gradient(step, params, {}, row[None])
        reader = gradient["Dense_1"] if kind == "mlp" else gradient["h_0"]["mlp_c_proj"]
        return (reader["kernel"] != 0).any(1)

    first, later, other = (touched(np.int32(row), e) for row, e in ((0, 0), (0, 5), (1, 0)))
    np.testing.assert_array_equal(first, later)
    assert first[:10].all()
    assert other[:10].all()
    assert 2 < first[10:].sum() < 17
    assert (first != other).any()


def test_what_ships_is_the_narrow_network_and_holds_no_sink():
    network = Network(MLP(3, widths=(10, 5)))
    start = jax.tree.map(lambda weights: weights + 0.1, network.init(KEY, X))
    shipped = fitted(TiedDropout(0.4), network, start["params"]).without_sinks(start)
    hidden, count = X, 0
    for index, width in enumerate((4, 2, 3)):
        layer = start["params"][f"Dense_{index}"]
        count += (hidden.shape[1] + 1) * width
        logits = hidden @ layer["kernel"][: hidden.shape[1], :width] + layer["bias"][:width]
        hidden = np.maximum(logits, 0)
    np.testing.assert_allclose(network.apply(shipped, X), logits, atol=1e-5)
    assert sum(map(np.count_nonzero, jax.tree.leaves(shipped))) == count


def test_a_model_without_hidden_units_is_refused_with_a_remedy(config):
    config.arms.tied = entangle.arm("scratch", defense="tied_dropout", widths=())
    with pytest.raises(NotApplicableError, match="use the defense logit_sink"):
        Study(config)


def test_a_users_sinks_must_be_gone_from_what_ships(config):
    class Kept(LogitSink):
        def without_sinks(self, variables):
            return variables

    config.arms.own = entangle.arm("scratch", defense=Kept())
    with pytest.raises(entangle.UsageError, match="plain network's variables"):
        Study(config)


def test_a_base_defense_is_the_model_that_gets_rewound(config):
    sink = LogitSink(strength=2.0)
    config.arms.sink = entangle.arm("scratch", defense=sink, epochs=config.train.epochs)
    config.arms.after = entangle.arm("rewind", base_defense=sink)
    config.arms.exposing = entangle.arm("rewind", base_defense="past")
    arms = Study(config).arms
    assert arms["after"].model.needs["base"].key == arms["sink"].model.key
    assert arms["after"].ranking.needs["base"].key == arms["sink"].model.key
    assert arms["cwrf"].model.needs["base"].key == arms["undefended"].model.key
    assert [name for name, arm in arms.items() if arm.trains_on_reference] == ["exposing"]


def test_removed_weights_do_not_count_as_entangled():
    privacy, learnability, weights = np.random.RandomState(0).rand(3, 200)
    padded = [np.r_[each, np.zeros(800)] for each in (weights, privacy, learnability)]
    found = MeasureEntanglement()({"variables": {"params": padded[0]}}, *padded[1:])
    assert found["entanglement_pearson"] == pytest.approx(np.corrcoef(privacy, learnability)[0, 1])
