"""Reads NumPy arrays, in memory or in an .npz file, as a data set."""

import dataclasses
import math
import tokenize
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.lib import format as npy
from numpy.typing import ArrayLike

from entangle.data.dataset import Dataset
from entangle.data.labels import as_targets, encode_labels
from entangle.data.limits import require_memory, require_shape
from entangle.errors import UsageError, choose
from entangle.messages import errors_naming, some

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
    inputs, labels = as_array(inputs, "inputs"), as_array(labels, "labels")
    _require_one_label_each(inputs, labels)
    require_shape(inputs.shape)
    encoded = as_targets(labels) if regression else encode_labels(labels, classes)
    is_images = inputs.dtype == np.uint8 and inputs.ndim in (3, 4)
    inputs, notes = as_images(inputs) if is_images else as_features(inputs)
    rows = np.arange(len(inputs), dtype=np.int64)
    return Dataset(
        inputs,
        encoded.indices,
        encoded.classes,
        rows,
        ids=one_name_each(ids, "ids", len(rows)),
        notes=(*notes, *encoded.notes),
        people=one_name_each(people, "groups", len(rows)),
    )


def one_name_each(given: ArrayLike | None, what: str, records: int) -> np.ndarray | None:
    """Returns `[records]` strings, if any are given."""
    if given is None:
        return None
    names = as_array(given, what).astype(str)
    if names.shape not in ((records,), (records, 1)):
        raise UsageError(
            f"The {what} have shape {names.shape}, for {records:,} records. Give one id each."
        )
    return names.ravel()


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
    notes = [f"Joined {some([key for key, _ in keys])}, in that order."] if keys[1:] else []
    notes += [f"Ignored the arrays {some(list(arrays))}."] if arrays else []
    return dataclasses.replace(dataset, notes=(*notes, *dataset.notes))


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


def join(parts: dict[str, np.ndarray]) -> np.ndarray:
    """Concatenates the splits of one array, such as `x_train` and `x_test`."""
    arrays = list(parts.values())
    if len(arrays) == 1:
        return arrays[0]
    # Promotion would silently mix pixels up to 255 with pixels up to 1, or words with numbers.
    if len({(array.shape[1:], array.dtype.kind) for array in arrays}) > 1:
        found = ", ".join(f"{name} is {a.dtype} {a.shape}" for name, a in parts.items())
        raise UsageError(f"The splits differ: {found}. Give their records one shape and type.")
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
            if found := [(spelled[x], spelled[y]) for x, y in pairs if {x, y} <= set(spelled)]:
                return found
    raise UsageError(
        f"Found no inputs and labels among the arrays ({some(names, limit=10) or 'none'}). "
        "Save them as numpy.savez(path, inputs=..., labels=...)."
    )


def as_array(given: ArrayLike, name: str, remedy: str = "Pad or resize them to one.") -> np.ndarray:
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


def as_images(pixels: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Returns `[records, H, W, C]` pixels, with notes on what was changed."""
    if pixels.ndim == 3:
        return pixels[..., None], []
    if pixels.shape[1] <= 4 < pixels.shape[3]:
        require_memory(pixels.nbytes, "Moving the channels last", _SHRINK)
        note = f"Moved the channels of the images {pixels.shape} last, from NCHW to NHWC."
        return np.ascontiguousarray(pixels.transpose(0, 2, 3, 1)), [note]
    return pixels, []


def as_features(inputs: np.ndarray, first: int = 0) -> tuple[np.ndarray, list[str]]:
    """Returns finite float32 inputs, with notes. Messages count the records from `first`."""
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
    note = f"Converted the {inputs.dtype} inputs to float32, without scaling."
    return features, [note] if inputs.dtype.kind in "biu" else []
