"""How a model's own files say that its images and its chats are prepared."""

from typing import Any, NamedTuple

from PIL import Image

from entangle.models.hub.files import (
    CHAT_TEMPLATE,
    CONFIG,
    PREPROCESSOR,
    TOKENIZER_CONFIG,
    ModelFiles,
)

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
        if timm := files.config.get("pretrained_cfg"):
            files.assume(timm, crop_mode="center")
            _, height, width = timm["input_size"]
            shorter = int(min(height, width) / timm.get("crop_pct", 0.875))
            filter_ = Image.Resampling[timm["interpolation"].upper()].name
            mean, std = _channels(timm, "mean", "std")
            return ImageSteps(shorter, (height, width), filter_, mean, std, rounds_to_even=True)
        return _of_processor(files, files.json(PREPROCESSOR))


def for_size(files: ModelFiles, config: dict[str, Any], side: int) -> dict[str, dict[str, Any]]:
    """Returns, by file, a model's config and its processor's settings for images of this side."""
    own = min(image_steps(files).size)
    if timm := config.get("pretrained_cfg"):
        sizes = (
            dict.fromkeys(("input_size", "test_input_size"), (3, side, side)) if side != own else {}
        )
        return {CONFIG: config | {"pretrained_cfg": timm | sizes}}

    def scaled(size: Any) -> Any:
        if isinstance(size, dict):
            return {key: scaled(value) for key, value in size.items()}
        return size and size * side // own

    given = files.json(PREPROCESSOR)
    sizes = {key: scaled(given[key]) for key in given.keys() & {"size", "crop_size"}}
    return {CONFIG: config, PREPROCESSOR: given | sizes}


def _of_processor(files: ModelFiles, given: dict[str, Any]) -> ImageSteps:
    kind = given.get("image_processor_type") or given.get("feature_extractor_type") or "ViT"
    if not kind.startswith(_PROCESSORS):
        raise files.unsupported(f"the image processor {kind}")
    files.assume(given, do_resize=True, do_rescale=True, rescale_factor=1 / 255)
    size, shorter = _sides(given["size"]), None
    if kind.startswith("ConvNext") and size[0] < _STRETCHED_FROM:
        shorter = int(size[0] / (given.get("crop_pct") or 0.875))
    elif given.get("do_center_crop"):
        shorter, size = size[0], _sides(given["crop_size"])
    filter_ = Image.Resampling(given.get("resample", Image.Resampling.BILINEAR)).name
    if not given.get("do_normalize", True):
        return ImageSteps(shorter, size, filter_, (0.0,) * 3, (1.0,) * 3)
    mean, std = _channels(given, "image_mean", "image_std")
    return ImageSteps(shorter, size, filter_, mean, std)


def _sides(size: int | dict[str, int]) -> tuple[int, int]:
    if isinstance(size, int):
        return size, size
    if side := size.get("shortest_edge"):
        return side, side
    return size["height"], size["width"]


def _channels(given: dict[str, Any], *keys: str) -> list[tuple[float, ...]]:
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
