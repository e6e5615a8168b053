"""Caches data sets that are slow to decode, such as folders of images."""

import contextlib
import contextvars
import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from entangle import files
from entangle.data.arrays import read_npz
from entangle.data.dataset import Dataset
from entangle.messages import Notice

#: Raise this whenever the file's layout, or what a cached reader returns, changes.
FORMAT_VERSION = 2

_may_store = contextvars.ContextVar("may_store", default=True)


def cached(identity: object, read: Callable[[], Dataset]) -> Dataset:
    """Returns a data set from the cache, or else calls `read` and stores the result.

    Args:
        identity: The source's checksums and options, as JSON values. Their hash is the cache key.
        read: Decodes the source, and names each record.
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


def clear() -> None:
    """Removes every data set from the cache, and nothing else that may be in its folder."""
    folder = files.cache_folder() / "data"
    files.sweep(folder)
    for path in folder.glob("[0-9a-f]" * 64 + ".npz"):
        path.unlink(missing_ok=True)


def _load(path: Path) -> Dataset:
    arrays = read_npz(path)
    described = json.loads(arrays["described"].tobytes())
    return Dataset(
        inputs=arrays["inputs"],
        labels=arrays["labels"],
        classes=tuple(described["classes"]),
        rows=arrays["rows"],
        ids=arrays["ids"],
        notices=tuple(Notice(**fields) for fields in described["notices"]),
    )


def _save(dataset: Dataset, path: Path) -> None:
    # The entries are copies of data that may be private.
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    notices = [dataclasses.asdict(notice) for notice in dataset.notices]
    described = json.dumps({"classes": dataset.classes, "notices": notices}).encode()
    arrays = {name: getattr(dataset, name) for name in ("inputs", "labels", "rows", "ids")}
    with files.staged(path, private=True) as draft:
        np.savez(draft, described=np.frombuffer(described, np.uint8), **arrays)
