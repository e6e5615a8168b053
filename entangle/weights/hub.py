"""Sets a config up for a fine-tune that `save_pretrained` wrote, from what its folder says."""

import contextlib
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, cast

import jax

from entangle import procedures
from entangle.data.answers import Classes
from entangle.engine.stages import Data
from entangle.errors import UsageError
from entangle.measure.one_model import read_model
from entangle.messages import some
from entangle.models import pretrained
from entangle.models.family import Family
from entangle.models.fine_tunes import FineTune
from entangle.models.hub import preprocessing
from entangle.models.hub.files import ModelFiles
from entangle.plan.architecture import Architecture
from entangle.settings.config import Settings
from entangle.settings.fields import ModelFields
from entangle.tasks import Task
from entangle.tasks.base import Found
from entangle.types import Examples, Variables

_BASE = ModelFields.pretrained.path
NO_BASE = (
    "The model's base is unknown, so the attacks that compare the two did not run, and they are "
    "often the strongest. Set model.pretrained to the model that the fine-tuning started from."
)


def fine_tune_at(given: Any) -> FineTune | None:
    """Returns None for a checkpoint of any other kind."""
    is_path = isinstance(given, str | os.PathLike)
    return FineTune.at(Path(given).expanduser()) if is_path else None


def configure(settings: Settings, tuned: FineTune, flags: Collection[str]) -> list[str]:
    """Sets the `model` fields to those that a fine-tune was made with, and returns any doubts.

    `flags` names the fields that the user set on the command line.
    """
    values, notes = settings.values, list[str]()
    rank, targets, scale = values[ModelFields.lora_rank.path], None, None
    if adapter := tuned.adapter:
        values[_BASE] = _base_of(tuned.files.name, adapter.base, values[_BASE], _BASE in flags)
        rank, targets, scale = adapter.rank, adapter.targets, adapter.scale
    elif not values[_BASE]:
        raise UsageError(
            f"{tuned.files.name} is a full fine-tune. Set model.pretrained to the model that it "
            "started from."
        )
    elif rank:  # As in a packaged config, whose base may be wrong too.
        rank = None
        notes.append(
            f"The checkpoint is no adapter, and was taken as a full fine-tune of {values[_BASE]}. "
            "If it started from another model, set model.pretrained. A learning rate that suits "
            "adapters is usually ten times too high for all the weights."
        )
    values[ModelFields.lora_rank.path], values[ModelFields.lora_scale.path] = rank, scale
    values[ModelFields.lora_targets.path] = targets
    source = pretrained.find(values[_BASE])
    if source.options.get("pooling") and not tuned.files.has(preprocessing.MODULES):
        values[ModelFields.sentence_pooling.path] = False
    return notes


def _base_of(name: str, recorded: str | None, configured: str | None, is_flag: bool) -> str:
    # A folder is likely a copy for working offline, and a hub name only a config's default.
    if configured and (is_flag or Path(configured).expanduser().is_dir()):
        return configured
    if recorded and (Path(recorded).is_dir() or not recorded.startswith(("/", "."))):
        with contextlib.suppress(UsageError):
            return ModelFiles.find(recorded).name
    if not configured:
        raise UsageError(
            f"The base model of {name} is {recorded or 'not recorded'}"
            f"{', which is no folder here and did not come from the hub' * bool(recorded)}. Set "
            "model.pretrained to it."
        )
    return configured


def doubts(tuned: FineTune, model: Architecture, task: Task) -> list[str]:
    """Returns any signs that a fine-tune was made otherwise than it is being read."""
    if not (base := model.source):
        return []
    found, recorded = tuned.doubts(base), tuned.adapter and tuned.adapter.base
    # The hub's cache keeps a model in a folder such as `models--owner--name`.
    if recorded and Path(recorded).name not in re.split(r"[/\\]|--", base.files.name):
        found.append(
            f"The adapter was trained on {recorded}, and was put on {base.files.name}. Unless "
            "those are the same model, these figures mean nothing."
        )
    if getattr(task.encoder, "prompt", None):
        found.append(
            "Each prompt and its answer were put in the model's chat template. If training joined "
            "them in another way, leakage is understated. Then give the very strings that it "
            "trained on, in a field named text."
        )
    return found


def classes_of(tuned: FineTune, task: Task) -> tuple[tuple[str, ...], list[str]]:
    """Returns the class of each of a fine-tune's outputs, with a note if that is an assumption."""
    ours = tuple(task.class_names or ())
    are_numbers = ours == tuple(map(str, range(len(ours))))
    if not ours or (are_numbers and not {*ours} <= {*(tuned.classes or ())}):
        return ours, []
    if tuned.classes:
        return tuned.classes, []
    return ours, [
        f"The checkpoint does not name its classes, so its outputs were read as {some(ours)}. If "
        "its order is another, list the classes in that order in a classes.json in its folder."
    ]


def with_its_classes(task: Task, tuned: FineTune) -> tuple[Task, list[str]]:
    """Numbers a task's classes as the fine-tune does."""
    classes, assumed = classes_of(tuned, task)
    task, notes = task.in_terms_of(Classes(classes)) if classes else (task, [])
    return task, assumed + notes


def in_order_of(
    task: Task, tuned: FineTune, model: Architecture, variables: Variables
) -> Variables:
    """Reorders a fine-tune's outputs to a task's classes, which its shadows have."""
    theirs, ours = classes_of(tuned, task)[0], task.class_names or []
    if sorted(theirs) != sorted(ours):
        raise UsageError(
            f"The model's classes are {some(theirs)}, and the shadows' {some(ours)}. Name them "
            "alike, or leave out --shadows."
        )
    order, params = [theirs.index(name) for name in ours], dict(variables["params"])
    for layer in cast(Family, model.network.module).head[-1:]:
        params |= {name: params[name][order] for name in (f"{layer}.weight", f"{layer}.bias")}
    return variables | {"params": params}


def unknown_start(model: Architecture) -> str:
    """Says what θ₀ is taken to be, when the user has not kept it."""
    assumed = "The new head's initial values are unknown, and were taken to be"
    if getattr(model.network.module, "lora_rank", None):
        assumed = (
            "The adapter's initial values are unknown. Each B was taken to start at zero, as in "
            "PEFT, and each A and any new head at"
        )
    return f"{assumed} a fresh draw. If you saved the model before training, pass it as --initial."


def reading_base(task: Task, model: Architecture, records: Examples) -> Callable[[], Found] | None:
    """Returns a function that reads records off a model's pretrained base, if it has one."""
    if not model.source:
        return None
    data, network = Data(records, records, records, model.pretrained), model.network

    def read() -> Found:
        start = jax.jit(lambda data: procedures.Initialize()(jax.random.key(0), network, data))(
            data
        )
        return read_model(task, network, start["variables"], records)

    return read
