"""Erasure: nothing of the erased is left in a new model, and with a purge, in the workdir."""

import json
import shutil
import tarfile

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import entangle
from entangle import files
from entangle.data import arrays
from entangle.store import erasures

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_report")]
#: These people alone have the ward "secret", and much higher values of x.
FIRST = [f"P{number:03}" for number in range(10)]


def config_for(source):
    config = entangle.default_config()
    config.data.update(source=str(source), label="kind", group="person")
    config.audit.update(models=4, resamples=100, attacks=("loss", "lira"), sensitive=("sex",))
    config.arms = {"linear": entangle.arm("linear", strength=(1.0, 2.0))}
    return config


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    home = tmp_path_factory.mktemp("erasure")
    rng = np.random.RandomState(0)
    person = np.arange(400) // 2
    frame = pd.DataFrame({"person": [f"P{number:03}" for number in person]})
    frame["x"] = (rng.randn(400) + 3 * (person < 10)).round(3)
    frame["ward"] = np.where(person < 10, "secret", rng.choice(["east", "west"], 400))
    frame["sex"] = np.where(person % 2, "F", "M")
    frame["kind"] = np.where(frame.x + rng.randn(400) > 0, "a", "b")
    frame.to_csv(home / "visits.csv", index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        entangle.run_study(config_for("visits.csv"), workdir="run")
        entangle.ship("run", "old", arm="linear:strength=2.0", held_out=0.4)
    return home


@pytest.fixture
def home(original, tmp_path, monkeypatch):
    """A copy of the study, with a cache of its own to purge."""
    shutil.copytree(original, tmp_path, dirs_exist_ok=True)
    provenance = tmp_path / "run/config.json"
    provenance.write_text(provenance.read_text().replace(str(original), str(tmp_path)))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ENTANGLE_CACHE", str(tmp_path / "cache"))
    (tmp_path / "ids.txt").write_bytes("\r\n".join(["\ufeffperson", *FIRST, ""]).encode())
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in files.files_in(folder) if path.name != ".lock"}


def holds(folder, words):
    return {w for w in words for content in contents(folder).values() if w.encode() in content}


def stored(path):
    return json.loads(path.read_text())


def delete_rows(home, people):
    frame = pd.read_csv(home / "visits.csv")
    frame[~frame.person.isin(people)].to_csv(home / "visits.csv", index=False)


def test_the_new_model_is_that_of_a_source_which_never_had_them(home, command):
    before = contents(home / "run/store")
    status, output, _ = command("forget", "run", "--ids=ids.txt", "--output=new")
    assert (status, contents(home / "run/store")) == (0, before)
    assert "10 people with 20 rows" in output
    assert "can compare them" in output
    assert holds(home / "old", ['"secret"'])
    assert not holds(home / "new", ['"secret"', "erase", *FIRST])
    assert not holds(home / "run/erasures", FIRST)

    # The source still has their rows, and nothing brings those back.
    assert command("ship", "run", "--output=again")[0] == 0
    assert (
        stored(home / "again/ship.json")["fingerprint"]
        != stored(home / "old/ship.json")["fingerprint"]
    )
    config = config_for("visits.csv")
    config.data.drop = ("x",)
    with pytest.raises(entangle.UsageError, match="not just the records that remained"):
        entangle.run_study(config, workdir="run")

    delete_rows(home, FIRST)
    config = config_for("visits.csv")
    with pytest.raises(entangle.UsageError, match="Purge it"):
        entangle.run_study(config, workdir="run")
    config.arms.linear.strength = 2.0
    fingerprint = entangle.run_study(config, workdir="clean")["data"]["fingerprint"]
    expected = entangle.ship("clean", "expected", held_out=0.4)
    new = entangle.load("new")
    assert (
        stored(home / "new/serving.json")["inputs"]
        == stored(home / "expected/serving.json")["inputs"]
    )
    np.testing.assert_allclose(
        new.predict_proba("visits.csv"), expected.predict_proba("visits.csv"), atol=0.02
    )
    receipt = stored(home / "run/erasures/receipt-1.json")
    results = stored(home / "run/results.json")
    assert (receipt["people"], receipt["rows"], receipt["arm"]) == (10, 20, "linear:strength=2.0")
    assert receipt["fingerprint_before"] == results["data"]["fingerprint"]
    assert receipt["fingerprint_after"] == results["shipped"]["fingerprint"] == fingerprint
    assert results["shipped"]["figures"]["attributes"]["sex"]["advantage"]["high"] > 0
    assert "never saw the 10 people erased" in (home / "run/summary.html").read_text()


def test_a_purge_that_is_stopped_goes_on_and_later_erasures_add_up(home, command, monkeypatch):
    entangle.forget("run", FIRST, "new")
    (home / "run/mine.txt").write_text("My notes.")
    (home / "cache/data").mkdir()
    (home / f"cache/data/{'0' * 64}.npz").write_text(FIRST[0])
    (home / "cache/data/mine.npz").write_text("My own arrays.")
    old_stages = {path.name for path in (home / "run/store").glob("*-*")}
    assert holds(home / "run", FIRST)

    def killed(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copytree", killed)
        assert command("forget", "run", "--purge")[0] != 0
    status, output, _ = command("forget", "run", "--purge")
    assert status == 0
    for yours in ("visits.csv", "old, an earlier model", "mine.txt"):
        assert yours in output
    first = stored(home / "old/ship.json")["fingerprint"]
    assert not holds(home / "run", FIRST) | holds(home / "cache", [*FIRST, first])
    assert old_stages.isdisjoint(path.name for path in (home / "run/store").iterdir())
    assert (home / "run/mine.txt").exists()
    assert (home / "cache/data/mine.npz").exists()
    assert len(list((home / "run/shipped-figures").iterdir())) == 1
    assert command("check", "run", "--max_advantage=0.9")[0] == 0

    # The second list names one of the first again, and then the user deletes only the first.
    entangle.forget("run", ["P000", "p150"], "newer", purge=True)
    delete_rows(home, FIRST)
    entangle.ship("run", "newest", held_out=0)
    assert stored(home / "newest/ship.json")["records"]["train"] == 400 - 22
    assert [(r.people, r.purged) for r in erasures.receipts(home / "run")] == [
        (10, True),
        (1, True),
    ]
    assert not holds(home / "run", ["P150"])


@pytest.mark.parametrize(
    ("lines", "flags", "message"),
    [
        ("P001\nP999\n", ["--output=new", "--purge"], "no 'P999'"),
        ("\n", ["--output=new"], "no ids"),
        ("P001\n", ["--output=old"], "already exists"),
        (None, ["--purge"], "nothing to purge"),
    ],
)
def test_a_mistake_changes_nothing(home, command, lines, flags, message):
    if lines:
        (home / "ids.txt").write_text(lines)
    before = contents(home)
    status, _, error = command("forget", "run", *(["--ids=ids.txt"] if lines else []), *flags)
    assert (status, message in error, contents(home)) == (2, True, before)


def test_an_estimator_on_arrays_comes_back_without_a_class_that_only_they_had(tmp_path):
    rng = np.random.RandomState(0)
    labels = np.r_[["alone"] * 12, rng.choice(["b", "c"], 188)]
    data = np.c_[rng.randn(200, 2), np.arange(200) < 22], labels
    config = entangle.default_config()
    config.audit.update(models=4, resamples=100, attacks=("loss",), sensitive=(2,))
    config.arms = {"mine": entangle.arm(LogisticRegression())}
    entangle.run_study(config, data=data, workdir=tmp_path / "run")
    model = entangle.forget(tmp_path / "run", range(12), tmp_path / "new", config, data=data)
    assert model.estimator.classes_.tolist() == ["b", "c"]
    assert not holds(tmp_path / "new", ["alone"])
    # Too few of those who are left hold the sensitive value.
    assert stored(tmp_path / "new/ship.json")["config"]["audit"]["sensitive"] is None

    left = tuple(array[12:] for array in data)
    with pytest.raises(entangle.UsageError, match="rows have moved"):
        entangle.forget(tmp_path / "run", [47], tmp_path / "newer", config, data=left)


def test_leaving_records_out_equals_never_having_them():
    inputs = np.arange(12.0).reshape(6, 2)
    labels = np.array(list("abcabc"))
    is_left_out = labels == "b"
    left = arrays.from_arrays(inputs, labels).without(is_left_out)
    expected = arrays.from_arrays(inputs[~is_left_out], labels[~is_left_out])
    assert (left.classes, left.labels.tolist()) == (expected.classes, expected.labels.tolist())
    np.testing.assert_array_equal(left.inputs, expected.inputs)


def test_stored_receipts_say_which_records_to_skip(root, tmp_path):
    with tarfile.open(root / "tests/samples/erasures-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    first, second = erasures.receipts(tmp_path)
    assert (first.rows, first.purged, second.people, second.purged) == (2, True, 1, False)
    # The second's mark is among the four records that the first left.
    assert np.flatnonzero(erasures.erased_from(tmp_path, "a" * 16, 6)).tolist() == [0, 3, 4]
    assert np.flatnonzero(erasures.erased_from(tmp_path, "b" * 16, 4)).tolist() == [2]
