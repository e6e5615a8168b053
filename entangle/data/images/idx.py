"""Reads IDX files, the format of MNIST and its relatives."""

import gzip
import io
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from entangle.data.arrays import from_arrays, join, joined
from entangle.data.dataset import Dataset
from entangle.data.limits import require_memory
from entangle.errors import UsageError
from entangle.messages import errors_naming, some

_NAME = re.compile(r"(?P<split>(?!\.).*)(?P<role>images|labels)[-._]idx\d(-\w+)?(\.gz)?", re.I)
_SPLIT = re.compile(r"train|t10k|test|valid(ation)?|val", re.I)
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_CHUNK_BYTES = 2**24


def is_idx(path: Path) -> bool:
    """Whether a path is named like an IDX file, or is a folder that holds one."""
    return bool(
        _files_by_split(path, "images|labels") if path.is_dir() else _NAME.fullmatch(path.name)
    )


def read_idx(path: Path) -> Dataset:
    """Reads one images file and the labels beside it, or joins all such pairs of a folder."""
    with errors_naming(path):
        images = {}
        labels = {}
        for images_path, labels_path in _pairs(path):
            x = images[images_path.name] = read_idx_array(images_path)
            y = labels[labels_path.name] = read_idx_array(labels_path)
            if len(x) != len(y):
                raise UsageError(
                    f"{images_path.name} has {len(x):,} records, but {labels_path.name} has "
                    f"{len(y):,}. Use the two files of one split."
                )
        return from_arrays(join(images), join(labels)).after(joined(list(images)))


def _files_by_split(folder: Path, role: str) -> dict[str, Path]:
    """Returns each split's images or labels file. A plain file wins over a gzipped copy."""
    files = {}
    for path in sorted(folder.iterdir(), reverse=True):
        match = _NAME.fullmatch(path.name)
        if match and re.fullmatch(role, match["role"], re.I) and path.is_file():
            files[match["split"]] = path
    return files


def _pairs(path: Path) -> list[tuple[Path, Path]]:
    folder = path if path.is_dir() else path.parent
    images = _files_by_split(folder, "images")
    labels = _files_by_split(folder, "labels")
    splits = sorted({*images, *labels}, key=lambda split: ("train" not in split.lower(), split))
    match = _NAME.fullmatch(path.name)
    if match and not path.is_dir():
        splits = [match["split"]]
        (images if match["role"].lower() == "images" else labels)[match["split"]] = path
    if len({_SPLIT.sub("", split) for split in splits}) > 1:
        raise UsageError(
            f"The folder holds more than one data set: {some(splits)}. Set data.source to one "
            "images file, or give each data set a folder of its own."
        )
    for split in splits:
        if split not in images or split not in labels:
            present = images.get(split) or labels[split]
            role = "labels" if split in images else "images"
            example = f"{split}{role}-idx{1 if role == 'labels' else 3}-ubyte"
            raise UsageError(f"{present.name} has no {role}. Put {example} or its .gz beside it.")
    return [(images[split], labels[split]) for split in splits]


def read_idx_array(path: Path) -> np.ndarray:
    """Reads the one array of an IDX file."""
    with path.open("rb") as raw:
        # Browsers unpack a download and keep its .gz, so the content decides.
        is_gzip = raw.peek(2).startswith(b"\x1f\x8b")
        try:
            return _parse(gzip.GzipFile(fileobj=raw) if is_gzip else raw, path.name)
        except (EOFError, struct.error, zlib.error, gzip.BadGzipFile) as error:
            cause = "its header is cut off" if isinstance(error, struct.error) else error
            raise UsageError(
                f"{path.name} is truncated or damaged ({cause}). Copy or download it again."
            ) from error


def _parse(file: io.BufferedIOBase, name: str) -> np.ndarray:
    zero, code, rank = struct.unpack(">HBB", file.read(4))
    if zero or code not in _TYPES or not 1 <= rank <= 4:
        raise UsageError(f"{name} does not start as an IDX file does. Copy or download it again.")
    shape = struct.unpack(f">{rank}I", file.read(4 * rank))
    dtype = np.dtype(_TYPES[code])
    size = math.prod(shape) * dtype.itemsize
    remedy = "Download it again if that shape is wrong, or use a machine with more memory."
    require_memory(size, f"Reading {name}, of shape {shape},", remedy)
    data = np.empty(size, np.uint8)
    # In chunks, because gzip would otherwise hold a second copy of everything.
    chunks = (data[start : start + _CHUNK_BYTES] for start in range(0, size, _CHUNK_BYTES))
    size_read = sum(file.readinto(chunk.data) for chunk in chunks)
    if size_read < size or file.read(1):
        held = f"{size_read:,}" if size_read < size else "more"
        raise EOFError(f"its header promises {size:,} bytes, and it holds {held}")
    return data.view(dtype).reshape(shape)
