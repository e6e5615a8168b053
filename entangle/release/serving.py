"""`serving.json`: all that it takes to use the model beside it, and nothing about any record.

It describes the model's module and its output defense as data, from which they are built again.
`release` needs the model's logits on random inputs, which are drawn within the range of real
records. A folder keeps a fixed set of such logits, and so neither the records nor their range.
"""

import dataclasses
import hashlib
import json
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Self, TypeAlias, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pydantic
from flax import nnx

from entangle import files
from entangle.components import class_of, is_plain, recorded, setting_fields, settings_of
from entangle.data.answers import AnyAnswers
from entangle.data.array_encoder import ArrayEncoder
from entangle.data.dataset import Layout
from entangle.data.encoder import Encoder
from entangle.data.images.encoder import ImageEncoder
from entangle.data.tables.encoder import FrameEncoder, TableEncoder
from entangle.data.texts.encoder import TextEncoder
from entangle.defenses import DEFENSES, Defense
from entangle.engine.estimators import InputForm
from entangle.engine.stages import digest
from entangle.errors import UsageError, choose, running_users_code
from entangle.models import ALL_MODELS
from entangle.models.network import (
    Network,
    as_floats,
    imported,
    mismatch,
    sample_inputs,
)
from entangle.models.own import class_name, own_module
from entangle.numerics import trees
from entangle.settings.arms import ArmSettings
from entangle.settings.components import is_built_in
from entangle.settings.fields import ModelFields
from entangle.types import Array, Json, Variables

if TYPE_CHECKING:  # Only writing needs these, and reading must not import the planner.
    from entangle.plan.arm import Arm
    from entangle.plan.estimators import FitEstimator
    from entangle.tasks import Task


def _resolved(given: object) -> object:
    """Imports what the caller names as `package:name`, and returns anything else as it is."""
    if not isinstance(given, str):
        return given
    with running_users_code(f"Importing {given}", "Write it as package:name."):
        return imported(given)


def _loaded_module(name: str) -> object:
    """Returns what a folder names, only if it is a module that this program has loaded itself."""
    package, _, attribute = name.partition(":")
    value = vars(sys.modules[package]).get(attribute) if package in sys.modules else None
    return value if issubclass(class_of(value), nn.Module | nnx.Module) else None


def _with_tuples(stored: Json) -> Json:
    return {key: tuple(v) if isinstance(v, list) else v for key, v in stored.items()}


_SAMPLE_OUTPUTS = 16
#: How far those outputs may move, as a share of the largest. Devices round differently.
_TOLERANCE = 0.05


@dataclasses.dataclass(frozen=True)
class ModuleDescription:
    """One of our models with its fields, or the name of a user's own.

    Attributes:
        name: A key of `ALL_MODELS`, or for a user's module, its class or its `package:name`.
        options: The fields of a built-in model. A user's module has None.
        trainable: As in `Network`.
        sample_outputs: What a user's module gives for `sample_inputs`. They tell it from another
            module whose weights have the same shapes.
    """

    name: str
    options: Json | None = None
    trainable: tuple[str, ...] | None = None
    sample_outputs: tuple[float, ...] = ()

    @classmethod
    def of(
        cls, network: Network, settings: ArmSettings, variables: Variables, encoder: Encoder
    ) -> Self:
        """Describes the network that an arm with these settings trained."""
        module = network.module
        names = {kind: name for name, kind in ALL_MODELS.items()}
        fields = (f.name for f in dataclasses.fields(module) if f.name not in ("parent", "name"))
        options = {name: getattr(module, name) for name in fields}
        if type(module) in names and all(map(is_plain, options.values())):
            return cls(names[type(module)], recorded(options), network.trainable)
        given = settings.keywords.get("module", settings.shared.values[ModelFields.module.path])
        name = given if isinstance(given, str) and given else class_name(module)
        outputs = _sample_outputs(network, variables, encoder).tolist()
        return cls(name, None, network.trainable, tuple(outputs))

    def network(self, given: object, outputs: int) -> Network:
        """Builds the network, from the caller's module if there is one."""
        if given is None and self.options is not None:
            with running_users_code(f"Building the model {self.name}", "Upgrade Entangle."):
                given = choose("model", self.name, ALL_MODELS)(**_with_tuples(self.options))
        if given is None:
            given = _loaded_module(self.name)
        if given is None:
            named = self.name if ":" in self.name else f"PACKAGE:{self.name}"
            raise UsageError(
                f"This model was made with the module {self.name}, and Entangle never imports code "
                f"that a folder names. If you trust that code, pass --module={named}, or in "
                "Python, entangle.load(folder, module=...)."
            )
        return Network(own_module(_resolved(given), outputs), self.trainable)

    def check(self, network: Network, variables: Variables, encoder: Encoder) -> None:
        """Raises unless the variables are those of this network, on inputs of this form."""
        what = f"The module {class_name(network.module)}, on records of shape {encoder.shape},"
        remedy = "Use the module, its settings and the kind of records that made this model."
        with running_users_code(what, remedy):
            inputs = sample_inputs(encoder.shape, encoder.dtype)
            shapes = jax.eval_shape(network.init, jax.random.key(0), inputs)
        cause = mismatch(shapes, variables)
        if cause:
            raise UsageError(f"{what} does not fit the stored weights: {cause}. {remedy}")
        if self.sample_outputs:
            outputs = _sample_outputs(network, variables, encoder)
            scale = max(map(abs, self.sample_outputs))
            if not np.allclose(outputs, self.sample_outputs, rtol=0, atol=_TOLERANCE * scale):
                raise UsageError(f"{what} gives other outputs than {self.name} did. {remedy}")


def _sample_outputs(network: Network, variables: Variables, encoder: Encoder) -> np.ndarray:
    outputs = jax.jit(network.apply)(variables, sample_inputs(encoder.shape, encoder.dtype))
    return np.nan_to_num(outputs).ravel()[:_SAMPLE_OUTPUTS]


LOGITS_FILE = "random_logits.npz"
#: How many random inputs there are. A prime spreads the records evenly over them.
_DRAWS = 251
_MOST_LOGITS = 2**22
_BATCH_SIZE = 16
#: To pick a draw, inputs are rounded to steps of this size, of which so many fit in an int32.
_STEP = 2**-10
_STEPS = 2**29


@dataclasses.dataclass(frozen=True)
class OutputDefense:
    """A defense that changes what a model's users see.

    Attributes:
        name: A key of `DEFENSES`, or the name of a user's class.
        is_built_in: Whether it is one of ours.
        settings: Those of its settings that JSON can hold.
    """

    name: str
    is_built_in: bool
    settings: Json

    @classmethod
    def of(cls, defense: Defense) -> Self:
        """Describes a defense."""
        names = {kind: name for name, kind in DEFENSES.items()}
        name = names[type(defense)] if is_built_in(defense) else type(defense).__name__
        settings = {key: value for key, value in settings_of(defense).items() if is_plain(value)}
        return cls(name, is_built_in(defense), recorded(settings))

    def restored(self, given: object) -> Defense:
        """Returns the defense with its stored settings, from the caller's code if it needs any."""
        given = _resolved(given)
        if given is None and self.is_built_in:
            given = choose("defense", self.name, DEFENSES)
        kind = class_of(given)
        is_named = (
            DEFENSES.get(self.name) is kind if self.is_built_in else kind.__name__ == self.name
        )
        if not (is_named and issubclass(kind, Defense)):
            raise UsageError(
                f"This model's outputs must pass through the defense {self.name}. Pass "
                f"--defense=PACKAGE:{self.name}, or in Python, entangle.load(folder, defense=...)."
            )
        names = [field.name for field in setting_fields(kind) if field.name in self.settings]
        settings = _with_tuples({name: self.settings[name] for name in names})
        with running_users_code(f"The defense {self.name}", "Pass it with its settings."):
            return given.replace(**settings) if isinstance(given, Defense) else kind(**settings)


def released(defense: Defense, logits: Array, record: Array, draws: np.ndarray) -> Array:
    """Returns one record's released logits. It always gets the same draw, picked by its input."""
    count = len(draws)
    steps = jnp.floor(jnp.clip(record.astype(jnp.float32).ravel() / _STEP, -_STEPS, _STEPS))
    # Integers give the same checksum on every device, and in every exported form.
    weights = np.random.RandomState(0).randint(1, _DRAWS, record.size).astype(np.int32)

    def wrapped(values: Array) -> Array:  # Not %, which ONNX's converter fails on.
        return values - jax.lax.div(values, np.int32(count)) * count

    chosen = wrapped(wrapped(wrapped(steps.astype(jnp.int32) + _STEPS) * weights).sum())
    return defense.release(logits, jnp.take(draws, chosen[None], axis=0, mode="clip"))


def random_logits(network: Network, variables: Variables, records: np.ndarray) -> np.ndarray:
    """Returns the logits of inputs that are drawn evenly within the range of some records."""
    low, high = (np.asarray(as_floats(end)) for end in (records.min(0), records.max(0)))
    logits_per_input = jax.eval_shape(network.apply, variables, low[None]).size
    count = min(_DRAWS, max(_MOST_LOGITS // logits_per_input, 1))
    # With known draws, the range could be worked out from the logits.
    rng = np.random.default_rng(int(digest(records), 16))
    inputs = (low + (high - low) * rng.random((count, *low.shape), np.float32)).astype(low.dtype)

    @jax.jit
    def run(variables: Variables, inputs: jax.Array) -> jax.Array:
        return trees.in_batches(lambda batch: network.apply(variables, batch), inputs, _BATCH_SIZE)

    return np.asarray(run(variables, inputs))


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
        inputs: The form in which it takes records. None is `encoded` in a folder that predicts the
            most likely class, and not by the estimator's own `predict`.
        columns: Unless that is `encoded`, each column's index in the table, its name and its type.
            A type never lists its categories, which few people may hold.
        labels: What it calls each class, unless it counts those in `seen` from 0.
        is_in_units: Whether it predicts a quantity in the targets' units, and not standardized.
        has_names: Whether it has `feature_names_in_`, which tells it from one for another form.
    """

    name: str
    seen: tuple[int, ...]
    inputs: InputForm | None = None
    columns: tuple[tuple[int, str | int, str], ...] = ()
    labels: tuple[bool | int | float | str, ...] | None = None
    is_in_units: bool = False
    has_names: bool | None = None

    @classmethod
    def of(cls, fitting: "FitEstimator", seen: np.ndarray) -> Self:
        """Describes the estimator that an arm fits on some targets."""
        form = fitting.form
        frame = form.own
        columns = tuple(
            (index, name if isinstance(name, int) else str(name), dtype.name)
            for index, (name, dtype) in zip(
                form.columns, getattr(frame, "dtypes", {}).items(), strict=True
            )
        )
        written = form.labels.written
        is_quantity = form.labels.width == 1
        return cls(
            type(fitting.estimator).__name__,
            () if is_quantity else tuple(np.unique(seen).tolist()),
            form.kind,
            columns,
            None if written is None else tuple(written.tolist()),
            is_quantity and form.written is not None,
            fitting.has_names,
        )

    def encoder(self, inputs: Encoder) -> Encoder:
        """Returns what makes its inputs, given what would make a network's."""
        if not self.columns:
            return inputs
        indices, names, dtypes = zip(*self.columns, strict=True)
        layout = Layout(tuple(map(str, names)), indices, None, not isinstance(names[0], int))
        if isinstance(inputs, TableEncoder):
            layout = dataclasses.replace(inputs.layout, features=indices)
        return FrameEncoder.of(
            layout, dict(zip(names, dtypes, strict=True)), getattr(inputs, "columns", ())
        )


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
    if variables is None:
        estimator = EstimatorDescription.of(cast("FitEstimator", arm.model.procedure), data.pool[1])
    else:
        network = arm.base_model.architecture.network
        defense = arm.recipe.defense if arm.recipe else Defense()
        module = ModuleDescription.of(network, arm.settings, variables, task.encoder)
        if defense.masks_outputs:
            masking = OutputDefense.of(defense)
            records = data.reference[0] if len(data.reference[0]) else data.pool[0]
            logits = random_logits(network, variables, records)
            np.savez(folder / LOGITS_FILE, logits=logits)
    for name, source in task.encoder_files.items():
        shutil.copyfile(source, folder / name)
    needed = (folder / name for name in (WEIGHTS, LOGITS_FILE, *task.encoder_files))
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
