"""Reads a model's folder. It holds only data, so that opening one never runs any code."""

import json
from pathlib import Path

import numpy as np
import pydantic

from entangle import files
from entangle.data.arrays import read_npz
from entangle.data.encoder import Encoder
from entangle.errors import UsageError
from entangle.models.network import Network
from entangle.progress import say
from entangle.release import legacy, serving
from entangle.release.serving import Serving
from entangle.store import checkpoints
from entangle.types import Json, Variables

_COPY_AGAIN = "Copy the whole folder again."


def read(folder: Path) -> tuple[Serving, Variables | None]:
    """Returns how the model is used, and its module's variables unless it is an estimator."""
    file = _description_in(folder)
    variables: Variables | None
    try:
        stored = json.loads(file.read_bytes())
        if file.name == legacy.FILE:
            if stored["format"] != 1:
                raise UsageError(f"{folder / serving.FILE} is missing. {_COPY_AGAIN}")
            variables = _variables(folder)
            described = legacy.describe(folder, stored, variables)
        else:
            described = _checked(folder, stored)
            variables = None if described.estimator else _variables(folder)
    except UsageError:
        raise
    except (ValueError, LookupError, TypeError) as error:
        cause = " ".join(str(error).split())[:200]
        raise UsageError(f"{file} is damaged ({cause}). {_COPY_AGAIN}") from error
    warning = legacy.warning(folder, described)
    if warning:
        say(warning)
    return described, variables


def _checked(folder: Path, stored: Json) -> Serving:
    """Returns the content of `serving.json`, if that and the files that it lists are whole."""
    if stored["format"] > serving.FORMAT:
        raise UsageError(
            f"{folder / serving.FILE} is from a later release of Entangle, or is damaged. "
            "Upgrade, to use it."
        )
    if not legacy.predates_checksums(stored) and stored.get("checksum") != serving.checksum_of(
        stored
    ):
        raise ValueError("it has changed since it was written")
    described = pydantic.TypeAdapter(Serving).validate_python(stored)
    for name, expected in described.checksums.items():
        if not (folder / name).is_file() or files.checksum(folder / name) != expected:
            raise UsageError(f"{folder / name} is missing or damaged. {_COPY_AGAIN}")
    return described


def random_logits(
    folder: Path, network: Network, variables: Variables, encoder: Encoder
) -> np.ndarray:
    """Returns the logits that an output defense draws from."""
    if not (folder / serving.FILE).is_file():
        return serving.random_logits(network, variables, legacy.usual_range(encoder))
    file = folder / serving.LOGITS_FILE
    if not file.is_file():
        raise UsageError(f"{file} is missing, and the output defense needs it. {_COPY_AGAIN}")
    return read_npz(file)["logits"]


def _description_in(folder: Path) -> Path:
    names = serving.FILE, legacy.FILE
    for name in names:
        if (folder / name).is_file():
            return folder / name
    if any((folder.parent / name).is_file() for name in names):
        raise UsageError(f"{folder} is only part of a model. Pass its folder, {folder.parent}.")
    what = f"has no {serving.FILE}" if folder.is_dir() else "is not a folder"
    if (folder / "results.json").is_file():
        what = "is a study's workdir"
    raise UsageError(f"{folder} {what}. Pass a model's folder, from `entangle ship` or `protect`.")


def _variables(folder: Path) -> Variables:
    checkpoints.require_plain_path(folder)
    try:
        return checkpoints.load(folder / serving.WEIGHTS)
    except Exception as error:  # orbax has many errors for a damaged checkpoint.
        raise UsageError(
            f"The weights in {folder / serving.WEIGHTS} are missing or damaged "
            f"({type(error).__name__}). {_COPY_AGAIN}"
        ) from error
