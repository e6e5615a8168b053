"""Caches data sets that are slow to decode, such as folders of images."""

import contextlib
import contextvars
import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from entangle import files
from entangle.data.arrays import read_npz
from entangle.data.dataset import Dataset

#: Raise this whenever the file's layout, or what a cached reader returns, changes.
FORMAT_VERSION = 1

_ARRAYS = ("inputs", "labels", "rows", "ids")
_TUPLES = ("classes", "notes", "encoding")
_may_store = contextvars.ContextVar("may_store", default=True)


def cached(identity: object, read: Callable[[], Dataset]) -> Dataset:
    """Returns a data set from the cache, or else calls `read` and stores the result.

    Args:
        identity: The source's checksums and options, as JSON values. Their hash is the cache key.
        read: Decodes the source.
    """
    key = hashlib.sha256(json.dumps([FORMAT_VERSION, identity]).encode()).hexdigest()
    path = files.cache_folder() / "data" / f"{key}.npz"
    # A missing or damaged entry is a UsageError, which is a ValueError; zip's CRC finds damage.
    with contextlib.suppress(ValueError, KeyError):
        return _load(path)
    dataset = read()
    if _may_store.get():
        with contextlib.suppress(OSError):
            _save(dataset, path)
    return dataset


@contextlib.contextmanager
def read_only() -> Iterator[None]:
    """Within this, no copy of a data set is added to the cache."""
    token = _may_store.set(False)
    try:
        yield
    finally:
        _may_store.reset(token)


def _load(path: Path) -> Dataset:
    arrays = read_npz(path)
    described = json.loads(arrays["described"].tobytes())
    classes, notes, encoding = (tuple(described[name]) for name in _TUPLES)
    inputs, labels, rows = arrays["inputs"], arrays["labels"], arrays["rows"]
    ids = arrays["ids"] if described["has_ids"] else None
    return Dataset(inputs, labels, classes, rows, ids, notes, encoding)


def _save(dataset: Dataset, path: Path) -> None:
    # The entries are copies of data that may be private.
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    described = {name: getattr(dataset, name) for name in _TUPLES}
    text = json.dumps({**described, "has_ids": dataset.ids is not None})
    arrays = {name: value for name in _ARRAYS if (value := getattr(dataset, name)) is not None}
    with files.staged(path, private=True) as draft:
        np.savez(draft, described=np.frombuffer(text.encode(), np.uint8), **arrays)
