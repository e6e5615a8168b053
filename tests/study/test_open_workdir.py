import json
import shutil
import tarfile

import jax
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import entangle
from entangle.models.classifiers import MLP
from entangle.store import workdir
from entangle.study.run import checked_plan
from entangle.study.run import run as run_plan

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_report", "no_shadows")]


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def unpack(root, name, folder):
    with tarfile.open(root / "tests/samples" / name) as archive:
        archive.extractall(folder, filter="data")


def test_rows_weights_and_signals_belong_together(config, table, tmp_path):
    config.data.standardize, config.audit.canaries = False, 4
    entangle.run_study(config, workdir=tmp_path / "run")
    stored = entangle.open_workdir(str(tmp_path / "run"))
    cells = np.array([line.split(",") for line in table.read_text().splitlines()])[stored.rows - 1]
    assert cells[:, -1].tolist() == stored.labels.tolist()

    logits = MLP(3, widths=(32,)).apply(stored.weights("cwrf", 1), cells[:, :-1].astype("f"))
    expected = entangle.attacks.signal(logits, ["abc".index(name) for name in stored.labels])
    agrees = np.isclose(stored.signals("cwrf")[1], expected, atol=1e-3)
    assert agrees.tolist() == (~stored.is_canary).tolist()

    mask, scores = flat(stored.masks("cwrf", 1)), flat(stored.scores("cwrf", 1))
    assert scores[mask].min() >= scores[~mask].max()
    unmoved = flat(stored.weights("cwrf", 1)) == flat(stored.initial_weights("cwrf", 1))
    assert unmoved.tolist() == mask.tolist()
    assert stored.masks("cwrf")["Dense_0"]["kernel"].shape == (4, 12, 32)
    assert (stored.shadows(3).tolist(), stored.population("cwrf").shape) == ([0, 1], (4, 24))

    for call, message in [
        (lambda: stored.signals("cwfr"), "Did you mean 'cwrf'"),
        (lambda: stored.masks("undefended"), "resets no weights. These do: cwrf"),
        (lambda: stored.weights("cwrf", 4), "Choose 0 to 3"),
    ]:
        with pytest.raises(entangle.UsageError, match=message):
            call()
    (block,) = (tmp_path / "run" / stored.results["arms"]["cwrf"]["signals"]).glob("models-*")
    (block / "arrays.npz").write_bytes(b"")
    with pytest.raises(entangle.UsageError, match="Run the study again"):
        entangle.open_workdir(tmp_path / "run").signals("cwrf")
    assert block.exists()


@pytest.mark.parametrize(
    ("archive", "name"),
    [
        ("format-1.tar.xz", "run"),  # A search.
        ("format-1-studies.tar.xz", "claims"),
        ("format-1-studies.tar.xz", "language"),
    ],
)
def test_a_released_workdir_gives_back_its_own_figures(root, tmp_path, monkeypatch, archive, name):
    unpack(root, archive, tmp_path)
    monkeypatch.chdir(tmp_path)
    stored, study = entangle.open_workdir(name), checked_plan(workdir.read(tmp_path / name).config)
    assert stored.rows.tolist() == study.task.dataset.rows[study.splits.pool].tolist()
    for arm, found in stored.results["arms"].items():
        members, signals = (
            t[:, ~stored.is_canary] for t in (stored.membership, stored.signals(arm))
        )
        expected = found["records"]["loss"]["auc"]["value"]
        assert roc_auc_score(members.ravel(), signals.ravel()) == pytest.approx(expected, abs=1e-6)


def test_texts_from_several_files_keep_their_ids(config, tmp_path):
    (tmp_path / "texts").mkdir()
    for name in ("=b", "a", "c"):
        (tmp_path / "texts" / name).write_text("\n%\n".join(f"{name}{n}" for n in range(20)))
    config.data.source, config.data.label, config.data.separator = str(tmp_path / "texts"), "", "%"
    config.model.widths, config.model.width, config.model.depth = None, 8, 1
    config.data.length, config.train.epochs = 4, 0
    config.arms = {"undefended": entangle.arm("base")}
    study = checked_plan(config)
    run_plan(study, tmp_path / "run")
    stored, pool = entangle.open_workdir(tmp_path / "run"), study.splits.pool
    assert stored.ids.tolist() == study.task.dataset.ids[pool].tolist()
    assert stored.labels.tolist() == study.task.captions(pool).tolist()


def test_other_folders_are_refused_with_the_reason(root, reference_outputs, tmp_path):
    with pytest.raises(entangle.UsageError, match="holds no finished study"):
        entangle.open_workdir(tmp_path / "absent")
    entangle.audit_outputs(reference_outputs, attacks=["loss"], workdir=tmp_path / "audit")
    with pytest.raises(entangle.UsageError, match="audit of arrays, and no study"):
        entangle.open_workdir(tmp_path / "audit")
    newer = shutil.copytree(tmp_path / "audit", tmp_path / "newer")
    (newer / "results.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(entangle.UsageError, match="newer Entangle"):
        entangle.open_workdir(newer)
