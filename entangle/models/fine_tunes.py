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
        if files.has(adapters.CONFIG):
            return cls(ModelFiles.find(str(folder)))
        if files.has(CONFIG) and re.search(
            rb'"(model_type|pretrained_cfg)"', files.path(CONFIG).read_bytes()
        ):
            return cls(ModelFiles.find(str(folder)))
        return None

    @classmethod
    def bare(cls, path: Path) -> "FineTune | None":
        """Takes a safetensors file by itself, which then must have all the weights."""
        file = path / WEIGHTS if path.is_dir() else path
        is_tensors = file.is_file() and file.suffix not in (".npz", ".msgpack")
        return cls(ModelFiles(str(file), file.parent), file) if is_tensors else None

    @functools.cached_property
    def adapter(self) -> Adapter | None:
        """The adapter, unless all the weights were trained."""
        return (
            Adapter.read(self.files) if not self.file and self.files.has(adapters.CONFIG) else None
        )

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

    def doubts(self, base: pretrained.Checkpoint) -> list[str]:
        """Warns if it has another chat template than the base's, which is the one used."""
        own = preprocessing.chat_template(self.files)[0]
        if not own or own == preprocessing.chat_template(base.files)[0]:
            return []
        return [
            f"{self.files.name} has another chat template than {base.files.name}, whose own is "
            "used. For chats, that hides leakage. Copy the base to a folder, put the fine-tune's "
            "chat_template.jinja in it, and set model.pretrained to that folder."
        ]

    def variables(
        self, base: pretrained.Checkpoint, network: Network, shapes: Variables, start: Variables
    ) -> Variables:
        """Returns its variables, for a network of `base` with these shapes and initial values."""
        module, head = cast(Family, network.module), preprocessing.read_head(self.files)
        if self.adapter:
            return self._of_adapter(self.adapter, network, shapes, start, head)
        if module.lora_rank:
            raise UsageError(f"{self.files.name} is no adapter. Leave model.lora_rank out.")
        self._require_settings_of(base)
        stored = read(self.file) if self.file else of_model(self.files)
        whole, name = network.whole(shapes), self.files.name
        found = pretrained.fit(name, {**stored, **head}, module, whole, needs_head=True)
        theirs = flatten_dict(found)
        for path, frozen in flatten_dict(network.frozen or {}).items():
            if not np.array_equal(theirs[path], frozen):
                raise UsageError(
                    f"In {name}, {module.name_of(path[1:])} differs from the pretrained one, but "
                    "the config holds it frozen. Leave out model.trainable and model.lora_rank."
                )
        return network.from_module(found)

    def _of_adapter(
        self,
        adapter: Adapter,
        network: Network,
        shapes: Variables,
        start: Variables,
        head: Tensors,
    ) -> Variables:
        module, source = cast(Family, network.module), self.files.name
        ours = module.lora_rank, module.lora_scale or 1.0
        if ours != (adapter.rank, adapter.scale):
            raise UsageError(
                f"{source} has the rank {adapter.rank} and the scale {adapter.scale:g}, and the "
                f"other models {ours[0]} and {ours[1]:g}. Set model.lora_rank and model.lora_scale "
                "to the adapter's."
            )
        stored = {module.peft_name(n): w for n, w in {**adapter.weights, **head}.items()}

        def by_name(variables: Variables) -> dict[str, tuple[str, ...]]:
            names = {
                path: module.full_name(module.name_of(path[1:])) for path in flatten_dict(variables)
            }
            return {module.peft_name(name): path for path, name in names.items()}

        found, frozen = flatten_dict(start), flatten_dict(network.frozen or {})
        for name, path in by_name(shapes).items():
            found[path], shape = stored.pop(name, found.get(path)), flatten_dict(shapes)[path].shape
            if found[path] is None or found[path].shape != shape:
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
        return unflatten_dict(found)

    def _require_settings_of(self, base: pretrained.Checkpoint) -> None:
        if self.file or not self.files.has(CONFIG):
            return
        with self.files.interpreting():
            theirs = ALL_MODELS[base.family].options_of(base.files.configured(self.files.config))
        for key in sorted(theirs.keys() | base.options.keys()):
            if theirs.get(key) != base.options.get(key):
                raise UsageError(
                    f"{self.files.name} and {base.files.name} differ in their {key}. Set "
                    "model.pretrained to the model that the fine-tuning started from."
                )
