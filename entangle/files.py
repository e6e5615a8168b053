"""Writes that a crash cannot leave half done, and that never loosen a permission."""

import contextlib
import errno
import hashlib
import json
import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock
import platformdirs

from entangle.errors import UsageError

PARTIAL = ".partial-"
_DRAFT = re.compile(rf"{re.escape(PARTIAL)}[0-9a-f]{{8}}(\..*)?")
_LOCK = ".lock"
_FOLDERS = re.compile(
    r"""(?<![^\s'"=(])(~|\.\.|[A-Za-z]:)?[/\\](([^/\\'"]|\b'\b)+[/\\])+(?=[^/\\])"""
)
_open_drafts: set[Path] = set()


def url_in(given: str | os.PathLike[str]) -> str | None:
    """Returns the URL that a path stands for, if any. pathlib drops one of a URL's two slashes."""
    match = re.fullmatch(r"([a-z][a-z0-9]+)://?(.*?)/*", os.fspath(given))
    return match and f"{match[1]}://{match[2]}"


def local_path(given: str | os.PathLike[str]) -> Path:
    """Returns a user's path. It refuses a URL, which pathlib would take for a local folder."""
    url = url_in(given)
    if url:
        raise UsageError(
            f"{url} is not on this machine, and only a workdir can be in a gs:// bucket. Use a "
            "local path, and copy the files."
        )
    return Path(given).expanduser()


def without_folders(text: str) -> str:
    """Cuts each path that leads out of the working directory down to its last name.

    >>> without_folders("/home/me/our data/a.csv"), without_folders("data/a.csv and lr=1/10")
    ('a.csv', 'data/a.csv and lr=1/10')
    """
    return _FOLDERS.sub("", text)


@contextlib.contextmanager
def staged(destination: Path, *, private: bool = False) -> Iterator[Path]:
    """Yields a fresh path for a file or folder, and renames it to `destination` once whole.

    Nobody else can read the draft. It then gets the permissions of what it replaces, and with
    `private`, only those of the owner.
    """
    _require_writable(destination)
    destination.parent.mkdir(0o700 if private else 0o777, parents=True, exist_ok=True)
    with scratch_folder(destination.parent) as scratch:
        draft = scratch / destination.name
        yield draft
        for path in files_in(draft):
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        if destination.exists():
            _copy_permissions(destination, draft)
        if private:
            for path in (draft, *draft.rglob("*")):
                make_private(path)
        draft.replace(destination)


@contextlib.contextmanager
def new_folder(destination: Path, flag: str, *, private: bool = False) -> Iterator[Path]:
    """`staged` for a folder that a user names with `flag`. It replaces only an empty one."""
    require_new(destination, flag)
    with staged(destination.resolve(), private=private) as draft:
        draft.mkdir()
        yield draft


def require_new(destination: Path, flag: str) -> None:
    """Raises if `new_folder` could not write there."""
    destination = destination.resolve()
    if destination == Path.cwd():
        raise UsageError(f"{flag} is the working directory. Name a new folder in it.")
    if destination.exists() and not (destination.is_dir() and not any(destination.iterdir())):
        raise UsageError(f"{destination} already exists. Choose a new {flag}, or remove it.")
    _require_writable(destination)


@contextlib.contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yields a new private folder, and removes it afterward. After a kill, the next call does."""
    parent.mkdir(parents=True, exist_ok=True)
    sweep(parent)
    folder = _new_draft(parent)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(remove, _lock_of(folder))
        cleanup.enter_context(filelock.FileLock(_lock_of(folder)))
        _open_drafts.add(folder)
        cleanup.callback(_open_drafts.discard, folder)
        cleanup.callback(remove, folder)
        folder.mkdir(mode=0o700)
        yield folder


def sweep(folder: Path) -> None:
    """Removes the drafts of killed processes, whose locks the system has dropped."""
    names = {path.name.removeprefix(_LOCK) for path in folder.glob(f"*{PARTIAL}*")}
    for draft in (folder / name for name in names if _DRAFT.fullmatch(name)):
        # Another user's draft is not ours to remove.
        with contextlib.suppress(filelock.Timeout, PermissionError):
            with filelock.FileLock(_lock_of(draft), blocking=False):
                remove(draft)
            remove(_lock_of(draft))


def remove_open_drafts() -> None:
    """Removes what this process is still writing, before it ends with no further cleanup."""
    for draft in list(_open_drafts):
        # Renamed first, so that a writer that goes on cannot publish what is left of it.
        with contextlib.suppress(OSError):
            remove(draft.rename(_new_draft(draft.parent)))
        remove(_lock_of(draft))


def make_private(path: Path) -> None:
    """Takes away every permission but the owner's."""
    path.chmod(path.stat().st_mode & stat.S_IRWXU)


def _copy_permissions(source: Path, draft: Path) -> None:
    shutil.copystat(source, draft)  # The mode alone would give an access list's rights to a group.
    os.utime(draft)
    if draft.stat().st_gid != source.stat().st_gid:
        try:
            os.chown(draft, -1, source.stat().st_gid)
        except PermissionError:  # The same mode would let another group in.
            make_private(draft)


def _require_writable(destination: Path) -> None:
    """Raises an error that names the folder, where the system's would name a draft in it."""
    folder = next(parent for parent in destination.absolute().parents if parent.exists())
    if not folder.is_dir():
        raise NotADirectoryError(errno.ENOTDIR, "It is a file, and not a folder", str(folder))
    if not os.access(folder, os.W_OK):
        raise PermissionError(errno.EACCES, "The folder is read-only", str(folder))


def _new_draft(parent: Path) -> Path:
    return parent / f"{PARTIAL}{uuid.uuid4().hex[:8]}"


def _lock_of(draft: Path) -> Path:
    return draft.with_name(f"{_LOCK}{draft.name}")


def write_texts(texts: dict[Path, str], *, private: bool = False) -> None:
    """Writes several files; none is replaced until all are written."""
    with contextlib.ExitStack() as stack:
        for path, text in texts.items():
            draft = stack.enter_context(staged(path, private=private))
            draft.write_text(text, encoding="utf-8", newline="")


def to_json(value: object) -> str:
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
