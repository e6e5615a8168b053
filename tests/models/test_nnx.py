"""An NNX model must compute what NNX itself does, and what its twin in linen does."""

import functools
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import entangle
from entangle.audit import weights
from entangle.engine.stages import Data
from entangle.engine.train import reestimate_statistics
from entangle.models.network import Network, split_state
from entangle.models.own import own_module
from entangle.numerics import trees
from entangle.plan.architecture import Architecture
from entangle.settings.config import with_module
from entangle.store import fingerprints
from entangle.study import finished
from entangle.study.run import checked_plan
from entangle.weights import reader

pytestmark = pytest.mark.slow

X = np.random.default_rng(0).normal(size=(24, 12)).astype("f")
Y = np.arange(24) % 3
KEY = jax.random.key(0)


class Net(nnx.Module):
    def __init__(self, num_classes, rngs, rate=0.25):
        self.layers = nnx.List([nnx.Linear(12, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)])
        self.drop = nnx.Dropout(rate, rngs=rngs)
        self.head = nnx.Linear(8, num_classes, rngs=rngs)

    def __call__(self, x):
        return self.head(self.drop(nnx.relu(self.layers[1](self.layers[0](x)))))


class Twin(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(not train, name="norm")(nn.Dense(8, name="first")(x))
        return nn.Dense(3, name="head")(nn.relu(x))


def for_twin(variables):
    params = variables["params"]
    layers = params["layers"]
    return {
        "params": {"first": layers["0"], "norm": layers["1"], "head": params["head"]},
        "batch_stats": {"norm": variables["batch_stats"]["layers"]["1"]},
    }


def network_of(given):
    return Network(own_module(given, 3))


def assert_close(actual, expected):
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=2e-5), actual, expected)


def architecture(given):
    network = network_of(given)
    return Architecture(network, jax.eval_shape(network.init, KEY, X), {}, 0)


@pytest.fixture
def config(config):
    config.model.widths = None
    config.train.epochs = 3
    return config


@pytest.fixture(scope="module")
def trained():
    """Its weights have moved by NNX's own training step, and it is left in training mode."""
    model = Net(3, nnx.Rngs(7))

    @nnx.jit
    def step(model):
        gradient = nnx.grad(lambda m: -nnx.log_softmax(m(X))[np.arange(24), Y].mean())(model)
        nnx.update(
            model, jax.tree.map(lambda w, g: w - g / 4, nnx.state(model, nnx.Param), gradient)
        )

    for _ in range(5):
        step(model)
    return model


def evaluated(model, inputs):
    copy = nnx.clone(model)
    copy.eval()
    return copy(inputs)


def values_of(model):
    return [np.array(leaf) for leaf in jax.tree.leaves(nnx.state(model, nnx.Not(nnx.RngKey)))]


def test_a_seed_gives_the_model_that_nnx_builds_from_it():
    model = architecture(Net)
    start = reader.initial("seed:7", model, X, {})
    assert_close(model.network.apply(start, X), evaluated(Net(3, nnx.Rngs(7)), X))
    assert set(start) == {"params", "batch_stats"}


def test_gradients_and_statistics_are_those_of_a_linen_twin():
    def observe(network, variables):
        params, state = split_state(variables)

        def loss(params):
            logits, updated = network.apply_training(params, state, X, KEY)
            return -nn.log_softmax(logits)[np.arange(24), Y].mean(), updated

        gradient, updated = jax.grad(loss, has_aux=True)(params)
        return {"params": gradient, **updated}, reestimate_statistics(KEY, network, variables, X, 8)

    network = network_of(functools.partial(Net, rate=0.0))
    variables = network.init(KEY, X)
    ours = jax.jit(observe, static_argnums=0)(network, variables)
    twins = jax.jit(observe, static_argnums=0)(Network(Twin()), for_twin(variables))
    # Estimating again divides by one minus the momentum, and so magnifies rounding.
    assert_close(for_twin(ours[0]), twins[0])
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=1e-3), for_twin(ours[1]), twins[1]
    )


class Dropping(nnx.Module):
    """Gives its inputs back, through two layers of dropout whose masks must differ."""

    def __init__(self, rngs):
        self.scale = nnx.Param(jnp.ones(()))
        self.first = nnx.Dropout(0.5, rngs=rngs)
        self.second = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.second(self.first(x))


class ByArgument(Dropping):
    def __call__(self, x, *, train):
        return self.second(self.first(x, deterministic=not train), deterministic=not train)


class ByAttribute(Dropping):
    def __init__(self, rngs, training):
        super().__init__(rngs)
        self.training = training

    def __call__(self, x):
        for layer in (self.first, self.second) if self.training else ():
            x = layer(x, deterministic=False)
        return x


class WithKeysInTheCall(nnx.Module):
    def __init__(self, rngs):
        self.scale = nnx.Param(jnp.ones(()))
        self.drop = nnx.Dropout(0.5)

    def __call__(self, x, rngs):
        return self.drop(self.drop(x, rngs=rngs), rngs=rngs)


class Scanned(nnx.Module):
    def __init__(self, rngs):
        self.scale = nnx.Param(jnp.ones(()))
        make = nnx.vmap(lambda key: nnx.Dropout(0.5, rngs=nnx.Rngs(key)))
        self.stack = make(jax.random.split(rngs.dropout(), 2))

    def __call__(self, x):
        through = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return through(x, self.stack)


def left_evaluating(rngs):
    model = Dropping(rngs)
    model.eval()
    return model


@pytest.mark.parametrize(
    "given", [Dropping, ByArgument, ByAttribute, WithKeysInTheCall, Scanned, left_evaluating]
)
def test_each_key_and_each_layer_drops_anew_and_only_in_training(given):
    network = network_of(given)
    ones = np.ones((100, 100), "f")
    variables = {"params": {"scale": np.float32(1)}}
    run = jax.jit(lambda key: network.apply_training(*split_state(variables), ones, key)[0] > 0)
    first, second = (np.asarray(run(jax.random.key(seed))) for seed in range(2))
    assert first.mean() == pytest.approx(1 / 4, abs=0.02)
    assert (first & second).mean() == pytest.approx(1 / 16, abs=0.01)
    assert (network.apply(variables, ones) == 1).all()


class Unusual(nnx.Module):
    """A shared layer, a plain array, a counter, a sharded kernel and a value that a call adds."""

    def __init__(self, rngs):
        split = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "model"))
        self.again = nnx.Linear(12, 12, kernel_init=split, rngs=rngs)
        self.value = self.again
        self.projection = jax.random.normal(rngs.params(), (12, 3))
        self.calls = nnx.Variable(jnp.zeros((), int))

    def __call__(self, x):
        self.calls[...] += 1
        self.seen = nnx.Intermediate(x)
        return self.value(self.again(x)) @ self.projection


def test_other_state_is_kept_and_never_trained():
    with jax.set_mesh(jax.make_mesh((1,), ("model",), (jax.sharding.AxisType.Auto,))):
        live = Unusual(nnx.Rngs(3))
        expected = np.asarray(nnx.clone(live)(X))
    model = architecture(Unusual)
    variables = reader.load(live, model, "The checkpoint")
    assert list(trees.named_leaves(variables["params"])) == ["again/bias", "again/kernel"]
    logits, state = model.network.apply_training(*split_state(variables), X, KEY)
    assert_close(logits, expected)
    assert state["state"].keys() == {"calls", "projection"}
    assert state["state"]["calls"] == 1


def dense_layers(model):
    data = Data((X, Y), (X, Y), (X, Y))
    workload = types.SimpleNamespace(network=model.network, shapes=model.shapes, data=data)
    return weights.dense_layers(workload)


def test_the_attacks_on_weights_read_what_they_do_in_a_linen_twin(trained):
    model = architecture(Net)
    layers = dense_layers(model)
    assert layers == [
        weights.DenseLayer(("layers", "0", "kernel"), 12, 8, on_vectors=True, is_public=False),
        weights.DenseLayer(("head", "kernel"), 8, 3, on_vectors=True, is_public=False),
    ]

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def read(network, paths, start, end):
        span = weights.QuerySpan(paths[0]).read(network, start, end, X)
        return span, weights.QueryKKT(paths).factors(network, end, (X, Y))

    ends = reader.initial("seed:7", model, X, {}), reader.load(trained, model, "The checkpoint")
    ours = read(model.network, tuple(layer.path for layer in layers), *ends)
    paths = ("first", "kernel"), ("head", "kernel")
    assert_close(ours, read(Network(Twin()), paths, *map(for_twin, ends)))


class Recomputed(Net):
    def __call__(self, x):
        return self.head(nnx.remat(lambda layer, x: layer(x))(self.layers[0], x))


def test_a_layer_inside_a_transformation_is_passed_over():
    assert [layer.path for layer in dense_layers(architecture(Recomputed))] == [("head", "kernel")]


@pytest.mark.parametrize("form", ["live", "state", "pure", "manager"])
def test_weights_load_as_nnx_users_keep_them(trained, tmp_path, form):
    state = nnx.state(trained)
    given = trained if form == "live" else tmp_path / "saved"
    if form == "manager":
        with ocp.CheckpointManager(given) as manager:
            manager.save(5, args=ocp.args.StandardSave(state))
    elif form != "live":
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(given, nnx.to_pure_dict(state) if form == "pure" else state)
    model = architecture(Net)
    notices = []
    variables = reader.load(given, model, "The checkpoint", notices=notices)
    assert_close(model.network.apply(variables, X), evaluated(trained, X))
    assert {notice.code for notice in notices} <= {"latest_step"}


def test_weights_without_their_statistics_are_refused(trained):
    with pytest.raises(entangle.UsageError, match=r"not its batch_stats.*nnx\.state\(model\)"):
        reader.load(nnx.state(trained, nnx.Param), architecture(Net), "The checkpoint")


def test_the_fingerprint_follows_the_code_and_not_the_form():
    def fingerprint(given):
        model = architecture(given)
        return fingerprints.of_gradient(model.network, model.shapes, KEY, X)

    assert fingerprint(Net) == fingerprint(lambda rngs: Net(3, rngs))
    assert fingerprint(Net) != fingerprint(functools.partial(Net, rate=0.3))


class AlwaysDropping(Net):
    def __call__(self, x, learning=True):
        return self.head(self.drop(self.layers[0](x), deterministic=not learning))


class AlwaysNormalizing(Net):
    def __call__(self, x):
        return self.head(self.layers[1](self.layers[0](x), use_running_average=False))


def linear(rngs, **options):
    return nnx.Linear(12, 3, rngs=rngs, **options)


def restored(rngs):
    model = linear(rngs)
    model.kernel[...] = jnp.asarray(X[:12, :3])
    return model


def normalized(rngs):
    return nnx.Sequential(linear(rngs), nnx.BatchNorm(3, rngs=rngs))


REFUSED = {
    "bridged": (nnx.bridge.to_linen(normalized), "updates its batch statistics.*to_linen"),
    "built": (lambda: linear(nnx.Rngs(0)), "already built.*lambda rngs"),
    "own seed": (lambda rngs: linear(nnx.Rngs(0)), "same weights whatever its rngs"),
    "restored": (restored, "same weights whatever its rngs"),
    "no sizes": (nnx.Linear, "in_features.*lambda rngs"),
    "no model": (lambda rngs: 3, "of type int.*lambda rngs"),
    "dropout": (AlwaysDropping, "random outputs in evaluation mode"),
    "BatchNorm": (AlwaysNormalizing, "updates its batch statistics in evaluation mode"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_would_give_wrong_figures_is_refused_before_training(config, name):
    config.model.module, message = REFUSED[name]
    with pytest.raises(entangle.UsageError, match=f"model.module.*{message}"):
        checked_plan(config)


def test_a_start_of_zeros_is_accepted(config):
    config.model.module = functools.partial(linear, kernel_init=nnx.initializers.zeros)
    assert checked_plan(config).base_model.architecture.weights == 39


def test_dp_sgd_refuses_batch_norm(config):
    config.arms = {"private": entangle.arm("scratch", defense="dpsgd", module=Net)}
    with pytest.raises(entangle.UsageError, match="DP-SGD cannot train a model with BatchNorm"):
        checked_plan(config)


@pytest.mark.usefixtures("no_shadows", "no_report")
def test_a_live_model_is_protected_and_served_and_stays_as_it_was(trained, tmp_path):
    before = values_of(trained)
    config = entangle.default_config()
    config.data.min_people = 1
    config.score.name = "magnitude"
    config.finetune.epochs = 1
    entangle.protect(
        tmp_path / "out",
        config,
        data=(X, Y),
        held_out=(-X, Y),
        module=Net,
        checkpoint=trained,
        initial="seed:7",
        keep=tmp_path / "kept",
    )
    model = entangle.load(tmp_path / "out", module=trained)
    assert model.serving.module.name == "Net"
    own = nnx.clone(trained)
    state = nnx.state(own)
    for collection in model.variables.values():
        nnx.replace_by_pure_dict(state, collection)
    nnx.update(own, state)
    assert_close(model.predict_proba(X), nnx.softmax(evaluated(own, X)))
    exported = jax.export.deserialize(model.export(tmp_path / "x", format="stablehlo").read_bytes())
    assert_close(exported.call(X), model.predict_proba(X))
    assert not np.allclose(own.head.kernel[...], trained.head.kernel[...])
    assert_close(values_of(trained), before)
    assert not trained.drop.deterministic


@pytest.mark.usefixtures("no_shadows", "no_report")
def test_a_study_trains_each_model_from_its_own_start_and_ships_one(config, tmp_path):
    config.arms = {"undefended": entangle.arm("base")}
    config.train.epochs = 10
    entangle.run_study(config, module=Net, workdir=tmp_path / "study")
    study = finished.reopen(tmp_path / "study", with_module(config, Net))
    starts = study.run.load(study.arm.base_model.initial, [0, 1, 2, 3])["variables"]
    assert len(np.unique(starts["params"]["head"]["kernel"][:, 0, 0])) == 4
    model = entangle.ship(tmp_path / "study", tmp_path / "shipped", module=Net)
    assert np.abs(model.variables["batch_stats"]["layers"]["1"]["mean"]).min() > 0
    with pytest.raises(entangle.UsageError, match="--module=PACKAGE:Net"):
        entangle.load(tmp_path / "shipped")
