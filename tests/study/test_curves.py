"""Training curves, from a study to its table, its page and TensorBoard."""

import json
import shutil
import struct

import numpy as np
import pytest
from scipy.special import log_softmax
from tensorboardX.proto.event_pb2 import Event

import entangle
from entangle.data.dataset import Dataset
from entangle.engine import curves as engine
from entangle.measure import training_curves
from entangle.models.classifiers import MLP
from entangle.study import curves
from entangle.tasks.regression import Regression

FIGURES = ["train_loss", "test_loss", "train_accuracy", "test_accuracy"]


def events_in(run):
    """Reads the records' frames: a length, its checksum, the event and its checksum."""
    (path,) = run.glob("*tfevents*")
    content = path.read_bytes()
    while content:
        (length,) = struct.unpack_from("<Q", content)
        yield Event.FromString(content[12 : 12 + length])
        content = content[16 + length :]


def forget_curves(block):
    """Leaves a block as earlier releases wrote it."""
    manifest = json.loads((block / "manifest.json").read_text())
    del manifest["sizes"]["curves.npy"], manifest["sha256"]["curves.npy"]
    (block / "manifest.json").write_text(json.dumps(manifest))
    (block / "curves.npy").unlink()


@pytest.mark.slow
def test_a_study_s_curves_are_those_of_its_models(config, table, tmp_path):
    config.data.standardize = False
    config.audit.clean_utility = False
    config.train.epochs = 5
    config.finetune.epochs = 2
    config.arms.reset = entangle.arm("rewind", epochs=0)
    folder = tmp_path / "run"
    entangle.run_study(config, workdir=folder)
    stored = entangle.open_workdir(folder)
    tuned = stored.curves("cwrf")
    assert list(tuned) == ["model", "epoch", *FIGURES, "records"]
    assert tuned[["model", "epoch"]].values.tolist() == [[m, e] for m in range(4) for e in range(3)]
    assert (len(stored.curves("undefended")), set(tuned.records)) == (4 * 6, {1})

    cells = np.array([line.split(",") for line in table.read_text().splitlines()])[stored.rows - 1]
    members = np.flatnonzero(stored.membership[3])
    row = engine.sample_rows(np.array([3]), members[None], stored.is_canary, 24)[0, 0, 0]
    logits = MLP(3, widths=(32,)).apply(stored.weights("cwrf", 3), cells[[row], :-1].astype("f"))
    loss = -log_softmax(logits[0])["abc".index(cells[row, -1])]
    assert tuned.train_loss.iloc[-1] == pytest.approx(loss, abs=1e-4)

    version, *events = events_in(next(folder.glob("curves/*-cwrf")))
    logged = {(v.tag, e.step): v.simple_value for e in events for v in e.summary.value}
    assert version.file_version == "brain.Event:2"
    assert logged["train_loss/3", 2] == pytest.approx(loss, abs=1e-4)
    assert logged["mean/test_loss", 1] == pytest.approx(tuned.test_loss[tuned.epoch == 1].mean())
    assert "How did training go?" in (folder / "report.html").read_text()
    assert not any(path.stat().st_mode & 0o077 for path in folder.glob("curves/**/*"))
    with pytest.raises(entangle.UsageError, match="trains for no epochs"):
        stored.curves("reset")
    shutil.rmtree(folder / "curves")
    with pytest.raises(entangle.UsageError, match="Run the study again"):
        stored.curves("cwrf")


@pytest.mark.slow
@pytest.mark.usefixtures("no_report")
def test_models_without_curves_are_kept_and_later_ones_get_theirs(config, tmp_path, computed):
    config.audit.clean_utility = False
    config.arms = {"undefended": entangle.arm("base")}
    folder = tmp_path / "run"
    entangle.run_study(config, workdir=folder)
    for block in folder.glob("store/base-*/models-*"):
        forget_curves(block)
    computed.clear()
    entangle.run_study(config, workdir=folder)
    assert computed == []
    with pytest.raises(entangle.UsageError, match="a release that kept none"):
        entangle.open_workdir(folder).curves("undefended")

    config.audit.models = 6
    entangle.run_study(config, workdir=folder)
    later = entangle.open_workdir(folder).curves("undefended")
    assert set(later.model) == {4, 5}

    next(folder.glob("store/base-*/*/curves.npy")).write_bytes(b"")
    entangle.run_study(config, workdir=folder)
    assert entangle.open_workdir(folder).curves("undefended").equals(later)

    (folder / "curves/notes.txt").write_text("Mine")
    with pytest.raises(entangle.UsageError, match="not as Entangle writes it"):
        entangle.run_study(config, workdir=folder)


def test_a_regression_s_error_is_in_its_own_units():
    task = Regression(Dataset(np.zeros((2, 1), "f"), np.float32([10, 30]), [], np.arange(2)))
    reading = [[4.0, 9.0], [0, 0], [2, 2], [2, 2]]  # Half the squares of errors of 2 and of 3.
    table = training_curves.tabulated([None, np.array([np.zeros((4, 2)), reading])], task)
    assert {name: column.item() for name, column in table.items()} == pytest.approx(
        {"model": 1, "epoch": 1, "train_loss": 2, "test_loss": 4.5}
        | {"train_rmse": 20, "test_rmse": 30, "records": 2}
    )


@pytest.mark.slow
def test_any_arm_s_name_stays_text_and_stays_in_the_folder(tmp_path):
    names = ["../up", "..", "=1+1", "NA", "a/b", "a:b", "é" * 300]
    table = dict.fromkeys(("model", "epoch", "records"), np.array([0]))
    table["train_loss"] = np.array([np.nan])
    curves.write(tmp_path / "run", dict.fromkeys(names, table))
    assert len(list(tmp_path.glob("run/curves/*/*tfevents*"))) == len(names)
    assert "\n'=1+1," in (tmp_path / "run/curves/curves.csv").read_text(encoding="utf-8")
    for name in names:
        assert curves.read(tmp_path / "run", name, tmp_path).train_loss.isna().tolist() == [True]


def test_an_outside_estimator_has_none(tmp_path):
    with pytest.raises(entangle.UsageError, match="forest is an outside estimator"):
        curves.read(tmp_path, "forest", None)


def test_pooled_seeds_keep_their_rows_and_share_a_mean(tmp_path):
    def of(loss):
        return {"model": np.array([0]), "epoch": np.array([2]), "test_loss": np.array([loss])}

    curves.write(tmp_path, training_curves.pooled({4: {"a": of(1.0)}, 5: {}, 7: {"a": of(2.0)}}))
    table = curves.read(tmp_path, "a", tmp_path).to_dict("list")
    assert table == {"seed": [4, 7], "model": [0, 0], "epoch": [2, 2], "test_loss": [1, 2]}
    _, event = events_in(tmp_path / "curves/00-a")
    logged = {value.tag: value.simple_value for value in event.summary.value}
    assert logged == {"mean/test_loss": 1.5, "test_loss/4/0": 1, "test_loss/7/0": 2}
