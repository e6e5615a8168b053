"""Lists and unpacks folders, archives and compressed files."""

import bz2
import contextlib
import gzip
import lzma
import os
import posixpath
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from entangle.data.limits import SHRINK, require_memory, require_unpacked
from entangle.errors import UsageError
from entangle.messages import Notice, counted, note, some

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")
_IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".webp"),
    *(".tif", ".tiff", ".pbm", ".pgm", ".ppm"),
)
JSON_LINES = (".jsonl", ".ndjson")
#: The suffixes of files that can only hold records.
STRUCTURED = (".csv", ".tsv", ".parquet", ".xlsx", ".xlsm", ".arff", ".json", *JSON_LINES)
#: The suffixes that public data sets give to delimited text.
DELIMITED = (".data", ".dat", ".tab", ".train", ".test")
#: These may hold a table too, but beside one they are its README or its license.
PLAIN = (".txt", "")
DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}

_READ_ERRORS = (tarfile.TarError, zipfile.BadZipFile, lzma.LZMAError, zlib.error, EOFError, OSError)
_STEP_BYTES = 2**24
# Text takes up to four bytes a character, next to the raw bytes and the cells.
_MEMORY_PER_BYTE = 8


class Listing(NamedTuple):
    """The wanted files and the names of the others, both sorted by relative POSIX path."""

    files: dict[str, Path | bytes]
    skipped: list[str]


def list_files(path: Path, is_wanted: Callable[[str], bool]) -> Listing:
    """Lists a folder's files as paths, or reads an archive's into memory in one pass."""
    contents: Mapping[str, Path | bytes]
    if path.is_dir():
        contents = dict(_walk(path))
    else:
        read = _read_zip if path.suffix.lower() == ".zip" else _read_tar
        with unpacking():
            contents = read(path, is_wanted)
    names = sorted(contents)
    return Listing(
        files={name: contents[name] for name in names if is_wanted(name)},
        skipped=[name for name in names if not is_wanted(name)],
    )


def holds_table(archive: Path) -> bool:
    """Whether an archive has a table, and at most one image, such as a figure that explains it."""
    names = []
    images = 0
    for name in _names_in(archive):
        images += is_image(name)
        if images > 1:
            return False
        names.append(name)
    return bool(_tables_among(names))


def _names_in(archive: Path) -> Iterator[str]:
    """Yields the names of an archive's files, and unpacks no more than it takes to reach them."""
    with unpacking():
        if archive.suffix.lower() == ".zip":
            with zipfile.ZipFile(archive) as zipped:
                yield from _zip_members(zipped)
        else:
            with tarfile.open(archive) as tarred:
                yield from (name for name, _ in _tar_members(tarred, archive))


def is_image(name: str) -> bool:
    """Whether a file is named as an image is, and is not hidden."""
    return name.lower().endswith(_IMAGE_SUFFIXES) and not _is_hidden(name)


def printable(name: str) -> str:
    """Escapes the bytes of a file name that are not UTF-8, which no report could hold."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")


def _is_hidden(name: str) -> bool:
    """Whether a file is one that systems add to a folder, and that its owner does not see."""
    return any(part.startswith(".") or part == "__MACOSX" for part in name.split("/"))


@contextlib.contextmanager
def unpacking() -> Iterator[None]:
    """Turns the errors of a damaged archive or compressed file into a `UsageError`."""
    try:
        yield
    except PermissionError:
        raise
    except _READ_ERRORS as error:
        cause = str(error).splitlines()[0].rstrip(":") if str(error) else "it ends early"
        raise UsageError(
            f"The archive is truncated or damaged ({cause}). Copy or download it again."
        ) from error


def _walk(
    folder: Path, prefix: str = "", above: tuple[Path, ...] = ()
) -> Iterator[tuple[str, Path]]:
    """Yields every file below a folder. Follows symbolic links, except those that form a loop."""
    real = folder.resolve()
    if real in above:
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


def _zip_members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    # Windows PowerShell separates folders with backslashes.
    named = ((member.filename.replace("\\", "/"), member) for member in archive.infolist())
    return {_relative(name): member for name, member in named if not name.endswith("/")}


def _tar_members(archive: tarfile.TarFile, path: Path) -> Iterator[tuple[str, tarfile.TarInfo]]:
    packed = path.stat().st_size
    for member in archive:
        # Even a file that is skipped has to be unpacked, to reach the next one.
        require_unpacked(member.offset_data + member.size, packed)
        if not member.isdir():
            yield _relative(member.name), member


def _read_zip(path: Path, is_wanted: Callable[[str], bool]) -> dict[str, bytes]:
    with zipfile.ZipFile(path) as archive:
        members = _zip_members(archive)
        wanted = {name: member for name, member in members.items() if is_wanted(name)}
        size = sum(member.file_size for member in wanted.values())
        require_unpacked(size, path.stat().st_size)
        _MemoryBudget().spend(size)
        contents = dict.fromkeys(members, b"")
        for name, member in wanted.items():
            try:
                contents[name] = archive.read(member)
            except RuntimeError as error:
                raise UsageError(
                    f"{name} is encrypted, or compressed in a way that Python cannot read. "
                    "Extract the archive, and set data.source to what it holds."
                ) from error
    return contents


def _read_tar(path: Path, is_wanted: Callable[[str], bool]) -> dict[str, bytes]:
    contents = {}
    links = {}
    budget = _MemoryBudget()
    with tarfile.open(path) as archive:
        for name, member in _tar_members(archive, path):
            contents[name] = b""
            if not is_wanted(name):
                continue
            if member.islnk() or member.issym():
                base = posixpath.dirname(name) if member.issym() else ""
                links[name] = _relative(posixpath.join(base, member.linkname))
                continue
            file = archive.extractfile(member)
            if file:
                budget.spend(member.size)
                contents[name] = file.read()
        # tarfile takes a cut between two files for the end, and stops short of the checksum.
        assert archive.fileobj is not None
        if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError("its end is missing")
        while archive.fileobj.read(_STEP_BYTES):
            require_unpacked(archive.fileobj.tell(), path.stat().st_size)
    for name, target in links.items():
        if not contents.get(target):
            raise UsageError(
                f"{name} is a link to {target}, which is not an image in the archive. "
                "Pack the folder again with tar --dereference."
            )
        contents[name] = contents[target]
    return contents


def _relative(name: str) -> str:
    return posixpath.normpath(name).lstrip("/")


class Unpacked(NamedTuple):
    """A table's bytes, the suffix that gives their format, and notices of where they were."""

    content: bytes
    suffix: str
    notices: tuple[Notice, ...] = ()


def format_of(name: str) -> str:
    """Returns a file's suffix, without that of its compression.

    >>> format_of("Visits.CSV.gz"), format_of("visits")
    ('.csv', '')
    """
    stem, suffix = posixpath.splitext(name.lower())
    return posixpath.splitext(stem)[1] if suffix in DECOMPRESSORS else suffix


def _tables_among(names: Iterable[str]) -> list[str]:
    """Returns the files of an archive that could be its table."""
    suffixes = {name: posixpath.splitext(name.lower())[1] for name in names if not _is_hidden(name)}
    clear = [name for name, suffix in suffixes.items() if suffix in STRUCTURED + DELIMITED]
    plain = [name for name, suffix in suffixes.items() if suffix in PLAIN]
    about = ("readme", "license", "licence")
    return clear or [n for n in plain if not posixpath.basename(n).lower().startswith(about)]


def unpack(path: Path) -> Unpacked:
    """Reads a table's file, which may be compressed, or be the one table in an archive."""
    size = path.stat().st_size
    if path.name.lower().endswith(ARCHIVE_SUFFIXES):
        return _from_archive(path)
    if path.suffix.lower() not in DECOMPRESSORS:
        _require_room(size)
        return Unpacked(path.read_bytes(), format_of(path.name))
    chunks = []
    # The size that such a file states cannot be trusted, if it states one.
    with unpacking(), DECOMPRESSORS[path.suffix.lower()](path) as stream:
        while chunk := stream.read(_STEP_BYTES):
            chunks.append(chunk)
            unpacked = sum(map(len, chunks))
            require_unpacked(unpacked, size)
            _require_room(unpacked)
    return Unpacked(b"".join(chunks), format_of(path.name))


def _from_archive(path: Path) -> Unpacked:
    listing = list_files(path, lambda name: bool(_tables_among([name])))
    tables = _tables_among(listing.files)
    if len(tables) != 1:
        raise UsageError(
            f"The archive holds {counted(len(tables), 'table')} "
            f"({some(tables or listing.skipped) or 'it is empty'}). Extract it, and set "
            "data.source to the one file to read."
        )
    content = listing.files.pop(tables[0])
    assert isinstance(content, bytes)
    _require_room(len(content))
    others = sorted(name for name in (*listing.files, *listing.skipped) if not _is_hidden(name))
    text = f"Read {tables[0]!r} from the archive, and skipped {some(others)}."
    notices = (note("skipped_files", text, count=len(others)),) if others else ()
    return Unpacked(content, format_of(tables[0]), notices)


def _require_room(size: int) -> None:
    require_memory(_MEMORY_PER_BYTE * size, "Reading the file", SHRINK)
