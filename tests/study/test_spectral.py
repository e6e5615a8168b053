"""The spectral rewind in a study, and as the default of `protect`."""

import json

import flax.linen as nn
import jax
import numpy as np
import pytest

import entangle
from entangle import arm
from entangle.release.protect import plan_protection
from entangle.study.run import checked_plan

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_report")]

rng = np.random.RandomState(0)
LABELS = np.arange(240) % 2
#: Two classes along one feature, and 99 features of noise by which a model can know each record.
RECORDS = (rng.randn(240, 100) + 4 * np.eye(100)[0] * (2 * LABELS[:, None] - 1)).astype("f"), LABELS
IMAGES = rng.randint(0, 256, (120, 4, 4, 3)).astype(np.uint8), LABELS[:120]


def test_it_keeps_so_many_directions_of_the_change_and_faces_its_own_attack(config, tmp_path):
    config.score.steps = entangle.default_config().score.steps
    config.audit.models = 6
    config.audit.attacks = ("default",)
    config.arms = {
        "undefended": arm("base"),
        "frozen": arm("spectral", directions=5),
        "free": arm("spectral", directions=5, train="all"),
    }
    plan = checked_plan(config)
    assert plan.arms["frozen"].model.procedure.count == 12 + 32 - 5
    read = [plan.readings.extras(each.model) for each in plan.arms.values()]
    assert ["subspace" in signals for signals in read] == [False, True, True]
    config.audit.attacks = ("loss", "white_subspace")
    results = entangle.run_study(config, workdir=tmp_path)
    assert "white_subspace" in results["arms"]["frozen"]["records"]
    stored = entangle.open_workdir(tmp_path)

    def rank(name):
        now = jax.tree.leaves(stored.weights(name, 0))
        then = jax.tree.leaves(stored.initial_weights(name, 0))
        changes = [a - b for a, b in zip(now, then, strict=True) if a.ndim == 2]
        return sum(np.linalg.matrix_rank(change, tol=1e-4) for change in changes)

    assert 2 <= rank("frozen") <= 5 < rank("free")
    with pytest.raises(entangle.UsageError, match="frozen"):
        stored.masks("frozen")


@pytest.mark.parametrize("cause", ["makes no sense for texts", "Flax's layout"])
def test_the_demos_arm_is_passed_over_where_it_does_not_apply_and_others_are_refused(hub, cause):
    config = entangle.default_config()
    config.arms = {"undefended": arm("base"), "spectral": arm("spectral")}
    data = ["".join(letters) for letters in rng.choice(list("abc "), (120, 9))]
    if cause == "Flax's layout":
        config.model.pretrained = str(hub / "resnet/base")
        data = IMAGES
    plan = checked_plan(config, data)
    assert list(plan.arms) == ["undefended"]
    assert [notice.code for notice in plan.left_out] == ["inapplicable_arms"]
    config.arms.spectral.role = "candidate"
    with pytest.raises(entangle.UsageError, match=cause):
        checked_plan(config, data)


@pytest.mark.parametrize("setting", [{"rate": 0.1}, {"score": "gap"}, {"train": "critical"}])
def test_it_refuses_the_settings_of_a_scored_rewind(config, setting):
    config.arms.cwrf = arm("spectral", **setting)
    with pytest.raises(entangle.UsageError, match=next(iter(setting))):
        checked_plan(config)


@pytest.mark.parametrize(
    ("fields", "given", "expected"),
    [
        ({}, {}, "spectral"),
        ({"finetune.epochs": 2, "rewind.directions": 9}, {}, "spectral"),
        ({}, {"arm": "cwrf"}, "cwrf"),
        ({}, {"initial": "fresh"}, "spectral"),
        ({}, {"initial": "seed:0"}, "cwrf"),
        ({"rewind.rate": 0.1}, {}, "cwrf"),
        ({"score.name": "movement"}, {}, "cwrf"),
        ({"arms.cwrf": arm("rewind", rate=0.1)}, {}, "cwrf"),
        (
            {"model.module": nn.Sequential([nn.Dense(2)])},
            {"data": (RECORDS[0][:, :9], LABELS)},
            "cwrf",
        ),
        ({}, {"data": IMAGES}, "cwrf"),
        ({}, {"data": IMAGES, "arm": "spectral"}, "spectral"),
    ],
)
def test_protect_takes_it_for_a_wide_mlp_unless_told_how_to_rewind(fields, given, expected):
    config = entangle.default_config()
    config.update_from_flattened_dict(fields)
    protection = plan_protection(config, shadows=False, **{"data": RECORDS} | given)
    assert protection.arm.settings.name == expected


def test_protect_keeps_more_directions_for_more_records():
    many = np.tile(RECORDS[0], (10, 1)) + rng.randn(2400, 1).astype("f"), np.tile(LABELS, 10)
    for data, expected in (RECORDS, 3 * 24), (many, 3 * (2400 // 64)):
        protection = plan_protection(entangle.default_config(), data=data, shadows=False)
        assert protection.arm.settings.used["directions"] == expected


def test_protect_keeps_the_direction_of_the_classes_and_attacks_as_it_does_the_shadows(tmp_path):
    config = entangle.default_config()
    config.model.widths = (32,)
    config.train.epochs = 10
    config.rewind.directions = 4
    config.audit.update(models=6, resamples=100)
    summary = entangle.protect(tmp_path / "out", config, data=RECORDS, held_out=0.5)
    assert summary["arm"] == "spectral"
    assert summary["after"]["test_accuracy"]["value"] > 0.95
    assert summary["leakage"]["audit"]["shadows"] == 6
    assert "spectral" in json.loads((tmp_path / "out/protect.json").read_text())["config"]["arms"]
