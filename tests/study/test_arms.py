"""An arm's own `train` and `model` fields, and its role."""

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest

import entangle
from entangle import arm
from entangle.study.run import checked_plan

pytestmark = pytest.mark.slow


def planned(config, **arms):
    config.arms = arms
    return checked_plan(config).arms


@pytest.mark.parametrize(
    ("section", "field", "value"),
    [
        ("train", "epochs", 3),
        ("train", "batch_size", 5),
        ("train", "learning_rate", 0.5),
        ("train", "momentum", 0.5),
        ("train", "weight_decay", 0.5),
        ("train", "optimizer", "adam"),
        ("train", "optimizer", optax.adam(0.1)),
        ("model", "widths", (4, 4)),
        ("model", "dtype", "bfloat16"),
        ("model", "trainable", ("Dense_1",)),
    ],
)
def test_a_field_means_in_a_base_arm_what_it_means_in_the_config(config, section, field, value):
    arms = planned(config, plain=arm("base"), own=arm("base", **{field: value}))
    config[section][field] = value
    assert arms["plain"].model.key != arms["own"].model.key
    assert arms["own"].model.key == planned(config, plain=arm("base"))["plain"].model.key


def test_a_train_field_is_for_the_arms_own_training_and_a_model_field_for_its_base_too(config):
    arms = planned(
        config,
        plain=arm("rewind"),
        decayed=arm("rewind", weight_decay=0.5),
        narrow=arm("rewind", widths=(4,)),
        narrow_too=arm("prune", widths=[4]),
    )
    bases = [found.model.needs["base"] for found in arms.values()]
    assert [base.key for base in bases].count(arms["plain"].base_model.trained.key) == 2
    assert arms["decayed"].recipe.weight_decay == 0.5
    assert arms["narrow"].base_model is arms["narrow_too"].base_model
    assert arms["narrow"].model.procedure.count == round(0.05 * (13 * 4 + 5 * 3))


@pytest.mark.usefixtures("no_report")
def test_models_and_train_fields_are_swept_in_one_study(config, tmp_path):
    config.arms = {
        "size": arm("base", widths=((4,), (8,))),
        "linear": arm("rewind", module=nn.Dense(3), role="candidate"),
        "decay": arm("scratch", defense="none", weight_decay=(0.0, 0.5)),
    }
    results = entangle.run_study(config, workdir=tmp_path)
    stored = entangle.open_workdir(tmp_path)
    weights = {
        name: np.concatenate([*map(np.ravel, jax.tree.leaves(stored.weights(name, 0)))])
        for name in stored.arms
    }
    sizes = [len(weights[name]) for name in ("size:widths=(4,)", "size:widths=(8,)", "linear")]
    assert sizes == [13 * 4 + 5 * 3, 13 * 8 + 9 * 3, 13 * 3]
    free, held = (np.linalg.norm(weights[f"decay:weight_decay={d}"]) for d in (0.0, 0.5))
    assert held < free / 2
    assert results["entanglement"]["layers"].keys() == {"kernel", "bias"}


def test_a_stated_role_is_taken_from_the_arm_that_has_it_by_name(config):
    arms = planned(
        config,
        undefended=arm("base"),
        cwrf=arm("rewind"),
        critical_tuned=arm("rewind", rate=(0.1,)),
        mine=arm("scratch", role="baseline"),
    )
    assert {name: found.settings.role for name, found in arms.items()} == {
        "undefended": "control",
        "cwrf": "candidate",
        "critical_tuned:rate=0.1": "candidate",
        "mine": "baseline",
    }
    with pytest.raises(entangle.UsageError, match="Both a and b have role='candidate'"):
        planned(config, a=arm("base", role="candidate"), b=arm("base", role="candidate"))


@pytest.mark.usefixtures("no_report")
def test_roles_and_not_names_decide_the_comparisons(config, tmp_path):
    config.arms.scratch = arm("scratch")
    named = entangle.run_study(config, workdir=tmp_path)["comparisons"]
    config.arms = {
        "x": arm("base", role="baseline"),
        "y": arm("rewind", role="candidate"),
        "cwrf": arm("scratch"),
    }
    assert entangle.run_study(config, workdir=tmp_path)["comparisons"] == {
        "y": {"x": named["cwrf"]["undefended"], "cwrf": named["cwrf"]["scratch"]},
        "cwrf": {"x": named["scratch"]["undefended"]},
    }
