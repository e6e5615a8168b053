"""A model's folder answers raw records in its user's terms."""

import dataclasses
import json
import runpy
import shutil
import sys
from pathlib import Path

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import special
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier

import entangle
from entangle.data import encoder
from entangle.data.encoder import Notes
from entangle.data.tables import read_table
from entangle.models import CNN, GPT2
from entangle.store import checkpoints

pytestmark = pytest.mark.slow

PIXELS = np.random.RandomState(0).randint(0, 256, (6, 4, 6, 3), np.uint8)
IMAGES = PIXELS, np.array([5, 700, 9000] * 2)


class Net(nn.Module):
    classes: int
    gain: float = 1.0

    @nn.compact
    def __call__(self, inputs):
        return self.gain * nn.Dense(self.classes)(inputs)


class Cooled(entangle.Defense):
    temperature: float = 1.0

    def release(self, logits, random_logits):
        return logits / self.temperature


@pytest.fixture
def rows(new_visits, tmp_path):
    (tmp_path / "new.csv").write_text(new_visits[0])
    return tmp_path / "new.csv"


def test_the_command_writes_labels_then_probabilities(
    classifier, rows, new_visits, mlp_outputs, command, monkeypatch
):
    monkeypatch.setattr(encoder, "CHUNK_VALUES", 1)
    expected = special.softmax(mlp_outputs(classifier, new_visits[1]), 1)
    output = rows.parent / "o"
    for _ in range(2):  # The second run replaces the first one's file.
        status, said, notes = command("predict", classifier, rows, f"--output={output}")
    assert (status, said) == (0, f"Wrote 2 predictions to {output}\n")
    assert all(part in notes for part in ("1 cell with an unseen", "1 missing cell", "predicted"))
    predicted = pd.read_csv(output)
    assert list(predicted) == ["prediction", "probability:=stay", "probability:home"]
    assert predicted.prediction.tolist() == [("'=stay", "home")[k] for k in expected.argmax(1)]
    np.testing.assert_allclose(predicted.iloc[:, 1:], expected, atol=1e-6)


def test_a_failure_leaves_every_file_as_it_was(classifier, rows, command, monkeypatch):
    monkeypatch.setattr(encoder, "CHUNK_VALUES", 1)
    rows.write_text(rows.read_text() + "heavy,east,1,1\n")
    earlier = rows.parent / "earlier.csv"
    empty = rows.parent / "empty.csv"
    earlier.write_text("prediction\n1\n")
    empty.write_text("weight,ward,age,cost\n")
    before = {path: path.read_bytes() for path in rows.parent.iterdir()}
    for arguments, message in [
        ((classifier, rows, f"--output={earlier}"), "'heavy' on line 4"),
        ((classifier, empty, f"--output={earlier}"), "no records"),
        ((classifier, earlier, f"--output={earlier}"), "not an earlier file of predictions"),
        ((classifier, rows, f"--output={empty}"), "not an earlier file of predictions"),
        ((classifier, rows, f"--output={rows.parent}/o.xlsx"), "Name a .csv"),
        ((classifier, "absent.csv", f"--output={earlier}"), "no file or folder 'absent.csv'"),
        ((classifier / "model", rows, f"--output={earlier}"), "only part of a model"),
        ((rows.parent, rows, f"--output={earlier}"), "has no serving.json"),
        ((classifier, f"--output={earlier}"), "A path is missing"),
    ]:
        status, _, errors = command("predict", *arguments)
        assert status == 2 and message in errors
    assert {path: path.read_bytes() for path in rows.parent.iterdir()} == before


@pytest.mark.parametrize("labels", [("038.9", "250.00"), ("-1", "+1")])
def test_labels_are_answered_as_they_were_written(untrained, tmp_path, command, labels):
    rows = tmp_path / "rows.csv"
    rows.write_text("x,label\n" + f"1,{labels[0]}\n3,{labels[1]}\n" * 3)
    folder = untrained(rows, model_widths=(3,))
    assert command("predict", folder, rows, f"--output={tmp_path}/o.csv")[0] == 0
    table = pd.read_csv(tmp_path / "o.csv", dtype={"prediction": str})
    assert list(table)[1:] == [f"probability:{label}" for label in labels]
    assert table.prediction.tolist() == [labels[k] for k in table.iloc[:, 1:].to_numpy().argmax(1)]


def test_a_regression_answers_in_its_own_units(on_visits, mlp_outputs):
    folder = on_visits(data_label="weight", data_task="regression", model_widths=(3,))
    model = entangle.load(folder)
    row = {"age": 40, "ward": "east", "cost": 1.5, "outcome": "home"}
    expected = 70 + 10 * mlp_outputs(folder, np.array([[1, 0, 1, 0, 0, 0, 1]]))[:, 0]
    np.testing.assert_allclose(model.predict(row), expected, rtol=1e-6)
    assert (model.classes, model.target_scaling) == (None, {"mean": 70, "scale": 10})
    with pytest.raises(entangle.UsageError, match="no probabilities"):
        model.predict_proba(row)


@pytest.mark.parametrize("old", [False, True])
def test_images_come_as_arrays_files_or_folders(untrained, old, tmp_path, command):
    folder = untrained(IMAGES, entangle.arm("base", widths=(4,), norm="batch"), old=old)
    model = entangle.load(folder)
    variables = checkpoints.load(folder / "model")
    expected = special.softmax(CNN(3, (4,), "batch").apply(variables, PIXELS / 255), 1)
    paths = [tmp_path / "new" / name for name in ("a.png", "b/=1.png", "b/2/c.bmp")]
    for path, pixels in zip(paths, PIXELS[[0, 2, 1]], strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    for given, order in [
        (PIXELS, range(6)),
        (tmp_path / "new", [0, 1, 2]),
        ([paths[1], Image.open(paths[0]), paths[1]], [2, 0, 2]),
        (paths[0], [0]),
    ]:
        np.testing.assert_allclose(model.predict_proba(given), expected[list(order)], atol=1e-5)
    assert model.predict(PIXELS).tolist() == [(5, 700, 9000)[k] for k in expected.argmax(1)]
    if not old:
        gray = Image.fromarray(PIXELS[0, ..., 0].repeat(2, 0))
        fitted = np.asarray(gray.convert("RGB").resize((6, 4), Image.Resampling.BICUBIC))
        assert (model.predict_proba(np.asarray(gray)) == model.predict_proba(fitted)).all()
        with pytest.raises(entangle.UsageError, match="from 0 to 255"):
            model.predict(PIXELS / 255)
        assert command("predict", folder, tmp_path / "new", f"--output={tmp_path}/o.csv")[0] == 0
        assert pd.read_csv(tmp_path / "o.csv").file.tolist() == ["a.png", "b/2/c.bmp", "b/=1.png"]


@pytest.mark.parametrize("old", [False, True])
def test_a_language_model_gives_each_texts_perplexity(untrained, old, tmp_path, capsys):
    sizes = {"model_width": 8, "model_depth": 1, "model_heads": 2, "data_length": 3}
    folder = untrained(["one", "two"], old=old, **sizes)
    run = GPT2(257, 8, 1, 2).apply
    variables = checkpoints.load(folder / "model")
    log_p = special.log_softmax(run(variables, jnp.array([[256, *b"ab"]]))[0], 1)
    surprise = -log_p[range(3), list(b"abc")]
    texts = ["ab", "", "abcd", "ab"]
    expected = np.exp([surprise[:2].mean(), np.nan, surprise.mean()])
    frame = pd.DataFrame({"id": range(4), "text": texts})
    model = entangle.load(folder)
    frame.to_csv(tmp_path / "new.csv", index=False)
    frame.to_json(tmp_path / "new.jsonl", orient="records", lines=True)
    for given in texts, frame, frame.text, tmp_path / "new.csv", tmp_path / "new.jsonl":
        np.testing.assert_allclose(model.predict(given), expected[[0, 1, 2, 0]], rtol=1e-4)
    assert "Cut 1 text to the first 3 tokens." in capsys.readouterr().err


@pytest.mark.parametrize("old", [False, True])
def test_hamp_keeps_the_label_and_hides_the_confidence(on_visits, visits, mlp_outputs, old):
    folder = on_visits(entangle.arm("scratch", defense="hamp", widths=(5, 4)), old=old)
    model = entangle.load(folder)
    frame = pd.read_csv(visits)
    inputs = read_table(visits, label="outcome", group="person").inputs
    raw = special.softmax(mlp_outputs(folder, inputs), 1)
    predicted = model.predict_proba(frame)
    assert (predicted.argmax(1) == raw.argmax(1)).all() and np.median(abs(predicted - raw)) > 1e-3
    assert len(np.unique(predicted.max(1))) > 12
    assert (model.predict_proba(frame[:4:-1]) == predicted[:4:-1]).all()
    if not old:
        draws = special.softmax(np.load(folder / "random_logits.npz")["logits"], 1).max(1)
        assert abs(predicted.max(1)[:, None] - draws).min(1).max() < 1e-6
        (folder / "random_logits.npz").unlink()
        with pytest.raises(entangle.UsageError, match=r"logits\.npz is missing"):
            entangle.load(folder)


def test_own_code_must_be_passed_again(on_visits, rows, new_visits, mlp_outputs):
    folder = on_visits(entangle.arm("scratch", defense=Cooled, temperature=4.0), Net(2))
    expected = special.softmax(mlp_outputs(folder, new_visits[1]) / 4, 1)
    predicted = entangle.load(folder, module=Net, defense=Cooled()).predict_proba(rows)
    np.testing.assert_allclose(predicted, expected, atol=1e-6)
    for given, message in [
        ({"defense": Cooled}, "made with the module Net"),
        ({"module": Net}, "must pass through the defense Cooled"),
        ({"module": Net(3), "defense": Cooled}, "does not fit the stored weights"),
        ({"module": Net(2, gain=2.0), "defense": Cooled}, "other outputs than Net did"),
        ({"estimator": LinearRegression()}, "does not use an estimator"),
    ]:
        with pytest.raises(entangle.UsageError, match=message):
            entangle.load(folder, **given)


def test_a_module_that_a_folder_names_is_never_imported(on_visits, rows, command, monkeypatch):
    source = "import flax.linen as nn\nnet = nn.Dense(2)\ndef make():\n    return net\n"
    (rows.parent / "my_nets.py").write_text(source)
    monkeypatch.syspath_prepend(rows.parent)
    instance = on_visits(module="my_nets:net")
    factory = on_visits(module="my_nets:make")
    assert len(entangle.load(instance).predict(rows)) == 2
    with pytest.raises(entangle.UsageError, match="--module=my_nets:make"):
        entangle.load(factory)
    del sys.modules["my_nets"]
    arguments = "predict", instance, rows, f"--output={rows.parent}/o.csv"
    assert "--module=my_nets:net" in command(*arguments)[2] and "my_nets" not in sys.modules
    assert command(*arguments, "--module=my_nets:net")[0] == 0
    del sys.modules["my_nets"]


@pytest.mark.parametrize("kind", [LogisticRegression, RidgeClassifier])
def test_an_estimator_gets_the_preprocessing(on_visits, visits, rows, new_visits, kind):
    folder = on_visits(entangle.arm(kind()))
    data = read_table(visits, label="outcome", group="person")
    labels = np.array(data.classes)[data.labels]
    model = entangle.load(folder, estimator=kind().fit(data.inputs, labels))
    assert model.predict(rows).tolist() == ["=stay", "home"]  # The heavier patients stay.
    if kind is LogisticRegression:
        assert (model.predict_proba(rows) == model.estimator.predict_proba(new_visits[1])).all()
    for estimator, message in [
        (None, "only the preprocessing"),
        (kind(), "NotFittedError"),
        (kind().fit(data.inputs, data.labels + 5), "other labels"),
    ]:
        with pytest.raises(entangle.UsageError, match=message):
            entangle.load(folder, estimator=estimator).predict(rows)


def test_an_estimators_regression_and_a_class_without_records(untrained):
    inputs = np.arange(4.0)[:, None]
    folder = untrained(
        (inputs, [0, 0, 4, 4]), entangle.arm(LinearRegression()), data_task="regression"
    )
    fitted = LinearRegression().fit(inputs, [0, 0, 4, 4])  # A slope of 1.6.
    assert entangle.load(folder, estimator=fitted).predict([1.5, 2.5]) == pytest.approx([2, 3.6])
    folder = untrained((inputs, [0, 0, 2, 2]), entangle.arm(LogisticRegression()))
    model = entangle.load(folder, estimator=LogisticRegression().fit(inputs, [0, 0, 2, 2]))
    assert model.predict(inputs).tolist() == [0, 0, 2, 2]


def test_the_description_is_safe_to_publish_and_checked(classifier, tmp_path):
    text = (classifier / "serving.json").read_text()
    assert not any(word in text for word in ("seed", "p0x", "visits.csv", "epochs"))
    folder = shutil.copytree(classifier, tmp_path / "copy")
    for content, message in [
        (text[:99], "is damaged"),
        (text.replace('"scale"', '"other"'), "is damaged"),
        (json.dumps(json.loads(text) | {"module": None}), "is damaged"),
        (json.dumps(json.loads(text) | {"format": 3}), "later release"),
    ]:
        (folder / "serving.json").write_text(content)
        with pytest.raises(entangle.UsageError, match=message):
            entangle.load(folder)
    (folder / "serving.json").write_text(text)
    shutil.rmtree(folder / "model/d")
    with pytest.raises(entangle.UsageError, match="missing or damaged"):
        entangle.load(folder)


def test_an_old_folder_of_a_table_without_a_header(untrained, tmp_path, mlp_outputs):
    (tmp_path / "rows.data").write_text("1, red, a\n3, blue, b\n" * 3)
    folder = untrained(tmp_path / "rows.data", old=True, data_label="-1", model_widths=(3,))
    expected = special.softmax(mlp_outputs(folder, np.array([[2, 1, 0]])), 1)
    for row in [4, "blue", "a"], [4, "blue"]:
        np.testing.assert_allclose(entangle.load(folder).predict_proba(row), expected, atol=1e-6)


def test_the_folder_of_release_one_has_its_stored_accuracy(unpacked):
    sample = unpacked("format-1")
    model = entangle.load(sample / "defended")
    data = np.load(sample / "data.npz")
    stored = json.loads((sample / "defended/protect.json").read_text())["after"]["train_accuracy"]
    right = model.predict(sample / "data.npz") == data["labels"]
    assert right.mean() == pytest.approx(stored["value"])
    assert model.network.apply(model.variables, data["inputs"]).shape == (120, 3)
    with pytest.raises(entangle.UsageError, match=r"records of shape \(12,\)"):
        model.predict(data["inputs"][:, 1:])


def test_a_stored_folder_gives_its_stored_predictions(unpacked):
    """The sample is a model under HAMP. Never regenerate it."""
    sample = unpacked("serving-1")
    model = entangle.load(sample / "served")
    stored = pd.read_csv(sample / "predictions.csv")
    assert model.predict(sample / "rows.csv").tolist() == stored.prediction.tolist()
    np.testing.assert_allclose(
        model.predict_proba(sample / "rows.csv"), stored.iloc[:, 1:], atol=1e-6
    )


def test_an_outsider_reads_dates_limits_and_codes_as_the_model_does(untrained, tmp_path):
    rows = (f"2024-01-{n + 10},{n * n % 97}.5,{10_001 + n % 3},{n % 2}\n" for n in range(20))
    (tmp_path / "t.csv").write_text("day,dose,zip,label\n" + "".join(rows))
    encoder = entangle.load(untrained(tmp_path / "t.csv", model_widths=(2,))).serving.inputs
    new = [
        {"day": "2024-01-12 06:00", "dose": "<5", "zip": "10002"},
        {"day": "2031-01-01", "dose": "", "zip": "99999"},
    ]
    outsider = runpy.run_path(str(Path(__file__).with_name("without_entangle.py")))
    expected = [outsider["encoded"](dataclasses.asdict(encoder), row) for row in new]
    np.testing.assert_allclose(next(encoder.read(new, Notes(), None)).inputs, expected, rtol=1e-6)
