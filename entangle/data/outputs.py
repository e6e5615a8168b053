"""Checks the outputs of models that were trained elsewhere, and converts them to logits.

An attack that mistakes probabilities for logits reports much less leakage than there is.
"""

import dataclasses
import itertools
from collections.abc import Mapping, Sized
from typing import cast

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from entangle.data.arrays import as_array, as_targets, ignored, people_of
from entangle.data.limits import require_count, require_memory
from entangle.errors import UsageError, unknown
from entangle.messages import Notice, counted, note, some
from entangle.metrics import as_membership

_KINDS = ("logits", "probabilities")
#: How far arithmetic may have pushed a probability out of its range.
_TOLERANCE = 1e-5
_SAY_WHICH = "Say which with --values=logits or --values=probabilities (values= in Python)."
#: An .npz file cannot hold arrays of different widths under one name, so these may be numbered.
_BY_MODEL = ("logits", "population_logits", "classes")
_PASS_CLASSES = (
    "If a model never saw some class, also give classes: a list with each model's classes in the "
    "order of its columns, such as its classes_. In an .npz, save logits_0, classes_0, logits_1, "
    "classes_1 and so on."
)


@dataclasses.dataclass(frozen=True)
class Predictions:
    """The models' `[models, records, classes]` logits, and each record's true label.

    A regression has one column of predictions, and float targets.
    """

    logits: np.ndarray
    labels: np.ndarray


@dataclasses.dataclass(frozen=True)
class Outputs:
    """The checked outputs of models that were trained elsewhere, ready to audit.

    Attributes:
        records: The models' predictions on the records to attack.
        membership: `[models, records]`, true where a model trained on a record.
        population: Predictions on further records that no model trained on, if given.
        notices: What was converted or ignored.
        inputs: The records' inputs, if given, for attacks that train surrogate models.
        people: `[records]` strings that say whose record each is, if given.
    """

    records: Predictions
    membership: np.ndarray
    population: Predictions | None
    notices: tuple[Notice, ...]
    inputs: np.ndarray | None = None
    people: np.ndarray | None = None

    def only(self, rows: np.ndarray) -> "Outputs":
        """Keeps the records at `rows`, and notes the rest as seen by all target models or none."""
        dropped = len(self.records.labels) - len(rows)
        if not dropped:
            return self
        text = f"Set aside {counted(dropped, 'record')} that all targets saw, or none."
        return Outputs(
            records=Predictions(self.records.logits[:, rows], self.records.labels[rows]),
            membership=self.membership[:, rows],
            population=self.population,
            notices=(*self.notices, note("dropped_one_sided", text, count=dropped)),
            inputs=None if self.inputs is None else self.inputs[rows],
            people=None if self.people is None else self.people[rows],
        )


def check_outputs(given: Mapping[str, object], values: str | None = None) -> Outputs:
    """Checks saved outputs, and converts them to the form that the attacks read.

    Args:
        given: The arrays, under the names in docs/reference/data.md.
        values: Whether `logits` holds "logits" or "probabilities". By default, detected.

    Raises:
        UsageError: If an array is missing, or the shapes or values do not fit together.
    """
    if values not in (None, *_KINDS):
        raise unknown("kind of values", values, _KINDS)
    given = _gather_numbered(given)
    is_regression = "logits" not in given and "predictions" in given
    pair = ["predictions", "targets"] if is_regression else ["logits", "labels"]
    needed = [*pair, "membership"]
    has_population = any(f"population_{name}" in given for name in pair)
    if has_population:
        needed += [f"population_{name}" for name in pair]
    missing = [name for name in needed if name not in given]
    if missing:
        raise UsageError(
            f"There is no array {some(missing)} among {some(list(given), limit=10) or 'none'}. "
            "Save logits [models, records, classes], labels [records] and "
            "membership [models, records]. A regression has predictions and targets instead."
        )
    notices: list[Notice] = []
    membership = np.atleast_2d(as_membership(cast(ArrayLike, given["membership"]), "membership"))
    if "classes" in given and not is_regression:
        given = _align_classes(given, len(membership), values, notices)
    notices += ignored([name for name in given if name not in (*needed, "inputs", "groups")])
    ragged = "Give one for each record." if is_regression else _PASS_CLASSES
    arrays = {name: as_array(given[name], name, ragged) for name in needed}

    def read(prefix: str) -> Predictions:
        if is_regression:
            return _regression(prefix, arrays)
        return _predictions(prefix, arrays, len(membership), values, notices)

    records = read("")
    if membership.shape != records.logits.shape[:2]:
        raise UsageError(
            f"membership has shape {membership.shape}, and logits {records.logits.shape}. Give one "
            "flag for each model and record, with models along the first axis."
        )
    if not (membership.any(1) & ~membership.all(1)).any():
        raise UsageError(
            "No model has both members and non-members among the records, so none can be "
            "attacked. Add records that the target did not train on, and some that it did."
        )
    population = None
    if has_population:
        population = read("population_")
        if population.logits.shape[::2] != records.logits.shape[::2]:
            raise UsageError(
                f"population_logits has shape {population.logits.shape}, and logits "
                f"{records.logits.shape}. Query the same models on both."
            )
    inputs = _inputs(given["inputs"], len(records.labels), notices) if "inputs" in given else None
    people = people_of(given.get("groups"), len(records.labels))
    return Outputs(records, membership, population, tuple(notices), inputs, people)


def _regression(prefix: str, arrays: dict[str, np.ndarray]) -> Predictions:
    given = arrays[f"{prefix}predictions"]
    targets = as_targets(arrays[f"{prefix}targets"]).indices
    flat = np.atleast_2d(given[..., 0] if given.shape[-1:] == (1,) else given)
    if flat.dtype.kind not in "fiu" or flat.shape[1:] != targets.shape:
        raise UsageError(
            f"{prefix}predictions are {given.dtype} {list(given.shape)}, for {len(targets):,} "
            "targets. Give numbers, as [models, records]."
        )
    if not np.isfinite(flat).all():
        raise UsageError(
            f"{prefix}predictions has NaN or infinity. Leave out any model whose training diverged."
        )
    return Predictions(flat[..., None].astype(np.float64), targets)


def _predictions(
    prefix: str,
    arrays: dict[str, np.ndarray],
    models: int,
    values: str | None,
    notices: list[Notice],
) -> Predictions:
    name = f"{prefix}logits"
    logits = arrays[name]
    labels = arrays[f"{prefix}labels"]
    if logits.dtype.kind not in "fiu" or labels.dtype.kind not in "fiub":
        raise UsageError(
            f"{name} is of type {logits.dtype} and its labels {labels.dtype}. Give numbers, with "
            "each label as the index of its logit, or name the columns in an array called classes."
        )
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    shape = logits.shape
    if shape == (models, *labels.shape):
        logits = logits[..., None]
    elif models == 1 and logits.ndim in (1, 2):
        logits = logits[None] if logits.ndim == 2 else logits[None, :, None]
    if logits.ndim != 3 or logits.shape[1:2] != labels.shape or not logits.size:
        raise UsageError(
            f"{name} has shape {shape}, and {prefix}labels {labels.shape}. Give logits as "
            "[models, records, classes] and labels as [records]."
        )
    if not np.isfinite(labels).all():
        raise UsageError(f"{prefix}labels has NaN or infinity. Leave out records without a label.")
    _refuse_regression(prefix, logits, labels)
    classes = max(logits.shape[-1], 2)
    require_count(classes, "classes", "Merge some of the classes.")
    if not np.isin(labels, np.arange(classes)).all():
        raise UsageError(
            f"{prefix}labels run from {labels.min()} to {labels.max()}, and there are "
            f"{classes} logits a record. Number the classes from 0."
        )
    labels = labels.astype(np.int64)
    return Predictions(_as_logits(name, logits, labels, values, notices), labels)


def _refuse_regression(prefix: str, outputs: np.ndarray, labels: np.ndarray) -> None:
    """Raises if the labels look like a regression's targets and not like classes."""
    fractional = labels.dtype.kind == "f" and (labels != np.round(labels)).any()
    if fractional or (outputs.shape[-1] == 1 and len(np.unique(labels)) > 2):
        raise UsageError(
            f"{prefix}labels take {len(np.unique(labels)):,} values from {labels.min():g} to "
            f"{labels.max():g}, with {counted(outputs.shape[-1], 'output')} a record. That "
            "looks like a regression. If it is, call the arrays predictions and targets. For a "
            "classifier, give a logit for each class, and labels that are their indices."
        )


def _inputs(given: object, records: int, notices: list[Notice]) -> np.ndarray | None:
    """Returns the inputs, or None with a note if they are unusable, as few attacks need them."""
    try:
        inputs = as_array(given, "inputs")
    except ValueError:  # Records of different lengths, such as texts.
        inputs = np.empty(len(given) if isinstance(given, Sized) else 0, object)
    if inputs.dtype.kind not in "fiub" or inputs.shape[:1] != (records,) or not inputs.size:
        cause = f"it is {inputs.dtype} {list(inputs.shape)}, not numbers for {records:,} records"
    elif not np.isfinite(inputs).all():
        cause = "it holds NaN or infinity"
    else:
        return inputs
    text = f"The surrogate attacks cannot use inputs: {cause}. Save what the models take."
    notices.append(note("unusable_inputs", text))
    return None


def _as_logits(
    name: str, values: np.ndarray, labels: np.ndarray, kind: str | None, notices: list[Notice]
) -> np.ndarray:
    """Converts models' outputs to logits.

    Args:
        name: The array's name, for messages.
        values: `[models, records, classes]` outputs. A single column is class 1 of two.
        labels: `[records]` class indices, which help to tell what a single column holds.
        kind: "logits" or "probabilities", or None to detect which.
        notices: Gains one for anything that was assumed.
    """
    peaks = values.max(-1)
    if not np.isfinite(peaks).all():
        model, record = np.argwhere(~np.isfinite(peaks))[0]
        raise UsageError(
            f"{name} has NaN or infinity for model {model}, record {record}. "
            "Leave out any model whose training diverged."
        )
    if values.shape[-1] == 1:
        text = f"{name} has one number a record, read as the evidence for class 1 of two."
        notices.append(note("single_output", text, array=name))
        if kind is None:
            _check_single_column(name, values[..., 0].astype(float), labels)
    if (kind or _detect_kind(name, values, labels, notices)) == "probabilities":
        values = _log_probabilities(name, values, notices)
    elif values.shape[-1] == 1:
        return np.concatenate([np.zeros_like(values), values], -1)
    if values.min() == -np.inf:
        zeros = np.isneginf(values)
        values = np.where(zeros, values[~zeros].min() - 1, values)
        count = int(zeros.sum())
        raised = counted(count, "zero")
        text = f"Raised {raised} among the probabilities to just below the least other."
        notices.append(note("raised_zeros", text, array=name, count=count))
    return values


def _check_single_column(name: str, values: np.ndarray, labels: np.ndarray) -> None:
    """Raises if `[models, records]` numbers are neither logits nor probabilities of class 1."""
    if labels.min() == labels.max():
        return
    as_logit = _brier_score(special.expit(values), labels)
    # Least squares on 0 and 1 spills a little past them, and is right on average. So may a weak
    # model's logits be, but they fit the labels better as logits.
    inside = np.mean((values >= -_TOLERANCE) & (values <= 1 + _TOLERANCE))
    unbiased = abs(values.mean() - labels.mean()) < 0.1
    if 0.5 < inside < 1 and unbiased and _brier_score(values, labels) < as_logit:
        raise UsageError(
            f"{name} lies mostly from 0 to 1 and averages to the labels, as a regression's "
            "predictions do. If so, call the arrays predictions and targets. If logits, pass "
            "--values=logits; if probabilities, clip them to that range."
        )
    # For a rare class, logits are all negative too, but then the two readings barely differ.
    if values.max() <= _TOLERANCE and _brier_score(np.exp(values), labels) < 0.8 * as_logit:
        raise UsageError(
            f"{name} is never positive, and fits the labels as the log-probability of class 1 "
            "would. Save a column for each class. If these are logits, pass --values=logits."
        )


def _brier_score(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """Returns the mean squared error of probabilities of class 1. Lower fits the labels better."""
    return float(np.square(probabilities - labels).mean())


def _detect_kind(name: str, values: np.ndarray, labels: np.ndarray, notices: list[Notice]) -> str:
    # A model that gives every record the same output could be either, so the others decide.
    varying = [model for model, outputs in enumerate(values) if (outputs != outputs[0]).any()]
    varying = varying or [model for model, outputs in enumerate(values) if outputs.any()]
    kinds = {_detect_model_kind(values[model], labels): model for model in reversed(varying)}
    if "probabilities" in kinds and "logits" in kinds:
        raise UsageError(
            f"{name} looks like probabilities for model {kinds['probabilities']}, but not for "
            f"model {kinds['logits']}. Save the same kind of output for every model. {_SAY_WHICH}"
        )
    if "ambiguous" in kinds and values.min() >= -_TOLERANCE:
        raise UsageError(
            f"{name} lies from 0 to 1 for model {kinds['ambiguous']}, as probabilities do, "
            f"but its rows do not sum to 1. {_SAY_WHICH}"
        )
    if "probabilities" in kinds:
        return "probabilities"
    if varying and values.min() >= 0:
        text = (
            f"{name} was read as logits, though it has no negative value. Scores that are "
            f"scaled probabilities would hide much of the leak if read so. {_SAY_WHICH}"
        )
        notices.append(note("assumed_logits", text, array=name))
    return "logits"


def _detect_model_kind(values: np.ndarray, labels: np.ndarray) -> str:
    lowest = values.min()
    highest = values.max()
    if lowest < -_TOLERANCE:
        return "logits"
    if values.shape[-1] == 1:
        column = values[:, 0].astype(float)
        is_probability = highest <= 1 + _TOLERANCE or _is_percent(column, labels)
        return "probabilities" if is_probability else "logits"
    # Coarse rounding loses much of a row's sum, but also leaves zeros, which logits rarely have.
    rounded = 0.3 if lowest <= 0 else 0.05
    sums = values.sum(-1, dtype=float)
    # Votes add up to any number, but exactly.
    for whole, tolerance in (1, rounded), (100, rounded), (np.median(sums), _TOLERANCE):
        close = abs(sums - whole) <= tolerance * whole
        if 0 < highest <= whole * (1 + _TOLERANCE) and close.mean() >= 0.9:
            return "probabilities"
    return "ambiguous" if highest <= 1 else "logits"


def _is_percent(values: np.ndarray, labels: np.ndarray) -> bool:
    """Whether one number a record fits the labels better as a percentage than as a logit."""
    if values.max() > 100 * (1 + _TOLERANCE) or labels.min() == labels.max():
        return False
    return _brier_score(values / 100, labels) < _brier_score(special.expit(values), labels)


def _log_probabilities(name: str, values: np.ndarray, notices: list[Notice]) -> np.ndarray:
    if values.min() < -_TOLERANCE or not values.max() > 0:
        raise UsageError(
            f"{name} runs from {values.min():g} to {values.max():g}, so it cannot hold "
            "probabilities. If it holds logits or log-probabilities, pass --values=logits."
        )
    values = np.maximum(values, 0, dtype=np.promote_types(values.dtype, np.float32))
    if values.shape[-1] == 1:
        whole = 1 if values.max() < 2 else 100
        if values.max() > whole * (1 + _TOLERANCE):
            raise UsageError(
                f"{name} reaches {values.max():g}, so it holds neither shares nor percentages. "
                "Scale or clip the probabilities to lie from 0 to 1."
            )
        values = np.concatenate([np.maximum(whole - values, 0), values], -1)
    text = (
        f"{name} holds probabilities, so their logarithms were used. Rounding hides the "
        "confident end, where the leak is: if you can, save the logits instead."
    )
    notices.append(note("probabilities_as_logits", text, array=name))
    empty = int(np.sum(values.max(-1) == 0))
    if empty:
        text = f"{name} has {counted(empty, 'row')} of only zeros, read as no preference."
        notices.append(note("rows_of_zeros", text, array=name, count=empty))
    with np.errstate(divide="ignore"):
        return np.log(values)  # The attacks' signals do not depend on a row's scale.


def _gather_numbered(given: Mapping[str, object]) -> dict[str, object]:
    """Returns the arrays, with `logits_0`, `logits_1` and so on as the list `logits`."""
    arrays = dict(given)
    for name in _BY_MODEL:
        if name not in arrays and f"{name}_0" in arrays:
            keys = (f"{name}_{number}" for number in itertools.count())
            present = itertools.takewhile(given.__contains__, keys)
            arrays[name] = [arrays.pop(key) for key in present]
    return arrays


def _align_classes(
    given: Mapping[str, object], models: int, values: str | None, notices: list[Notice]
) -> dict[str, object]:
    """Returns the arrays with a column for every class, and labels that index those columns.

    Args:
        given: The arrays. `classes` names the columns of each model, or of all models.
        models: The number of models.
        values: "logits" or "probabilities", or None if the user has not said.
        notices: Gains one for anything that was filled or renumbered.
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
        text = f"Numbered the classes {some(classes.tolist())} from 0."
        notices.append(note("numbered_classes", text))
    for model, names in enumerate(own):
        unseen = np.setdiff1d(classes, names).tolist()
        if unseen:
            text = f"Model {model} has no output for {some(unseen)}, read as probability 0."
            notices.append(note("classes_without_output", text, model=model, count=len(unseen)))
    for prefix in prefixes:
        name = f"{prefix}logits"
        arrays[f"{prefix}labels"] = np.searchsorted(classes, labels[prefix])
        outputs = _each_models_outputs(arrays[name], name, own, len(labels[prefix]))
        arrays[name] = _spread(outputs, name, own, classes, values)
    return arrays


def _items(given: object) -> list[object]:
    return list(given) if np.iterable(given) else []


def _as_names(given: object, name: str) -> np.ndarray:
    names = as_array(given, name)
    names = np.array(names.tolist()) if names.dtype == object else names  # As pandas holds text.
    if names.dtype.kind in "SU":
        return names.astype(str)
    if names.dtype.kind not in "biuf" or not names.ndim or not np.isfinite(names).all():
        raise UsageError(f"Some {name} are missing, or neither numbers nor text. Give one each.")
    return names


def _each_models_classes(given: object, models: int) -> list[np.ndarray]:
    lists = _items(given)
    if lists and not as_array(lists[0], "classes").ndim:
        lists = [given] * models
    if len(lists) != models:
        raise UsageError(
            f"classes has {counted(len(lists), 'list')}, for {counted(models, 'model')}. Give "
            "one list for each model, or one for all."
        )
    own = [_as_names(each, "classes") for each in lists]
    for model, names in enumerate(own):
        if names.shape != np.unique(names).shape:
            raise UsageError(f"The classes of model {model} repeat. Name each column once.")
    return own


def _each_models_outputs(
    given: object, name: str, own: list[np.ndarray], records: int
) -> list[np.ndarray]:
    parts = _items(given)
    parts = [given] if len(own) == 1 and len(parts) != 1 else parts
    if len(parts) != len(own):
        raise UsageError(
            f"{name} holds {counted(len(parts), 'model')}, and membership {len(own):,}. Give the "
            "same models in both, along the first axis."
        )
    outputs = [as_array(part, name) for part in parts]
    outputs = [array[:, None] if array.ndim == 1 else array for array in outputs]
    for model, (array, names) in enumerate(zip(outputs, own, strict=True)):
        shapes = [(records, len(names))]
        if len(names) == 2:
            shapes.append((records, 1))
        if array.shape not in shapes or array.dtype.kind not in "fiu":
            raise UsageError(
                f"{name} is {array.dtype} {list(array.shape)} for model {model}, which has "
                f"{len(names):,} classes. Give numbers, as [{records}, {len(names)}]."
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
    are_aligned = all(np.array_equal(names, classes) for names in own)
    if are_aligned and len({array.shape for array in outputs}) == 1:
        return np.stack(outputs)
    shape = (len(outputs), len(outputs[0]), len(classes))
    dtype = np.result_type(np.float32, *{array.dtype for array in outputs})
    require_memory(dtype.itemsize * int(np.prod(shape)), f"Holding {name}", "Keep fewer models.")
    spread = np.empty(shape, dtype)
    for model, (array, names) in enumerate(zip(outputs, own, strict=True)):
        if array.shape[1] != len(names):
            raise UsageError(
                f"{name} has one number a record for model {model}, which is enough only if all "
                "models have the same two classes, in sorted order. Give a column for each class."
            )
        is_logits = values == "logits" or array.min() < -_TOLERANCE
        spread[model] = -np.inf if is_logits else 0
        spread[model][:, np.searchsorted(classes, names)] = array
    return spread
