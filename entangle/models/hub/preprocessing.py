"""Reads how a pretrained model prepares its images and pools its sentences."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from entangle.models.hub import files as tensors
from entangle.models.hub.files import (
    CHAT_TEMPLATE,
    CONFIG,
    PREPROCESSOR,
    TOKENIZER_CONFIG,
    ModelFiles,
)
from entangle.types import Json, PyTree

#: From this side on, the processor of ResNet and ConvNeXt stretches an image and crops nothing.
_STRETCHED_FROM = 384
_PROCESSORS = ("ViT", "DeiT", "Bit", "ConvNext")


class ImageSteps(NamedTuple):
    """What is done to an image, in order.

    Attributes:
        shorter_side: It is scaled until its shorter side is this long, and cropped at the center.
            With None, it is stretched.
        size: Its final height and width.
        filter: The name of Pillow's resampling filter.
        mean: Subtracted from each channel, on a scale from 0 to 1.
        std: Divides each channel.
        rounds_to_even: How the crop rounds a margin of a half pixel, if not down.
    """

    shorter_side: int | None
    size: tuple[int, int]
    filter: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    rounds_to_even: bool = False


def image_steps(files: ModelFiles) -> ImageSteps:
    """Reads the settings for evaluation of `timm`, or of an image processor of `transformers`."""
    with files.interpreting():
        timm = files.config.get("pretrained_cfg")
        if timm:
            files.assume(timm, crop_mode="center")
            _, height, width = timm["input_size"]
            shorter = int(min(height, width) / timm.get("crop_pct", 0.875))
            filter_ = Image.Resampling[timm["interpolation"].upper()].name
            mean, std = _channels(timm, "mean", "std")
            return ImageSteps(shorter, (height, width), filter_, mean, std, rounds_to_even=True)
        return _of_processor(files, files.json(PREPROCESSOR))


def for_size(files: ModelFiles, config: Json, side: int) -> dict[str, Json]:
    """Returns, by file, a model's config and its processor's settings for images of this side."""
    own = min(image_steps(files).size)
    timm = config.get("pretrained_cfg")
    if timm:
        if side != own:
            timm = timm | dict.fromkeys(("input_size", "test_input_size"), (3, side, side))
        return {CONFIG: config | {"pretrained_cfg": timm}}

    def scaled(size: PyTree) -> PyTree:
        if isinstance(size, dict):
            return {key: scaled(value) for key, value in size.items()}
        return size and size * side // own

    given = files.json(PREPROCESSOR)
    sizes = {key: scaled(given[key]) for key in given.keys() & {"size", "crop_size"}}
    return {CONFIG: config, PREPROCESSOR: given | sizes}


def _of_processor(files: ModelFiles, given: Json) -> ImageSteps:
    kind = given.get("image_processor_type") or given.get("feature_extractor_type") or "ViT"
    if not kind.startswith(_PROCESSORS):
        raise files.unsupported(f"the image processor {kind}")
    files.assume(given, do_resize=True, do_rescale=True, rescale_factor=1 / 255)
    size = _sides(given["size"])
    shorter = None
    if kind.startswith("ConvNext") and size[0] < _STRETCHED_FROM:
        shorter = int(size[0] / (given.get("crop_pct") or 0.875))
    elif given.get("do_center_crop"):
        shorter = size[0]
        size = _sides(given["crop_size"])
    filter_ = Image.Resampling(given.get("resample", Image.Resampling.BILINEAR)).name
    if not given.get("do_normalize", True):
        return ImageSteps(shorter, size, filter_, (0.0,) * 3, (1.0,) * 3)
    mean, std = _channels(given, "image_mean", "image_std")
    return ImageSteps(shorter, size, filter_, mean, std)


def _sides(size: int | dict[str, int]) -> tuple[int, int]:
    if isinstance(size, int):
        return size, size
    if size.get("shortest_edge"):
        return size["shortest_edge"], size["shortest_edge"]
    return size["height"], size["width"]


def _channels(given: Json, *keys: str) -> list[tuple[float, ...]]:
    return [tuple(map(float, given[key])) for key in keys]


def chat_template(files: ModelFiles) -> tuple[str | None, dict[str, str]]:
    """Returns a model's chat template if it has one, and the special tokens that it may name."""
    with files.interpreting():
        given = files.json(TOKENIZER_CONFIG) if files.has(TOKENIZER_CONFIG) else {}
        template = given.get("chat_template")
        if files.has(CHAT_TEMPLATE):
            template = files.path(CHAT_TEMPLATE).read_text(encoding="utf-8")
        elif isinstance(template, list):
            template = {each["name"]: each["template"] for each in template}["default"]
        tokens = {key: given[key] for key in ("bos_token", "eos_token") if given.get(key)}
        return template, {k: v if isinstance(v, str) else v["content"] for k, v in tokens.items()}


MODULES = "modules.json"
_POOLINGS = {"mean_tokens": "mean", "cls_token": "cls", "max_tokens": "max"}
_IDENTITY = "torch.nn.modules.linear.Identity"
#: Where a classifier's head is. A `Dense` step in any other place is part of the encoder.
_HEAD = "classifier"


def pooling_of(files: ModelFiles) -> tuple[str | None, bool]:
    """Returns how a sentence encoder pools and whether it normalizes, or None for another model."""
    if not files.has(MODULES):
        return None, False
    steps = _steps(files)
    for kind in steps.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise files.unsupported(f"the step {kind} in its {MODULES}")
    options = "sentence_bert_config.json"
    if files.has(options):
        files.assume(files.json(options), do_lower_case=False)
    given = files.json(f"{steps['Pooling']}/{CONFIG}")
    flags = [key.removeprefix("pooling_mode_") for key in given if key.startswith("pooling_mode_")]
    chosen = [_POOLINGS.get(flag, flag) for flag in flags if given[f"pooling_mode_{flag}"]]
    mode = given.get("pooling_mode") or "+".join(chosen)
    if mode not in _POOLINGS.values():
        raise files.unsupported(f"the pooling {mode}")
    return mode, "Normalize" in steps


def read_head(files: ModelFiles) -> tensors.Tensors:
    """Returns the head that `write` put in a folder, or nothing if there is none."""
    file = f"{_HEAD}/{tensors.WEIGHTS}"
    if not files.has(file):
        return {}
    head = tensors.read(files.path(file))
    return {name.replace("linear", _HEAD): tensor for name, tensor in head.items()}


def write(folder: Path, source: ModelFiles, head: tensors.Tensors) -> None:
    """Adds a linear head to the source's steps, so that `encode` gives a classifier's logits."""
    steps = _steps(source)
    (folder / steps["Pooling"]).mkdir()
    shutil.copyfile(source.folder / steps["Pooling"] / CONFIG, folder / steps["Pooling"] / CONFIG)
    named = {name.replace(_HEAD, "linear"): tensor for name, tensor in head.items()}
    tensors.write(folder / _HEAD / tensors.WEIGHTS, named)
    classes, width = named["linear.weight"].shape
    dense = {"in_features": width, "out_features": classes, "activation_function": _IDENTITY}
    (folder / _HEAD / CONFIG).write_text(json.dumps(dense), encoding="utf-8")
    listed = [
        {"idx": n, "name": str(n), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for n, (kind, path) in enumerate((steps | {"Dense": _HEAD}).items())
    ]
    (folder / MODULES).write_text(json.dumps(listed, indent=2), encoding="utf-8")


def _steps(files: ModelFiles) -> dict[str, str]:
    """The subfolder of each step, by its kind."""
    listed = (step for step in files.json(MODULES) if step["path"] != _HEAD)
    return {step["type"].rpartition(".")[2]: Path(step["path"]).name for step in listed}
