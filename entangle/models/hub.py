"""Reads and writes a model's files on the Hugging Face hub, without PyTorch or `transformers`.

They hold its settings, its tensors, and how it prepares images and pools sentences.
"""

import contextlib
import dataclasses
import functools
import importlib.util
import json
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from PIL import Image

from entangle import memory
from entangle.errors import UsageError, cause_of
from entangle.types import Json, PyTree

CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
PREPROCESSOR = "preprocessor_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
_SPECIAL_TOKENS = "special_tokens_map.json"
_TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
#: The files that say how records become inputs. They travel with a fine-tuned model.
TOKENIZER_FILES = (TOKENIZER, TOKENIZER_CONFIG, _SPECIAL_TOKENS, CHAT_TEMPLATE, _TOOL_TEMPLATE)
INPUT_FILES = (*TOKENIZER_FILES, PREPROCESSOR)
_DOWNLOADED = (
    *(CONFIG, *INPUT_FILES, "model*.safetensors", "model.safetensors.index.json"),
    *("modules.json", "sentence_bert_config.json", "?_Pooling/config.json"),
)


@dataclasses.dataclass(frozen=True)
class ModelFiles:
    """A folder in the layout of `save_pretrained`.

    Attributes:
        name: What the user called it: a path, or a name on the hub, which may end in `@REVISION`.
    """

    name: str
    folder: Path
    _config: Json | None = None
    _tokenizer: Path | None = None

    @classmethod
    def find(cls, name: str) -> "ModelFiles":
        """Opens a local folder, or else downloads the model of that name."""
        libraries = "safetensors", "tokenizers", "huggingface_hub"
        if not all(map(importlib.util.find_spec, libraries)):
            raise UsageError(
                'Pretrained models need the text extra. In a clone: pip install ".[text]"'
            )
        folder = Path(name).expanduser()
        return cls(name, folder if folder.is_dir() else _download(name))

    @property
    def address(self) -> str:
        """Its name, spelled so that a relative path cannot pass for a name on the hub."""
        is_bare_path = self.folder == Path(self.name) and not self.name.startswith(("/", "."))
        return f"./{self.name}" if is_bare_path else self.name

    @property
    def is_downloaded(self) -> bool:
        """Whether the folder is the hub's cache."""
        return self.folder != Path(self.name).expanduser()

    def has(self, file: str) -> bool:
        """Whether the folder has a file."""
        return self._place(file).is_file()

    def lacks(self, file: str) -> bool:
        """Whether the model itself has no such file. Refuses a cache that cannot tell."""
        if self.has(file):
            return False
        if self.is_downloaded and self._place(file).is_relative_to(self.folder):
            _require_absent(self.name, self.folder.name, file)
        return True

    def with_tokenizer(self, name: str) -> "ModelFiles":
        """Returns the same model, with the tokenizer and chat template of another folder."""
        other = ModelFiles(name, Path(name).expanduser())
        if not any(map(other.has, TOKENIZER_FILES)):
            raise UsageError(
                f"{name} has no {TOKENIZER} and no {CHAT_TEMPLATE}. Set data.tokenizer to the "
                "folder that the tokenizer was saved in."
            )
        slow_files = "vocab.json", "vocab.txt", "tokenizer.model", "added_tokens.json"
        if not other.has(TOKENIZER) and any(map(other.has, slow_files)):
            raise UsageError(
                f"{name} has a tokenizer of its own, but no {TOKENIZER}. Load it with "
                "AutoTokenizer, and save it again with save_pretrained."
            )
        return dataclasses.replace(self, _tokenizer=other.folder)

    def _place(self, file: str) -> Path:
        other = self._tokenizer
        if not other or file not in TOKENIZER_FILES:
            return self.folder / file
        # A saved tokenizer that has no template had none in training either.
        is_whole = file != TOKENIZER and (other / TOKENIZER_CONFIG).is_file()
        return (other if is_whole or (other / file).is_file() else self.folder) / file

    def path(self, file: str) -> Path:
        """Returns the path of a file that the folder must have."""
        if not self.has(file):
            raise UsageError(
                f"{self.name} has no {file}. Save the model, and its tokenizer or image processor, "
                "with save_pretrained; pickled weights are never opened."
            )
        return self._place(file)

    def json(self, file: str) -> Any:
        """Reads a JSON file that the folder must have."""
        path = self.path(file)
        try:
            return json.loads(path.read_bytes())
        except ValueError as error:
            raise UsageError(f"{path} is damaged: {error}. Copy or download it again.") from error

    @functools.cached_property
    def config(self) -> Json:
        """The content of `config.json`."""
        return self._config or self.json(CONFIG)

    def configured(self, config: Json) -> "ModelFiles":
        """Returns the same files, with other settings in place of `config.json`."""
        return dataclasses.replace(self, _config=config)

    def assume(self, settings: Json, **implemented: object) -> None:
        """Refuses a setting that is there, and has another value than the one that we implement."""
        for key, value in implemented.items():
            if settings.get(key) not in (None, value):
                raise self.unsupported(f"{key}={settings[key]!r}")

    def unsupported(self, what: str, remedy: str = "Choose another model.") -> UsageError:
        """Builds the error for an architecture or an option that would give wrong logits."""
        return UsageError(f"{self.name} has {what}, which Entangle does not implement. {remedy}")

    @contextlib.contextmanager
    def interpreting(self) -> Iterator[None]:
        """Reports a setting that is missing or of the wrong type as a fault of the folder."""
        try:
            yield
        except UsageError:
            raise
        except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
            raise UsageError(
                f"The settings of {self.name} are incomplete or malformed ({cause_of(error)}). "
                "Save the model again with save_pretrained."
            ) from error


@functools.cache
def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    repository, _, revision = name.partition("@")
    try:
        return Path(
            snapshot_download(
                repository, revision=revision or None, allow_patterns=list(_DOWNLOADED)
            )
        )
    except Exception as error:  # The hub's errors come from several libraries.
        raise UsageError(
            f"{name} is no folder, and the Hugging Face hub did not give it "
            f"({type(error).__name__}). Check the name and the connection, or download the model "
            "elsewhere and set model.pretrained to its folder."
        ) from error


@functools.cache
def _require_absent(name: str, commit: str, file: str) -> None:
    """Offline, the hub's client returns whatever part of a model is in its cache."""
    import huggingface_hub as client

    repository = name.partition("@")[0]
    if client.try_to_load_from_cache(repository, file, revision=commit) is not None:
        return  # The cache remembers that there is none.
    listings = (
        lambda: [each.path for each in client.get_cached_repo_tree(repository, revision=commit)],
        lambda: client.list_repo_files(repository, revision=commit),
    )
    for listing in listings:
        # Older clients cache no listing, and the hub's errors come from several libraries.
        with contextlib.suppress(Exception):
            if file not in listing():
                return
    raise UsageError(
        f"The cached copy of {name} has no {file}, and the hub did not confirm that the model has "
        "none, which decides how it reads. Run this once with a connection, or set "
        "model.pretrained to a folder with all of its files."
    )


WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
#: On CPU, JAX uses an array in place, for all devices at once, if it starts on such a boundary.
_ALIGNMENT = 64

Tensors = Mapping[str, np.ndarray]


def of_model(files: ModelFiles) -> Tensors:
    """Returns a model's tensors. Asking again gives the same arrays, so they are held once."""
    if files.has(WEIGHTS) or not files.has(INDEX):
        return read(files.path(WEIGHTS))
    with files.interpreting():
        shards = sorted({Path(shard).name for shard in files.json(INDEX)["weight_map"].values()})
    return read(*map(files.path, shards))


def read(*paths: Path) -> Tensors:
    """Returns the tensors in some files, as read-only float32 arrays."""
    return _read(tuple((path, path.stat().st_size, path.stat().st_mtime_ns) for path in paths))


@functools.lru_cache(maxsize=2)  # A fine-tuned model, and its base.
def _read(stamps: tuple[tuple[Path, int, int], ...]) -> Tensors:
    from safetensors import SafetensorError, safe_open

    tensors = {}
    for path, *_ in stamps:
        try:
            with safe_open(path, "np") as file:
                names = file.keys()
                _require_room(path, sum(np.prod(file.get_slice(n).get_shape()) for n in names))
                for name in names:
                    tensors[_modern(name)] = _aligned(file.get_tensor(name), f"{name} in {path}")
        except (SafetensorError, TypeError, AttributeError) as error:
            raise UsageError(
                f"{path} is damaged, or holds an unknown type of number: {error}. Get it again."
            ) from error
    return tensors


def write(path: Path, tensors: Tensors) -> None:
    """Writes tensors, marked as PyTorch's loaders expect."""
    from safetensors.numpy import save_file

    path.parent.mkdir(parents=True, exist_ok=True)
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    save_file(contiguous, path, metadata={"format": "pt"})


def _require_room(path: Path, weights: float) -> None:
    free = memory.available()
    if 4 * weights > free:
        raise UsageError(
            f"The weights in {path} take {4 * weights / 2**30:,.1f} GiB as float32, and "
            f"{free / 2**30:,.1f} GiB are free. Choose a smaller model, or a larger machine."
        )


def _aligned(tensor: np.ndarray, what: str) -> np.ndarray:
    room = np.empty(4 * tensor.size + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    array = room[start : start + 4 * tensor.size].view(np.float32).reshape(tensor.shape)
    array[...] = tensor
    if jnp.issubdtype(tensor.dtype, jnp.floating) and not np.isfinite(array).all():
        raise UsageError(f"{what} holds NaN or infinite weights. Use an earlier checkpoint.")
    array.flags.writeable = False
    return array


def _modern(name: str) -> str:
    """The first BERT checkpoints call a LayerNorm's weights gamma and beta."""
    return re.sub(r"Norm\.beta$", "Norm.bias", re.sub(r"Norm\.gamma$", "Norm.weight", name))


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


def chat_templates(files: ModelFiles) -> tuple[dict[str, str], dict[str, str]]:
    """Returns any chat templates by name, such as `default`, and the tokens that they may name."""
    with files.interpreting():
        given = {} if files.lacks(TOKENIZER_CONFIG) else files.json(TOKENIZER_CONFIG)
        listed = given.get("chat_template") or []
        if isinstance(listed, str):
            listed = [{"name": "default", "template": listed}]
        templates = {each["name"]: each["template"] for each in listed}
        if files.has(CHAT_TEMPLATE) or not (templates or files.lacks(CHAT_TEMPLATE)):
            places = {"default": CHAT_TEMPLATE, "tool_use": _TOOL_TEMPLATE}
            paths = {name: files.path(file) for name, file in places.items() if files.has(file)}
            templates = {name: path.read_text(encoding="utf-8") for name, path in paths.items()}
        if templates and "default" not in templates:
            raise files.unsupported("several chat templates and no default one")
        if files.has(_SPECIAL_TOKENS):
            given = files.json(_SPECIAL_TOKENS) | {k: v for k, v in given.items() if v}
        named = {key: value for key, value in given.items() if key.endswith("_token")}
        tokens = {k: v["content"] if isinstance(v, dict) else v for k, v in named.items()}
        return templates, {key: value for key, value in tokens.items() if isinstance(value, str)}


MODULES = "modules.json"
_POOLINGS = {"mean_tokens": "mean", "cls_token": "cls", "max_tokens": "max"}
_IDENTITY = "torch.nn.modules.linear.Identity"
#: Where a classifier's head is. A `Dense` step in any other place is part of the encoder.
_HEAD = "classifier"


def pooling_of(files: ModelFiles) -> tuple[str | None, bool]:
    """Returns how a sentence encoder pools and whether it normalizes, or None for another model."""
    options = "sentence_bert_config.json"
    if files.lacks(MODULES):
        if files.has(options) or any(files.folder.glob("?_Pooling")):
            raise UsageError(
                f"{files.name} is a sentence encoder without its {MODULES}, which says how it "
                "pools. Copy the whole folder."
            )
        return None, False
    steps = _steps(files)
    for kind in steps.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise files.unsupported(f"the step {kind} in its {MODULES}")
    if not files.lacks(options):
        files.assume(files.json(options), do_lower_case=False)
    given = files.json(f"{steps['Pooling']}/{CONFIG}")
    flags = [key.removeprefix("pooling_mode_") for key in given if key.startswith("pooling_mode_")]
    chosen = [_POOLINGS.get(flag, flag) for flag in flags if given[f"pooling_mode_{flag}"]]
    mode = given.get("pooling_mode") or "+".join(chosen)
    if mode not in _POOLINGS.values():
        raise files.unsupported(f"the pooling {mode}")
    return mode, "Normalize" in steps


def read_head(files: ModelFiles) -> Tensors:
    """Returns the head that `write_head` put in a folder, or nothing if there is none."""
    file = f"{_HEAD}/{WEIGHTS}"
    if not files.has(file):
        return {}
    head = read(files.path(file))
    return {name.replace("linear", _HEAD): tensor for name, tensor in head.items()}


def write_head(folder: Path, source: ModelFiles, head: Tensors) -> None:
    """Adds a linear head to the source's steps, so that `encode` gives a classifier's logits."""
    steps = _steps(source)
    (folder / steps["Pooling"]).mkdir()
    shutil.copyfile(source.folder / steps["Pooling"] / CONFIG, folder / steps["Pooling"] / CONFIG)
    named = {name.replace(_HEAD, "linear"): tensor for name, tensor in head.items()}
    write(folder / _HEAD / WEIGHTS, named)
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
