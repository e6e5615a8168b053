"""A model's folder: where it is, and the settings in its JSON files. No code in it ever runs."""

import contextlib
import dataclasses
import functools
import importlib.util
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from entangle.errors import UsageError

CONFIG, TOKENIZER, PREPROCESSOR = "config.json", "tokenizer.json", "preprocessor_config.json"
TOKENIZER_CONFIG, CHAT_TEMPLATE = "tokenizer_config.json", "chat_template.jinja"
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
    _config: dict[str, Any] | None = None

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
    def config(self) -> dict[str, Any]:
        """The content of `config.json`."""
        return self._config or self.json(CONFIG)

    def configured(self, config: dict[str, Any]) -> "ModelFiles":
        """Returns the same files, with other settings in place of `config.json`."""
        return dataclasses.replace(self, _config=config)

    def assume(self, settings: dict[str, Any], **implemented: Any) -> None:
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
                f"The settings of {self.name} are incomplete or malformed ({type(error).__name__}: "
                f"{error}). Save the model again with save_pretrained."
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
