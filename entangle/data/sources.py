"""Picks the reader for a `data.source`."""

import functools
from collections.abc import Callable
from pathlib import Path

import numpy as np

from entangle.data.dataset import Dataset
from entangle.data.tables import TABLE_SUFFIXES, read_table
from entangle.errors import UsageError


def read_digits() -> Dataset:
    """The 1,797 UCI digits that ship with scikit-learn, standardized as a table would be."""
    from sklearn import datasets

    inputs, labels = datasets.load_digits(return_X_y=True)
    spread = np.where(inputs.std(0) > 0, inputs.std(0), 1)
    return Dataset(
        inputs=((inputs - inputs.mean(0)) / spread).astype(np.float32),
        labels=labels.astype(np.int32),
        classes=tuple("0123456789"),
        rows=np.arange(len(labels)),
    )


def reader_for(source: str) -> Callable[..., Dataset]:
    """The function that reads a source. Its keyword arguments are the options that apply."""
    if source == "digits":
        return read_digits
    path = Path(source).expanduser()
    if not source or not path.exists():
        raise UsageError(
            f"data.source is {source!r}, and there is no such file. "
            "Pass the path of your data, or 'digits' for the built-in set."
        )
    if path.suffix.lower() in TABLE_SUFFIXES:
        return functools.partial(read_table, path)
    raise UsageError(f"Cannot tell the format of {source}. Use one of {', '.join(TABLE_SUFFIXES)}.")
