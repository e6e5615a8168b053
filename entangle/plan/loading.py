"""Reads the data that a config names, or that a caller passes."""

import inspect
import os
from collections.abc import Mapping
from typing import Any

from entangle.audit import splits
from entangle.data import arrays, sources
from entangle.data.dataset import Dataset
from entangle.data.encoder import Encoder
from entangle.data.statistics import Statistics
from entangle.data.tables.encoder import TableEncoder
from entangle.data.texts.encoder import TextEncoder
from entangle.data.texts.reader import Texts
from entangle.data.texts.records import as_texts
from entangle.errors import UsageError
from entangle.settings.config import Settings
from entangle.settings.fields import AuditFields, DataFields, Field, ModelFields
from entangle.tasks import Task, Tokenizing, inputs, task_for
from entangle.types import Source

#: The readers' keyword arguments, each with the field that sets it.
_READER_OPTIONS: dict[str, Field[Any]] = {
    "label": DataFields.label,
    "id_column": DataFields.id,
    "header": DataFields.header,
    "charset": DataFields.encoding,
    "standardize": DataFields.standardize,
    "image_size": DataFields.image_size,
    "data_dir": DataFields.dir,
    "text": DataFields.text,
    "prompt": DataFields.prompt,
    "separator": DataFields.separator,
    "group": DataFields.group,
    "by": AuditFields.by,
    "drop": DataFields.drop,
}


def load_task(
    settings: Settings,
    given: Source | None = None,
    like: Encoder | None = None,
    statistics: Statistics | None = None,
    beside: Source | None = None,
) -> Task:
    """Reads `(inputs, labels[, people])`, texts, chats, or a source, by default `data.source`.

    A table's columns are encoded `like` another table's, if that is given. Otherwise they are
    fitted with `statistics`, by default as in a study. Texts get room for the longest of those
    `beside` them too, which are read later.
    """
    named = (settings.values[field.path] for field in (ModelFields.name, ModelFields.pretrained))
    expected = inputs.Expected.by(*named)
    resizing = None
    if expected.images:
        resizing = inputs.resizing_for(str(settings.model.pretrained), settings.data.image_size)
    prepared: dict[str, object] = {"resizing": resizing}
    if isinstance(like, TableEncoder):
        prepared |= {"encoding": like.columns, "layout": like.layout}
    else:
        prepared["statistics"] = statistics or Statistics(settings.data.min_people)
    records = _read(settings, given, expected, prepared)
    if resizing and isinstance(records, Dataset):
        records = inputs.resized(records, resizing)

    def tokenizing() -> Tokenizing:
        name = settings.model.pretrained
        length = settings.data.length or (like.length if isinstance(like, TextEncoder) else None)
        own = Tokenizing(length, name, name and settings.data.tokenizer, settings.data.verbatim)
        if beside is None or not own.fits_the_texts:
            return own
        tasks = task_for(records, lambda: own), load_task(settings, beside)
        return own._replace(length=max(task.encoder.shape[0] for task in tasks))

    return task_for(records, tokenizing)


def split(settings: Settings, task: Task) -> splits.Splits:
    """Splits the records into a study's sets."""
    sizes = settings.data.pool, settings.data.reference, settings.data.test
    strata = task.strata if task.strata is not None and settings.data.stratify else None
    try:
        return splits.split(
            settings.seed,
            len(task.dataset.labels),
            *sizes,
            settings.audit.canaries,
            task.dataset.people,
            strata,
            settings.data.sample,
        )
    except UsageError as error:  # What was dropped may be why there are too few.
        dropped = (each.text for each in task.dataset.notices if each.code.startswith("dropped_"))
        raise UsageError(" ".join([str(error), *dropped])) from None


def name_of(settings: Settings, given: Source | None) -> str:
    """Returns what to call the data that `load_task` reads."""
    if isinstance(given, tuple | list):
        return "arrays"
    return settings.data.source if given is None else str(given)


def describe(task: Task, source: str) -> str:
    """Says what was read, and anything that was dropped or filled."""
    heading = f"Read {len(task.dataset.labels):,} {task.description} from {source}."
    return "\n".join([heading, *task.dataset.notes])


def _read(
    settings: Settings,
    given: Source | None,
    expected: inputs.Expected,
    prepared: Mapping[str, object],
) -> Dataset | Texts:
    """`prepared` has further options, for those readers that take them."""
    texts = isinstance(given, tuple | list) and as_texts(given)
    if texts:
        return texts
    if isinstance(given, tuple | list) and len(given) in (2, 3):
        return arrays.from_arrays(*given, regression=settings.data.task == "regression")
    if not (given is None or isinstance(given, str | os.PathLike)):
        raise UsageError(f"The data is of type {type(given).__name__}. Pass (inputs, labels).")
    labeled = settings.values[DataFields.label.path] != DataFields.label.default
    # A table or a folder can hold either features or texts, so the config must say.
    signs = DataFields.text, DataFields.prompt, DataFields.separator
    as_text = expected.texts or any(settings.values[field.path] is not None for field in signs)
    if as_text and settings.values[DataFields.task.path] == "regression":
        raise UsageError("Texts can be classified, but a regression on them is not implemented.")
    reader = sources.reader_for(
        name_of(settings, given), as_text=as_text, labeled=labeled or expected.labels
    )
    accepted = inspect.signature(reader).parameters
    options = {
        name: settings.read(field.path)
        for name, field in _READER_OPTIONS.items()
        if name in accepted and settings.read(field.path) != field.default
    }
    options |= {name: value for name, value in prepared.items() if value and name in accepted}
    if "encoding" in options:
        options.pop("drop", None)  # A further table needs only the columns that are read.
    if "regression" in accepted:
        options["regression"] = settings.data.task == "regression"
    return reader(**options)
