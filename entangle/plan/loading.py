"""Reads the data that a config names, or that a caller passes."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from entangle.audit import splits
from entangle.audit.extraction import Extracting
from entangle.audit.texts import Sampling
from entangle.data import arrays, cache, extremes, sources
from entangle.data.answers import Classes
from entangle.data.dataset import Dataset, Original
from entangle.data.encoder import Encoder
from entangle.data.people import one_spelling
from entangle.data.statistics import Statistics
from entangle.data.tables import summary
from entangle.data.tables.cells import normalize_name
from entangle.data.tables.encoder import TableEncoder
from entangle.data.tables.formats import is_frame, read_cells
from entangle.data.tables.frames import Labeled
from entangle.data.tables.reader import read_labeled, read_table
from entangle.data.tables.roles import repeated_ids
from entangle.data.tables.rows import ExpectedTable
from entangle.data.texts.encoder import TextEncoder
from entangle.data.texts.reader import Texts
from entangle.data.texts.records import as_texts
from entangle.errors import UsageError
from entangle.messages import Notice, errors_naming, notes_among
from entangle.settings.config import Settings
from entangle.settings.fields import AuditFields, DataFields, Field, ModelFields
from entangle.tasks import Task, Tokenizing, inputs, task_for
from entangle.types import Source

if TYPE_CHECKING:
    import pandas as pd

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
    "sensitive": AuditFields.sensitive,
    "drop": DataFields.drop,
    "categorical": DataFields.categorical,
    "infer_types": DataFields.infer_types,
}
#: A further table needs only the columns that are read, and those are encoded as in the first.
_SETTLED = "drop", "categorical", "infer_types", "standardize", "id_column"
#: What data is called that came from Python, and so cannot be read again.
_ARRAYS = "arrays"
_FRAME = "a DataFrame"
IN_MEMORY = _ARRAYS, _FRAME
#: The notices about an encoding, which an estimator that is fitted already never gets.
_OF_THE_ENCODING = frozenset(
    {summary.COLUMN_USE, "converted_inputs", "moved_channels", "numbered_classes"}
)


@dataclasses.dataclass(frozen=True, eq=False)
class Remaining:
    """A source without some of its records.

    Attributes:
        is_left_out: Marks them among the records of the whole source.
        rows: Their `Dataset.rows`.
    """

    source: Source | None
    is_left_out: np.ndarray
    rows: list[int]

    @classmethod
    def of(cls, source: Source | None, whole: Dataset, is_left_out: np.ndarray) -> "Remaining":
        """`whole` is what the source holds."""
        return cls(source, is_left_out, whole.rows[is_left_out].tolist())


#: Records in place of those in `data.source`, or with None, those.
Given = Source | Remaining | None


def load_task(
    settings: Settings,
    given: Given = None,
    like: Encoder | None = None,
    statistics: Statistics | None = None,
    beside: Source | None = None,
) -> Task:
    """Reads `(inputs, labels[, people])`, a DataFrame, texts, or a source such as `data.source`.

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
    remaining = given if isinstance(given, Remaining) else None
    if isinstance(given, Remaining):
        with cache.read_only():  # A copy would hold the records that are left out.
            records = _read(settings, given.source, expected, prepared | {"without": given.rows})
        if isinstance(records, Dataset) and not records.layout:  # A table's reader has done it.
            records = records.without(given.is_left_out)
    else:
        records = _read(settings, given, expected, prepared)
    if like is None and isinstance(records, Dataset) and not records.layout:
        _refuse_extreme_targets(settings, records)
    if resizing and isinstance(records, Dataset):
        records = inputs.resized(records, resizing)

    def tokenizing() -> Tokenizing:
        name = settings.model.pretrained
        length = settings.data.length or (like.length if isinstance(like, TextEncoder) else None)
        own = Tokenizing(length, name, name and settings.data.tokenizer, settings.data.verbatim)
        if beside is None or not own.fits_the_texts:
            return own
        tasks = _task_of(settings, records, lambda: own), load_task(settings, beside)
        return own._replace(length=max(task.encoder.shape[0] for task in tasks))

    task = _task_of(settings, records, tokenizing)
    if remaining and isinstance(records, Texts):  # They are records once repeats are dropped.
        task.dataset = task.dataset.without(remaining.is_left_out)
    return task


def load_both(settings: Settings, members: Source, non_members: Source) -> tuple[Task, np.ndarray]:
    """Reads the records of an estimator that is fitted already, and keeps them as they are given.

    Returns:
        One task with the members first, and which of its records those are.
    """
    with errors_naming("The members"):
        first, first_rows = _side(settings, members)
    with errors_naming("The non-members"):
        second, second_rows = _side(settings, non_members)
    with errors_naming(f"The {len(first_rows):,} members, followed by the non-members"):
        if isinstance(first, Labeled) and isinstance(second, Labeled):
            both = first.followed_by(second)
            options = _options(settings, read_table) | both.options
            options["drop"] = [*(options.get("drop") or ()), *both.levels]
            statistics = Statistics(settings.data.min_people)
            dataset = read_table(both.frame, statistics=statistics, is_strict=False, **options)
        elif isinstance(first, Labeled) or isinstance(second, Labeled) or len(first) != len(second):
            raise UsageError("They are in different forms. Give both as the estimator takes them.")
        else:
            dataset = _of_both_arrays(settings, first, second)
    is_member = dataset.rows < len(first_rows)
    dataset = dataclasses.replace(
        dataset,
        rows=np.concatenate([first_rows, second_rows])[dataset.rows],
        notices=tuple(each for each in dataset.notices if each.code not in _OF_THE_ENCODING),
        column_uses=(),
    )
    task = _task_of(settings, dataset, lambda: Tokenizing(None, None))
    require_people(task)
    return task, is_member


def require_people(task: Task) -> None:
    """Stops if a column seems to name people who have several records, and nothing says so."""
    for notice in task.dataset.notices:
        if notice.code == "repeated_id":
            name = notice.fields["column"]
            raise UsageError(
                f"The column {name!r} looks like a person's id: {notice.fields['rows']:,} rows "
                f"hold {notice.fields['people']:,} different values. A person with rows among "
                "both the members and the non-members would hide a leak. If it names people, set "
                f"data.group to {name!r}. If not, add {name!r} to data.not_people."
            )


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


def name_of(settings: Settings, given: Given) -> str:
    """Returns what to call the data that `load_task` reads."""
    if isinstance(given, Remaining):
        return name_of(settings, given.source)
    if isinstance(given, tuple | list):
        return _ARRAYS
    if is_frame(given):
        return _FRAME
    return settings.data.source if given is None else str(given)


def describe(task: Task, source: str) -> str:
    """Says what was read, what became of a table's columns, and anything that was dropped."""
    heading = f"Read {len(task.dataset.labels):,} {task.description} from {source}."
    others = (notice for notice in task.dataset.notices if notice.code != summary.COLUMN_USE)
    return "\n".join([heading, *summary.as_table(task.dataset.column_uses), *notes_among(others)])


def _refuse_extreme_targets(settings: Settings, dataset: Dataset) -> None:
    """Does for arrays what a table's reader does, which can name the column and the line."""
    if dataset.classes or not settings.data.infer_types:
        return
    far = np.flatnonzero(extremes.flag_extremes(dataset.labels))
    if far.size:
        target = dataset.labels[far[0]]
        raise UsageError(f"The target of record {far[0]} is {target:g}, {extremes.REMEDY}")


def _task_of(
    settings: Settings, records: Dataset | Texts, tokenizing: Callable[[], Tokenizing]
) -> Task:
    def is_cleared(notice: Notice) -> bool:
        if notice.code != "repeated_id":
            return False
        cleared = (normalize_name(str(name)) for name in settings.data.not_people or ())
        return normalize_name(str(notice.fields["column"])) in cleared

    notices = [notice for notice in records.notices if not is_cleared(notice)]
    if isinstance(records, Texts):
        people = None if records.people is None else one_spelling(records.people)
        records = dataclasses.replace(records, notices=notices, people=people)
    else:
        records = dataclasses.replace(records, notices=tuple(notices))
        if not records.layout and records.inputs.ndim == 2:
            records = arrays.with_sensitive(records, settings.audit.sensitive or ())

    def extracting() -> Extracting:
        audit = settings.audit
        sampling = Sampling(audit.temperature, audit.top_k, audit.top_p)
        return Extracting(audit.spans, None if sampling == Sampling() else sampling)

    return task_for(records, tokenizing, extracting)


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
    roles = {}
    if isinstance(given, tuple | list) and len(given) in (2, 3):
        if not is_frame(given[0]):
            return arrays.from_arrays(*given, regression=settings.data.task == "regression")
        if "encoding" not in prepared and _are_plain_numbers(settings, given[0]):
            return _of_numbers(settings, *given)
        labeled = Labeled.of(*given)
        given = labeled.frame
        roles = labeled.options
    reader = _reader_for(settings, given, expected)
    settled = _SETTLED if prepared.get("encoding") else ()
    options = _options(settings, reader, settled) | roles
    accepted = inspect.signature(reader).parameters
    options |= {name: value for name, value in prepared.items() if value and name in accepted}
    return reader(**options)


def _reader_for(
    settings: Settings, given: Source | None, expected: inputs.Expected
) -> Callable[..., Dataset | Texts]:
    if not (given is None or isinstance(given, str | os.PathLike) or is_frame(given)):
        raise UsageError(
            f"The data is of type {type(given).__name__}. Pass (inputs, labels), a pandas "
            "DataFrame or a path."
        )
    labeled = settings.values[DataFields.label.path] != DataFields.label.default
    # A table or a folder can hold either features or texts, so the config must say.
    signs = DataFields.text, DataFields.prompt, DataFields.separator
    as_text = expected.texts or any(settings.values[field.path] is not None for field in signs)
    if as_text and settings.values[DataFields.task.path] == "regression":
        raise UsageError("Texts can be classified, but a regression on them is not implemented.")
    labeled |= expected.labels
    if not is_frame(given):
        return sources.reader_for(name_of(settings, given), as_text=as_text, labeled=labeled)
    if as_text:
        raise UsageError(
            "A DataFrame is read as a table of features. Pass texts as a list, or with their "
            "labels as (texts, labels)."
        )
    return functools.partial(read_table, given)


def _options(
    settings: Settings, reader: Callable[..., object], left_out: Collection[str] = ()
) -> dict[str, Any]:
    """The config's values for those options that a reader has."""
    accepted = inspect.signature(reader).parameters.keys() - set(left_out)
    options = {
        name: settings.read(field.path)
        for name, field in _READER_OPTIONS.items()
        if name in accepted and settings.read(field.path) != field.default
    }
    if "regression" in accepted:
        options["regression"] = settings.data.task == "regression"
    return options


def _are_plain_numbers(settings: Settings, frame: "pd.DataFrame") -> bool:
    """Whether the inputs beside some labels serve as an array, which a network takes unscaled."""
    naming = (
        DataFields.id,
        DataFields.group,
        DataFields.drop,
        DataFields.categorical,
        AuditFields.by,
    )
    if any(settings.values[field.path] != field.default for field in naming):
        return False
    return all(dtype.kind in "biuf" for dtype in frame.dtypes) and frame.notna().all(axis=None)


def _of_numbers(
    settings: Settings, frame: "pd.DataFrame", labels: ArrayLike, people: ArrayLike | None = None
) -> Dataset:
    dataset = arrays.from_arrays(
        frame, labels, people, regression=settings.data.task == "regression"
    )
    integers = frame.select_dtypes("integer")
    if people is None and not integers.empty:
        table = read_cells(integers, ExpectedTable())
        dataset = dataset.after(repeated_ids(list(map(table.column, range(len(table.names))))))
    columns = tuple(range(frame.shape[1]))
    original = Original(lambda: frame.reset_index(drop=True), columns, labels=_flat(labels))
    return dataclasses.replace(dataset, original=original)


def _side(settings: Settings, given: Source) -> tuple[Labeled | list[np.ndarray], np.ndarray]:
    """Returns one side's table or arrays, and its `Dataset.rows`."""
    if isinstance(given, tuple | list) and len(given) in (2, 3) and not as_texts(given):
        parts = [arrays.as_array(part, "records") for part in given]
        if not parts[0].ndim:
            raise UsageError("The inputs are no dense array. For a sparse one, call toarray().")
        rows = np.arange(len(parts[0]))
        if not is_frame(given[0]) and (parts[0].dtype.kind in "biuf" or parts[0].ndim != 2):
            if any(part.shape[:1] != rows.shape for part in parts):
                raise UsageError("The arrays differ in length. Give one entry for each record.")
            return parts, rows
        labeled = Labeled.of(*given)
        named = _options(settings, read_labeled) | labeled.options
        return read_labeled(labeled.frame, **named)
    if not isinstance(given, tuple | list):
        reader = _reader_for(settings, given, inputs.Expected.by(None, None))
        if isinstance(reader, functools.partial) and reader.func is read_table:
            return read_labeled(*reader.args, **_options(settings, read_labeled))
    records = _read(settings, given, inputs.Expected.by(None, None), {})
    if isinstance(records, Texts):
        raise UsageError("An estimator takes a table or arrays. Put texts in a table's column.")
    labels = Classes(records.classes).classes[records.labels] if records.classes else records.labels
    people = [] if records.people is None else [records.people]
    return [records.inputs, labels, *people], records.rows


def _of_both_arrays(
    settings: Settings, first: Sequence[np.ndarray], second: Sequence[np.ndarray]
) -> Dataset:
    if first[0].shape[1:] != second[0].shape[1:] or (first[0].dtype == np.uint8) != (
        second[0].dtype == np.uint8
    ):
        forms = " and ".join(
            f"{side[0].dtype}{list(side[0].shape[1:])}" for side in (first, second)
        )
        raise UsageError(f"The records are {forms}. Prepare both sides in the same way.")
    given, labels, *people = map(np.concatenate, zip(first, second, strict=True))
    # The estimator may take missing values, which the attacks' own regressions cannot.
    filled = np.nan_to_num(given, posinf=0, neginf=0)
    dataset = arrays.from_arrays(
        filled, labels, *people, regression=settings.data.task == "regression"
    )
    return dataclasses.replace(dataset, original=Original(lambda: given, labels=_flat(labels)))


def _flat(labels: ArrayLike) -> np.ndarray | None:
    """Returns one label for each record, unless they are one-hot."""
    values = np.asarray(labels)
    return values.ravel() if values.size == len(values) else None
