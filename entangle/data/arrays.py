"""Reads NumPy arrays of inputs and labels, in memory or in an .npz file, as a data set."""

import dataclasses
import math
import tokenize
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import ArrayLike

from entangle.data.dataset import Dataset, as_cells, naming
from entangle.data.limits import require_count, require_memory, require_shape
from entangle.data.people import one_spelling
from entangle.errors import UsageError, choose
from entangle.messages import Notice, errors_naming, note, some

_KEYS = (("inputs", "labels"), ("x", "y"), ("data", "target"), ("images", "labels"))
_SPLITS = ("_train", "_val", "_valid", "_validation", "_test")
_SHRINK = "Keep fewer records or features, or use a machine with more memory."
_READ_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    ValueError,
    RuntimeError,
    tokenize.TokenError,
)


def from_arrays(
    inputs: ArrayLike,
    labels: ArrayLike,
    people: ArrayLike | None = None,
    *,
    regression: bool = False,
    ids: ArrayLike | None = None,
    classes: Sequence[str] | None = None,
) -> Dataset:
    """Builds a data set from arrays of inputs and labels.

    The rules are in docs/reference/data.md.

    Args:
        inputs: `[records, ...]` numbers. uint8 with two or three further axes means images.
        labels: `[records]` or `[records, 1]` integers or text, or one-hot `[records, classes]`.
        people: `[records]` names or numbers that say whose record each is.
        regression: Whether the labels are quantities, and not classes.
        ids: `[records]` names.
        classes: The names of integer labels that count from 0.

    Raises:
        UsageError: If the arrays are not labeled records, or are too large.
    """
    inputs = as_array(inputs, "inputs")
    labels = as_array(labels, "labels")
    _require_one_label_each(inputs, labels)
    require_shape(inputs.shape)
    encoded = as_targets(labels) if regression else _encode_labels(labels, classes)
    is_images = inputs.dtype == np.uint8 and inputs.ndim in (3, 4)
    inputs, notices = as_images(inputs) if is_images else as_features(inputs)
    rows = np.arange(len(inputs), dtype=np.int64)
    return Dataset(
        inputs,
        encoded.indices,
        encoded.classes,
        rows,
        ids=one_name_each(ids, "ids", len(rows)),
        notices=(*notices, *encoded.notices),
        people=people_of(people, len(rows)),
    )


def one_name_each(given: object, what: str, records: int) -> np.ndarray | None:
    """Returns `[records]` strings, if any are given."""
    if given is None:
        return None
    names = as_array(given, what).astype(str)
    if names.shape not in ((records,), (records, 1)):
        raise UsageError(
            f"The {what} have shape {names.shape}, for {records:,} records. Give one id each."
        )
    return names.ravel()


def people_of(given: object, records: int) -> np.ndarray | None:
    """Returns each record's person, in one spelling, if an array names those."""
    names = one_name_each(given, "groups", records)
    if names is None:
        return None
    missing = np.isin(np.strings.strip(names), ("", "nan", "None", "<NA>"))
    if missing.any():
        raise UsageError(
            f"Nothing says whose record {missing.argmax()} is. Fill in the person, or drop it."
        )
    ids = as_array(given, "groups")
    if ids.dtype.kind == "f" and np.spacing(abs(ids).max()) > 1:
        raise UsageError(
            f"The people's ids are too large for {ids.dtype}, which has rounded them, so different "
            "people may have the same id. Read them from their source as integers or as text."
        )
    return one_spelling(names)


def read_arrays(path: Path, *, regression: bool = False, group: str | None = None) -> Dataset:
    """Reads an .npz file of inputs and labels, joining its splits if it has any.

    `group` names an array that says whose record each is.
    """
    arrays = read_npz(path)
    with errors_naming(path):
        keys = _find_keys(list(arrays))
        for inputs_key, labels_key in keys:
            _require_one_label_each(arrays[inputs_key], arrays[labels_key])
        inputs, labels = (
            join({key: arrays.pop(key) for key in side}) for side in zip(*keys, strict=True)
        )
        people = choose("data.group array", group, arrays) if group else None
        dataset = from_arrays(
            inputs, labels, people, regression=regression, ids=arrays.pop("ids", None)
        )
        arrays.pop(str(group), None)
    return dataset.after(joined([key for key, _ in keys]) + ignored(list(arrays)))


def read_npz(path: Path) -> dict[str, np.ndarray]:
    """Loads every array of an .npz file, and never unpickles.

    Raises:
        UsageError: If the file is missing, damaged, pickled or too large. It names the file.
    """
    with errors_naming(path):
        try:
            with zipfile.ZipFile(path) as archive:
                names = [name for name in archive.namelist() if name.endswith(".npy")]
                needed = sum(_declared_bytes(archive, name) for name in names)
                require_memory(needed, "Loading the arrays", _SHRINK)
            with np.load(path, allow_pickle=False) as arrays:
                return {name.removesuffix(".npy"): arrays[name] for name in names}
        except UsageError:
            raise
        except _READ_ERRORS as error:
            raise UsageError(
                f"The file is truncated, damaged or not an .npz ({error}). "
                "Copy it again, or write it with numpy.savez."
            ) from error


def read_inputs(path: Path) -> np.ndarray:
    """Reads records without labels from an .npz, or maps those of an .npy into memory."""
    if path.suffix.lower() == ".npy":
        with errors_naming(path):
            try:
                return npy.open_memmap(path, mode="r")
            except _READ_ERRORS as error:
                raise UsageError(
                    f"The file is damaged, pickled or not an .npy ({error}). Save an array of "
                    "numbers with numpy.save."
                ) from error
    arrays = read_npz(path)
    with errors_naming(path):
        named = [name for name in arrays if name.lower() in dict(_KEYS)] or list(arrays)
        if len(named) != 1:
            raise UsageError(
                f"Cannot tell which array holds the inputs ({some(named) or 'there is none'}). "
                "Save them as numpy.savez(path, inputs=...)."
            )
    return arrays[named[0]]


def joined(names: list[str], lead: str = "Joined") -> list[Notice]:
    """Says that a source's splits were joined, if it has several."""
    text = f"{lead} {some(names)}, in that order."
    return [note("joined_splits", text, splits=names)] if names[1:] else []


def ignored(names: list[str]) -> list[Notice]:
    """Says that some arrays were not used, if any."""
    return naming("ignored_arrays", "Ignored the arrays", "arrays", names)


def join(parts: dict[str, np.ndarray]) -> np.ndarray:
    """Concatenates the splits of one array, such as `x_train` and `x_test`."""
    arrays = list(parts.values())
    if len(arrays) == 1:
        return arrays[0]
    # Promotion would silently mix pixels up to 255 with pixels up to 1, or words with numbers.
    if len({(array.shape[1:], array.dtype.kind) for array in arrays}) > 1:
        kinds = ", ".join(f"{name} is {a.dtype} {a.shape}" for name, a in parts.items())
        raise UsageError(f"The splits differ: {kinds}. Give their records one shape and type.")
    require_memory(sum(array.nbytes for array in arrays), "Joining the splits", _SHRINK)
    return np.concatenate(arrays)


def _declared_bytes(archive: zipfile.ZipFile, name: str) -> int:
    """Returns the size that an array's header states, without loading the array."""
    with archive.open(name) as file:
        is_first_version = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
    if dtype.hasobject:
        raise UsageError(
            f"The array {name.removesuffix('.npy')!r} holds pickled Python objects, and loading "
            "those can run code. Save it as .astype(float) or .astype(str), or leave it out."
        )
    return math.prod(shape) * dtype.itemsize


def _find_keys(names: list[str]) -> list[tuple[str, str]]:
    """Returns the names of the inputs and the labels of each split."""
    spelled = {name.lower(): name for name in names}
    for splits in (("",), _SPLITS):
        for inputs, labels in _KEYS:
            pairs = [(inputs + split, labels + split) for split in splits]
            keys = [(spelled[x], spelled[y]) for x, y in pairs if {x, y} <= set(spelled)]
            if keys:
                return keys
    raise UsageError(
        f"Found no inputs and labels among the arrays ({some(names, limit=10) or 'none'}). "
        "Save them as numpy.savez(path, inputs=..., labels=...)."
    )


def as_array(given: object, name: str, remedy: str = "Pad or resize them to one.") -> np.ndarray:
    """Converts to a NumPy array, in which bfloat16 becomes float32."""
    try:
        array = np.asarray(given)
    except ValueError as error:
        raise UsageError(f"The {name} differ in shape. {remedy}") from error
    except (TypeError, RuntimeError) as error:
        raise UsageError(
            f"NumPy cannot read the {name} ({error}). Pass a PyTorch tensor as "
            "tensor.detach().float().cpu()."
        ) from error
    # An .npz stores bfloat16 as two bytes of no type. They are the upper half of a float32.
    if array.dtype.kind == "V" and array.dtype.itemsize == 2 and not array.dtype.names:
        return (array.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return array


def _require_one_label_each(inputs: np.ndarray, labels: np.ndarray) -> None:
    if not (inputs.ndim and inputs.size and labels.size) or inputs.shape[:1] != labels.shape[:1]:
        raise UsageError(
            f"The inputs have shape {inputs.shape} and the labels {labels.shape}. Give dense, "
            "non-empty arrays, both with one entry per record along the first axis."
        )


def as_images(pixels: np.ndarray) -> tuple[np.ndarray, list[Notice]]:
    """Returns `[records, H, W, C]` pixels, with notices on what was changed."""
    if pixels.ndim == 3:
        return pixels[..., None], []
    if pixels.shape[1] <= 4 < pixels.shape[3]:
        require_memory(pixels.nbytes, "Moving the channels last", _SHRINK)
        text = f"Moved the channels of the images {pixels.shape} last, from NCHW to NHWC."
        return np.ascontiguousarray(pixels.transpose(0, 2, 3, 1)), [note("moved_channels", text)]
    return pixels, []


def as_features(inputs: np.ndarray, first: int = 0) -> tuple[np.ndarray, list[Notice]]:
    """Returns finite float32 inputs, with notices. Messages count the records from `first`."""
    if inputs.dtype != np.float32:
        require_memory(4 * inputs.size, "Converting the inputs to float32", _SHRINK)
    try:
        with np.errstate(over="ignore"):
            # Object arrays come from data frames that mix flags and numbers.
            features = inputs.astype(
                np.float32, casting="unsafe" if inputs.dtype == object else "same_kind", copy=False
            )
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"The inputs are of type {inputs.dtype}, not real numbers. Convert them, or save "
            "them as a CSV table, whose words are encoded for you."
        ) from error
    features = features[:, None] if features.ndim == 1 else features
    axes = tuple(range(1, features.ndim))
    # The extremes show any NaN or infinity without a mask as large as the inputs.
    finite = np.isfinite(features.min(axes)) & np.isfinite(features.max(axes))
    if not finite.all():
        raise UsageError(
            "Some inputs are NaN, infinite or too large for float32, in record "
            f"{some((first + np.flatnonzero(~finite)).tolist())}. Fill them in, or drop those "
            "records."
        )
    if inputs.dtype.kind not in "biu":
        return features, []
    text = f"Converted the {inputs.dtype} inputs to float32, without scaling."
    return features, [note("converted_inputs", text, dtype=str(inputs.dtype))]


class Labels(NamedTuple):
    """Each record's class index, the names of the classes, and notices for the user."""

    indices: np.ndarray
    classes: tuple[str, ...] = ()
    notices: Sequence[Notice] = ()


def _encode_labels(labels: np.ndarray, classes: Sequence[str] | None = None) -> Labels:
    """Converts labels to indices from 0. Given `classes`, they must already index into it."""
    if labels.ndim == 2 and labels.shape[1] > 1:
        classes = classes or [str(index) for index in range(labels.shape[1])]
        labels = _from_one_hot(labels)
    if labels.shape[1:] not in ((), (1,)):
        raise UsageError(
            f"The labels have shape {labels.shape}. Give one class per record, as [records] or "
            "as one-hot [records, classes]."
        )
    labels = _as_integers_or_text(labels.ravel())
    values = np.unique(labels)
    require_classes(values.tolist())
    if classes is None and len(values) > max(50, len(labels) / 2):
        raise UsageError(
            f"The labels have {len(values):,} different values in {len(labels):,} records, so "
            "they look continuous or like identifiers. For a quantity, set data.task to "
            "'regression'."
        )
    numbered = labels.dtype.kind == "i"
    # Column k of a user's checkpoint means label k, so small gaps are not closed.
    if classes is None and numbered and values[0] >= 0 and values[-1] < max(100, 4 * len(values)):
        classes = [str(index) for index in range(values[-1] + 1)]
    if classes is None:
        text = f"Numbered the labels {some(values.tolist())} from 0."
        indices = np.searchsorted(values, labels).astype(np.int32)
        notices = [note("numbered_classes", text)] if numbered else []
        return Labels(indices, tuple(map(str, values)), notices)

    require_classes(classes)
    if not numbered or values[0] < 0 or values[-1] >= len(classes):
        raise UsageError(
            f"The labels run from {values[0]} to {values[-1]}, but there are {len(classes):,} "
            "class names. Give one name per class, and labels that count from 0."
        )
    empty = [classes[index] for index in np.setdiff1d(np.arange(len(classes)), values)]
    notices = naming("empty_classes", "Some classes have no records:", "classes", empty)
    return Labels(labels.astype(np.int32), tuple(classes), notices)


def as_targets(labels: np.ndarray) -> Labels:
    """Checks the targets of a regression, which has no classes."""
    if labels.dtype.kind not in "biuf" or labels.shape[1:] not in ((), (1,)):
        raise UsageError(
            f"The targets are {labels.dtype} {list(labels.shape)}. A regression needs one number "
            "a record."
        )
    finite = np.isfinite(labels.ravel())
    if not finite.all():
        raise UsageError(f"The target of record {finite.argmin()} is not finite. Drop that record.")
    return Labels(labels.ravel().astype(np.float64))


def require_classes(classes: Sequence[object]) -> None:
    """Raises a `UsageError` if there are fewer than two classes, or too many."""
    if len(classes) < 2:
        raise UsageError(
            f"There is only the class {some(classes)}, and a classifier needs at least two "
            "classes. Add records of other classes."
        )
    require_count(len(classes), "classes", "Merge some of the classes.")


def _from_one_hot(labels: np.ndarray) -> np.ndarray:
    valid = ((labels == 1).sum(1) == 1) & ((labels == 0).sum(1) == labels.shape[1] - 1)
    if not valid.all():
        raise UsageError(
            f"The labels have shape {labels.shape}, but row {valid.argmin()} is not one-hot. "
            "Give one class per record; for probabilities, that is labels.argmax(1)."
        )
    return labels.argmax(1)


def _as_integers_or_text(labels: np.ndarray) -> np.ndarray:
    if labels.dtype.kind == "O":  # As pandas holds text.
        values = labels.tolist()
        if len({isinstance(value, str) for value in values}) > 1:
            raise UsageError("The labels mix text with other values. Drop unlabeled records.")
        labels = np.array(values)
    if labels.dtype.kind == "S":
        return np.strings.decode(labels, "utf-8", "backslashreplace")
    if labels.dtype.kind == "U":
        return labels
    if labels.dtype.kind not in "biuf":
        raise UsageError(f"The labels are of type {labels.dtype}. Use integers or text.")
    with np.errstate(invalid="ignore"):
        integers = labels.astype(np.int64)
    wrong = integers != labels
    if wrong.any():
        raise UsageError(
            f"The label of record {wrong.argmax()} is {labels[wrong.argmax()]}, which is not a "
            "class. Drop unlabeled records, or for a quantity, set data.task to 'regression'."
        )
    return integers


def with_sensitive(dataset: Dataset, keys: Sequence[str | int]) -> Dataset:
    """Marks columns of `[records, features]` inputs as sensitive, by index or a frame's names."""
    if not keys:
        return dataset
    width = dataset.inputs.shape[1]
    given = dataset.original.inputs if dataset.original else None
    names = [str(name) for name in getattr(given, "columns", range(width))]
    known = {str(index): index % width for index in range(-width, width)}
    known |= {name: index for index, name in enumerate(names)}
    places = {}
    cells = {}
    for key in keys:
        if str(key) not in known:
            raise UsageError(
                f"audit.sensitive names {key!r}, and the columns are {some(names, limit=30)}. "
                "Name one of those."
            )
        place = known[str(key)]
        numbers = dataset.inputs[:, place]
        places[names[place]] = place
        cells[names[place]] = as_cells(numbers.astype(str), numbers)
    return dataclasses.replace(dataset, sensitive_cells=cells, sensitive_places=places)
