"""`serving.json`: all that it takes to use the model beside it, and nothing about any record."""

import dataclasses
import hashlib
import json
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeAlias, cast

import numpy as np
import pydantic

from entangle import files
from entangle.data.answers import AnyAnswers
from entangle.data.array_encoder import ArrayEncoder
from entangle.data.images.encoder import ImageEncoder
from entangle.data.tables.encoder import TableEncoder
from entangle.data.texts.encoder import TextEncoder
from entangle.release import descriptions
from entangle.release.descriptions import ModuleDescription, OutputDefense
from entangle.types import Json, Variables

if TYPE_CHECKING:  # Only writing needs these, and reading must not import the planner.
    from entangle.plan.arm import Arm
    from entangle.tasks import Task

FORMAT = 2
FILE = "serving.json"
WEIGHTS = "model"
AnyEncoder: TypeAlias = TableEncoder | ArrayEncoder | ImageEncoder | TextEncoder


@dataclasses.dataclass(frozen=True)
class EstimatorDescription:
    """An outside estimator, which its user keeps.

    Attributes:
        name: The name of its class.
        seen: The indices of the classes that its training records have.
    """

    name: str
    seen: tuple[int, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Serving:
    """The content of `serving.json`. It has either a module or an estimator.

    Attributes:
        checksums: The SHA-256 of each file that the model needs, by its path in the folder.
    """

    format: int = FORMAT
    inputs: Annotated[AnyEncoder, pydantic.Field(discriminator="kind")]
    answers: Annotated[AnyAnswers, pydantic.Field(discriminator="kind")]
    module: ModuleDescription | None = None
    estimator: EstimatorDescription | None = None
    output_defense: OutputDefense | None = None
    checksums: dict[str, str] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        if (self.module is None) == (self.estimator is None):
            raise ValueError("it must have either a module or an estimator")


def write(folder: Path, task: "Task", arm: "Arm", variables: Variables | None) -> None:
    """Writes `serving.json`, and the files that it needs, beside the caller's `model/`.

    Args:
        folder: The model's folder, which exists.
        task: The data that the model was trained on.
        arm: The arm that made the model.
        variables: The model's variables, or None for an outside estimator.
    """
    data = arm.base_model.workload.data
    module = None
    estimator = None
    masking = None
    if variables is None or arm.recipe is None:
        seen = np.unique(data.pool[1]).tolist() if task.class_names else []
        estimator = EstimatorDescription(type(arm.settings.procedure).__name__, tuple(seen))
    else:
        network = arm.base_model.architecture.network
        defense = arm.recipe.defense
        module = ModuleDescription.of(network, arm.settings, variables, task.encoder)
        if defense.masks_outputs:
            masking = OutputDefense.of(defense)
            records = data.reference[0] if len(data.reference[0]) else data.pool[0]
            logits = descriptions.random_logits(network, variables, records)
            np.savez(folder / descriptions.LOGITS_FILE, logits=logits)
    for name, source in task.encoder_files.items():
        shutil.copyfile(source, folder / name)
    needed = (folder / name for name in (WEIGHTS, descriptions.LOGITS_FILE, *task.encoder_files))
    paths = (path for entry in needed for path in files.files_in(entry))
    serving = Serving(
        inputs=cast(AnyEncoder, task.encoder),
        answers=task.answers,
        module=module,
        estimator=estimator,
        output_defense=masking,
        checksums={path.relative_to(folder).as_posix(): files.checksum(path) for path in paths},
    )
    content = dataclasses.asdict(serving)
    content["checksum"] = checksum_of(content)
    (folder / FILE).write_text(files.to_json(content), encoding="utf-8")


def checksum_of(content: Json) -> str:
    """Hashes all of `serving.json` but its own `checksum`, whatever its spacing and line ends."""
    others = {key: value for key, value in content.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(others, sort_keys=True).encode()).hexdigest()


def name_of(folder: Path) -> str:
    """Returns a name for the model in a folder, which no other model has."""
    return checksum_of(json.loads((folder / FILE).read_bytes()))[:16]
