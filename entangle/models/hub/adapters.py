"""LoRA adapters in the format of PEFT."""

import json
import math
import re
from pathlib import Path
from typing import NamedTuple

from entangle.errors import UsageError
from entangle.models.hub.files import ModelFiles, Tensors, read, write

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
#: The name of each output. PEFT has no place for them, so this file is our own.
CLASSES = "classes.json"
_WRAPPER = "base_model.model."
_DOWN = ".lora_A.weight"
_MERGE = "Merge it with merge_and_unload, save that model, and pass it as a full fine-tune."
#: The settings that are read, or that change nothing in a finished adapter. PEFT keeps adding
#: variants of LoRA, so any other that is switched on is refused.
_UNDERSTOOD = {
    *("peft_type", "r", "lora_alpha", "use_rslora", "bias", "init_lora_weights", "eva_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("base_model_name_or_path", "revision", "task_type", "auto_mapping", "modules_to_save"),
    *("lora_dropout", "inference_mode", "fan_in_fan_out", "ensure_weight_tying"),
    *("peft_version", "megatron_core", "qalora_group_size"),
}
#: The ways of starting an adapter that leave the base model as it is, and B at zero.
_PLAIN_STARTS = (True, "gaussian", "eva")


class Adapter(NamedTuple):
    """A LoRA adapter.

    Attributes:
        base: The model that it was trained on, if that was recorded.
        weights: By PEFT's name for each, without the wrapper's prefix. A head's are among them.
    """

    base: str | None
    rank: int
    scale: float
    weights: Tensors

    @property
    def targets(self) -> tuple[str, ...]:
        """The full name of each layer that it changes."""
        return tuple(name.removesuffix(_DOWN) for name in self.weights if name.endswith(_DOWN))

    @classmethod
    def read(cls, files: ModelFiles) -> "Adapter":
        """Reads a folder that PEFT saved, and refuses any variant of LoRA."""
        with files.interpreting():
            config = files.json(CONFIG)
            if config["peft_type"] != "LORA":
                raise files.unsupported(f"an adapter of the type {config['peft_type']}", _MERGE)
            for key in filter(config.get, sorted(config.keys() - _UNDERSTOOD)):
                raise files.unsupported(f"{key}={config[key]!r}", _MERGE)
            for key, plain in ("init_lora_weights", _PLAIN_STARTS), ("bias", ("none",)):
                if config.get(key, plain[0]) not in plain:
                    raise files.unsupported(f"{key}={config[key]!r}", _MERGE)
            rank = int(config["r"])
            scale = config["lora_alpha"] / (math.sqrt(rank) if config.get("use_rslora") else rank)
        stored = read(files.path(WEIGHTS))
        weights = {
            re.sub(r"\.base_layer\b", "", n.removeprefix(_WRAPPER)): stored[n] for n in stored
        }
        return cls(config.get("base_model_name_or_path") or None, rank, scale, weights)

    def write(self, folder: Path, task: str | None, whole_layers: list[str], gpt2: bool) -> None:
        """Writes the folder. `whole_layers` are those, such as a head, that it replaces."""
        write(folder / WEIGHTS, {_WRAPPER + n: w for n, w in self.weights.items()})
        config = {
            "peft_type": "LORA",
            "task_type": task,
            "base_model_name_or_path": self.base,
            "r": self.rank,
            "lora_alpha": self.rank * self.scale,
            "target_modules": self.targets,
            "modules_to_save": whole_layers or None,
            "fan_in_fan_out": gpt2,  # GPT-2 stores its matrices transposed.
        }
        (folder / CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")


def foreign_weight(source: str, name: str) -> UsageError:
    """Builds the error for an adapter that also changes a weight which Entangle holds frozen."""
    return UsageError(f"{source} also holds {name}, which is no adapter and no head. {_MERGE}")
