"""Lines up the outputs of models that differ in their classes, as when one never saw a class."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from entangle.data.arrays import as_array
from entangle.data.limits import require_count, require_memory
from entangle.data.outputs.probabilities import TOLERANCE
from entangle.errors import UsageError
from entangle.messages import counted, some

#: An .npz file cannot hold arrays of different widths under one name, so these may be numbered.
_BY_MODEL = ("logits", "population_logits", "classes")
PASS_CLASSES = (
    "If a model never saw some class, also give classes: a list with each model's classes in the "
    "order of its columns, such as its classes_. In an .npz, save logits_0, classes_0, logits_1, "
    "classes_1 and so on."
)


def gather_numbered(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arrays, with `logits_0`, `logits_1` and so on as the list `logits`."""
    arrays = dict(given)
    for name in _BY_MODEL:
        if name not in arrays and f"{name}_0" in arrays:
            keys = itertools.takewhile(
                given.__contains__, (f"{name}_{i}" for i in itertools.count())
            )
            arrays[name] = [arrays.pop(key) for key in keys]
    return arrays


def align_classes(
    given: Mapping[str, Any], models: int, values: str | None, notes: list[str]
) -> dict[str, Any]:
    """Returns the arrays with a column for every class, and labels that index those columns.

    Args:
        given: The arrays. `classes` names the columns of each model, or of all models.
        models: The number of models.
        values: "logits" or "probabilities", or None if the user has not said.
        notes: Gains a sentence for anything that was filled or renumbered.
    """
    arrays = dict(given)
    own = _each_models_classes(arrays.pop("classes"), models)
    prefixes = [prefix for prefix in ("", "population_") if f"{prefix}labels" in arrays]
    labels = {prefix: _as_names(arrays[f"{prefix}labels"], "labels") for prefix in prefixes}
    if len({each.dtype.kind == "U" for each in (*own, *labels.values())}) > 1:
        raise UsageError(
            "classes and labels mix text with numbers. Name the classes alike in both."
        )
    classes = np.unique(np.concatenate([*own, *(each.ravel() for each in labels.values())]))
    require_count(len(classes), "classes", "Merge some of the classes.")
    if np.isin(labels[""], np.concatenate(own)).mean() < 0.5:
        raise UsageError(
            f"Most labels ({some(np.unique(labels['']).tolist())}) are among no model's classes "
            f"({some(own[0].tolist())}). Name the classes alike in both."
        )
    if classes.tolist() != list(range(len(classes))):
        notes.append(f"Numbered the classes {some(classes.tolist())} from 0.")
    for model, its in enumerate(own):
        if unseen := np.setdiff1d(classes, its).tolist():
            notes.append(f"Model {model} has no output for {some(unseen)}, read as probability 0.")
    for prefix in prefixes:
        name = f"{prefix}logits"
        arrays[f"{prefix}labels"] = np.searchsorted(classes, labels[prefix])
        outputs = _each_models_outputs(arrays[name], name, own, len(labels[prefix]))
        arrays[name] = _spread(outputs, name, own, classes, values)
    return arrays


def _as_names(given: Any, name: str) -> np.ndarray:
    names = as_array(given, name)
    names = np.array(names.tolist()) if names.dtype == object else names  # As pandas holds text.
    if names.dtype.kind in "SU":
        return names.astype(str)
    if names.dtype.kind not in "biuf" or not names.ndim or not np.isfinite(names).all():
        raise UsageError(f"Some {name} are missing, or neither numbers nor text. Give one each.")
    return names


def _each_models_classes(given: Any, models: int) -> list[np.ndarray]:
    lists = list(given) if np.iterable(given) else []
    if lists and not np.ndim(lists[0]):
        lists = [given] * models
    if len(lists) != models:
        raise UsageError(
            f"classes has {counted(len(lists), 'list')}, for {counted(models, 'model')}. Give "
            "one list for each model, or one for all."
        )
    own = [_as_names(each, "classes") for each in lists]
    for model, its in enumerate(own):
        if its.shape != np.unique(its).shape:
            raise UsageError(f"The classes of model {model} repeat. Name each column once.")
    return own


def _each_models_outputs(
    given: Any, name: str, own: list[np.ndarray], records: int
) -> list[np.ndarray]:
    parts = list(given) if np.iterable(given) else []
    parts = [given] if len(own) == 1 and len(parts) != 1 else parts
    if len(parts) != len(own):
        raise UsageError(
            f"{name} holds {counted(len(parts), 'model')}, and membership {len(own):,}. Give the "
            "same models in both, along the first axis."
        )
    outputs = [as_array(part, name) for part in parts]
    outputs = [each[:, None] if each.ndim == 1 else each for each in outputs]
    for model, (each, its) in enumerate(zip(outputs, own, strict=True)):
        shapes = [(records, len(its))] + [(records, 1)] * (len(its) == 2)
        if each.shape not in shapes or each.dtype.kind not in "fiu":
            raise UsageError(
                f"{name} is {each.dtype} {list(each.shape)} for model {model}, which has "
                f"{len(its):,} classes. Give numbers, as [{records}, {len(its)}]."
            )
    return outputs


def _spread(
    outputs: list[np.ndarray],
    name: str,
    own: list[np.ndarray],
    classes: np.ndarray,
    values: str | None,
) -> np.ndarray:
    """Puts each model's columns in their places, and the least possible output in the others."""
    if len({each.shape for each in outputs}) == 1 and all(np.array_equal(c, classes) for c in own):
        return np.stack(outputs)
    shape = (len(outputs), len(outputs[0]), len(classes))
    dtype = np.result_type(np.float32, *{each.dtype for each in outputs})
    require_memory(dtype.itemsize * int(np.prod(shape)), f"Holding {name}", "Keep fewer models.")
    spread = np.empty(shape, dtype)
    for model, (each, its) in enumerate(zip(outputs, own, strict=True)):
        if each.shape[1] != len(its):
            raise UsageError(
                f"{name} has one number a record for model {model}, which is enough only if all "
                "models have the same two classes, in sorted order. Give a column for each class."
            )
        is_logits = values == "logits" or each.min() < -TOLERANCE
        spread[model] = -np.inf if is_logits else 0
        spread[model][:, np.searchsorted(classes, its)] = each
    return spread
