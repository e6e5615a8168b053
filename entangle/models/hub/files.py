"""Finds the files of a pretrained model, and reads its tensors."""

import contextlib
import dataclasses
import functools
import importlib.util
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from entangle import memory
from entangle.errors import UsageError, cause_of
from entangle.types import Json

CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
PREPROCESSOR = "preprocessor_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
CHAT_TEMPLATE = "chat_template.jinja"
#: The files that say how records become inputs. They travel with a fine-tuned model.
INPUT_FILES = (TOKENIZER, TOKENIZER_CONFIG, "special_tokens_map.json", CHAT_TEMPLATE, PREPROCESSOR)
_DOWNLOADED = (
    *(CONFIG, *INPUT_FILES, "model*.safetensors", "model.safetensors.index.json"),
    *("modules.json", "sentence_bert_config.json", "?_Pooling/config.json"),
)


@dataclasses.dataclass(frozen=True)
class ModelFiles:
    """A folder in the layout of `save_pretrained`.

    Attributes:
        name: What the user called it: a path, or a name on the hub.
    """

    name: str
    folder: Path
    _config: Json | None = None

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

    def has(self, file: str) -> bool:
        """Whether the folder has a file."""
        return (self.folder / file).is_file()

    def path(self, file: str) -> Path:
        """Returns the path of a file that the folder must have."""
        if not self.has(file):
            raise UsageError(
                f"{self.name} has no {file}. Save the model, and its tokenizer or image processor, "
                "with save_pretrained; pickled weights are never opened."
            )
        return self.folder / file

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

    try:
        return Path(snapshot_download(name, allow_patterns=list(_DOWNLOADED)))
    except Exception as error:  # The hub's errors come from several libraries.
        raise UsageError(
            f"{name} is no folder, and the Hugging Face hub did not give it "
            f"({type(error).__name__}). Check the name and the connection, or download the model "
            "elsewhere and set model.pretrained to its folder."
        ) from error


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
