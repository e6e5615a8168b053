"""Shadows that are trained for a model that already exists."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import entangle
from entangle import attacks
from entangle.measure.assessment import Outcome, assess
from entangle.results import Results
from entangle.study.shadows import Subsets

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_report")]
RNG = np.random.RandomState(0)
Y = np.arange(400) % 3
X = (RNG.normal(size=(400, 12)) + 0.8 * np.eye(12)[Y]).astype("f")


def auc(results, attack):
    return results["arms"]["model"]["records"][attack]["auc"]["value"]


def codes(results):
    return [notice["code"] for notice in results["data"].get("notices", ())]


@given(st.integers(0, 99), st.lists(st.integers(1, 4), min_size=8, max_size=30))
def test_each_shadow_has_the_same_size_and_cuts_at_most_one_person(seed, sizes):
    people = np.repeat(np.arange(len(sizes)), sizes)
    size = 3 * len(people) // 4
    subsets = Subsets(seed, len(people), 5, 1, people, None, size)
    is_member = subsets.members(np.arange(3))
    assert is_member.sum(1).tolist() == [size] * 3
    assert (is_member[2] == subsets.members(np.array([2]))[0]).all()
    for row in is_member:
        assert np.count_nonzero(np.bincount(people, row) % sizes) <= 1


def test_a_fitted_pipeline_gets_shadows_that_resume_and_is_left_as_it_was(tmp_path, computed):
    frame = pd.DataFrame(X).add_prefix("x").assign(ward=RNG.choice(["east", "west"], 400))
    labels = pd.Series(np.array(["home", "ward", "away"])[Y], name="outcome")
    columns = make_column_transformer((OneHotEncoder(), ["ward"]), remainder="passthrough")
    forest = RandomForestClassifier(20, min_samples_leaf=4, random_state=0)
    pipeline = make_pipeline(columns, forest).fit(frame[:300], labels[:300])
    before = pipeline.predict_proba(frame)
    sides = {"members": (frame[:300], labels[:300]), "non_members": (frame[300:], labels[300:])}
    results = entangle.audit_model(pipeline, **sides, workdir=tmp_path)
    assert (pipeline.predict_proba(frame) == before).all()
    own = before[np.arange(400), np.searchsorted(pipeline.classes_, labels)]
    assert auc(results, "loss") == pytest.approx(
        metrics.roc_auc_score(np.arange(400) < 300, own), abs=1e-3
    )
    accuracy = results["arms"]["model"]["test_accuracy"]["value"]
    assert accuracy == pytest.approx(pipeline.score(frame[300:], labels[300:]))
    assert auc(results, "lira") > auc(results, "loss")
    assert (results["audit"]["one_model"]["shadows"], "unlike_shadows" in codes(results)) == (
        16,
        False,
    )
    computed.clear()
    assert entangle.audit_model(pipeline, **sides, workdir=tmp_path) == results
    assert "estimator" not in dict(computed)
    declined = entangle.audit_model(pipeline, **sides, shadows=False)
    assert (declined["audit"]["one_model"]["shadows"], auc(declined, "loss")) == (
        0,
        auc(results, "loss"),
    )


def test_records_that_only_pose_as_members_cannot_clear_a_model():
    config = entangle.default_config()
    config.audit.update(models=8, attacks=("loss", "lira"))
    forest = RandomForestClassifier(20, random_state=0).fit(X[:200], Y[:200])
    sides = {"members": (X[200:300], Y[200:300]), "non_members": (X[300:], Y[300:])}
    results = entangle.audit_model(forest, config, **sides)
    assert "unlike_shadows" in codes(results)
    assert assess(Results.from_json(results)).outcome is Outcome.NOT_DETERMINED


@pytest.fixture
def recipe():
    config = entangle.default_config()
    config.model.widths = (32,)
    config.train.update(batch_size=20, epochs=40)
    config.score.steps = 3
    config.audit.update(models=8, attacks=("loss", "lira"), resamples=100)
    return config


def test_protect_and_the_audits_of_its_models_get_shadows_by_their_recipe(recipe, tmp_path, capsys):
    sides = {"members": (X[:200], Y[:200]), "non_members": (X[200:], Y[200:])}
    summary = entangle.protect(
        tmp_path / "out",
        recipe,
        data=sides["members"],
        held_out=sides["non_members"],
        keep=tmp_path / "kept",
    )
    assert summary["leakage"]["audit"]["shadows"] == 8
    assert "trains 8 shadow models, each on 187" in "".join(capsys.readouterr())  # 5/8 of 300.
    assert entangle.audit_model(tmp_path / "out", **sides)["audit"]["one_model"]["shadows"] == 8

    right = entangle.audit_model(tmp_path / "kept/base", recipe, **sides)
    assert auc(right, "lira") > auc(right, "loss")
    assert "unlike_shadows" not in codes(right)
    recipe.train.epochs = 1
    assert "unlike_shadows" in codes(entangle.audit_model(tmp_path / "kept/base", recipe, **sides))


def test_a_dry_run_says_the_cost_and_writes_nothing(command, table, tmp_path):
    flags = f"--config.data.source={table}", "--config.data.label=kind", "--held_out=0.4"
    status, said, _ = command("protect", *flags, "--dry_run", f"--output={tmp_path / 'out'}")
    assert (status, "16 shadow models, each on 72 of" in said) == (0, True)
    assert not (tmp_path / "out").exists()


def test_one_model_among_saved_outputs_has_its_own_figure(command, tmp_path):
    membership = RNG.rand(9, 300) < 0.5
    gaps = np.r_[0, 0, 3, np.ones(6)][:, None]
    margins = RNG.normal(size=300) + RNG.normal(size=(9, 300)) + gaps * membership
    logits = np.stack([np.zeros_like(margins), margins], -1)
    np.savez(
        tmp_path / "outputs.npz", logits=logits, labels=np.ones(300, int), membership=membership
    )
    arguments = "audit", tmp_path / "outputs.npz", f"--workdir={tmp_path / 'run'}"
    assert command(*arguments, "--target=2", "--attacks=loss,lira")[0] == 0
    results = json.loads((tmp_path / "run/results.json").read_text())
    scores = attacks.lira(margins[2], np.delete(margins, 2, 0), np.delete(membership, 2, 0))
    assert auc(results, "lira") == pytest.approx(metrics.roc_auc_score(membership[2], scores))
    assert results["audit"]["targets"] == 1
    status, _, errors = command(*arguments, "--target=9")
    assert (status, "from 0 to 8" in errors) == (2, True)
