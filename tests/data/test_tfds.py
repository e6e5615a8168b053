import io
import shutil
import socket
import sys

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image

from entangle.data.sources import reader_for
from entangle.errors import UsageError
from entangle.messages import notes_among


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    attempts = []

    def refuse(*arguments, **_):
        attempts.append(arguments)
        raise OSError("offline")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    yield
    assert not attempts
    assert "tensorflow" not in sys.modules


def prepare(data_dir, name, features, splits, keys=None):
    """Writes a set with TFDS's own writer."""
    folder = data_dir / name / "1.0.0"
    folder.mkdir(parents=True)
    identity = tfds.core.DatasetIdentity(name, tfds.core.Version("1.0.0"), str(folder), __name__)
    info = tfds.core.DatasetInfo(
        builder=identity, features=tfds.features.FeaturesDict(features), supervised_keys=keys
    )
    writer = tfds.core.SequentialWriter(info, max_examples_per_shard=2, file_format="array_record")
    writer.initialize_splits(list(splits))
    writer.add_examples(splits)
    writer.close_all()
    return folder


@pytest.fixture
def pets(tmp_path):
    def pet(value, kind, side=4):
        png = io.BytesIO()  # TFDS needs TensorFlow to encode an array.
        Image.new("RGB", (side, side), (value, 0, 255)).save(png, "PNG")
        return {"image": png.getvalue(), "kind": kind, "age": value % 2, "tag": {"name": "Rex"}}

    features = {
        "image": tfds.features.Image(),
        "kind": tfds.features.ClassLabel(names=["dog", "cat"]),
        "age": tfds.features.ClassLabel(names=["young", "old"]),
        "tag": {"name": tfds.features.Text()},
    }
    splits = {
        "test": [pet(40, -1), pet(51, 1, side=8)],
        "train": [pet(10, 0), pet(21, 1), pet(31, 0)],
    }
    return prepare(tmp_path, "pets", features, splits, ("image", "kind"))


@pytest.fixture
def read(tmp_path):
    return lambda name, **options: reader_for(f"tfds:{name}")(data_dir=str(tmp_path), **options)


def test_joins_splits_and_drops_unlabeled_records(pets, read):
    data = read("pets")
    assert (data.inputs.shape, data.inputs.dtype) == ((4, 4, 4, 3), np.uint8)
    assert data.inputs[:, 0, 0].tolist() == [[value, 0, 255] for value in (10, 21, 31, 51)]
    assert (data.classes, data.labels.tolist()) == (("dog", "cat"), [0, 1, 0, 1])
    assert data.ids.tolist() == ["train[0]", "train[1]", "train[2]", "test[1]"]
    assert data.rows.tolist() == [0, 1, 2, 4]
    assert notes_among(data.notices)[1] == "Dropped 1 record with no label: 'test[0]'."


def test_options_are_part_of_the_cache_key(pets, read, cache):
    read("pets")
    read("pets:1.*.*")
    assert len(list(cache.iterdir())) == 1
    assert read("pets", label="age").labels.tolist() == [0, 1, 1, 0, 1]
    assert read("pets", image_size=2).inputs.shape == (4, 2, 2, 3)


def test_reads_numbers_without_supervised_keys(tmp_path, read):
    features = {"x": tfds.features.Tensor(shape=(2,), dtype=np.float32), "y": tfds.features.Text()}
    records = [{"x": [0.5, 1], "y": "b"}, {"x": [2, 3], "y": "a"}]
    prepare(tmp_path, "points", features, {"train": records})
    data = read("points", label="y")
    assert data.inputs.tolist() == [[0.5, 1], [2, 3]]
    assert (data.classes, data.labels.tolist()) == (("a", "b"), [1, 0])
    with pytest.raises(UsageError, match=r"Set data\.label to one of 'x', 'y'"):
        read("points")
    with pytest.raises(UsageError, match=r"Unset data\.image_size"):
        read("points", label="y", image_size=8)


def test_finds_the_folder_in_the_environment(pets, tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    assert len(reader_for("tfds:pets")().labels) == 4


@pytest.mark.parametrize("name", ["cifar10", "pets:2.0.0", "pets/big", "no_such_set"])
def test_unprepared_set_gets_the_commands(pets, read, name):
    with pytest.raises(UsageError, match="not prepared") as caught:
        read(name)
    assert 'pip install ".[tfds]"' in str(caught.value)
    assert f"tfds.builder({name!r}" in str(caught.value)


@pytest.mark.parametrize(
    ("name", "label", "message"),
    [
        ("someone:pets", None, "Community sets"),
        ("", None, "such as tfds:cifar10"),
        ("pets", "kinds", "Did you mean 'kind'"),
        ("pets", "image", "not one class per record"),
    ],
)
def test_refuses_wrong_names(pets, read, name, label, message):
    with pytest.raises(UsageError, match=message):
        read(name, label=label)


def test_refuses_a_folder_that_is_a_url(tmp_path):
    with pytest.raises(UsageError, match="not local"):
        reader_for("tfds:pets")(data_dir=tmp_path.as_uri())


def test_tfrecord_copy_must_be_prepared_again(pets, read):
    info = pets / "dataset_info.json"
    info.write_text(info.read_text().replace("array_record", "tfrecord"))
    with pytest.raises(UsageError, match="not in the array_record format"):
        read("pets")


@pytest.mark.parametrize("pattern", ["*train*", "dataset_info.json", "features.json"])
def test_truncated_file_is_reported_despite_the_cache(pets, read, pattern):
    read("pets")
    path = min(pets.glob(pattern))
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(UsageError, match="incomplete or damaged"):
        read("pets")


def test_missing_shard_is_reported(pets, read, tmp_path):
    shutil.move(min(pets.glob("*train*")), tmp_path)
    with pytest.raises(UsageError, match="incomplete or damaged"):
        read("pets")
