"""Reads a user's fine-tune of a pretrained model: an adapter from PEFT, or all the weights."""

import dataclasses
import functools
import json
import math
import re
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from entangle.errors import UsageError
from entangle.models import ALL_MODELS, pretrained
from entangle.models.family import Family
from entangle.models.hub import (
    CONFIG,
    WEIGHTS,
    ModelFiles,
    Tensors,
    of_model,
    read,
    read_head,
    write,
)
from entangle.models.network import Network
from entangle.types import Variables

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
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
        revision: The base's branch, tag or commit on the hub, if it is not the main one.
    """

    base: str | None
    rank: int
    scale: float
    weights: Tensors
    revision: str | None = None

    @property
    def targets(self) -> tuple[str, ...]:
        """The full name of each layer that it changes."""
        return tuple(name.removesuffix(_DOWN) for name in self.weights if name.endswith(_DOWN))

    @classmethod
    def read(cls, files: ModelFiles) -> "Adapter":
        """Reads a folder that PEFT saved, and refuses any variant of LoRA."""
        with files.interpreting():
            config = files.json(ADAPTER_CONFIG)
            if config["peft_type"] != "LORA":
                raise files.unsupported(f"an adapter of the type {config['peft_type']}", _MERGE)
            for key in filter(config.get, sorted(config.keys() - _UNDERSTOOD)):
                raise files.unsupported(f"{key}={config[key]!r}", _MERGE)
            for key, plain in ("init_lora_weights", _PLAIN_STARTS), ("bias", ("none",)):
                if config.get(key, plain[0]) not in plain:
                    raise files.unsupported(f"{key}={config[key]!r}", _MERGE)
            rank = int(config["r"])
            scale = config["lora_alpha"] / (math.sqrt(rank) if config.get("use_rslora") else rank)
        stored = read(files.path(ADAPTER_WEIGHTS))
        weights = {
            re.sub(r"\.base_layer\b", "", n.removeprefix(_WRAPPER)): stored[n] for n in stored
        }
        for name in weights:
            if ".lora_embedding_" in name:
                raise files.unsupported(f"an adapter on an embedding, {name}", _MERGE)
        base = config.get("base_model_name_or_path") or None
        return cls(base, rank, scale, weights, config.get("revision") or None)

    def write(self, folder: Path, task: str | None, whole_layers: list[str], gpt2: bool) -> None:
        """Writes the folder. `whole_layers` are those, such as a head, that it replaces."""
        write(folder / ADAPTER_WEIGHTS, {_WRAPPER + n: w for n, w in self.weights.items()})
        config = {
            "peft_type": "LORA",
            "task_type": task,
            "base_model_name_or_path": self.base,
            "revision": self.revision,
            "r": self.rank,
            "lora_alpha": self.rank * self.scale,
            "target_modules": self.targets,
            "modules_to_save": whole_layers or None,
            "fan_in_fan_out": gpt2,  # GPT-2 stores its matrices transposed.
        }
        (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2), encoding="utf-8")


def foreign_weight(source: str, name: str) -> UsageError:
    """Builds the error for an adapter that also changes a weight which Entangle holds frozen."""
    return UsageError(
        f"{source} also holds {name}, which is no adapter and no head, and is not the base's. "
        f"Check the base. If that weight was trained, as by modules_to_save: {_MERGE}"
    )


_NAMES_A_MODEL = re.compile(rb'"(model_type|pretrained_cfg)"')


@dataclasses.dataclass(frozen=True)
class FineTune:
    """A folder that `save_pretrained` wrote.

    Attributes:
        file: The one file of weights to read, if the user named it.
    """

    files: ModelFiles
    file: Path | None = None

    @classmethod
    def at(cls, path: Path) -> "FineTune | None":
        """Returns None for any other kind of checkpoint."""
        folder = path.parent if path.name in (ADAPTER_WEIGHTS, WEIGHTS) else path
        files = ModelFiles(str(folder), folder)
        is_fine_tune = files.has(ADAPTER_CONFIG) or (
            files.has(CONFIG) and _NAMES_A_MODEL.search(files.path(CONFIG).read_bytes())
        )
        return cls(ModelFiles.find(str(folder))) if is_fine_tune else None

    @classmethod
    def bare(cls, path: Path) -> "FineTune | None":
        """Takes a safetensors file by itself, which then must have all the weights."""
        file = path / WEIGHTS if path.is_dir() else path
        is_tensors = file.is_file() and file.suffix not in (".npz", ".msgpack")
        return cls(ModelFiles(str(file), file.parent), file) if is_tensors else None

    @functools.cached_property
    def adapter(self) -> Adapter | None:
        """The adapter, unless all the weights were trained."""
        if self.file or not self.files.has(ADAPTER_CONFIG):
            return None
        return Adapter.read(self.files)

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The name of each of a classifier's outputs, if the user gave them names."""
        with self.files.interpreting():
            if self.files.has(CLASSES):
                return tuple(map(str, self.files.json(CLASSES)))
            config = self.files.config if self.files.has(CONFIG) else {}
            numbered = sorted((int(k), v) for k, v in (config.get("id2label") or {}).items())
            names = tuple(map(str, config.get("label_names") or [name for _, name in numbered]))
        is_named = len(set(names)) > 1 and not all(re.fullmatch(r"LABEL_\d+", n) for n in names)
        return names if is_named else None

    def require_vocabulary_of(self, base: pretrained.Checkpoint) -> None:
        """Refuses a fine-tune whose vocabulary was resized."""
        if base.takes == "images" or self.file:
            return
        if self.adapter:
            tables = *pretrained.EMBEDDINGS, "word_embeddings.weight", "lm_head.weight"
            sizes = {len(w) for name, w in self.adapter.weights.items() if name.endswith(tables)}
            remedy = (
                "Load it with AutoPeftModel, save the result of unload() as the base, and set "
                "model.pretrained to that folder."
            )
        else:
            sizes = {self.files.config.get("vocab_size", base.vocabulary)}
            remedy = (
                "Save the base after the same resize_token_embeddings, and set model.pretrained to "
                "that folder."
            )
        for size in sizes - {base.vocabulary}:
            raise UsageError(
                f"{self.files.name} has a resized vocabulary of {size:,} tokens, and "
                f"{base.files.name} has {base.vocabulary:,}. {remedy}"
            )

    def variables(
        self, base: pretrained.Checkpoint, network: Network, shapes: Variables, start: Variables
    ) -> Variables:
        """Returns its variables, for a network of `base` with these shapes and initial values."""
        self.require_vocabulary_of(base)
        module = cast(Family, network.module)
        head = read_head(self.files)
        if self.adapter:
            return self._of_adapter(self.adapter, network, shapes, start, head)
        if module.lora_rank:
            raise UsageError(f"{self.files.name} is no adapter. Leave model.lora_rank out.")
        self._require_settings_of(base)
        stored = read(self.file) if self.file else of_model(self.files)
        whole = network.whole(shapes)
        name = self.files.name
        variables = pretrained.fit(name, {**stored, **head}, module, whole, needs_head=True)
        by_path = flatten_dict(variables)
        for path, frozen in flatten_dict(network.frozen or {}).items():
            if not np.array_equal(by_path[path], frozen):
                raise UsageError(
                    f"In {name}, {module.name_of(path[1:])} differs from the pretrained one, but "
                    "the config holds it frozen. Leave out model.trainable and model.lora_rank."
                )
        return network.from_module(variables)

    def _of_adapter(
        self,
        adapter: Adapter,
        network: Network,
        shapes: Variables,
        start: Variables,
        head: Tensors,
    ) -> Variables:
        module = cast(Family, network.module)
        source = self.files.name
        rank = module.lora_rank
        scale = module.lora_scale or 1.0
        if (rank, scale) != (adapter.rank, adapter.scale):
            raise UsageError(
                f"{source} has the rank {adapter.rank} and the scale {adapter.scale:g}, and the "
                f"other models {rank} and {scale:g}. Set model.lora_rank and model.lora_scale "
                "to the adapter's."
            )
        stored = {module.peft_name(n): w for n, w in {**adapter.weights, **head}.items()}

        def by_name(variables: Variables) -> dict[str, tuple[str, ...]]:
            paths = flatten_dict(variables)
            return {module.peft_name(module.full_name(module.name_of(p[1:]))): p for p in paths}

        weights = flatten_dict(start)
        frozen = flatten_dict(network.frozen or {})
        for name, path in by_name(shapes).items():
            weights[path] = stored.pop(name, weights.get(path))
            shape = flatten_dict(shapes)[path].shape
            if weights[path] is None or weights[path].shape != shape:
                raise UsageError(
                    f"{source} has no {name} of shape {shape}. Check its base model and "
                    "model.lora_targets. A classifier must be saved with its head, for as many "
                    "classes as the data has."
                )
        # PEFT sometimes saves an embedding that never changed.
        places = by_name(network.frozen or {})
        for name in [name for name in places if name.endswith(pretrained.EMBEDDINGS)]:
            places.setdefault("lm_head.weight", places[name])  # They are tied.
        for name, weight in stored.items():
            if name not in places or not np.array_equal(weight, frozen[places[name]]):
                raise foreign_weight(source, name)
        return unflatten_dict(weights)

    def _require_settings_of(self, base: pretrained.Checkpoint) -> None:
        if self.file or not self.files.has(CONFIG):
            return
        with self.files.interpreting():
            self.files.assume(self.files.config, is_causal=base.takes == "texts")
            options = ALL_MODELS[base.family].options_of(base.files.configured(self.files.config))
        for key in sorted(options.keys() | base.options.keys()):
            if options.get(key) != base.options.get(key):
                raise UsageError(
                    f"{self.files.name} and {base.files.name} differ in their {key}. Set "
                    "model.pretrained to the model that the fine-tuning started from."
                )
