import inspect
import subprocess
import sys
import tarfile

import numpy as np
import pytest
from sklearn.datasets import load_digits

from entangle.data.sources import reader_for
from entangle.errors import UsageError

TABLE_OPTIONS = (
    "label id_column header standardize encoding layout charset regression group by drop "
    "categorical sensitive without infer_types statistics is_strict"
)


def test_digits_are_those_of_scikit_learn():
    inputs, labels = load_digits(return_X_y=True)
    expected = (inputs - inputs.mean(0)) / np.where(inputs.std(0) > 0, inputs.std(0), 1)
    data = reader_for("digits")()
    np.testing.assert_array_equal(data.inputs, expected.astype(np.float32), strict=True)
    np.testing.assert_array_equal(data.labels, labels)


def test_digits_import_no_other_readers_libraries():
    code = "import sys, entangle.data.sources as s; s.reader_for('digits')(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"pandas", "pyarrow", "PIL", "sklearn", "tensorflow_datasets"} & set(modules)


@pytest.mark.parametrize(
    ("source", "options"),
    [
        ("digits", ""),
        ("a.CSV", TABLE_OPTIONS),
        ("adult.test", TABLE_OPTIONS),
        ("a.jsonl.gz", "text prompt id_column group header charset"),
        ("a.jsonl", "text prompt id_column group charset"),
        ("a.npz", "regression group"),
        ("train-images-idx3-ubyte.gz", ""),
        ("a.tar.gz", "image_size resizing"),
        (".", "image_size resizing"),
        ("tfds:mnist", "label image_size data_dir"),
    ],
)
def test_each_source_takes_only_its_options(tmp_path, monkeypatch, source, options):
    monkeypatch.chdir(tmp_path)
    if source.endswith(".tar.gz"):
        tarfile.open(source, "w:gz").close()
    elif ":" not in source:
        (tmp_path / source).touch()
    assert list(inspect.signature(reader_for(source)).parameters) == options.split()


def test_refuses_missing_and_unknown_sources(tmp_path):
    with pytest.raises(UsageError, match="no such file"):
        reader_for(str(tmp_path / "a.csv"))
    (tmp_path / "a.pkl").touch()
    with pytest.raises(UsageError, match="Cannot tell the format"):
        reader_for(str(tmp_path / "a.pkl"))
