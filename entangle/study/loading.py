"""Reads the data that a config names, or that a caller passes."""

import inspect
import os
from typing import Any

from entangle.audit import splits
from entangle.data import arrays, sources
from entangle.data.dataset import Dataset
from entangle.data.texts.reader import Texts
from entangle.errors import UsageError
from entangle.settings.fields import AuditFields, DataFields, ModelFields
from entangle.settings.reading import Settings
from entangle.tasks import Task, Tokenizing, task_for

Encoding = tuple[dict[str, Any], ...]
#: The readers' keyword arguments, each with the field that sets it.
_READER_OPTIONS: dict[str, Any] = {
    "label": DataFields.label,
    "id_column": DataFields.id,
    "header": DataFields.header,
    "charset": DataFields.encoding,
    "standardize": DataFields.standardize,
    "image_size": DataFields.image_size,
    "data_dir": DataFields.dir,
    "text": DataFields.text,
    "separator": DataFields.separator,
    "group": DataFields.group,
    "by": AuditFields.by,
}


def load_task(settings: Settings, given: Any = None, encoding: Encoding = ()) -> Task:
    """Reads `(inputs, labels[, people])`, a list of texts or a source, by default `data.source`.

    A table's columns take another table's `encoding`, if one is given.
    """
    records = _read(settings, given, encoding)
    return task_for(records, lambda: Tokenizing(settings.data.length, settings.model.pretrained))


def split(settings: Settings, task: Task) -> splits.Splits:
    """Splits the records into a study's sets."""
    sizes = settings.data.pool, settings.data.reference, settings.data.test
    strata = task.strata if task.strata is not None and settings.data.stratify else None
    records, people = len(task.dataset.labels), task.dataset.people
    return splits.split(settings.seed, records, *sizes, settings.audit.canaries, people, strata)


def name_of(settings: Settings, given: Any) -> str:
    """Returns what to call the data that `load_task` reads."""
    if isinstance(given, tuple | list):
        return "arrays"
    return settings.data.source if given is None else str(given)


def describe(task: Task, source: str) -> str:
    """Says what was read, and anything that was dropped or filled."""
    count, notes = len(task.dataset.labels), task.dataset.notes
    return "\n".join([f"Read {count:,} {task.description} from {source}.", *notes])


def _read(settings: Settings, given: Any, encoding: Encoding) -> Dataset | Texts:
    if isinstance(given, tuple | list) and all(isinstance(text, str) for text in given):
        return Texts(list(given), list(range(len(given))))
    if isinstance(given, tuple | list) and len(given) in (2, 3):
        return arrays.from_arrays(*given, regression=settings.data.task == "regression")
    if not (given is None or isinstance(given, str | os.PathLike)):
        raise UsageError(f"The data is of type {type(given).__name__}. Pass (inputs, labels).")
    labeled = settings.values[DataFields.label.path] != DataFields.label.default
    reader = sources.reader_for(
        name_of(settings, given), as_text=_asks_for_text(settings), labeled=labeled
    )
    accepted = inspect.signature(reader).parameters
    options = {
        name: value
        for name, field in _READER_OPTIONS.items()
        if name in accepted and (value := settings.read(field.path)) != field.default
    }
    if encoding and "encoding" in accepted:
        options.pop("by", None)  # A further table is not audited.
        options["encoding"] = encoding
    if "regression" in accepted:
        options["regression"] = settings.data.task == "regression"
    return reader(**options)


def _asks_for_text(settings: Settings) -> bool:
    """A table or a folder can hold either labeled records or texts, so the config must say."""
    signs = DataFields.text, DataFields.separator, ModelFields.pretrained
    is_set = any(settings.values[field.path] is not None for field in signs)
    return is_set or settings.values[ModelFields.name.path] == "gpt2"
