import json

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax import serialization
from flax.training.train_state import TrainState
from flax.traverse_util import flatten_dict

import entangle
from entangle.store import checkpoints

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_shadows")]

MODULE = nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(3)])
Y = np.arange(120) % 3
X = (np.random.RandomState(0).randn(120, 5) + 2 * np.eye(5)[Y]).astype("f")
INITIAL = MODULE.init(jax.random.key(7), X)
TRAINED = jax.tree.map(lambda w: np.asarray(1.5 * w + 0.1), INITIAL)
GIVEN = {"module": MODULE, "data": (X[:80], Y[:80]), "held_out": (X[80:], Y[80:])}
GIVEN |= {"checkpoint": TRAINED, "initial": INITIAL}


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def written(folder):
    return (flat(checkpoints.load(folder / name)) for name in ("out/model", "kept/mask"))


def test_the_written_model_is_rewound_and_its_accuracy_is_as_reported(tmp_path):
    summary = entangle.protect(tmp_path / "out", **GIVEN, keep=tmp_path / "kept")
    weights, mask = written(tmp_path)
    assert mask.sum() == summary["masked"] == round(0.05 * 75)
    assert ((weights == flat(INITIAL)) == mask).all()
    for when, variables in {
        "before": TRAINED,
        "after": checkpoints.load(tmp_path / "out/model"),
    }.items():
        accuracy = np.mean(MODULE.apply(variables, X[:80]).argmax(1) == Y[:80])
        assert summary[when]["train_accuracy"]["value"] == pytest.approx(accuracy)
    summary["config"]["arms"] = {"cwrf": summary["config"]["arms"]["cwrf"]}
    assert json.loads((tmp_path / "out/protect.json").read_text()) == summary
    with pytest.raises(entangle.UsageError, match="already exists"):
        entangle.protect(tmp_path / "out", **GIVEN)


@pytest.mark.parametrize("form", ["orbax", "state", "msgpack", "npz"])
def test_every_form_of_checkpoint_is_read_exactly(tmp_path, form):
    path = tmp_path / f"weights.{form}"
    if form == "npz":
        np.savez(path, **flatten_dict(TRAINED["params"], sep="/"))
    elif form == "msgpack":
        path.write_bytes(serialization.to_bytes(TRAINED))
    else:
        state = TrainState.create(apply_fn=None, params=TRAINED["params"], tx=optax.adam(1))
        checkpoints.save(path, state if form == "state" else TRAINED)
    config = entangle.default_config()
    config.finetune.epochs, config.score.name = 0, "movement"
    entangle.protect(
        tmp_path / "out",
        config,
        **GIVEN | {"checkpoint": path, "initial": "seed:7"},
        keep=tmp_path / "kept",
    )
    weights, mask = written(tmp_path)
    assert (weights == np.where(mask, flat(INITIAL), flat(TRAINED))).all()


def test_without_members_it_rewinds_what_moved_most(tmp_path):
    summary = entangle.protect(
        tmp_path / "out", **GIVEN | {"held_out": None}, without_members=True, keep=tmp_path / "kept"
    )
    _, mask = written(tmp_path)
    assert set(np.flatnonzero(mask)) == set(np.argsort(abs(flat(TRAINED) - flat(INITIAL)))[-4:])
    assert summary["records"] == {"reference": 64, "test": 16}
    assert {key.partition("_")[0] for key in summary["after"]} == {"test"}


def test_private_noise_cannot_be_replayed(tmp_path):
    config = entangle.default_config()
    config.finetune.defense, config.finetune.noise = "dpsgd", 1.0
    for name in "ab":
        summary = entangle.protect(tmp_path / name, config, **GIVEN)
    first, second = (flat(checkpoints.load(tmp_path / name / "model")) for name in "ab")
    assert (first != second).any()
    assert summary["privacy"] is None
    assert "ε =" not in (tmp_path / "a/protect.json").read_text()
    assert "no end-to-end guarantee" in " ".join(summary["cautions"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"initial": None}, "seed:N.*fresh"),
        ({"initial": "seed:x"}, "seed:0"),
        ({"held_out": None}, "never trained on.*learnability"),
        ({"held_out": 0.2}, "only when there is no checkpoint"),
        ({"held_out": (X[:, :4], Y)}, r"float32\[4\]"),
        ({"held_out": (X, Y + 1)}, "class '3'"),
        ({"checkpoint": "missing"}, "Cannot read weights"),
        ({"checkpoint": jax.tree.map(lambda w: w[:2], TRAINED)}, "does not match the model"),
        ({"checkpoint": jax.tree.map(lambda w: w * np.nan, TRAINED)}, "NaN"),
        ({"arm": "cwfr"}, "Did you mean 'cwrf'"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(tmp_path, change, message):
    with pytest.raises(entangle.UsageError, match=message):
        entangle.protect(tmp_path / "out", **GIVEN | change)
    assert not any(tmp_path.iterdir())


def test_the_command_trains_first_and_encodes_held_out_rows_alike(command, table, tmp_path):
    header, *rows = table.read_text().splitlines()
    near = [row.replace(",", "1,", 1) for row in rows[1:3]]
    (tmp_path / "others.csv").write_text("\n".join([header, *near * 4]))
    flags = [
        f"--config.data.source={table}",
        "--config.data.label=kind",
        "--config.train.batch_size=12",
        f"--output={tmp_path}/out",
        f"--keep={tmp_path}/kept",
        "--arm=cwrf",
    ]
    status, output, _ = command("protect", *flags, f"--held_out={tmp_path / 'others.csv'}")
    summary = json.loads((tmp_path / "out/protect.json").read_text())
    assert (status, summary["records"]) == (0, {"reference": 4, "test": 4, "train": 120})
    # They are all but copies of members, from the second and third classes only.
    assert summary["before"]["test_accuracy"]["value"] == 1
    assert "test accuracy %" in output
    listed = ({path.name for path in (tmp_path / name).iterdir()} for name in ("out", "kept"))
    assert next(listed) == {"model", "serving.json", "protect.json"}
    assert next(listed) == {"initial", "base", "mask", "figures.json"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--held_out={table}"], "120 of the 120 held-out records are in the training data"),
        (["--arm=early_stop", "--config.finetune.defense=dpsgd"], "early_stop does not use it"),
        (["--checkpoint={same}", "--initial={same}", "--arm=scratch"], "equal the checkpoint"),
    ],
)
def test_a_protection_that_would_mislead_is_refused(command, table, tmp_path, flags, message):
    layers = {"Dense_0/kernel": np.ones((12, 3)), "Dense_0/bias": np.ones(3)}
    np.savez(tmp_path / "same.npz", **layers)
    flags = [flag.format(table=table, same=tmp_path / "same.npz") for flag in flags]
    flags += [f"--config.data.source={table}", "--config.data.label=kind"]
    status, _, errors = command(
        "protect", *flags, "--config.model.widths=()", f"--output={tmp_path}/o"
    )
    assert status == 2
    assert message in errors
