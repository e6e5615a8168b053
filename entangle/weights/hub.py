"""Sets a config up for a fine-tune that `save_pretrained` wrote, from what its folder says."""

import contextlib
import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import cast

import jax

from entangle import procedures
from entangle.data.answers import Classes
from entangle.data.texts import tokens
from entangle.data.texts.encoder import TextEncoder
from entangle.engine.stages import Data
from entangle.errors import UsageError
from entangle.measure.one_model import read_model
from entangle.messages import Notice, some, warning
from entangle.models import pretrained
from entangle.models.family import Family
from entangle.models.fine_tunes import Adapter, FineTune
from entangle.models.hub import MODULES, TOKENIZER, TOKENIZER_FILES, ModelFiles, chat_templates
from entangle.plan.architecture import Architecture
from entangle.settings.config import Settings
from entangle.settings.fields import DataFields, ModelFields
from entangle.tasks import Task
from entangle.tasks.utility import Responses
from entangle.types import Examples, Variables

_BASE = ModelFields.pretrained.path
_TOKENIZER = DataFields.tokenizer.path
#: By its code, each way of reading texts that hides something, with the code of its warning.
_BLIND_SPOTS = {
    **dict.fromkeys(("cut_texts", "dropped_alike", "dropped_unanswered"), "cut_texts"),
    **dict.fromkeys(("unread_parts", "no_chat_template"), "unread_parts"),
}
NO_BASE = warning(
    "unknown_base",
    "The model's base is unknown, so the attacks that compare the two did not run, and they are "
    "often the strongest. Set model.pretrained to the model that the fine-tuning started from.",
)


def fine_tune_at(given: object) -> FineTune | None:
    """Returns None for a checkpoint of any other kind."""
    return FineTune.at(Path(given).expanduser()) if isinstance(given, str | os.PathLike) else None


def configure(settings: Settings, tuned: FineTune, flags: Collection[str]) -> list[Notice]:
    """Sets the `model` fields to those that a fine-tune was made with, and returns any doubts.

    `flags` names the fields that the user set on the command line.
    """
    values = settings.values
    notices = list[Notice]()
    rank = values[ModelFields.lora_rank.path]
    targets = None
    scale = None
    adapter = tuned.adapter
    if adapter:
        values[_BASE] = _base_of(tuned.files.name, adapter, values[_BASE], _BASE in flags)
        rank = adapter.rank
        targets = adapter.targets
        scale = adapter.scale
    elif not values[_BASE]:
        raise UsageError(
            f"{tuned.files.name} is a full fine-tune. Set model.pretrained to the model that it "
            "started from."
        )
    elif rank:  # As in a packaged config, whose base may be wrong too.
        rank = None
        text = (
            f"The checkpoint is no adapter, and was taken as a full fine-tune of {values[_BASE]}. "
            "If it started from another model, set model.pretrained. A learning rate that suits "
            "adapters is usually ten times too high for all the weights."
        )
        notices.append(warning("assumed_full_fine_tune", text, base=values[_BASE]))
    values[ModelFields.lora_rank.path] = rank
    values[ModelFields.lora_scale.path] = scale
    values[ModelFields.lora_targets.path] = targets
    source = pretrained.find(values[_BASE])
    tuned.require_vocabulary_of(source)
    has_tokenizer = source.takes != "images" and any(map(tuned.files.has, TOKENIZER_FILES))
    if has_tokenizer and not values[_TOKENIZER]:
        values[_TOKENIZER] = tuned.files.name
    if source.options.get("pooling") and not tuned.files.has(MODULES):
        values[ModelFields.sentence_pooling.path] = False
    return notices


def _base_of(name: str, adapter: Adapter, configured: str | None, is_flag: bool) -> str:
    recorded = adapter.base
    # A folder is likely a copy for working offline, and a hub name only a config's default.
    is_folder = configured and Path(configured).expanduser().is_dir()
    if configured and (is_folder or (is_flag and configured != recorded)):
        return configured
    if recorded and Path(recorded).is_dir():
        return recorded
    if recorded and not recorded.startswith(("/", ".")):
        if adapter.revision:  # No other revision can stand in for it.
            return ModelFiles.find(f"{recorded}@{adapter.revision}").name
        with contextlib.suppress(UsageError):
            return ModelFiles.find(recorded).name
    if not configured:
        base = "not recorded"
        if recorded:
            base = f"{recorded}, which is no folder here and did not come from the hub"
        raise UsageError(f"The base model of {name} is {base}. Set model.pretrained to it.")
    return configured


def doubts(tuned: FineTune, model: Architecture, task: Task) -> list[Notice]:
    """Returns any signs that a fine-tune was made otherwise than it is being read."""
    base = model.source
    if not base:
        return []
    notices = []
    encoder = task.encoder
    if isinstance(encoder, TextEncoder) and not _reads_alike(tuned, base, encoder):
        text = (
            f"{tuned.files.name} has another tokenizer or chat template than its texts were read "
            "with, which hides leakage. Leave data.tokenizer out, or in the study of any shadows, "
            "set it to that folder."
        )
        notices.append(warning("unread_parts", text, parts=["its tokenizer"]))
    recorded = tuned.adapter and tuned.adapter.base
    # The hub's cache keeps a model in a folder such as `models--owner--name`.
    if recorded and Path(recorded).name not in re.split(r"[/\\@]|--", base.files.name):
        text = (
            f"The adapter was trained on {recorded}, and was put on {base.files.name}. Unless "
            "those are the same model, these figures mean nothing."
        )
        notices.append(warning("other_adapter_base", text, recorded=recorded, used=base.files.name))
    if any(notice.code == "templated_prompts" for notice in task.dataset.notices):
        text = (
            "If training did not put each prompt and its answer in the model's chat template, "
            "leakage is understated. Then give the very strings that it trained on, in a field "
            "named text."
        )
        notices.append(warning("assumed_chat_template", text))
    return notices


def _reads_alike(tuned: FineTune, base: pretrained.Checkpoint, encoder: TextEncoder) -> bool:
    """Whether a fine-tune's own tokenizer and templates, if it has any, are those in use."""
    if not any(map(tuned.files.has, TOKENIZER_FILES)):
        return True

    def rules(files: ModelFiles) -> list[object]:
        stored = files.json(TOKENIZER)
        added = {token["id"]: token["content"] for token in stored.get("added_tokens", ())}
        around = tokens.Pretrained(files.path(TOKENIZER), base.vocabulary, 0).around()
        templates = chat_templates(files)[0] if encoder.template else None
        return [stored["model"].get("vocab"), added, around, templates]

    return rules(base.files) == rules(base.files.with_tokenizer(tuned.files.name))


def blind_spots(task: Task) -> list[Notice]:
    """Warns of what was left out of the texts, for a model that may have trained on it.

    A model that Entangle trains reads only what its audit does, so for it these are mere notes.
    """
    lead = "The model may have trained on text that the audit cannot attack."
    notices = [
        Notice(_BLIND_SPOTS[notice.code], f"{lead} {notice.text}", True, notice.fields)
        for notice in task.dataset.notices
        if notice.code in _BLIND_SPOTS
    ]
    encoder = task.encoder
    if isinstance(encoder, TextEncoder) and encoder.pretrained and not encoder.verbatim:
        text = f"{lead} Without data.verbatim, texts are not read as transformers reads them."
        notices.append(warning("unread_parts", text, parts=[DataFields.verbatim.path]))
    return notices


def classes_of(tuned: FineTune, task: Task) -> tuple[tuple[str, ...], list[Notice]]:
    """Returns the class of each of a fine-tune's outputs, with a warning if that is a guess."""
    task_classes = tuple(task.class_names or ())
    are_numbers = task_classes == tuple(map(str, range(len(task_classes))))
    if not task_classes or (are_numbers and not {*task_classes} <= {*(tuned.classes or ())}):
        return task_classes, []
    if tuned.classes:
        return tuned.classes, []
    text = (
        f"The checkpoint does not name its classes, so its outputs were read as "
        f"{some(task_classes)}. If its order is another, list the classes in that order in a "
        "classes.json in its folder."
    )
    return task_classes, [warning("assumed_class_order", text)]


def with_its_classes(task: Task, tuned: FineTune) -> tuple[Task, list[Notice]]:
    """Numbers a task's classes as the fine-tune does."""
    classes, assumed = classes_of(tuned, task)
    if not classes:
        return task, assumed
    task, notices = task.in_terms_of(Classes(classes))
    return task, assumed + notices


def in_order_of(
    task: Task, tuned: FineTune, model: Architecture, variables: Variables
) -> Variables:
    """Reorders a fine-tune's outputs to a task's classes, which its shadows have."""
    model_classes = classes_of(tuned, task)[0]
    task_classes = task.class_names or []
    if sorted(model_classes) != sorted(task_classes):
        raise UsageError(
            f"The model's classes are {some(model_classes)}, and the shadows' "
            f"{some(task_classes)}. Name them alike, or leave out --shadows."
        )
    order = [model_classes.index(name) for name in task_classes]
    params = dict(variables["params"])
    for layer in cast(Family, model.network.module).head[-1:]:
        params |= {name: params[name][order] for name in (f"{layer}.weight", f"{layer}.bias")}
    return variables | {"params": params}


def unknown_start(model: Architecture) -> Notice:
    """Says what θ₀ is taken to be, when the user has not kept it."""
    assumed = "The new head's initial values are unknown, and were taken to be"
    if getattr(model.network.module, "lora_rank", None):
        assumed = (
            "The adapter's initial values are unknown. Each B was taken to start at zero, as in "
            "PEFT, and each A and any new head at"
        )
    text = f"{assumed} a fresh draw. If you saved the model before training, pass it as --initial."
    return warning("unknown_initial_weights", text)


def reading_base(
    task: Task, model: Architecture, records: Examples
) -> Callable[[], Responses] | None:
    """Returns a function that reads records off a model's pretrained base, if it has one."""
    if not model.source:
        return None
    data = Data(records, records, records, model.pretrained)
    network = model.network

    def read() -> Responses:
        initialize = jax.jit(lambda data: procedures.Initialize()(jax.random.key(0), network, data))
        start = initialize(data)
        return read_model(task, network, start["variables"], records)

    return read
