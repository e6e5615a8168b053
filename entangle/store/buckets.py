"""Workdirs in a cloud bucket, such as `gs://bucket/run`.

A bucket has no locks and cannot rename a folder, and the store needs both. So the work happens in a
local copy, and whatever is finished there is uploaded at once.
"""

import atexit
import contextlib
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from etils import epath
from etils.epath import backend

from entangle import files
from entangle.engine import hosts
from entangle.errors import UsageError
from entangle.types import PathLike

#: These say that the files beside them are whole, so they are uploaded last.
_LAST = ("manifest.json", "results.json")
_TRANSFERS_AT_ONCE = 8


class _Copy:
    """The local copy of one workdir, which lasts as long as the process."""

    def __init__(self, url: str):
        self.remote = epath.Path(url)
        cleanup = contextlib.ExitStack()
        scratch = cleanup.enter_context(files.scratch_folder(files.cache_folder() / "buckets"))
        atexit.register(cleanup.close)
        self.local = scratch.absolute() / self.remote.name
        #: The files that the bucket has too, each with the stamp that it had then.
        self._synced: dict[Path, tuple[int, int]] = {}

    def pull(self) -> None:
        with self._naming_errors(), ThreadPoolExecutor(_TRANSFERS_AT_ONCE) as pool:
            self._forget_listings()
            listed = set(self._listed(self.local)) if self.remote.exists() else set()
            for gone in self._synced.keys() - listed:
                files.remove(gone)
                del self._synced[gone]
            # A block never changes, so one download is enough.
            kept = {p for p in self._synced if p.exists() and _is_in_a_block(p, self.local)}
            list(pool.map(self._download, listed - kept))

    def push(self, folder: Path) -> None:
        present = [path for path in files.files_in(folder) if self._is_finished(path)]
        changed = [path for path in present if self._synced.get(path) != _stamp(path)]
        with self._naming_errors(), ThreadPoolExecutor(_TRANSFERS_AT_ONCE) as pool:
            for is_last in (False, True):
                list(pool.map(self._upload, [p for p in changed if (p.name in _LAST) == is_last]))
            for gone in {p for p in self._synced if p.is_relative_to(folder)} - set(present):
                self._remote_path(gone).unlink(missing_ok=True)
                del self._synced[gone]

    def _forget_listings(self) -> None:
        """gcsfs keeps a folder's listing forever, and would hide what another machine added."""
        if "gcsfs" in sys.modules:  # Else nothing has been listed, or TensorFlow does the work.
            backend.fsspec_backend.fs(str(self.remote)).invalidate_cache()

    def _remote_path(self, path: Path) -> epath.Path:
        return self.remote / path.relative_to(self.local).as_posix()

    def _is_finished(self, path: Path) -> bool:
        """Locks and drafts are hidden."""
        return not any(part.startswith(".") for part in path.relative_to(self.local).parts)

    def _listed(self, folder: Path) -> Iterator[Path]:
        for entry in self._remote_path(folder).iterdir():
            # An object's name can be anything, and a folder can list a marker for itself.
            path = folder / entry.name
            if entry != self._remote_path(folder) and self._is_finished(path):
                yield from self._listed(path) if entry.is_dir() else [path]

    def _download(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._remote_path(path).copy(path, overwrite=True)
        self._synced[path] = _stamp(path)

    def _upload(self, path: Path) -> None:
        epath.Path(path).copy(self._remote_path(path), overwrite=True)
        self._synced[path] = _stamp(path)

    @contextlib.contextmanager
    def _naming_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each of epath's backends has errors of its own.
            raise UsageError(
                f"Cannot use {self.remote} ({type(error).__name__}: {error}). Check the bucket's "
                'name and your credentials, and that the extra is installed: pip install ".[gcs]". '
                "The same command goes on from what was uploaded."
            ) from error


_copies: dict[str, _Copy] = {}


def workdir(given: PathLike) -> Path:
    """Returns the local folder of a workdir. One that is in a bucket is downloaded first."""
    url = files.url_in(given)
    if url is None or not url.startswith("gs://"):
        return files.local_path(given)
    if not url.removeprefix("gs://").partition("/")[2]:
        raise UsageError(f"{url} is a whole bucket. Name a folder in it, such as {url}/run.")

    def pulled() -> str:
        if url not in _copies:
            _copies[url] = _Copy(url)
        _copies[url].pull()
        return str(_copies[url].local)

    return Path(hosts.by_leader(pulled))


def upload(folder: Path) -> None:
    """If a folder is in the copy of a bucket's workdir, makes the bucket match it."""
    for copy in _copies.values():
        if folder.is_relative_to(copy.local):
            copy.push(folder)


def name_of(folder: Path) -> str:
    """Returns what the user knows a workdir by."""
    return next((url for url, copy in _copies.items() if copy.local == folder), str(folder))


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _is_in_a_block(path: Path, root: Path) -> bool:
    return any(part.startswith("models-") for part in path.relative_to(root).parts)
