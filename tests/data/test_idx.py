import gzip
import struct

import numpy as np
import pytest

from entangle.data.sources import reader_for
from entangle.errors import UsageError
from entangle.messages import notes_among

PIXELS = np.arange(30, dtype=np.uint8).reshape(5, 2, 3)


def write(path, array, code=0x08):
    content = struct.pack(f">HBB{array.ndim}I", 0, code, array.ndim, *array.shape) + array.tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def read(path):
    return reader_for(str(path))()


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "train-images-idx3-ubyte.gz", PIXELS[:3])
    write(tmp_path / "train-labels-idx1-ubyte.gz", np.uint8([0, 1, 2]))
    write(tmp_path / "t10k-images.idx3-ubyte", PIXELS[3:])
    write(tmp_path / "t10k-labels.idx1-ubyte", np.uint8([1, 0]))
    return tmp_path


def test_joins_a_folder_with_train_first_and_twins_once(folder):
    write(folder / "train-images-idx3-ubyte", PIXELS[:3])
    (folder / "._train-images-idx3-ubyte").write_bytes(b"fork")
    data = read(folder)
    np.testing.assert_array_equal(data.inputs, PIXELS[..., None], strict=True)
    assert (data.classes, data.labels.tolist()) == (("0", "1", "2"), [0, 1, 2, 1, 0])
    assert tuple(notes_among(data.notices)) == (
        "Joined 'train-images-idx3-ubyte', 't10k-images.idx3-ubyte', in that order.",
    )


@pytest.mark.parametrize("name", ["t10k-images.idx3-ubyte", "t10k-labels.idx1-ubyte"])
def test_one_file_finds_its_partner(folder, name):
    data = read(folder / name)
    assert (data.inputs[:, 0, 0, 0].tolist(), data.labels.tolist()) == ([18, 24], [1, 0])


def test_reads_big_endian_numbers_and_a_misnamed_gz(folder):
    path = folder / "t10k-images.idx3-ubyte"
    write(path, np.array([[1.5, -2], [3, 4]], ">f4"), code=0x0D)
    assert read(path.rename(f"{path}.gz")).inputs.tolist() == [[1.5, -2], [3, 4]]


@pytest.mark.parametrize("name", ["train-images-idx3-ubyte.gz", "t10k-images.idx3-ubyte"])
def test_every_cut_is_reported(folder, name):
    whole = (folder / name).read_bytes()
    for content in (*(whole[:length] for length in range(len(whole))), whole + b"more"):
        (folder / name).write_bytes(content)
        with pytest.raises(UsageError, match=f"{name} is truncated or damaged"):
            read(folder)


def test_refuses_labels_that_do_not_fit(folder):
    labels = folder / "t10k-labels.idx1-ubyte"
    write(labels, np.uint8([1, 0, 1]))
    with pytest.raises(UsageError, match=r"has 2 records, but t10k-labels\S+ has 3"):
        read(folder)
    labels.write_text("<html>Not found</html>")
    with pytest.raises(UsageError, match="does not start as an IDX file"):
        read(folder)
    labels.unlink()
    with pytest.raises(UsageError, match="Put t10k-labels-idx1-ubyte"):
        read(folder)


def test_does_not_join_different_sets(folder):
    write(folder / "letters-train-images-idx3-ubyte", PIXELS)
    with pytest.raises(UsageError, match="more than one data set"):
        read(folder)


def test_checks_memory_before_believing_a_header(folder):
    (folder / "t10k-images.idx3-ubyte").write_bytes(b"\0\0\x08\x03" + b"\xff" * 12)
    with pytest.raises(UsageError, match="MiB of memory"):
        read(folder)
