"""Lists the files in a folder or an archive, without extracting anything to disk."""

import lzma
import os
import posixpath
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from entangle.data.limits import require_memory
from entangle.errors import UsageError

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")

_READ_ERRORS = (tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError, zlib.error, EOFError, OSError)
_STEP_BYTES = 2**24


class Listing(NamedTuple):
    """The wanted files and the names of the others, both sorted by relative POSIX path."""

    files: dict[str, Path | bytes]
    skipped: list[str]


def list_files(path: Path, is_wanted: Callable[[str], bool]) -> Listing:
    """Lists a folder's files as paths, or reads an archive's into memory in one pass."""
    found = dict(_walk(path)) if path.is_dir() else _read_archive(path, is_wanted)
    names = sorted(found)
    return Listing(
        files={name: found[name] for name in names if is_wanted(name)},
        skipped=[name for name in names if not is_wanted(name)],
    )


def _walk(
    folder: Path, prefix: str = "", above: tuple[Path, ...] = ()
) -> Iterator[tuple[str, Path]]:
    """Yields every file below a folder. Follows symbolic links, except those that form a loop."""
    if (real := folder.resolve()) in above:
        return
    for entry in list(os.scandir(folder)):
        if entry.is_dir():
            yield from _walk(folder / entry.name, f"{prefix}{entry.name}/", (*above, real))
        else:
            yield prefix + entry.name, folder / entry.name


class _MemoryBudget:
    """Checks that an archive's files fit in memory, in large steps because each check is slow."""

    granted = 0

    def spend(self, size: int) -> None:
        if size > self.granted:
            self.granted = max(size, _STEP_BYTES)
            remedy = "Extract the archive, and set data.source to the folder."
            require_memory(self.granted, "Holding more of the archive's files", remedy)
        self.granted -= size


def _read_archive(path: Path, is_wanted: Callable[[str], bool]) -> dict[str, bytes]:
    read = _read_zip if path.suffix.lower() == ".zip" else _read_tar
    try:
        return read(path, is_wanted)
    except PermissionError:
        raise
    except _READ_ERRORS as error:
        cause = str(error).splitlines()[0].rstrip(":") if str(error) else "it ends early"
        raise UsageError(
            f"The archive is truncated or damaged ({cause}). Copy or download it again."
        ) from error


def _read_zip(path: Path, is_wanted: Callable[[str], bool]) -> dict[str, bytes]:
    found, budget = {}, _MemoryBudget()
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            # Windows PowerShell separates folders with backslashes.
            name = member.filename.replace("\\", "/")
            if name.endswith("/"):
                continue
            name = _relative(name)
            found[name] = b""
            if is_wanted(name):
                budget.spend(member.file_size)
                try:
                    found[name] = archive.read(member)
                except RuntimeError as error:
                    raise UsageError(
                        f"{name} is encrypted, or compressed in a way that Python cannot read. "
                        "Extract the archive, and set data.source to the folder."
                    ) from error
    return found


def _read_tar(path: Path, is_wanted: Callable[[str], bool]) -> dict[str, bytes]:
    found, links, budget = {}, {}, _MemoryBudget()
    with tarfile.open(path) as archive:
        for member in archive:
            if member.isdir():
                continue
            name = _relative(member.name)
            found[name] = b""
            if not is_wanted(name):
                continue
            if member.islnk() or member.issym():
                base = posixpath.dirname(name) if member.issym() else ""
                links[name] = _relative(posixpath.join(base, member.linkname))
            elif file := archive.extractfile(member):
                budget.spend(member.size)
                found[name] = file.read()
        # tarfile takes a cut between two files for the end, and stops short of the checksum.
        assert archive.fileobj is not None
        if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("its end is missing")
        while archive.fileobj.read(_STEP_BYTES):
            pass
    for name, target in links.items():
        if not found.get(target):
            raise UsageError(
                f"{name} is a link to {target}, which is not an image in the archive. "
                "Pack the folder again with tar --dereference."
            )
        found[name] = found[target]
    return found


def _relative(name: str) -> str:
    return posixpath.normpath(name).lstrip("/")
