"""Writes that a crash cannot leave half done."""

import contextlib
import errno
import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import platformdirs

from entangle.errors import UsageError

PARTIAL = ".partial-"
_open_drafts: set[Path] = set()


def url_in(given: str | os.PathLike[str]) -> str | None:
    """Returns the URL that a path stands for, if any. pathlib drops one of a URL's two slashes."""
    found = re.fullmatch(r"([a-z][a-z0-9]+)://?(.*?)/*", os.fspath(given))
    return found and f"{found[1]}://{found[2]}"


def local_path(given: str | os.PathLike[str]) -> Path:
    """Returns a user's path. It refuses a URL, which pathlib would take for a local folder."""
    if url := url_in(given):
        raise UsageError(
            f"{url} is not on this machine, and only a workdir can be in a gs:// bucket. Use a "
            "local path, and copy the files."
        )
    return Path(given).expanduser()


@contextlib.contextmanager
def staged(destination: Path) -> Iterator[Path]:
    """Yields a fresh path for a file or folder, and renames it to `destination` once whole."""
    _require_writable(destination)
    destination.parent.mkdir(parents=True, exist_ok=True)
    draft = destination.with_name(f"{PARTIAL}{uuid.uuid4().hex[:8]}{destination.suffix}")
    _open_drafts.add(draft)
    try:
        yield draft
        for path in files_in(draft):
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        draft.replace(destination)
    finally:
        remove(draft)
        _open_drafts.discard(draft)


def remove_open_drafts() -> None:
    """Removes what this process is still writing, before it ends with no further cleanup."""
    for draft in list(_open_drafts):
        # Renamed first, so that a writer that goes on cannot publish what is left of it.
        with contextlib.suppress(OSError):
            remove(draft.rename(draft.with_name(f"{PARTIAL}{uuid.uuid4().hex[:8]}")))
        remove(_lock_of(draft))


def _require_writable(destination: Path) -> None:
    """Raises an error that names the folder, where the system's would name a draft in it."""
    folder = next(parent for parent in destination.absolute().parents if parent.exists())
    if not folder.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, "It is a file, and not a folder", str(folder))
    if not os.access(folder, os.W_OK):
        raise PermissionError(errno.EACCES, "The folder is read-only", str(folder))


@contextlib.contextmanager
def staged_folder(destination: Path) -> Iterator[Path]:
    """`staged` for a new folder among others' work. Its lock tells `sweep` that it is in use."""
    with contextlib.ExitStack() as cleanup, staged(destination) as draft:
        cleanup.callback(remove, _lock_of(draft))
        cleanup.enter_context(filelock.FileLock(_lock_of(draft)))
        draft.mkdir()
        yield draft


@contextlib.contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yields a new folder, and removes it afterward. After a kill, the next call here does."""
    parent.mkdir(parents=True, exist_ok=True)
    sweep(parent)
    folder = parent / f"{PARTIAL}{uuid.uuid4().hex[:8]}"
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(remove, _lock_of(folder))
        cleanup.enter_context(filelock.FileLock(_lock_of(folder)))
        cleanup.callback(remove, folder)
        folder.mkdir(mode=0o700)
        yield folder


def sweep(folder: Path) -> None:
    """Removes the draft folders of killed processes, whose locks the system has dropped."""
    for draft in folder.glob(f"{PARTIAL}*"):
        if draft.is_dir() and re.fullmatch(r"[0-9a-f]{8}(\..*)?", draft.name.removeprefix(PARTIAL)):
            # Another user's draft is not ours to remove.
            with contextlib.suppress(filelock.Timeout, PermissionError):
                with filelock.FileLock(_lock_of(draft), blocking=False):
                    remove(draft)
                remove(_lock_of(draft))


def _lock_of(draft: Path) -> Path:
    return draft.with_name(f".lock{draft.name}")


def write_texts(texts: dict[Path, str]) -> None:
    """Writes several files; none is replaced until all are written."""
    with contextlib.ExitStack() as stack:
        for path, text in texts.items():
            stack.enter_context(staged(path)).write_text(text, encoding="utf-8", newline="")


def to_json(value: Any) -> str:
    """Strict JSON, indented for people."""
    return json.dumps(value, indent=1, allow_nan=False, ensure_ascii=False) + "\n"


def files_in(path: Path) -> list[Path]:
    """The file itself, or every file below a folder, in a fixed order."""
    return [path] if path.is_file() else sorted(p for p in path.rglob("*") if p.is_file())


def checksum(path: Path) -> str:
    """The SHA-256 of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remove(path: Path) -> None:
    """Removes a file or folder, if it exists."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def cache_folder() -> Path:
    """Returns the folder for work that workdirs share, such as decoded images. Safe to delete."""
    chosen = os.environ.get("ENTANGLE_CACHE")
    return Path(chosen) if chosen else platformdirs.user_cache_path("entangle", appauthor=False)
