"""An exported model gives the same predictions without Entangle."""

import csv
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import entangle
from entangle.release import export

pytestmark = pytest.mark.slow

needs_onnx = pytest.mark.skipif(
    not importlib.util.find_spec("jax2onnx"), reason="The onnx extra is not installed."
)
PIXELS = np.random.RandomState(0).randint(0, 256, (4, 8, 8, 3), np.uint8)
SMALL = {"width": 8, "depth": 1, "heads": 2}
IMAGE_MODELS = {
    "cnn": {"widths": (4,)},
    "resnet18": {"widths": (2,)},
    "vit": SMALL,
}


@pytest.mark.parametrize("kind", ["stablehlo", pytest.param("onnx", marks=needs_onnx)])
def test_raw_records_get_the_same_answers_in_a_process_without_entangle(
    kind, untrained, on_visits, new_visits, unpacked, tmp_path
):
    rows = list(csv.DictReader(new_visits[0].splitlines()))
    Image.fromarray(PIXELS[0, :5]).save(tmp_path / "short.png")
    cases = {
        "hamp": (on_visits(entangle.arm("scratch", defense="hamp", widths=(5, 4))), rows),
        "trees": (on_visits(entangle.arm("boosting", rounds=4)), rows),
        "regression": (
            on_visits(
                data_label="cost",
                data_task="regression",
                model_widths=(3,),
                model_name="squashed_mlp",
            ),
            [row | {"outcome": "home"} for row in rows],
        ),
        "old": (unpacked("format-1") / "defended", np.eye(12)[:5].tolist()),
    }
    for name, sizes in IMAGE_MODELS.items():
        folder = untrained((PIXELS, np.arange(4) % 2), entangle.arm("base", model=name, **sizes))
        cases[name] = folder, [str(tmp_path / "short.png")]
    if kind == "stablehlo":
        folder = untrained(["one", "two"], entangle.arm("base", **SMALL), data_length=4)
        cases["texts"] = folder, ["ab", " a longer text"]
    expected = {}
    for name, (folder, records) in cases.items():
        model = entangle.load(folder)
        model.export(tmp_path / name, format=kind)
        (tmp_path / f"{name}.json").write_text(json.dumps(records))
        expected[name] = (model.predict if model.classes is None else model.predict_proba)(records)
    script = Path(__file__).with_name("without_entangle.py")
    subprocess.run([sys.executable, script, *(tmp_path / name for name in cases)], check=True)
    for name, ours in expected.items():
        found = np.load(tmp_path / f"{name}.npy")
        found = {"regression": found[:, 0], "texts": np.exp(found[:, 0])}.get(name, found)
        np.testing.assert_allclose(found, ours, rtol=1e-4, atol=1e-6, err_msg=name)


def test_a_wrong_conversion_is_never_written(classifier, tmp_path, command, monkeypatch):
    def wrong(path, *_):
        path.write_text("a converter's mistake")
        return lambda inputs: np.zeros((len(inputs), 2))

    monkeypatch.setitem(export.FORMATS, "onnx", export.FORMATS["onnx"]._replace(save=wrong))
    arguments = "export", classifier, f"--output={tmp_path}/out"
    status, _, errors = command(*arguments, "--format=onnx")
    assert (status, list(tmp_path.iterdir())) == (2, []) and "gives other outputs" in errors
    assert "Choose from: onnx, stablehlo" in command(*arguments, "--format=tflite")[2]
    status, _, notes = command(*arguments)
    assert status == 0 and "Writing StableHLO" in notes
    written = {path.name for path in (tmp_path / "out").iterdir()}
    assert written == {"README.md", "model.stablehlo", "preprocessing.json"}
    assert "already exists" in command(*arguments)[2]


def test_an_old_folder_of_images_needs_an_example(untrained, tmp_path):
    model = entangle.load(untrained((PIXELS, np.arange(4) % 2), old=True, model_widths=(4,)))
    with pytest.raises(entangle.UsageError, match="does not record the shape"):
        model.export(tmp_path / "out")
    with pytest.raises(entangle.UsageError, match="does not fit the stored weights"):
        model.export(tmp_path / "out", example=PIXELS[:, :4])
    model.export(tmp_path / "out", format="stablehlo", example=PIXELS)
    assert json.loads((tmp_path / "out/preprocessing.json").read_text())["shape"] == [8, 8, 3]
