"""Opens the model folders of format 1, which may lack `serving.json` and may list rare values."""

import contextlib
import dataclasses
import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from entangle.data.answers import AnyAnswers, Classes, Perplexity, Quantity
from entangle.data.archives import ARCHIVE_SUFFIXES, is_image
from entangle.data.array_encoder import ArrayEncoder, array_of, holds_array
from entangle.data.arrays import as_images
from entangle.data.dataset import Layout
from entangle.data.encoder import Encoder, Notes, as_path
from entangle.data.images.encoder import ImageEncoder, image_files, usual_shape
from entangle.data.tables.encoder import TableEncoder
from entangle.data.tables.numbers import ANY_SYMBOL
from entangle.data.texts.encoder import TextEncoder
from entangle.data.texts.tokens import Bytes
from entangle.defenses import DEFENSES
from entangle.errors import UsageError
from entangle.messages import note, some
from entangle.models import MODELS, pretrained
from entangle.release.serving import ModuleDescription, OutputDefense, Serving
from entangle.settings.fields import DataFields
from entangle.types import Json, PyTree, Variables


@dataclasses.dataclass(frozen=True)
class Unsized:
    """What the weights and the config tell of the inputs.

    Attributes:
        values: How many numbers a record has.
        channels: How many channels an image has.
        image_size: The side to which the training images were resized.
    """

    values: int | None = None
    channels: int | None = None
    image_size: int | None = None

    def encoder_for(self, rows: object, notes: Notes) -> ArrayEncoder | ImageEncoder:
        """Returns the form that training would have given these records, or None of them."""
        if self.image_size and (self.channels or self.values):
            return self._images(self.image_size, self.image_size, 3)
        if rows is None or _is_table(rows):
            if not self.values:
                raise UsageError(
                    "The folder does not record the shape of its inputs. Give images or an array "
                    "like those that it was trained on; to an export, as its example."
                )
            return ArrayEncoder((self.values,))
        files = image_files(rows, notes)
        if files:
            height, width, channels = usual_shape(dict(files), self.image_size)
            text = (
                "The folder does not record the size of its training images, so it was taken to "
                f"be {width}×{height} pixels, the most common size of these."
            )
            notes.add(note("assumed", text))
            return self._images(height, width, channels)
        inputs = array_of(rows)
        if inputs.dtype == np.uint8 and inputs.ndim in (3, 4):
            return self._images(*as_images(inputs[:1])[0].shape[1:])
        is_flat = self.values and math.prod(inputs.shape[1:]) != self.values
        return ArrayEncoder((self.values,) if self.values and is_flat else inputs.shape[1:] or (1,))

    def _images(self, height: int, width: int, channels: int) -> ImageEncoder:
        if self.values in (height * width, 3 * height * width):
            channels = self.values // (height * width)
        return ImageEncoder((height, width, self.channels or channels))


def _is_table(rows: object) -> bool:
    path = as_path(rows)
    if not path or path.is_dir():
        return False
    name = path.name.lower()
    return not (holds_array(path) or is_image(name) or name.endswith(ARCHIVE_SUFFIXES))


FILE = "protect.json"
_CLASSES = "the label"


def describe(folder: Path, summary: Json, variables: Variables) -> Serving:
    """Returns what `serving.json` would hold, except that its inputs may be `Unsized`."""
    data = summary["config"]["data"]
    shared = summary["config"]["model"]
    used = summary["settings"]
    model = shared | {key: used[key] for key in shared if key in used}
    if "model" in used:
        model |= {"name": used["model"], "module": used.get("module")}
    inputs: Any
    answers: AnyAnswers
    if summary["classes"]:
        answers = Classes(tuple(summary["classes"]))
    elif summary.get("target"):
        answers = Quantity(**summary["target"])
    else:
        inputs, sizes = _texts(folder, data, bool(model["pretrained"]))
        answers = Perplexity(inputs.vocabulary, inputs.start)
        model = model | sizes
    if not isinstance(answers, Perplexity):
        model["name"] = model["name"] or ("cnn" if "Conv_0" in variables["params"] else "mlp")
        inputs = _table(summary["encoding"], data) or _unsized(model, data, variables["params"])
    module = _module(model, answers.outputs)
    defense = _defense(summary)
    return Serving(format=1, inputs=inputs, answers=answers, module=module, output_defense=defense)


def predates_checksums(stored: Json) -> bool:
    """Whether a `serving.json` was written before it had any."""
    return stored["format"] == 1 and not {"checksum", "checksums"} & stored.keys()


def usual_range(encoder: Encoder) -> np.ndarray:
    """Returns two records that span a plausible range, for a folder that has no random logits."""
    ends = (-1, 1) if np.dtype(encoder.dtype).kind == "f" else (0, 255)
    return np.stack([np.full(encoder.shape, end, encoder.dtype) for end in ends])


def warning(folder: Path, described: Serving) -> str | None:
    """Says which values a folder lists however few people hold them, if any."""
    listed = [name for name in _listed(described) if name != _CLASSES]
    names = list(dict.fromkeys([*listed, *_crowded(folder, described)]))
    if names:
        return (
            f"Warning: {folder} was written before rare categories were pooled. It names every "
            f"value of {some(names)}, however few people hold it. Do not publish it unchecked. To "
            "get a folder without rare values, make the model again."
        )
    return None


def refuse_rare(folder: Path, described: Serving) -> None:
    """Raises if the folder surely lists a value that few people hold."""
    crowded = _crowded(folder, described)
    if crowded:
        raise UsageError(
            f"An export would publish values of {some(crowded)} that few people hold. Make the "
            "model again, with `entangle ship` or `protect`, and export that."
        )


def _listed(described: Serving) -> dict[str, int]:
    """By column, how many values a folder lists that were never checked for being rare."""
    if described.format > 1:
        return {}
    columns = getattr(described.inputs, "columns", ())
    counts = {each["name"]: len(each["categories"]) for each in columns if "categories" in each}
    has_names = described.answers.classes is not None and described.answers.classes.dtype == object
    return counts | {_CLASSES: described.answers.outputs} if has_names else counts


def _crowded(folder: Path, described: Serving) -> list[str]:
    """Names the columns with so many values for the model's records that some must be rare."""
    records = math.inf
    for name in ("ship.json", FILE):
        with contextlib.suppress(OSError, ValueError, LookupError):
            records = sum(json.loads((folder / name).read_bytes())["records"].values())
    most = records / DataFields.min_people.default
    return [name for name, count in _listed(described).items() if count > most]


def _module(model: Json, outputs: int) -> ModuleDescription:
    trainable = tuple(model["trainable"] or ()) or None
    if model["module"]:  # A name, or else how the module printed itself.
        name = re.split(r"[(\s]", model["module"])[0].strip("<>")
        return ModuleDescription(name, None, trainable)
    fields = {field.name for field in dataclasses.fields(MODELS[model["name"]])} - {"name"}
    options = {key: value for key, value in model.items() if key in fields and value is not None}
    return ModuleDescription(model["name"], options | {"classes": outputs}, trainable)


def _texts(folder: Path, data: Json, is_pretrained: bool) -> tuple[TextEncoder, Json]:
    """Returns the form, and the fields of the model that follow from it."""
    vocabulary = Bytes.size
    start = Bytes.start
    sizes = {"positions": data["length"]}
    if is_pretrained:
        saved = folder / "transformers"
        if not saved.is_dir():  # Or it would be sought on the hub.
            raise LookupError(f"{saved} is missing")
        source = pretrained.find(str(saved))
        vocabulary = source.vocabulary
        start = source.start_token
        sizes = source.options
    reading = data["text"] or "text", data["separator"], data.get("encoding")
    encoder = TextEncoder(data["length"], vocabulary, start, is_pretrained, *reading)
    return encoder, {"name": "gpt2", **sizes}


def _unsized(model: Json, data: Json, params: PyTree) -> Unsized:
    known = Unsized(image_size=data["image_size"])
    if model["module"]:
        return known
    if model["name"] == "mlp":
        return dataclasses.replace(known, values=len(params["Dense_0"]["kernel"]))
    first = params["patch_embedding" if model["name"] == "vit" else "Conv_0"]
    return dataclasses.replace(known, channels=first["kernel"].shape[2])


def _table(encoding: list[Json], data: Json) -> TableEncoder | None:
    if not encoding:
        return None
    names = tuple(column["name"] for column in encoding)
    label = str(data["label"])
    layout = Layout(names, tuple(range(len(names))), None, has_header=True)
    if not data["header"] and all(re.fullmatch(r"-?\d+", name) for name in (*names, label)):
        layout = _without_header(tuple(map(int, names)), int(label))
    columns = tuple({"symbol": ANY_SYMBOL} | column for column in encoding)
    return TableEncoder(columns, dataclasses.replace(layout, charset=data.get("encoding")))


def _without_header(features: tuple[int, ...], label: int) -> Layout:
    """The narrowest table that has room for these columns. A negative label counts from its end."""
    width = max(*features, label, -label - 1) + 1
    while label % width in features and label < 0:
        width += 1
    return Layout(tuple(map(str, range(width))), features, label % width, has_header=False)


def _defense(summary: Json) -> OutputDefense | None:
    name = summary["settings"].get("defense", "none")
    if name in DEFENSES:
        return OutputDefense(name, True, {}) if DEFENSES[name]().masks_outputs else None
    # Format 1 recorded that a user's defense has a release step only in these fixed words.
    if any("release step" in caution for caution in summary["cautions"]):
        return OutputDefense(name.removeprefix("your "), False, summary["settings"])
    return None
