"""Tells a table's format by its name, and takes it out of an archive or a compressed file."""

import bz2
import gzip
import lzma
import posixpath
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from entangle.data.limits import require_memory, require_unpacked
from entangle.data.listing import ARCHIVE_SUFFIXES, is_hidden, list_files, unpacking
from entangle.data.messages import counted, some
from entangle.errors import UsageError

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
SHRINK = "Keep fewer rows or columns in the file, or use a machine with more memory."

_STEP_BYTES = 2**24
# Text takes up to four bytes a character, next to the raw bytes and the cells.
_MEMORY_PER_BYTE = 8


class Unpacked(NamedTuple):
    """A table's bytes, the suffix that gives their format, and notes on where they were."""

    content: bytes
    suffix: str
    notes: tuple[str, ...] = ()


def format_of(name: str) -> str:
    """Returns a file's suffix, without that of its compression.

    >>> format_of("Visits.CSV.gz"), format_of("visits")
    ('.csv', '')
    """
    stem, suffix = posixpath.splitext(name.lower())
    return posixpath.splitext(stem)[1] if suffix in DECOMPRESSORS else suffix


def tables_among(names: Iterable[str]) -> list[str]:
    """Returns the files of an archive that could be its table."""
    suffixes = {name: posixpath.splitext(name.lower())[1] for name in names if not is_hidden(name)}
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
    listing = list_files(path, lambda name: bool(tables_among([name])))
    tables = tables_among(listing.files)
    if len(tables) != 1:
        raise UsageError(
            f"The archive holds {counted(len(tables), 'table')} "
            f"({some(tables or listing.skipped) or 'it is empty'}). Extract it, and set "
            "data.source to the one file to read."
        )
    content = listing.files.pop(tables[0])
    assert isinstance(content, bytes)
    _require_room(len(content))
    others = sorted(name for name in (*listing.files, *listing.skipped) if not is_hidden(name))
    notes = [f"Read {tables[0]!r} from the archive, and skipped {some(others)}."] if others else []
    return Unpacked(content, format_of(tables[0]), tuple(notes))


def _require_room(size: int) -> None:
    require_memory(_MEMORY_PER_BYTE * size, "Reading the file", SHRINK)
