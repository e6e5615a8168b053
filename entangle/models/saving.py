"""Writes a fine-tuned model as a folder that `peft`, `transformers` or `timm` loads."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import cast

from flax.traverse_util import flatten_dict

from entangle import files
from entangle.models.family import Family
from entangle.models.fine_tunes import CLASSES, Adapter
from entangle.models.hub import CONFIG, INPUT_FILES, WEIGHTS, for_size, write, write_head
from entangle.models.network import Network
from entangle.models.pretrained import Checkpoint
from entangle.types import Json, Variables

#: The task of PEFT that a class of `transformers` has, by the end of its name.
_PEFT_TASKS = {
    "CausalLM": "CAUSAL_LM",
    "LMHeadModel": "CAUSAL_LM",
    "SequenceClassification": "SEQ_CLS",
}


def save(
    parent: Path,
    base: Checkpoint,
    network: Network,
    variables: Variables,
    classes: Sequence[str] | None,
    input_shape: tuple[int, ...],
) -> None:
    """Writes the subfolder `adapter`, or if there is none, `transformers` or `timm`."""
    module = cast(Family, network.module)
    saved = network.to_module(variables) if module.lora_rank else network.whole(variables)
    named = {module.full_name(module.name_of(p[1:])): w for p, w in flatten_dict(saved).items()}
    library = "transformers" if module.architecture else "timm"
    folder = parent / ("adapter" if module.lora_rank else library)
    head = list(module.head)
    folder.mkdir()
    if getattr(module, "pooling", None):
        own = {name: named.pop(name) for name in list(named) if name.startswith(head[0])}
        write_head(folder, base.files, own)
        head = []
    if module.lora_rank:
        weights = {module.peft_name(name): weight for name, weight in named.items()}
        name, revision = _address(base)
        adapter = Adapter(name, module.lora_rank, module.lora_scale or 1.0, weights, revision)
        architecture = module.architecture or ""
        tasks = (task for ending, task in _PEFT_TASKS.items() if architecture.endswith(ending))
        layers = list(dict.fromkeys(layer.partition(".")[0] for layer in head))
        adapter.write(folder, next(tasks, None), layers, gpt2=base.family == "gpt2")
    else:
        write(folder / WEIGHTS, named)
    for name in filter(base.files.has, INPUT_FILES):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(base.files.path(name), folder / name)
    settings: Json = {CONFIG: _config(base, module, classes)}
    if base.takes == "images":
        settings = for_size(base.files, settings[CONFIG], input_shape[0])
    if module.lora_rank:  # Beside a config, loaders would look for all the weights.
        del settings[CONFIG]
        if classes:
            settings[CLASSES] = list(classes)
    for name, content in settings.items():
        (folder / name).write_text(json.dumps(content, indent=2), encoding="utf-8")


def _address(base: Checkpoint) -> tuple[str, str | None]:
    """Names the base and any revision, but not where it is on this machine."""
    address = base.files.address
    if base.files.is_downloaded:
        name, _, revision = address.partition("@")
        return name, revision or None
    is_near = files.without_folders(address) == address
    return address if is_near else f"./{Path(address).name}", None


def _config(base: Checkpoint, module: Family, classes: Sequence[str] | None) -> Json:
    config = {key: value for key, value in base.files.config.items() if key != "_name_or_path"}
    names = list(classes or ["value"])
    if not module.architecture:
        count = {"num_classes": len(names)}
        arguments = config.get("model_args", {}) | count
        return config | count | {"label_names": names, "model_args": arguments}
    # `transformers` would otherwise round the weights to the base model's type.
    config = {key: value for key, value in config.items() if "dtype" not in key}
    config |= {"architectures": [module.architecture], "dtype": "float32"}
    if not module.head:
        return config
    config = {key: value for key, value in config.items() if "num_labels" not in key}
    numbers = {name: index for index, name in enumerate(names)}
    return config | {"id2label": dict(enumerate(names)), "label2id": numbers}
