"""The ways to rewind: to an epoch, part of the way, by neuron, in rounds, and by a user's reset."""

import functools
import json
import runpy

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

import entangle
from entangle import arm, procedures, rewinding
from entangle.audit.splits import Assignment
from entangle.defenses import Defense
from entangle.engine import chunks
from entangle.engine.fleet import Fleet
from entangle.engine.stages import Data, in_order
from entangle.engine.train import Recipe
from entangle.models.network import Network
from entangle.release import training
from entangle.release.protect import plan_protection
from entangle.settings.starts import with_their_starts
from entangle.store import checkpoints
from entangle.study.run import checked_plan

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_shadows", "no_report")]


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def planned(config, **arms):
    config.arms = arms
    return checked_plan(config).arms


def back(given, distance=1.0):
    params = entangle.rewind(given.params, given.init_params, given.mask, distance=distance)
    return params, given.mask


def new_head(given):
    head = jax.tree.map(jnp.ones_like, given.params["Dense_1"])
    return given.params | {"Dense_1": head}, {"Dense_0": True, "Dense_1": False}


@pytest.fixture
def config(config):
    config.train.epochs = 4
    config.finetune.epochs = 1
    config.finetune.defense = "none"
    return config


def test_each_way_resets_what_it_says_and_is_stored_and_shipped(root, config, tmp_path, computed):
    examples = [root / f"examples/{name}.py" for name in ("early_checkpoint", "reset")]
    assert all(len(path.read_text().splitlines()) <= 15 for path in examples)
    early, own = (runpy.run_path(str(path))["get_config"]().arms for path in examples)
    own.mine.start_from = "undefended"
    config.score.name = "random"
    config.audit.attacks = ("loss",)
    config.arms = {
        "undefended": arm("base"),
        "early": early.early,
        "last": arm("rewind", to_epoch=4),
        "mine": own.mine,
        "cwrf": arm("rewind"),
        "twice": arm("rewind", repeats=2),
        "after": arm("rewind", start_from="cwrf"),
        "both": arm("rewind", start_from="cwrf", granularity="neuron", distance=0.5),
    }
    results = entangle.run_study(config, workdir=tmp_path / "run")
    stored = entangle.open_workdir(tmp_path / "run")
    weights = {name: flat(stored.weights(name)) for name in stored.arms}
    masks = {name: flat(stored.masks(name)) for name in stored.arms if name != "undefended"}
    start = flat(stored.initial_weights("early:to_epoch=3"))

    mask = masks["cwrf"]
    np.testing.assert_array_equal(weights["last"][mask], weights["undefended"][mask])
    ends = [weights[name][mask] for name in ("cwrf", "early:to_epoch=1", "early:to_epoch=3")]
    gaps = [np.linalg.norm(end - weights["undefended"][mask]) for end in ends]
    assert gaps[0] > gaps[1] > gaps[2] > 0
    np.testing.assert_array_equal(masks["mine"], mask)

    # A second round is an arm that starts from the first, and it draws its own random mask.
    assert results["arms"]["twice"]["checkpoints"] == results["arms"]["after"]["checkpoints"]
    assert (masks["twice"] & mask).sum() < mask.sum() / 3
    np.testing.assert_array_equal(weights["twice"][masks["twice"]], start[masks["twice"]])

    halfway = (weights["cwrf"] + start) / 2
    np.testing.assert_allclose(weights["both"][masks["both"]], halfway[masks["both"]], atol=1e-6)
    by_neuron = entangle.top_fraction(stored.scores("both", 1), 0.05, granularity="neuron")
    np.testing.assert_array_equal(flat(stored.masks("both", 1)), flat(by_neuron))

    computed.clear()
    assert entangle.run_study(config, workdir=tmp_path / "run") == results
    assert not computed
    with pytest.raises(entangle.UsageError, match="Also pass the config that defines it"):
        entangle.ship(tmp_path / "run", tmp_path / "lost", arm="mine")
    entangle.ship(tmp_path / "run", tmp_path / "mine", config, arm="mine", held_out=0)
    published = json.loads((tmp_path / "mine/ship.json").read_text())
    assert published["config"]["arms"].keys() == {"mine", "undefended"}


RNG = np.random.RandomState(0)
RECORDS = RNG.randn(24, 4).astype(np.float32), RNG.randint(3, size=24).astype(np.int32)
RECIPE = Recipe(Defense(), 3, 0.1, 3, momentum=0.9)
MODELS = np.arange(2)


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        hidden = nn.tanh(nn.Dense(5)(x))
        return nn.Dense(3)(hidden)


@pytest.fixture
def fleet(monkeypatch):
    """Its models take 4 steps an epoch, with a snapshot after each step."""
    monkeypatch.setattr(chunks.Pace, "learn", lambda *_: None)
    monkeypatch.setattr(chunks, "SECONDS_BETWEEN_SNAPSHOTS", 0)
    return Fleet(Assignment(0, 24, 24, 6), Network(Net()), Data(RECORDS, RECORDS, RECORDS), 1, 2)


def test_an_epochs_weights_are_those_of_the_whole_training_bit_for_bit(fleet):
    earlier = {"initial": fleet.run(procedures.Initialize(), "initial", MODELS, {})}
    whole = procedures.Train(RECIPE)
    saved = []
    fleet.run(whole, "base", MODELS, earlier, chunks.Watch(save=saved.append))
    early = fleet.run(rewinding.StopEarly(whole, 2), "base", MODELS, earlier)
    [snapshot] = [each for each in saved if each.step == 8]
    np.testing.assert_array_equal(flat(early["variables"]), flat(snapshot.arrays[:4]))


def test_a_reset_gives_its_own_mask_and_resumes_from_a_snapshot(fleet):
    initial = fleet.run(procedures.Initialize(), "initial", MODELS, {})
    base = jax.tree.map(lambda weights: weights + 0.1, initial)
    earlier = {"initial": initial, "base": base, "ranking": base["variables"]["params"]}
    procedure = rewinding.Rewind(RECIPE, 7, reset=rewinding.OwnReset(new_head, "new_head"))
    saved = []
    model = fleet.run(procedure, "defended", MODELS, earlier, chunks.Watch(save=saved.append))
    params = model["variables"]["params"]
    assert not flat(model["mask"]["Dense_0"]).any()
    assert flat(model["mask"]["Dense_1"]).all()
    assert (flat(params["Dense_0"]) == flat(earlier["ranking"]["Dense_0"])).all()
    assert (flat(params["Dense_1"]) != 1).all()
    again = fleet.run(procedure, "defended", MODELS, earlier, chunks.Watch(resume=saved[6]))
    np.testing.assert_array_equal(flat(again), flat(model))


def test_the_usual_values_share_the_usual_stages_and_a_reset_is_known_by_its_program(config):
    usual = {"to_epoch": 0, "distance": 1, "granularity": "weight", "repeats": 1, "reset": None}
    arms = planned(
        config,
        undefended=arm("base"),
        plain=arm("rewind"),
        spelled=arm("rewind", start_from="undefended", **usual),
        named=arm("rewind", reset=back),
        adjusted=arm("rewind", reset=back, rate=0.1, score="random", to_epoch=1),
        renamed=arm("rewind", reset=lambda given: back(given, 1.0)),
        edited=arm("rewind", reset=functools.partial(back, distance=0.5)),
    )
    keys = {name: each.model.key for name, each in arms.items()}
    assert keys["plain"] == keys["spelled"]
    assert keys["plain"] != keys["named"] == keys["renamed"] != keys["edited"]


def test_the_configs_fields_reach_the_arms_that_can_take_them(config):
    config.rewind.start_from = "first"
    config.rewind.reset = back
    arms = planned(config, first=arm("rewind"), control=arm("rewind", rate=0.0, train="rest"))
    assert arms["first"].model.procedure.reset
    assert not arms["control"].model.procedure.reset
    assert arms["control"].model.needs["base"].key == arms["first"].model.key


def test_an_epsilon_does_not_carry_over_and_the_use_of_the_reference_set_does(config):
    arms = planned(
        config,
        private=arm("scratch", defense="dpsgd", noise=5.0),
        public=arm("rewind", data="reference"),
        after=arm("rewind", start_from=("private", "public"), score="magnitude"),
    )
    assert arms["private"].guarantee
    assert not arms["after:start_from=private"].guarantee
    assert arms["after:start_from=public"].trains_on_reference
    assert "reference" in training.sets_scored(arms["after:start_from=public"])


def test_no_two_trainings_of_a_chain_share_their_randomness(config):
    arms = planned(
        config,
        first=arm("scratch"),
        second=arm("rewind", start_from="first", repeats=2, to_epoch=1),
        third=arm("rewind", start_from="second"),
    )
    steps = [stage.procedure for stage in in_order([arms["third"].model])]
    turns = [step.turn for step in steps if isinstance(step, rewinding.Rewind)]
    assert len({None, *turns}) == 4


def test_the_inspection_takes_the_candidates_granularity(config):
    config.rewind.granularity = "layer"
    assert checked_plan(config).inspection.procedure.granularity == "layer"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"to_epoch": 5}, "to_epoch is 5.*only 4 epochs"),
        ({"distance": 2}, r"arms\.x\.distance is 2"),
        ({"granularity": "row"}, r"arms\.x\.granularity is 'row'"),
        ({"repeats": 0}, r"arms\.x\.repeats is 0"),
        ({"repeats": 2, "defense": "dpsgd", "noise": 5.0}, "repeats is 2, but the defense's ε"),
        ({"start_from": "x"}, "circle: x → x"),
        ({"start_from": "y"}, "circle: x → y → x"),
        ({"start_from": "cwfr"}, "start_from of arm x 'cwfr'. Did you mean 'cwrf'"),
        ({"start_from": "sweep"}, "such as 'sweep:rate=0.1'"),
        ({"start_from": "z"}, "outside estimator"),
        ({"start_from": "cwrf", "widths": (8,)}, "another model"),
        ({"start_from": "cwrf", "to_epoch": 1}, "to_epoch needs a model that trained once"),
        ({"start_from": "cwrf", "base_defense": "ccl"}, "start_from and base_defense"),
        ({"reset": back, "distance": 0.5}, "reset and distance"),
        ({"reset": back, "train": "critical"}, "reset and train"),
        ({"reset": new_head, "to_epoch": 1}, "does not use given.init_params"),
        ({"reset": new_head, "rate": 0.1}, "rate is set.*does not use given.mask"),
        ({"reset": new_head, "score": "random"}, "score is set.*does not use given.scores"),
        ({"reset": "back"}, "must be a function"),
        ({"reset": lambda given: given.params}, "must return a pair"),
        ({"reset": lambda given: ({}, False)}, "wrong shape"),
        ({"reset": lambda given: (given.params, given.scores)}, "as frozen, booleans"),
        ({"reset": lambda given: (given.params, None)}, "as frozen, booleans"),
        ({"reset": lambda given: given.weights}, "The reset lambda fails: AttributeError"),
        ({"procedure": "remove", "to_epoch": 1}, r"arms\.x\.to_epoch is set"),
        ({"procedure": "scratch", "start_from": "cwrf"}, r"arms\.x\.start_from is set"),
    ],
)
def test_a_mistake_is_named_before_any_training(config, settings, message):
    with pytest.raises(entangle.UsageError, match=message):
        planned(
            config,
            cwrf=arm("rewind"),
            sweep=arm("rewind", rate=(0.1, 0.2)),
            x=arm(**{"procedure": "rewind", **settings}),
            y=arm("rewind", start_from="x"),
            z=arm(LogisticRegression()),
        )


def test_protect_keeps_the_epoch_private_and_refuses_a_past_that_a_checkpoint_lacks(
    config, tmp_path
):
    config.audit.attacks = ("loss",)
    config.arms = {"cwrf": arm("rewind", to_epoch=2), "after": arm("rewind", start_from="cwrf")}
    entangle.protect(tmp_path / "out", config, keep=tmp_path / "kept")
    mask = flat(checkpoints.load(tmp_path / "kept/mask"))
    origin = flat(checkpoints.load(tmp_path / "kept/rewound_to"))
    assert (flat(entangle.load(tmp_path / "out").variables)[mask] == origin[mask]).all()
    for name, message in {"cwrf": "has to_epoch", "after": "has start_from"}.items():
        with pytest.raises(entangle.UsageError, match=message):
            plan_protection(config, arm=name, checkpoint=tmp_path / "kept/base", initial="fresh")


def test_a_part_of_a_config_keeps_the_arms_that_it_starts_from():
    arms = {"a": {"start_from": ("b:rate=0.1", "c")}, "b": {"start_from": "a"}, "c": {}, "d": {}}
    assert with_their_starts({"arms": arms}, ["a:start_from=c"]) == {"a", "b", "c"}
    assert with_their_starts({"arms": arms, "rewind": {"start_from": "d"}}, ["c"]) == {"c", "d"}
