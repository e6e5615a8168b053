"""A table goes through the search `table` to a calibrated model."""

import json

import dp_accounting
import numpy as np
import pandas as pd
import pytest
from entangle.configs import table
from scipy import special
from sklearn.metrics import log_loss

import entangle
from entangle.study.run import checked_plan

pytestmark = pytest.mark.slow


def patients(people, seed=0):
    """Two visits each, of which about one in eight ends in an admission."""
    rng = np.random.RandomState(seed)
    frame = pd.DataFrame(rng.normal(size=(2 * people, 4)).round(2), columns=list("abcd"))
    risk = special.expit(1.2 * frame.a - 2.4)
    frame["ward"] = rng.choice(["east", "west", "north"], len(frame))
    frame["admitted"] = np.where(rng.rand(len(frame)) < risk, "yes", "no")
    frame["patient"] = [f"p{seed}x{row // 2}" for row in range(len(frame))]
    return frame, risk


@pytest.fixture
def search(tmp_path):
    patients(1500)[0].to_csv(tmp_path / "visits.csv", index=False)
    config = table.get_config()
    config.data.update(source=str(tmp_path / "visits.csv"), label="admitted", group="patient")
    config.audit.update(models=4, attacks=("loss", "lira"), resamples=100)
    return config


def test_the_choice_and_the_private_models_ship_calibrated(search, command, tmp_path):
    search.arms = {
        "linear": entangle.arm("linear"),
        "deep": entangle.arm("boosting", max_depth=5, min_leaf=2, rounds=60),
        "noisy_trees": entangle.arm("private_boosting"),
        "dpsgd": entangle.arm(**search.arms.private_linear.to_dict() | {"epsilon": 8.0}),
    }
    results = entangle.run_study(search, workdir=tmp_path / "run")
    assert (results["frontier"]["most_useful"], results["chosen"]) == ("linear", "linear")
    assert (results["utility"], results["second_utility"]) == ("unseen_auroc", "unseen_log_loss")
    own = results["arms"]["linear"]
    widths = (own[key]["high"] - own[key]["low"] for key in ("unseen_auroc", "test_auroc"))
    assert np.divide(*widths) < 0.6  # Six times the records make it 0.4 times as wide.
    summary = " ".join((tmp_path / "run/summary.html").read_text().split())
    assert "ranks records by their chance" in summary
    assert "Do the probabilities mean" in (tmp_path / "run/report.html").read_text()

    new, risk = patients(4000, seed=1)
    is_admitted = new.admitted == "yes"
    for name, allowed in {"linear": 1.01, "deep": 1.08, "noisy_trees": 1.06, "dpsgd": 1.04}.items():
        held_out = f"--held_out={0.2 if name == 'deep' else 0}"
        output = f"--output={tmp_path / name}"
        assert command("ship", tmp_path / "run", f"--arm={name}", output, held_out)[0] == 0
        chances = entangle.load(tmp_path / name).predict_proba(new)[:, 1]
        assert log_loss(is_admitted, chances) < allowed * log_loss(is_admitted, risk), name
        assert chances.mean() == pytest.approx(risk.mean(), abs=0.02), name
    assert "attack AUC in the worst group" in (tmp_path / "deep/README.txt").read_text()

    # Its rounds, its calibration and its preprocessing are three Gaussian mechanisms.
    privacy = json.loads((tmp_path / "noisy_trees/ship.json").read_text())["privacy"]
    noises = [privacy["noise"] / privacy["steps"] ** 0.5]
    noises += [privacy["calibration_noise"], privacy["preprocessing_noise"]]
    exact = dp_accounting.get_epsilon_gaussian(sum(np.power(noises, -2.0)) ** -0.5, 0.75e-5)
    assert (exact <= privacy["epsilon"] <= 8, privacy["unit"]) == (True, "person")
    assert "calibration_noise" in json.loads((tmp_path / "dpsgd/ship.json").read_text())["privacy"]


def test_where_nothing_meets_both_sides_the_nearest_on_each_is_named(search, command, tmp_path):
    search.frontier.max_auc = 50.0
    search.arms = {
        "linear": entangle.arm("linear"),
        "blind": entangle.arm("calibrated", defense="none", widths=(), epochs=0),
    }
    results = entangle.run_study(search, workdir=tmp_path / "run")
    blind = results["frontier"]["candidates"]["blind"]
    assert (results["chosen"], blind["cost"]["low"] > 0.03, "leak" in blind) == (None, True, True)
    summary = " ".join((tmp_path / "run/summary.html").read_text().split())
    assert "The least leaky method within the limit on cost is “linear”" in summary
    assert "is “blind”, with an attacker" in summary


@pytest.mark.parametrize(
    ("arm", "message"),
    [
        (entangle.arm("calibrated", defense="crossfit"), "cannot be followed by a calibration"),
        (entangle.arm("boosting", max_depth=30), "from 1 to 8"),
        (entangle.arm("linear", epochs=3), "do not use it"),
        (entangle.arm("private_boosting", delta=0.1), "would allow publishing"),
    ],
)
def test_a_mistake_in_an_arm_is_refused_before_anything_trains(search, arm, message):
    search.arms = {"linear": entangle.arm("linear"), "mine": arm}
    with pytest.raises(entangle.UsageError, match=message):
        checked_plan(search)
