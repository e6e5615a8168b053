"""Sets a config up for a fine-tune that `save_pretrained` wrote, from what its folder says."""

import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import jax

from entangle import procedures
from entangle.data.messages import some
from entangle.engine.procedure import Data
from entangle.errors import UsageError
from entangle.models import pretrained
from entangle.models.fine_tunes import FineTune
from entangle.models.hub import sentences
from entangle.models.hub.adapters import Adapter
from entangle.settings.fields import ModelFields
from entangle.settings.reading import Settings
from entangle.study.architecture import Architecture
from entangle.study.one_model import read_model
from entangle.tasks import Task
from entangle.tasks.answers import Classes
from entangle.tasks.base import Found
from entangle.types import Examples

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
    base, rank = ModelFields.pretrained.path, ModelFields.lora_rank.path
    lora: tuple[Any, Any, Any] = None, None, None
    if adapter := tuned.adapter:
        values[base], notes = _base_of(tuned, adapter, values[base], base in flags)
        lora = adapter.rank, adapter.targets, adapter.scale
    elif not values[base]:
        raise UsageError(
            f"{tuned.files.name} is a full fine-tune. Set model.pretrained to the model that it "
            "started from."
        )
    elif values[rank]:
        notes.append(
            "The checkpoint is no adapter, so all of its weights count as trained. A learning "
            "rate that suits adapters is usually ten times too high for that."
        )
    else:
        lora = values[rank], None, None
    fields: tuple[Any, ...] = (
        ModelFields.lora_rank,
        ModelFields.lora_targets,
        ModelFields.lora_scale,
    )
    values |= {field.path: value for field, value in zip(fields, lora, strict=True)}
    source = pretrained.find(values[base])
    if source.options.get("pooling") and not tuned.files.has(sentences.MODULES):
        values[ModelFields.sentence_pooling.path] = False
    return notes + tuned.doubts(source)


def _base_of(
    tuned: FineTune, adapter: Adapter, configured: str | None, is_flag: bool
) -> tuple[str, list[str]]:
    recorded = adapter.base
    is_gone = not recorded or (recorded.startswith(("/", ".")) and not Path(recorded).is_dir())
    if not configured and is_gone:
        raise UsageError(
            f"The base model of {tuned.files.name} is {recorded or 'not recorded'}"
            f"{', which is not here' * bool(recorded)}. Set model.pretrained to it."
        )
    # A folder is likely a copy for working offline, and a hub name only a config's default.
    if not (configured and (is_flag or is_gone or Path(configured).expanduser().is_dir())):
        return str(recorded), []
    if not recorded or Path(recorded).name in configured:
        return configured, []
    return configured, [
        f"The adapter was trained on {recorded}, and was put on {configured}. Unless those are the "
        "same model, these figures mean nothing."
    ]


def with_its_classes(task: Task, tuned: FineTune) -> tuple[Task, list[str]]:
    """Numbers a task's classes as the fine-tune does, and says so where that is an assumption."""
    if not (ours := task.class_names):
        return task, []
    if ours == [str(number) for number in range(len(ours))] and not {*ours} <= {
        *(tuned.classes or ())
    }:
        return task, []
    if tuned.classes:
        return task.in_terms_of(Classes(tuned.classes))
    return task, [
        f"The checkpoint does not name its classes, so its outputs were read as {some(ours)}. If "
        "its order is another, label the records with its own numbers."
    ]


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
