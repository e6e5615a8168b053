"""The files with which `sentence-transformers` turns an encoder's tokens into one vector."""

import json
import shutil
from pathlib import Path

from entangle.models.hub import tensors
from entangle.models.hub.files import CONFIG, ModelFiles

MODULES = "modules.json"
_POOLINGS = {"mean_tokens": "mean", "cls_token": "cls", "max_tokens": "max"}
_IDENTITY = "torch.nn.modules.linear.Identity"
#: Where a classifier's head is. A `Dense` step in any other place is part of the encoder.
_HEAD = "classifier"


def pooling_of(files: ModelFiles) -> tuple[str | None, bool]:
    """Returns how a sentence encoder pools and whether it normalizes, or None for another model."""
    if not files.has(MODULES):
        return None, False
    steps = _steps(files)
    for kind in steps.keys() - {"Transformer", "Pooling", "Normalize"}:
        raise files.unsupported(f"the step {kind} in its {MODULES}")
    if files.has(options := "sentence_bert_config.json"):
        files.assume(files.json(options), do_lower_case=False)
    given = files.json(f"{steps['Pooling']}/{CONFIG}")
    flags = [key.removeprefix("pooling_mode_") for key in given if key.startswith("pooling_mode_")]
    chosen = [_POOLINGS.get(flag, flag) for flag in flags if given[f"pooling_mode_{flag}"]]
    mode = given.get("pooling_mode") or "+".join(chosen)
    if mode not in _POOLINGS.values():
        raise files.unsupported(f"the pooling {mode}")
    return mode, "Normalize" in steps


def read_head(files: ModelFiles) -> tensors.Tensors:
    """Returns the head that `write` put in a folder, or nothing if there is none."""
    if not files.has(file := f"{_HEAD}/{tensors.WEIGHTS}"):
        return {}
    found = tensors.read(files.path(file))
    return {name.replace("linear", _HEAD): tensor for name, tensor in found.items()}


def write(folder: Path, source: ModelFiles, head: tensors.Tensors) -> None:
    """Adds a linear head to the source's steps, so that `encode` gives a classifier's logits."""
    steps = _steps(source)
    (folder / steps["Pooling"]).mkdir()
    shutil.copyfile(source.folder / steps["Pooling"] / CONFIG, folder / steps["Pooling"] / CONFIG)
    named = {name.replace(_HEAD, "linear"): tensor for name, tensor in head.items()}
    tensors.write(folder / _HEAD / tensors.WEIGHTS, named)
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
