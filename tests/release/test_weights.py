"""Checkpoints are made with each library's own calls, and must give back what was put in."""

import json
import pickle
import types
from typing import Any

import flax
import flax.linen as nn
import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from flax.training import checkpoints as flax_checkpoints
from flax.training.train_state import TrainState
from flax.traverse_util import flatten_dict
from hypothesis import strategies as st

import entangle
from entangle.models.network import Network
from entangle.plan.architecture import Architecture
from entangle.store import checkpoints
from entangle.weights import reader

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_shadows")]

X = np.random.default_rng(0).normal(size=(60, 4)).astype("f")


class Net(nn.Module):
    train: bool

    @nn.compact
    def __call__(self, x):
        order = self.param("order", lambda _: jnp.array([2, 0, 3, 1]))
        x = nn.BatchNorm(not self.train)(nn.Dense(6, name="hidden")(x[:, order]))
        return nn.Dense(3, name="head")(nn.Dropout(0.2, deterministic=not self.train)(x))


class State(TrainState):
    batch_stats: Any
    ema_params: Any = None
    key: Any = None


def architecture(module, trainable=None):
    network = Network(module, trainable)
    return Architecture(network, jax.eval_shape(network.init, jax.random.key(0), X), {}, 0)


MODEL = architecture(Net(train=True))


def variables(seed):
    """Sixteenths from 0 to 4, which bfloat16 holds exactly."""
    rng = np.random.default_rng(seed)
    shapes = Network.to_module(MODEL.shapes)
    drawn = jax.tree.map(lambda s: (rng.integers(1, 64, s.shape) / 16).astype(s.dtype), shapes)
    drawn["params"]["order"] = rng.permutation(4).astype(np.int32)
    return drawn


FIRST, LAST, EMA = map(variables, range(3))
PARAMS = LAST["params"]
STATS = LAST["batch_stats"]
MOMENTS = optax.adam(0.1).init(PARAMS)


def state(of=LAST, **extra):
    return State.create(apply_fn=None, tx=optax.adam(0.1), **of, **extra)


def stacked(*trees):
    return jax.tree.map(lambda *copies: np.stack(copies), *trees)


def load(given, model=MODEL):
    notices = []
    loaded = reader.load(given, model, "The checkpoint", notices=notices)
    return Network.to_module(loaded), " ".join(notice.text for notice in notices)


def assert_same(loaded, expected):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), loaded, expected)


def manage(root, steps, **options):
    with ocp.CheckpointManager(root, options=ocp.CheckpointManagerOptions(**options)) as manager:
        for step, arguments in steps.items():
            manager.save(step, args=arguments)
    return root


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A manager's root whose last step sorts before another as text, and a save that was cut."""
    last = state(ema_params=EMA["params"], key=jax.random.key(0))
    steps = {0: state(FIRST), 9: state(EMA), 10: last}
    root = tmp_path_factory.mktemp("run")
    manage(root, {step: ocp.args.StandardSave(tree) for step, tree in steps.items()})
    (root / "11.orbax-checkpoint-tmp").mkdir()
    (root / "12").mkdir()
    (root / "12/_CHECKPOINT_METADATA").write_text(json.dumps({"commit_timestamp_nsecs": None}))
    (root / "events.out.tfevents.1700000000.host.99").touch()
    return root


def test_a_root_gives_its_latest_finished_step_and_says_what_it_chose(run, capsys):
    loaded, notes = load(run)
    assert_same(loaded, LAST)
    for told in (notes, capsys.readouterr().err):
        assert "'10', the latest step" in told
        assert "never finished for '11.orbax-checkpoint-tmp', '12'" in told
        assert "Using 'params', and not 'ema_params'" in told


def test_each_choice_is_a_note_with_a_code_and_fields(run):
    notices = []
    reader.load(run, MODEL, "The checkpoint", notices=notices)
    assert [(notice.code, notice.is_warning, notice.fields) for notice in notices] == [
        ("latest_step", False, {"step": "10", "unfinished": ["11.orbax-checkpoint-tmp", "12"]}),
        ("several_weight_sets", False, {"subtree": "params"}),
    ]


def test_initial_weights_that_the_checkpoint_has_no_trace_of_are_doubted():
    start = {"params": np.tile([1.0, -1.0], 50)}
    assert reader.doubts(start, {"params": 2 * start["params"]}) == []
    (doubt,) = reader.doubts(start, {"params": np.tile([1.0, 1.0, -1.0, -1.0], 25)})
    assert (doubt.code, doubt.is_warning) == ("unrelated_initial_weights", True)


def test_the_path_can_choose_a_step_and_a_subtree(run):
    assert_same(load(run / "9")[0], EMA)
    assert_same(load(f"{run}#ema_params")[0], {"params": EMA["params"], "batch_stats": STATS})
    with pytest.raises(entangle.UsageError, match=r"no part named 'emma'.*'params', 'ema_params'"):
        load(f"{run}#emma")
    with pytest.raises(entangle.UsageError, match="only an optimizer's state"):
        load(f"{run}#opt_state")
    with pytest.raises(entangle.UsageError, match="never finished"):
        load(run / "12")


def test_initial_weights_are_step_0_and_never_a_later_one(run, tmp_path):
    notices = []
    fresh = MODEL.network.from_module(EMA)
    assert_same(Network.to_module(reader.initial(run, MODEL, X, fresh, notices=notices)), FIRST)
    assert "step 0" in notices[0].text
    assert notices[0].code == "initial_step"
    (tmp_path / "epoch5.msgpack").write_bytes(serialization.to_bytes(LAST))
    with pytest.raises(entangle.UsageError, match=r"no step 0.*--initial=.*epoch5\.msgpack"):
        reader.initial(tmp_path, MODEL, X, fresh)


def test_initial_weights_need_no_batch_statistics():
    loaded = reader.initial(PARAMS, MODEL, X, MODEL.network.from_module(FIRST))
    assert_same(Network.to_module(loaded), {"params": PARAMS, "batch_stats": FIRST["batch_stats"]})


def test_a_composite_step_is_searched_across_its_items(tmp_path):
    trees = LAST | {"ema": EMA["params"], "optimizer": MOMENTS}
    step = ocp.args.Composite(
        **{name: ocp.args.StandardSave(tree) for name, tree in trees.items()},
        config=ocp.args.JsonSave({"width": 6}),
        losses=ocp.args.ArraySave(np.ones(3)),
        key=ocp.args.JaxRandomKeySave(jax.random.key(0)),
    )
    manage(tmp_path, {7: step}, step_prefix="run2", step_format_fixed_length=4)
    loaded, notes = load(tmp_path)
    assert_same(loaded, LAST)
    assert "'run2_0007'" in notes
    assert "and not 'ema'." in notes


@pytest.mark.parametrize("with_orbax", [True, False])
def test_a_folder_of_flax_checkpoints_gives_its_latest(tmp_path, with_orbax):
    with flax.config.temp_flip_flag("use_orbax_checkpointing", with_orbax):
        for step, tree in {2: FIRST, 10: LAST}.items():
            flax_checkpoints.save_checkpoint(tmp_path, state(tree), step, keep=2)
    assert_same(load(tmp_path)[0], LAST)


def test_sharded_arrays_and_leaves_of_any_type_are_read(tmp_path):
    mesh = jax.make_mesh((2,), ("devices",))
    split = jax.device_put(STATS, jax.NamedSharding(mesh, jax.P("devices")))
    extras = {"name": "run", "best": None, "loss": 0.5, "seen": [1, True], "empty": {}}
    ocp.PyTreeCheckpointer().save(tmp_path / "c", {"params": PARAMS, "batch_stats": split} | extras)
    loaded, notes = load(tmp_path / "c")
    assert_same(loaded, LAST)
    assert not notes


@pytest.mark.parametrize("form", ["orbax", "msgpack", "npz", "safetensors"])
def test_bfloat16_is_read_exactly(tmp_path, form):
    halved = jax.tree.map(lambda w: jnp.asarray(w, jnp.bfloat16), LAST)
    path = tmp_path / f"weights.{form}"
    if form == "orbax":
        checkpoints.save(path, halved)
    elif form == "msgpack":
        path.write_bytes(serialization.to_bytes(halved))
    elif form == "npz":
        np.savez(path, **flatten_dict(halved, sep="/"), comment="third try")
    else:
        pytest.importorskip("safetensors.flax").save_file(flatten_dict(halved, sep="."), path)
    assert_same(load(path)[0], LAST)


def test_a_file_with_a_hash_in_its_name_is_meant_before_a_subtree(tmp_path):
    (tmp_path / "run").write_bytes(serialization.to_bytes({"2": FIRST, "3": EMA}))
    (tmp_path / "run#2").write_bytes(serialization.to_bytes(LAST))
    assert_same(load(tmp_path / "run#2")[0], LAST)
    assert_same(load(tmp_path / "run#3")[0], EMA)


def test_averaged_weights_get_their_own_statistics(tmp_path):
    tree = LAST | {f"ema_{kind}": collection for kind, collection in EMA.items()}
    (tmp_path / "c").write_bytes(serialization.to_bytes({"state": tree}))
    assert_same(load(tmp_path / "c")[0], LAST)
    assert_same(load(tmp_path / "c#ema_params")[0], EMA)


LAYOUTS = {
    "train state": state(key=jax.random.key(0)),
    "variables as params": {"params": LAST, "ema_params": EMA},
    "tuple": (LAST, MOMENTS, "note"),
    "plain object": types.SimpleNamespace(**LAST, log=print),
    "frozen": flax.core.freeze(LAST),
    "keys of mixed types": {"model": LAST, 3: None},
    "separate state": {"weights": PARAMS, "model_state": {"batch_stats": STATS}},
    "partitioned": jax.tree.map(lambda w: nn.Partitioned(w, (None,) * w.ndim), LAST),
    "replicated": stacked(LAST, LAST),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_usual_layout_loads(layout):
    assert_same(load(LAYOUTS[layout])[0], LAST)


@hypothesis.given(
    st.lists(st.sampled_from(["state", "model", "params", "target", "0"]), max_size=3),
    st.sampled_from([optax.adam, optax.adagrad, optax.adadelta, lambda r: optax.sgd(r, 0.9)]),
    st.sampled_from(["opt_state", "optimizer", "other"]),
    st.none() | st.text() | st.floats() | st.lists(st.integers()),
)
def test_nesting_and_optimizers_never_change_what_is_loaded(path, optimizer, name, extra):
    tree = LAST | {name: optimizer(0.1).init(PARAMS), "extra": extra}
    for key in path:
        tree = {key: tree}
    loaded, notes = load(tree)
    assert_same(loaded, LAST)
    assert "several" not in notes


def test_each_device_has_statistics_of_its_own_which_are_averaged():
    shifted = jax.tree.map(lambda w: w + 1, STATS)
    loaded, notes = load(stacked(LAST, {"params": PARAMS, "batch_stats": shifted}))
    assert_same(loaded["batch_stats"], jax.tree.map(lambda w: w + 0.5, STATS))
    assert "2 in all. Using their mean" in notes


def test_an_nnx_state_loads_into_the_wrapped_module(tmp_path):
    def make(rngs):
        return nnx.Sequential(nnx.Linear(4, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs))

    net = make(nnx.Rngs(5))
    model = architecture(nnx.bridge.to_linen(make))
    net(X)
    checkpoints.save(tmp_path / "c", nnx.state(net))
    for given in (net, tmp_path / "c"):
        loaded, _ = load(given, model)
        assert (loaded["params"]["layers"][0]["kernel"] == net.layers[0].kernel[...]).all()
        assert (loaded["batch_stats"]["layers"][1]["mean"] == net.layers[1].mean[...]).all()


def test_weights_that_do_not_train_are_loaded_too():
    loaded = reader.load(LAST, architecture(Net(train=True), ("head",)), "The checkpoint")
    assert_same(loaded["params"], {"head": PARAMS["head"]})
    assert set(loaded["fixed"]) == {"order", "hidden", "BatchNorm_0"}


def with_params(**changes):
    return {"params": PARAMS | changes, "batch_stats": STATS}


def test_a_scalar_that_the_model_lacks_is_named():
    assert "Leaving out 'temperature'" in load(with_params(temperature=0.5))[1]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"student": LAST, "teacher": EMA}, "'student/params', 'teacher/params'.*#student/params"),
        ({"opt_state": MOMENTS, "batch_stats": STATS}, "only an optimizer's state"),
        ({"params": PARAMS}, "not its batch_stats"),
        ({"params": PARAMS, "a": STATS, "b": STATS}, "several sets of batch_stats: 'a', 'b'"),
        (LAST | {"batch_stats": jax.tree.map(lambda w: w[:2], STATS)}, r"\(2,\), not \(6,\)"),
        (with_params(deeper={"bias": np.ones(3)}), "the model has no 'params/deeper/bias'"),
        (with_params(order="2031"), "no array 'params/order'"),
        (with_params(order=np.full(4, 0.5)), "numbers that are not int32"),
        (jax.tree.map(lambda w: w > 1, LAST), "flags, not weights"),
        (stacked(LAST, EMA), "2 arrays that differ"),
        ({"x": X}, "no weight 'order' among 'x'"),
        (X, "no dictionary of weights"),
    ],
)
def test_a_wrong_or_ambiguous_tree_is_refused(given, message):
    with pytest.raises(entangle.UsageError, match=message):
        load(given)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "no orbax checkpoint and no numbered steps"),
        (["best_3", "checkpoint_9"], "several series"),
        (["checkpoint_tmp"], "only saves that never finished"),
        (["checkpoint_1"], "Pickles are never opened"),
        (["1/_METADATA"], "Cannot read weights from .*1: "),
    ],
)
def test_a_folder_without_a_clear_checkpoint_is_refused(tmp_path, files, message):
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(pickle.dumps(LAST))
    with pytest.raises(entangle.UsageError, match=message):
        load(tmp_path)


def test_protect_keeps_an_integer_parameter_and_sets_a_mode_field(run, tmp_path):
    config = entangle.default_config()
    y = np.arange(60) % 3
    config.score.name = "movement"
    config.finetune.epochs = 1
    config.train.batch_size = 20
    given = {"module": Net, "data": (X[:40], y[:40]), "held_out": (X[40:], y[40:])}
    summary = entangle.protect(tmp_path / "out", config, checkpoint=run, initial=run, **given)
    saved = checkpoints.load(tmp_path / "out/model")
    assert_same(saved["params"]["order"], PARAMS["order"])
    assert summary["weights"] == (4 * 6 + 6) + 2 * 6 + (6 * 3 + 3)
    assert (saved["batch_stats"]["BatchNorm_0"]["mean"] != STATS["BatchNorm_0"]["mean"]).all()
    accuracy = np.mean(Net(train=False).apply(saved, X[:40]).argmax(1) == y[:40])
    assert summary["after"]["train_accuracy"]["value"] == pytest.approx(accuracy)
