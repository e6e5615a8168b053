"""Whole studies of a table with people, a rare label and a quantity."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import entangle
from entangle import arm
from entangle.messages import warnings_among
from entangle.models.classifiers import MLP
from entangle.store import checkpoints
from entangle.study.run import checked_plan

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_shadows")]


@pytest.fixture
def frame():
    rng = np.random.RandomState(0)
    people = np.repeat(np.arange(200), rng.randint(1, 4, 200))
    features = rng.randn(200, 8)[people] + 0.3 * rng.randn(len(people), 8)
    frame = pd.DataFrame(features.round(3)).add_prefix("x")
    frame["patient_id"] = people + 1000
    frame["sex"] = np.array(["F", "M"])[people % 2]
    frame["cost"] = (100 + 20 * features[:, 0] + 10 * rng.randn(len(people))).round(2)
    frame["ill"] = np.where(features[:, 1] + rng.randn(len(people)) > 1.5, "yes", "no")
    return frame


@pytest.fixture
def config(config, frame, tmp_path):
    frame.to_csv(tmp_path / "people.csv", index=False)
    config.data.source = str(tmp_path / "people.csv")
    config.data.label = "ill"
    config.data.group = "patient_id"
    config.data.stratify = True
    return config


def test_people_and_subgroups_reach_the_results_the_report_and_the_notebook(
    config, frame, tmp_path
):
    config.audit.by = ("sex",)
    config.train.epochs = 100
    config.arms.private = arm(
        "scratch", defense="dpsgd", noise=1.0, epochs=1, unit=("row", "person")
    )
    del config.arms.cwrf
    results = entangle.run_study(config, workdir=tmp_path / "run")
    stored = entangle.open_workdir(tmp_path / "run")
    ours = results["arms"]["undefended"]
    rows = frame.iloc[stored.rows - 2]
    signals = stored.signals("undefended")
    assert rows.patient_id.astype(str).tolist() == stored.people.tolist()
    by_person = [
        pd.DataFrame(t.T).groupby(stored.people).mean().to_numpy()
        for t in (stored.membership, signals)
    ]
    assert set(by_person[0].ravel()) == {0, 1}
    assert ours["people"]["loss"]["auc"]["value"] == pytest.approx(
        metrics.roc_auc_score(*map(np.ravel, by_person))
    )
    for figures, chosen in (
        (ours["by_class"]["yes"], rows.ill == "yes"),
        (ours["by_column"]["sex"]["F"], rows.sex == "F"),
    ):
        by_loss = metrics.roc_auc_score(
            stored.membership[:, chosen].ravel(), signals[:, chosen].ravel()
        )
        assert figures["auc"]["value"] >= by_loss - 1e-6
    assert results["arms"]["private:unit=person"]["privacy"]["unit"] == "person"
    page = (tmp_path / "run/report.html").read_text()
    for words in ("for one person", "for one row", "a constant prediction", "Who is exposed"):
        assert words in page
    assert "The class &#39;yes&#39;" in page


def test_without_a_group_the_repeated_id_is_named_and_an_epsilon_by_person_is_refused(config):
    config.data.group = ""
    assert "Set data.group to 'patient_id'" in warnings_among(checked_plan(config).notices)[0]
    config.arms.private = arm("scratch", defense="dpsgd", unit="person")
    with pytest.raises(entangle.UsageError, match=r"Set data\.group"):
        checked_plan(config)


def test_a_regression_faces_the_attacks_with_canaries_and_refuses_other_defenses(config, tmp_path):
    config.data.label = "cost"
    config.data.task = "regression"
    config.train.learning_rate = 0.01
    config.audit.attacks = None
    config.audit.models = 6
    config.audit.canaries = 20
    config.audit.white_box = True
    config.train.epochs = 100
    config.arms.student = arm("scratch", defense="crossfit", folds=2)
    results = entangle.run_study(config, workdir=tmp_path / "run")
    plain = results["arms"]["undefended"]
    assert {"lira_residual", "rmia", "swapped", "joint", "white_gradient"} < plain["records"].keys()
    assert (
        plain["worst"]["canaries"]["auc"]["value"]
        > plain["worst"]["records"]["auc"]["value"]
        > 0.55
    )
    assert plain["train_rmse"]["value"] < plain["test_rmse"]["value"]
    assert results["arms"]["cwrf"]["settings"]["defense"] == "none"
    assert "test RMSE" in (tmp_path / "run/report.html").read_text()
    for defense in ("ccl", "relaxloss", "hamp"):
        config.arms.student = arm("scratch", defense=defense)
        with pytest.raises(
            entangle.UsageError, match=f"{defense} needs .* no sense for regression"
        ):
            checked_plan(config)


def test_a_protected_regression_predicts_in_the_targets_units(config, frame, tmp_path):
    config.data.source = "digits"
    config.data.label = ""
    config.data.group = ""
    config.data.task = "regression"
    config.train.learning_rate = 0.01
    config.audit.resamples = 500
    inputs = frame.iloc[:, :8].to_numpy("f")
    targets = frame.cost.to_numpy()
    entangle.protect(
        tmp_path / "out",
        config,
        data=(inputs[:300], targets[:300]),
        held_out=(inputs[300:], targets[300:]),
    )
    summary = json.loads((tmp_path / "out/protect.json").read_text())
    outputs = MLP(1, widths=(32,)).apply(checkpoints.load(tmp_path / "out/model"), inputs[:300])
    predicted = outputs[:, 0] * summary["target"]["scale"] + summary["target"]["mean"]
    expected = metrics.root_mean_squared_error(targets[:300], predicted)
    assert summary["after"]["train_rmse"]["value"] == pytest.approx(expected, rel=1e-4)
    assert summary["after"]["test_r2"]["low"] > 0


def test_the_scores_of_a_regression_follow_the_squared_error():
    # The output is 2 × 3 = 6, the target 4 and the first output 2, so the gradients are 4 and 8.
    members = (np.array([[2.0]]), np.array([4.0]))
    key = np.zeros(2, np.uint32)
    given = key, lambda w, x: x @ w, np.array([[3.0]]), np.array([[1.0]]), members, members[0]
    figures = entangle.privacy_scores(*given, steps=1, unlearning=0.25)
    assert figures[0, 0] == pytest.approx((0.75 * 4 + 0.25 * 8) * 3)


@pytest.mark.usefixtures("no_report")
def test_a_regressions_outputs_are_audited_by_person_unless_people_were_split():
    rng = np.random.RandomState(0)
    targets = 50 * rng.randn(400)
    membership = (rng.rand(8, 200) < 0.5).repeat(2, 1)
    errors = rng.randn(8, 400) * np.where(membership, 5, 20)
    given = {"predictions": targets + errors, "targets": targets, "membership": membership}
    results = entangle.audit_outputs(given | {"groups": np.arange(400) // 2}, attacks=["loss"])
    figures = results["arms"]["model"]
    expected = metrics.roc_auc_score(membership.ravel(), -abs(errors).ravel())
    assert figures["records"]["loss"]["auc"]["value"] == pytest.approx(expected, abs=0.005)
    assert figures["people"]["loss"]["auc"]["low"] > expected
    assert figures["test_rmse"]["value"] == pytest.approx(
        np.sqrt(np.mean(errors[~membership] ** 2))
    )
    results = entangle.audit_outputs(given | {"groups": np.arange(400) % 200})
    assert "only a part of a person" in results["data"]["warnings"][0]
    assert "people" not in results["arms"]["model"]
