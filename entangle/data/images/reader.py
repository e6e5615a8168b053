"""Reads images that are sorted into a folder for each class."""

import dataclasses
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import PIL

from entangle.data.archives import Listing, is_image, list_files, printable
from entangle.data.arrays import require_classes
from entangle.data.cache import cached
from entangle.data.dataset import Dataset, counting, naming
from entangle.data.images.encoder import Resizing, decode_images
from entangle.errors import UsageError
from entangle.files import checksum
from entangle.messages import Notice, errors_naming, some

_SPLIT = re.compile(
    r"(.*[-_ ])?(train(ing)?|val(id(ation)?)?|dev|eval|test(ing)?)([-_ ]?(set|data|images))?",
    re.IGNORECASE,
)
_REMEDY = "Put the images in one folder per class, such as cat/1.jpg and dog/1.jpg."

#: For each file, the folders above it that are not yet accounted for.
Folders = dict[str, list[str]]


class Classes(NamedTuple):
    """The class of each file, by its path, and notices for the user."""

    of_file: dict[str, str]
    notices: list[Notice]


def find_classes(names: Collection[str]) -> Classes:
    """Returns the class of each image, and skips images that are in no class folder.

    Paths have the form `[wrappers/][split/]class/[subfolders/]file`.

    >>> find_classes(["pets/train/cat/1.jpg", "pets/train/dog/puppy/1.jpg"]).of_file
    {'pets/train/cat/1.jpg': 'cat', 'pets/train/dog/puppy/1.jpg': 'dog'}
    """
    if not names:
        raise UsageError(f"Found no images. {_REMEDY}")
    folders = {name: name.split("/")[:-1] for name in names}
    while len(_outermost(folders.values())) == 1 and _outermost(f[1:] for f in folders.values()):
        folders = {name: parts[1:] for name, parts in folders.items()}

    notices: list[Notice] = []
    outermost = _outermost(folders.values())
    splits = [folder for folder in outermost if _SPLIT.fullmatch(folder)]
    # A folder of trains next to one of cars is a class: a split holds class folders.
    nested = _outermost(f[1:] for f in folders.values() if f and f[0] in splits)
    if splits == outermost or len(nested) > 1:
        others = [folder for folder in outermost if folder not in splits]
        if others:
            raise UsageError(
                f"The folders {some(splits)} look like splits, but {some(others)} do not. "
                "Move those away, or set data.source to one folder of class folders."
            )
        folders, notices = _join_splits(folders, splits)

    of_file = {name: parts[0] for name, parts in folders.items() if parts}
    if not of_file:
        raise UsageError(f"No image is in a class folder: {some(list(names), 3)}. {_REMEDY}")
    loose = [name for name in names if name not in of_file]
    notices += counting("dropped_unlabeled", "Skipped {} in no class folder", "image", loose)
    return Classes(of_file, notices)


def _outermost(paths: Iterable[list[str]]) -> list[str]:
    return sorted({parts[0] for parts in paths if parts})


def _join_splits(folders: Folders, splits: list[str]) -> tuple[Folders, list[Notice]]:
    inner: Folders = {}
    classes: dict[str, set[str]] = {split: set() for split in splits}
    for name, parts in folders.items():
        # Extracting train.zip into train/ repeats the name.
        inner[name] = parts[2:] if parts[2:] and parts[0] == parts[1] else parts[1:]
        if inner[name]:
            classes[parts[0]].add(inner[name][0])
    classes = {split: names for split, names in classes.items() if names}
    if len(classes) < 2:
        return inner, []
    widest = max(classes, key=lambda split: len(classes[split]))
    for split, names in classes.items():
        if names.isdisjoint(classes[widest]):
            raise UsageError(
                f"The split {split!r} has the folders {some(sorted(names))}, and none is a class "
                f"of {widest!r}. Sort it into the same classes, or set data.source to one split."
            )
    notices = naming("joined_splits", "Joined the splits", "splits", list(classes))
    partial = sorted(set.union(*classes.values()) - set.intersection(*classes.values()))
    lead = "Some classes are not in every split:"
    notices += naming("classes_not_in_every_split", lead, "classes", partial)
    return inner, notices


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
    checksums = []
    for name in listing.files:
        with errors_naming(name):
            checksums.append((name, checksum(folder / name)))
    return checksums


def has_images(folder: Path) -> bool:
    """Whether a folder holds images and not texts: at least a third of its files are images."""
    listing = list_files(folder, is_image)
    return 2 * len(listing.files) >= sum("/." not in f"/{name}" for name in listing.skipped)


def _decode(listing: Listing, image_size: int | None, resizing: Resizing | None) -> Dataset:
    of_file, notices = find_classes(listing.files)
    notices += counting("skipped_files", "Skipped {}", "hidden or non-image file", listing.skipped)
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
        notices=(*notices, *changes),
    )
