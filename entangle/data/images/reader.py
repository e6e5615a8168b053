"""Reads a folder or an archive of images, with one folder per class."""

import dataclasses
from pathlib import Path

import numpy as np
import PIL

from entangle.data.cache import cached
from entangle.data.dataset import Dataset
from entangle.data.images.class_folders import find_classes
from entangle.data.images.pixels import decode_images
from entangle.data.images.resizing import Resizing
from entangle.data.labels import require_classes
from entangle.data.listing import IMAGE_SUFFIXES, Listing, is_hidden, list_files
from entangle.data.messages import counted, errors_naming, some
from entangle.files import checksum


def read_images(
    path: Path, *, image_size: int | None = None, resizing: Resizing | None = None
) -> Dataset:
    """Reads images in the order of their paths. The rules are in docs/reference/data.md.

    Args:
        path: A folder, or a tar or zip archive.
        image_size: The side of the square to resize to. By default, the most common size is kept.
        resizing: A pretrained model's way of resizing, which takes the place of `image_size`.

    Raises:
        UsageError: If a file is damaged, the folders name no classes, or the images are too large.
    """
    with errors_naming(path):
        size = dataclasses.astuple(resizing) if resizing else image_size
        listing = list_files(path, is_image) if path.is_dir() else None
        content = [_checksums(path, listing), listing.skipped] if listing else [checksum(path)]
        dataset = cached(
            ["images", PIL.__version__, size, *content],
            lambda: _decode(listing or list_files(path, is_image), image_size, resizing),
        )
    return dataclasses.replace(dataset, resizing=resizing)


def _checksums(folder: Path, listing: Listing) -> list[tuple[str, str]]:
    found = []
    for name in listing.files:
        with errors_naming(name):
            found.append((name, checksum(folder / name)))
    return found


def has_images(folder: Path) -> bool:
    """Whether a folder holds images and not texts: at least a third of its files are images."""
    listing = list_files(folder, is_image)
    return 2 * len(listing.files) >= sum("/." not in f"/{name}" for name in listing.skipped)


def is_image(name: str) -> bool:
    """Whether a file is named as an image is, and is not hidden."""
    return name.lower().endswith(IMAGE_SUFFIXES) and not is_hidden(name)


def _decode(listing: Listing, image_size: int | None, resizing: Resizing | None) -> Dataset:
    of_file, notes = find_classes(listing.files)
    if stray := listing.skipped:
        notes.append(f"Skipped {counted(len(stray), 'hidden or non-image file')}: {some(stray)}.")
    classes = sorted(set(of_file.values()))
    if all(name.isdecimal() for name in classes):
        classes.sort(key=int)  # As in a table: 2 comes before 10.
    require_classes(classes)
    indices = {name: index for index, name in enumerate(classes)}
    files = {name: listing.files[name] for name in of_file}
    pixels, changes = decode_images(files, image_size, resizing)
    return Dataset(
        inputs=pixels,
        labels=np.array([indices[name] for name in of_file.values()], np.int32),
        classes=tuple(map(printable, classes)),
        rows=np.arange(len(pixels), dtype=np.int64),
        ids=np.array([printable(name) for name in of_file]),
        notes=(*notes, *changes),
    )


def printable(name: str) -> str:
    """Escapes the bytes of a file name that are not UTF-8, which no report could hold."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")
