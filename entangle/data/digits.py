"""Reads the built-in data set."""

import importlib.util
from pathlib import Path

import numpy as np

from entangle.data.dataset import Dataset


def read_digits() -> Dataset:
    """Reads scikit-learn's 1,797 handwritten digits, with each pixel standardized."""
    # Importing scikit-learn takes a second, and finding its file does not.
    package = importlib.util.find_spec("sklearn")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("The digits come with scikit-learn. Install it.", name="sklearn")
    table = np.loadtxt(Path(package.origin).parent / "datasets/data/digits.csv.gz", delimiter=",")
    inputs, labels = table[:, :-1], table[:, -1]
    scale = np.where(inputs.std(0) > 0, inputs.std(0), 1)
    return Dataset(
        inputs=((inputs - inputs.mean(0)) / scale).astype(np.float32),
        labels=labels.astype(np.int32),
        classes=tuple("0123456789"),
        rows=np.arange(len(labels)),
    )
