"""What each release stored must open whole in every later one. Never regenerate a sample."""

import json
import shutil
import tarfile

import numpy as np
import orbax.checkpoint as ocp
import pytest

import entangle
from entangle.engine.stages import Procedure, Stage
from entangle.report import terminal
from entangle.results import Results
from entangle.store import workdir
from entangle.store.blocks import Store
from entangle.study.run import checked_plan

pytestmark = pytest.mark.slow


@pytest.fixture(params=["format-1"])
def sample(request, root, tmp_path, monkeypatch):
    """A tiny search with every defense, its data, and the model that it chose."""
    with tarfile.open(root / f"tests/samples/{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.usefixtures("no_report")
def test_a_stored_search_trains_nothing_and_gives_its_figures(sample, computed, monkeypatch):
    stored = json.loads((sample / "run/results.json").read_text())
    config, chosen = workdir.read(sample / "run").config, stored["chosen"]
    results = entangle.run_study(config, workdir="run")
    assert {"swapped", "blended", "surrogate"} < results["arms"]["undefended"]["records"].keys()
    # The sample's models are too poor to be chosen now. Its choice stands but for that rule.
    assert (results["arms"]["undefended"]["learned"], results["chosen"]) == (False, None)
    monkeypatch.setattr("entangle.audit.learning.classifier_learned", lambda *_: True)
    results = entangle.run_study(config, workdir="run")
    assert (set(dict(computed)), results["chosen"]) == ({"signals"}, chosen)
    for name, arm in stored["arms"].items():
        assert results["arms"][name]["test_accuracy"] == arm["test_accuracy"]
        found = results["arms"][name]["records"]["lira"]["auc"]
        assert found == pytest.approx(arm["records"]["lira"]["auc"])


def test_stored_results_still_give_their_verdict_and_their_choice(sample):
    stored = json.loads((sample / "run/results.json").read_text())
    assert f"ship {stored['chosen']}" in terminal.closing_text(Results.from_json(stored))


def test_stored_checkpoints_hold_the_rewound_weights(sample):
    study, store = checked_plan(workdir.read(sample / "run").config), Store(sample / "run/store")
    stages = study.base_model.initial, study.arms["cwrf"].model
    initial, defended = (store.load(stage, [0, 3]) for stage in stages)
    then, now = (model["variables"]["params"]["Dense_1"]["kernel"] for model in (initial, defended))
    assert (now == then).any()
    np.testing.assert_array_equal(now == then, defended["mask"]["Dense_1"]["kernel"])


def test_a_protected_model_loads_and_has_its_accuracy(sample):
    weights = ocp.StandardCheckpointer().restore(sample / "defended/model")["params"]
    data, (first, second) = np.load("data.npz"), weights.values()
    hidden = np.maximum(data["inputs"] @ first["kernel"] + first["bias"], 0)
    right = (hidden @ second["kernel"] + second["bias"]).argmax(1) == data["labels"]
    summary = json.loads((sample / "defended/protect.json").read_text())
    assert right.mean() == pytest.approx(summary["after"]["train_accuracy"]["value"])


def test_stored_digests_and_gradients_keep_their_meaning(root, tmp_path):
    """The sample has two stages of two models, and one module's gradient."""
    with tarfile.open(root / "tests/samples/format-1-lineage.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    first = Stage("teacher", Procedure())
    second, store = Stage("signals", Procedure(), {"teacher": first}), Store(tmp_path / "store")
    assert [store.adopt(first, "forward", offer) for offer in ("other", "backward")] == [
        False,
        True,
    ]
    assert store.missing(second, [0, 1]) == []
    logits = store.load(first, [0, 1])["logits"]
    for change, outdated in ((0, []), (1, [0, 1])):
        shutil.rmtree(tmp_path / "store" / first.key)
        store = Store(tmp_path / "store")
        store.save(first, [0, 1], {"logits": logits + change})
        assert store.missing(second, [0, 1]) == outdated


def test_stored_frozen_weights_and_snapshots_open(root, tmp_path):
    """Two models share their frozen weights. Their training stopped after 3 of its 8 steps."""
    with tarfile.open(root / "tests/samples/frozen-and-unfinished.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    first, store = Stage("initial", Procedure()), Store(tmp_path / "store")
    variables = store.load(first, [0, 1])["variables"]
    assert variables["fixed"]["body"]["kernel"].tolist() == [[1, 2, 3], [1, 2, 3]]
    assert variables["params"]["head"].tolist() == [4, 5]
    snapshot = store.snapshot(Stage("base", Procedure(), {"initial": first}), [1])
    assert (snapshot["step"], snapshot["steps"], snapshot["arrays"][0].tolist()) == (3, 8, [7])
