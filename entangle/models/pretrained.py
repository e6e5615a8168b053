"""GPT-2 checkpoints in the format of Hugging Face's `transformers`, without that library."""

import dataclasses
import functools
import importlib.util
import json
import re
import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from entangle.errors import UsageError
from entangle.types import PyTree, Variables

WEIGHTS, CONFIG, TOKENIZER = "model.safetensors", "config.json", "tokenizer.json"
_COPIED = (CONFIG, TOKENIZER, "tokenizer_config.json")
_OPTIONS = {"width": "n_embd", "depth": "n_layer", "heads": "n_head", "positions": "n_positions"}
#: The only values that our module implements, for settings that would change the logits.
_ASSUMED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A folder with a GPT-2's config, weights and tokenizer."""

    folder: Path
    options: dict[str, int]
    vocabulary: int
    start_token: int

    def load(self, shapes: PyTree) -> Variables:
        """The weights of a module with these parameters' shapes."""
        return read_weights(self.folder / WEIGHTS, shapes)

    def save(self, folder: Path, variables: Variables) -> None:
        """Writes other weights for the same model, as a folder that `transformers` loads."""
        from safetensors.numpy import save_file

        folder.mkdir()
        weights = flatten_dict(jax.tree.map(np.ascontiguousarray, variables["params"]))
        named = {f"transformer.{_their_name(path)}": value for path, value in weights.items()}
        save_file(named, folder / WEIGHTS, metadata={"format": "pt"})
        for name in _COPIED:
            if (self.folder / name).exists():
                shutil.copyfile(self.folder / name, folder / name)


def read_weights(file: Path, shapes: PyTree) -> Variables:
    """A safetensors file, as the weights of a module with these parameters' shapes."""
    from safetensors import SafetensorError, flax

    try:
        tensors = flax.load_file(file)
    except SafetensorError as error:
        raise UsageError(f"{file} is damaged: {error}. Get it again.") from error
    stored = {name.removeprefix("transformer."): value for name, value in tensors.items()}
    weights = {}
    for path, expected in flatten_dict(shapes).items():
        found = stored.get(_their_name(path))
        if found is None or found.shape != expected.shape:
            raise UsageError(
                f"{file} has no {_their_name(path)} of shape {expected.shape}."
                f" Use the weights that belong to its {CONFIG}."
            )
        weights[path] = np.asarray(found, np.float32)
    return {"params": unflatten_dict(weights)}


def find(name: str) -> Checkpoint:
    """A local folder, or else a model on the hub."""
    if not all(map(importlib.util.find_spec, ("safetensors", "tokenizers", "huggingface_hub"))):
        raise UsageError('model.pretrained needs the text extra. In a clone: pip install ".[text]"')
    folder = Path(name).expanduser()
    folder = folder if folder.is_dir() else _download(name)
    if missing := [file for file in (CONFIG, WEIGHTS, TOKENIZER) if not (folder / file).is_file()]:
        raise UsageError(
            f"{name} has no {missing[0]}. Save the model and its tokenizer with save_pretrained; "
            "pickled weights are never opened."
        )
    try:
        config: dict[str, Any] = json.loads((folder / CONFIG).read_bytes())
        for key in (key for key, value in _ASSUMED.items() if config.get(key, value) != value):
            raise ValueError(f"{key} is {config[key]!r}")
        options = {ours: int(config[theirs]) for ours, theirs in _OPTIONS.items()}
        return Checkpoint(folder, options, config["vocab_size"], int(config["bos_token_id"]))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(
            f"The {CONFIG} of {name} is not a plain GPT-2's ({error}). Use a model such as "
            "distilbert/distilgpt2."
        ) from error


@functools.cache
def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=[WEIGHTS, *_COPIED]))
    except Exception as error:  # The hub's errors come from several libraries.
        raise UsageError(
            f"{name} is no folder, and the Hugging Face hub did not give it "
            f"({type(error).__name__}). Check the name and the connection, or download the model "
            "elsewhere and set model.pretrained to its folder."
        ) from error


def _their_name(path: tuple[str, ...]) -> str:
    layers = re.sub(r"\b(h|attn|mlp)_", r"\1.", ".".join(path[:-1]))
    return f"{layers}.{'bias' if path[-1] == 'bias' else 'weight'}"
