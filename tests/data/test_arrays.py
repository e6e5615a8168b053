import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from entangle.data.arrays import from_arrays
from entangle.data.sources import reader_for
from entangle.errors import UsageError
from entangle.messages import notes_among

X = np.arange(8.0).reshape(4, 2)
Y = np.array([0, 1, 1, 0])


@pytest.fixture
def read(tmp_path):
    def read(**arrays):
        np.savez(tmp_path / "data.npz", **arrays)
        return reader_for(str(tmp_path / "data.npz"))()

    return read


def test_reads_features_words_and_ids(read):
    data = read(X=X, y=["b", "a", "a", "c"], ids=[7, 8, 9, 10], extra=Y)
    np.testing.assert_array_equal(data.inputs, X.astype(np.float32), strict=True)
    assert (data.classes, data.labels.tolist()) == (("a", "b", "c"), [1, 0, 0, 2])
    assert data.ids.tolist() == ["7", "8", "9", "10"]
    assert tuple(notes_among(data.notices)) == ("Ignored the arrays 'extra'.",)


def test_joins_splits_of_channels_first_images_with_one_hot_labels(read):
    pixels = np.arange(300).astype(np.uint8).reshape(4, 3, 5, 5)
    hot = np.eye(2)[Y]
    data = read(x_test=pixels[3:], y_test=hot[3:], x_train=pixels[:3], y_train=hot[:3])
    np.testing.assert_array_equal(data.inputs, pixels.transpose(0, 2, 3, 1), strict=True)
    assert data.labels.tolist() == Y.tolist()
    assert notes_among(data.notices)[0] == "Joined 'x_train', 'x_test', in that order."


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X.astype(object), "y": Y}, "'x' holds pickled Python objects"),
        ({"x": np.where(X == 5, np.nan, X), "y": Y}, "NaN.* in record 2"),
        ({"x": X * 1e300, "y": Y}, "too large for float32"),
        ({"x": X.astype(str), "y": Y}, "not real numbers"),
        ({"x": X, "y": 0 * Y}, "only the class 0"),
        ({"x": X, "y": Y / 2}, "record 1 is 0.5"),
        ({"x": X, "y": X}, "row 1 is not one-hot"),
        ({"x": X, "y": Y.reshape(4, 1, 1)}, r"labels have shape \(4, 1, 1\)"),
        ({"x": X.T, "y": Y}, r"shape \(2, 4\) and the labels \(4,\)"),
        ({"x": X[:0], "y": Y[:0]}, "non-empty"),
        ({"x": X, "y": Y, "ids": Y[:3]}, "one id each"),
        ({"x_train": X, "y_train": Y, "x_test": X[:, :1], "y_test": Y}, "splits differ"),
        ({"arr_0": X, "arr_1": Y}, "no inputs and labels .*'arr_0', 'arr_1'"),
    ],
)
def test_refuses(read, arrays, message):
    with pytest.raises(UsageError, match=rf"data\.npz: .*{message}"):
        read(**arrays)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_truncated_file(tmp_path, save):
    path = tmp_path / "data.npz"
    save(path, x=X, y=Y)
    whole = path.read_bytes()
    for length in range(0, len(whole), 37):
        path.write_bytes(whole[:length])
        with pytest.raises(UsageError, match="truncated"):
            reader_for(str(path))()


def test_checks_memory_before_loading(read, limit_memory):
    limit_memory(50)
    with pytest.raises(UsageError, match="Loading the arrays needs"):
        read(x=X, y=Y)


@given(st.lists(st.integers(-500, 500), max_size=30).filter(lambda labels: len(set(labels)) > 1))
def test_each_label_keeps_its_name(labels):
    data = from_arrays(np.zeros(len(labels)), labels)
    assert [int(data.classes[index]) for index in data.labels] == labels
