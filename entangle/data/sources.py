"""Picks the reader for a `data.source`, and imports only the libraries that it needs."""

import functools
import importlib.util
from collections.abc import Callable
from pathlib import Path

import numpy as np

from entangle.data.archives import (
    ARCHIVE_SUFFIXES,
    DECOMPRESSORS,
    DELIMITED,
    JSON_LINES,
    PLAIN,
    STRUCTURED,
    format_of,
    holds_table,
)
from entangle.data.arrays import read_arrays
from entangle.data.dataset import Dataset
from entangle.data.images.idx import is_idx, read_idx
from entangle.data.texts.reader import Texts, read_text_files
from entangle.errors import UsageError
from entangle.messages import errors_naming

_TABLE_SUFFIXES = STRUCTURED + DELIMITED + PLAIN
#: The files in which each line or row is one text. Any other holds plain text.
RECORD_SUFFIXES = (
    *(suffix + packing for suffix in STRUCTURED for packing in ("", *DECOMPRESSORS)),
    *ARCHIVE_SUFFIXES,
)


def read_digits() -> Dataset:
    """Reads scikit-learn's 1,797 handwritten digits, with each pixel standardized."""
    # Importing scikit-learn takes a second, and finding its file does not.
    package = importlib.util.find_spec("sklearn")
    if package is None or package.origin is None:
        raise ModuleNotFoundError("The digits come with scikit-learn. Install it.", name="sklearn")
    table = np.loadtxt(Path(package.origin).parent / "datasets/data/digits.csv.gz", delimiter=",")
    inputs = table[:, :-1]
    labels = table[:, -1]
    scale = np.where(inputs.std(0) > 0, inputs.std(0), 1)
    return Dataset(
        inputs=((inputs - inputs.mean(0)) / scale).astype(np.float32),
        labels=labels.astype(np.int32),
        classes=tuple("0123456789"),
        rows=np.arange(len(labels)),
    )


def reader_for(
    source: str, *, as_text: bool = False, labeled: bool = False
) -> Callable[..., Dataset | Texts]:
    """Returns the function that reads a source, as a `Dataset` or as `Texts`.

    The function's keyword arguments are exactly the options that apply to that source.

    Args:
        source: The path of a file or folder, `tfds:NAME`, or `digits`.
        as_text: Whether to read a table, file or folder as texts.
        labeled: Whether the records have labels. JSON Lines then hold a table, if not texts.

    Raises:
        UsageError: If the source does not exist, or its format is unknown.
    """
    if source == "digits":
        return read_digits
    if source.startswith("tfds:"):
        from entangle.data.tfds import read_tfds

        return functools.partial(read_tfds, source.removeprefix("tfds:"))
    path = Path(source).expanduser()
    with errors_naming(path):
        exists = bool(source) and path.exists()
        if exists and is_idx(path):
            return functools.partial(read_idx, path)
    if not exists:
        raise UsageError(
            f"data.source is {source!r}, and there is no such file. Set --config.data.source to "
            "the path of your data, tfds:NAME, or 'digits' for the built-in set."
        )
    name = path.name.lower()
    if as_text and labeled:
        if path.is_dir():
            raise UsageError(
                f"{source} is a folder, and labeled texts must be in one table, such as a CSV file "
                "with the columns text and label."
            )
        from entangle.data.texts.records import read_labeled_texts

        return functools.partial(read_labeled_texts, path)
    holds_texts = as_text or (format_of(name) in JSON_LINES and not labeled)
    if holds_texts and name.endswith(RECORD_SUFFIXES):
        from entangle.data.texts.records import read_json_lines, read_text_column

        is_lines = name.endswith(JSON_LINES)
        return functools.partial(read_json_lines if is_lines else read_text_column, path)
    if holds_texts:
        return functools.partial(read_text_files, path)
    is_archive = name.endswith(ARCHIVE_SUFFIXES)
    with errors_naming(path):
        if path.is_dir() or (is_archive and not holds_table(path)):
            from entangle.data.images.reader import has_images, read_images

            of_texts = path.is_dir() and not has_images(path)
            return functools.partial(read_text_files if of_texts else read_images, path)
    if is_archive or format_of(name) in _TABLE_SUFFIXES:
        from entangle.data.tables.reader import read_table

        return functools.partial(read_table, path)
    if name.endswith(".npz"):
        return functools.partial(read_arrays, path)
    raise UsageError(
        f"Cannot tell the format of {source}. If it is delimited text, rename it to .csv. "
        f"Otherwise save it as a table ({', '.join(STRUCTURED)}), an .npz, IDX files, a folder of "
        f"texts, or class folders of images, which may be in a {', '.join(ARCHIVE_SUFFIXES)}."
    )
