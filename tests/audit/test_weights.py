"""The attacks that read a model's weights."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from sklearn.metrics import roc_auc_score

import entangle
from entangle.attacks import suite
from entangle.attacks.design import membership_of
from entangle.attacks.signals import SPAN, Signals, log_odds
from entangle.audit.splits import in_pairs
from entangle.audit.weights import (
    KKT_RIDGE,
    MOST_HELD,
    TEMPERATURE,
    QueryKKT,
    alignment,
    coefficients,
    dense_layers,
)
from entangle.engine.stages import Data, Workload
from entangle.models import CNN, MLP
from entangle.models.network import Network
from entangle.report import terminal
from entangle.results import Results
from entangle.study.run import checked_plan

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_shadows")]

KEY = jax.random.key(0)
RNG = np.random.RandomState(0)
X, Y = RNG.randn(40, 6).astype("f"), np.arange(40) % 3
#: More features than a model has members, and labels that it can only memorize.
WIDE = RNG.randn(200, 100).astype("f"), RNG.randint(3, size=200)


class FixedStart(nn.Module):
    @nn.compact
    def __call__(self, inputs):
        def fixed(_, *shape_and_type):
            return nn.initializers.lecun_normal()(KEY, *shape_and_type)

        return nn.Dense(3)(nn.relu(nn.Dense(256, kernel_init=fixed)(inputs)))


def layers_of(module, inputs=X):
    network, records = Network(module), (inputs, Y)
    shapes = jax.eval_shape(network.init, KEY, inputs)
    return dense_layers(Workload(network, shapes, Data(records, records, records)))


@pytest.mark.parametrize(("features", "units"), [(30, 12), (12, 30)])
def test_the_span_signal_follows_its_formula_whatever_the_weight_decay(features, units):
    rng = np.random.RandomState(1)
    initial, x = rng.randn(features, units), rng.randn(20, features)
    added = x[:4].T @ rng.randn(4, units)
    scatter = added @ added.T
    damped = scatter + 0.01 * np.trace(scatter) / features * np.eye(features)
    expected = -np.log((x @ np.linalg.inv(damped) * x).sum(1))
    found = alignment(jnp.array(initial), jnp.array(0.7 * initial + added))(jnp.array(x))
    np.testing.assert_allclose(found - found.mean(), expected - expected.mean(), atol=0.25)
    assert found[:4].min() > found[4:].max()


def test_the_regression_reaches_the_ridge_solution_on_the_records_whole_gradients():
    network = Network(MLP(3, (5,)))
    variables = jax.tree.map(lambda w: w + 0.1, network.init(KEY, X))

    def gradient(x, y):
        def odds(variables):
            return log_odds(jnp, network.apply(variables, x[None])[0] / TEMPERATURE, y)

        return ravel_pytree(jax.grad(odds)(variables))[0]

    rows = np.asarray(jax.vmap(gradient)(X, Y), np.float64)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    weights = ravel_pytree(variables)[0]
    expected = np.linalg.solve(rows @ rows.T + KKT_RIDGE * np.eye(40), rows @ weights)
    factors = QueryKKT.on(layers_of(network.module), 40).factors(network, variables, (X, Y))
    np.testing.assert_allclose(coefficients(factors, 60)[-1], expected, atol=1e-3)


def test_the_layers_are_found_in_order_and_those_that_cannot_be_watched_are_passed_over():
    images = np.zeros((40, 8, 8, 1), np.uint8)
    found = [(each.path[0], *each[1:]) for each in layers_of(CNN(3, (4,)), images)]
    assert found == [("Dense_0", 64, 64, True, False), ("Dense_1", 64, 3, True, False)]
    assert [each.is_public for each in layers_of(FixedStart())] == [True, False]
    hidden = nn.Sequential([nn.remat(nn.Dense)(4), nn.Dense(3)])
    assert [each.units for each in layers_of(hidden)] == [3]


def test_the_regression_leaves_out_the_first_layers_to_fit_in_memory():
    layers = layers_of(MLP(3, (500, 5)))
    assert len(QueryKKT.on(layers, MOST_HELD // 600).paths) == 2
    assert QueryKKT.on(layers, MOST_HELD) is None


@pytest.fixture
def wide():
    """Its arm stops so early that the outputs say little."""
    config = entangle.default_config()
    config.audit.models, config.audit.resamples, config.train.batch_size = 6, 100, 20
    config.audit.attacks = ("loss", "white_span")
    config.train.epochs, config.train.learning_rate = 1, 0.002
    config.arms = {"undefended": entangle.arm("base")}
    return config


def test_with_a_secret_start_the_span_attack_is_shown_apart_and_finds_nothing_made_up(
    wide, tmp_path
):
    results = entangle.run_study(wide, data=WIDE, workdir=tmp_path)
    arm = results["arms"]["undefended"]
    assert (list(arm["records"]), list(arm["known_start"])) == (["loss"], ["loss", "white_span"])
    assert arm["worst"]["known_start"]["auc"]["low"] > 0.9
    assert arm["worst"]["records"]["auc"]["value"] < 0.6
    said = " ".join(terminal.closing_text(Results.from_json(results)).split())
    assert "is not determined" in said  # Only the loss attack is left for a secret start.
    for text in (said, *((tmp_path / f"{n}.html").read_text() for n in ("report", "summary"))):
        assert "must start from a seed that stays secret" in text
    stored = max(tmp_path.glob("store/signals-*/*/arrays.npz"), key=lambda f: SPAN in np.load(f))
    blocks = sorted(stored.parent.parent.glob("*/arrays.npz"))
    values = np.concatenate([np.load(block)[SPAN] for block in blocks])
    made_up = membership_of(in_pairs(9, np.arange(6), values.shape[1]))
    scores = suite.run("white_span", Signals(values, WIDE[1][:120], extras={SPAN: values}), made_up)
    assert roc_auc_score(made_up.is_member.ravel(), scores.ravel()) == pytest.approx(0.5, abs=0.1)


@pytest.mark.usefixtures("no_report")
def test_where_no_seed_hides_the_start_it_counts_in_the_study_and_for_the_shipped_model(
    wide, tmp_path
):
    wide.model.module = FixedStart()
    results = entangle.run_study(wide, data=WIDE, workdir=tmp_path / "run")
    arm = results["arms"]["undefended"]
    assert arm["worst"]["records"] == arm["worst"]["known_start"]
    assert arm["worst"]["records"]["auc"]["low"] > 0.9
    assert "leaks membership" in terminal.closing_text(Results.from_json(results))
    entangle.ship(tmp_path / "run", tmp_path / "model", wide, data=WIDE, held_out=0.5)
    sides = {"shadows": tmp_path / "run", "data": WIDE}
    assert (
        "white_span" in entangle.audit_model(tmp_path / "model", wide, **sides)["audit"]["attacks"]
    )


def test_pretrained_weights_that_train_in_place_are_a_public_start_and_adapters_are_not(hub):
    config = entangle.default_config()
    config.model.pretrained, config.data.length = str(hub / "llama/base"), 8
    config.arms = {"whole": entangle.arm("base"), "lora": entangle.arm("base", lora_rank=2)}
    study = checked_plan(
        config, [" ".join(each) for each in RNG.choice(list("abcdefghijkl"), (60, 6))]
    )
    assert [study.readings.start_is_public(study.arms[n].model) for n in ("whole", "lora")] == [
        True,
        False,
    ]


def test_protect_counts_a_start_that_the_user_knows(tmp_path):
    module, (x, y) = MLP(3, (64,)), (part[:80] for part in WIDE)
    initial = module.init(KEY, x)
    slope = jax.grad(lambda v: -log_odds(jnp, module.apply(v, x[:40]), y[:40]).mean())(initial)
    given = {"data": (x[:40], y[:40]), "held_out": tuple(part[80:] for part in WIDE)}
    given["checkpoint"] = jax.tree.map(lambda w, g: w - 0.01 * g, initial, slope)
    config = entangle.default_config()
    config.arms = {"cwrf": entangle.arm("rewind", score="magnitude", epochs=0)}
    known, unknown = (
        entangle.protect(tmp_path / name, config, module=module, initial=start, **given)
        for name, start in (("known", initial), ("unknown", "fresh"))
    )
    aucs = [each["leakage"]["before"]["records"]["auc"]["value"] for each in (known, unknown)]
    assert aucs[0] > 0.9 > 0.7 > aucs[1]
    sides = {"members": given["data"], "non_members": given["held_out"], "initial": initial}
    audited = entangle.audit_model(given["checkpoint"], module=module, **sides)["arms"]["model"]
    assert audited["records"]["white_span"]["auc"]["value"] > 0.9
