"""Picks the reader for a `data.source`, and imports only the libraries that it needs."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from entangle.data.arrays import read_arrays
from entangle.data.digits import read_digits
from entangle.data.images.idx import is_idx, read_idx
from entangle.data.listing import ARCHIVE_SUFFIXES
from entangle.data.messages import errors_naming
from entangle.data.texts.reader import read_json_lines, read_text_column, read_text_files
from entangle.errors import UsageError

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet")
#: The files in which each line or row is one text. Any other holds plain text.
RECORD_SUFFIXES = (".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")


def reader_for(source: str, *, as_text: bool = False) -> Callable[..., Any]:
    """Returns the function that reads a source, as a `Dataset` or as `Texts`.

    The function's keyword arguments are exactly the options that apply to that source.

    Args:
        source: The path of a file or folder, `tfds:NAME`, or `digits`.
        as_text: Whether to read a table, file or folder as texts for a language model.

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
            f"data.source is {source!r}, and there is no such file. "
            "Pass the path of your data, tfds:NAME, or 'digits' for the built-in set."
        )
    name = path.name.lower()
    if name.endswith((".jsonl", ".ndjson")):
        return functools.partial(read_json_lines, path)
    if as_text:
        is_table = name.endswith(RECORD_SUFFIXES)
        return functools.partial(read_text_column if is_table else read_text_files, path)
    if path.is_dir() or name.endswith(ARCHIVE_SUFFIXES):
        from entangle.data.images.reader import has_images, read_images

        with errors_naming(path):
            of_texts = path.is_dir() and not has_images(path)
        return functools.partial(read_text_files if of_texts else read_images, path)
    if name.endswith(TABLE_SUFFIXES):
        from entangle.data.tables.reader import read_table

        return functools.partial(read_table, path)
    if name.endswith(".npz"):
        return functools.partial(read_arrays, path)
    raise UsageError(
        f"Cannot tell the format of {source}. Use a table ({', '.join(TABLE_SUFFIXES)}), an .npz, "
        "IDX files, JSON Lines, a folder of texts, or class folders of images, "
        f"which may be in a {', '.join(ARCHIVE_SUFFIXES)}."
    )
