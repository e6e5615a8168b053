"""Reads a user's fine-tune of a pretrained model: an adapter from PEFT, or all the weights."""

import dataclasses
import functools
import re
from pathlib import Path
from typing import cast

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from entangle.errors import UsageError
from entangle.models import ALL_MODELS, pretrained
from entangle.models.family import Family
from entangle.models.hub import adapters, preprocessing
from entangle.models.hub.adapters import Adapter
from entangle.models.hub.files import CONFIG, WEIGHTS, ModelFiles, Tensors, of_model, read
from entangle.models.network import Network
from entangle.types import Variables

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
        folder = path.parent if path.name in (adapters.WEIGHTS, WEIGHTS) else path
        files = ModelFiles(str(folder), folder)
        is_fine_tune = files.has(adapters.CONFIG) or (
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
        if self.file or not self.files.has(adapters.CONFIG):
            return None
        return Adapter.read(self.files)

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The name of each of a classifier's outputs, if the user gave them names."""
        with self.files.interpreting():
            if self.files.has(adapters.CLASSES):
                return tuple(map(str, self.files.json(adapters.CLASSES)))
            config = self.files.config if self.files.has(CONFIG) else {}
            numbered = sorted((int(k), v) for k, v in (config.get("id2label") or {}).items())
            names = tuple(map(str, config.get("label_names") or [name for _, name in numbered]))
        is_named = len(set(names)) > 1 and not all(re.fullmatch(r"LABEL_\d+", n) for n in names)
        return names if is_named else None

    def variables(
        self, base: pretrained.Checkpoint, network: Network, shapes: Variables, start: Variables
    ) -> Variables:
        """Returns its variables, for a network of `base` with these shapes and initial values."""
        module = cast(Family, network.module)
        head = preprocessing.read_head(self.files)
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
        for name, weight in stored.items():
            if name not in places or not np.array_equal(weight, frozen[places[name]]):
                raise adapters.foreign_weight(source, name)
        return unflatten_dict(weights)

    def _require_settings_of(self, base: pretrained.Checkpoint) -> None:
        if self.file or not self.files.has(CONFIG):
            return
        with self.files.interpreting():
            options = ALL_MODELS[base.family].options_of(base.files.configured(self.files.config))
        for key in sorted(options.keys() | base.options.keys()):
            if options.get(key) != base.options.get(key):
                raise UsageError(
                    f"{self.files.name} and {base.files.name} differ in their {key}. Set "
                    "model.pretrained to the model that the fine-tuning started from."
                )
