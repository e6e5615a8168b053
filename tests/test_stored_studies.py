"""Pins the store's keys and `results.json`, by resuming studies that earlier code finished.

To stay small, the sample keeps every stage's manifest and signals, and no weights.
"""

import json
import tarfile

import pytest
from flax.traverse_util import flatten_dict

import entangle
from entangle.results import Results
from entangle.store import workdir

pytestmark = pytest.mark.slow

#: Each study's archive.
STUDIES = dict.fromkeys(["claims", "language", "images"], "studies") | {"scenarios": "scenarios"}


@pytest.fixture(params=list(STUDIES))
def study(request, root, tmp_path, monkeypatch):
    with tarfile.open(root / f"tests/samples/format-1-{STUDIES[request.param]}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    for path in tmp_path.rglob("manifest.json"):  # A block without any weights counts as damaged.
        manifest = json.loads(path.read_text())
        if not manifest["sizes"]:
            (path.parent / "arrays.npz").touch()
            path.write_text(json.dumps(manifest | {"sizes": {"arrays.npz": 0}}))
    monkeypatch.chdir(tmp_path)
    return tmp_path / request.param


def leaves(results):
    """Every value by its path. Roles are newer than the samples."""
    results = json.loads(json.dumps(results))
    for claim in results.get("claims", {}).values():
        claim["criteria"] = dict(enumerate(claim["criteria"]))
    flat = flatten_dict(results, keep_empty_nodes=True)
    return {path: value for path, value in flat.items() if path[-1] != "role"}


def test_a_finished_study_computes_nothing_and_gives_the_same_results(study, computed, monkeypatch):
    # AUROC beyond two classes is newer than the samples, and would query the weights they lack.
    monkeypatch.setattr("entangle.tasks.classification.MOST_SCORES", 0)
    stored = leaves(json.loads((study / "results.json").read_text()))
    monkeypatch.setattr("entangle.tasks.readings.dense_layers", lambda _: [])  # So are these.
    monkeypatch.setattr(
        "entangle.tasks.language.QueryText.replace", lambda own, **_: own
    )  # And extraction.
    found = leaves(entangle.run_study(workdir.read(study).config, workdir=study))
    assert computed == []
    assert found.keys() >= stored.keys()
    # The warning about learning now tells "not shown" from "shown not to". The others stay.
    for results in (stored, found):
        warnings = results["data", "warnings"]
        results["data", "warnings"] = [w for w in warnings if "a constant prediction" not in w]
    # The fitted attacks work in float32, so another CPU can swap two near ties among few records.
    for path, value in stored.items():
        if path[-2:] == ("privacy", "epsilon") and value:  # It came from a looser accountant.
            assert 0.75 * value < found[path] < value
            continue
        is_small = "by_class" in path or ("worst" in path and path[-3] in ("canaries", "server"))
        if is_small and path[-1] in ("low", "high"):
            # These groups are small, and their intervals now allow for that.
            assert found[path] <= value + 0.02 if path[-1] == "low" else found[path] >= value - 0.02
            continue
        exact = "lira" in path or not isinstance(value, float)
        assert found[path] == (value if exact else pytest.approx(value, abs=0.02)), path


def test_stored_results_survive_being_read_and_written(study):
    stored = json.loads((study / "results.json").read_text())
    assert leaves(Results.from_json(stored).to_json()) == leaves(stored)
