"""Reads a model's folder. It holds only data, so that opening one never runs any code."""

import json
from pathlib import Path

import numpy as np
import pydantic

from entangle.data.arrays import read_npz
from entangle.errors import UsageError
from entangle.release import format_one, output_defense, serving
from entangle.release.serving import Serving
from entangle.store import checkpoints
from entangle.types import Variables

WEIGHTS = "model"
_COPY_AGAIN = "Copy the whole folder again."


def read(folder: Path) -> tuple[Serving, Variables | None]:
    """Returns how the model is used, and its module's variables unless it is an estimator."""
    file = _description_in(folder)
    try:
        stored = json.loads(file.read_bytes())
        if stored["format"] > serving.FORMAT and file.name == serving.FILE:
            raise UsageError(f"{file} is from a later release of Entangle. Upgrade, to use it.")
        if file.name == format_one.FILE:
            variables = _variables(folder)
            return format_one.describe(folder, stored, variables), variables
        described = pydantic.TypeAdapter(Serving).validate_python(stored)
    except UsageError:
        raise
    except (ValueError, LookupError, TypeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise UsageError(f"{file} is damaged ({cause}). {_COPY_AGAIN}") from error
    return described, None if described.estimator else _variables(folder)


def random_logits(folder: Path) -> np.ndarray | None:
    """Returns the logits that an output defense draws from, if the folder's format has them."""
    if not (folder / serving.FILE).is_file():
        return None
    if not (file := folder / output_defense.FILE).is_file():
        raise UsageError(
            f"The model's output defense needs {file}, which is missing. {_COPY_AGAIN}"
        )
    return read_npz(file)["logits"]


def _description_in(folder: Path) -> Path:
    names = serving.FILE, format_one.FILE
    for file in (folder / name for name in names if (folder / name).is_file()):
        return file
    if any((folder.parent / name).is_file() for name in names):
        raise UsageError(f"{folder} is only part of a model. Pass its folder, {folder.parent}.")
    what = f"has no {serving.FILE}" if folder.is_dir() else "is not a folder"
    if (folder / "results.json").is_file():
        what = "is a study's workdir"
    raise UsageError(f"{folder} {what}. Pass a model's folder, from `entangle ship` or `protect`.")


def _variables(folder: Path) -> Variables:
    checkpoints.require_plain_path(folder)
    try:
        return checkpoints.load(folder / WEIGHTS)
    except Exception as error:  # orbax has many errors for a damaged checkpoint.
        raise UsageError(
            f"The weights in {folder / WEIGHTS} are missing or damaged ({type(error).__name__}). "
            f"{_COPY_AGAIN}"
        ) from error
