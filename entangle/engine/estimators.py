"""Fits a user's estimator for several models at once, in one process for each core.

An estimator is sent to the workers in memory. Only its outputs come back, and nothing else is kept.
"""

import copy
import importlib.machinery
import os
import random
import sys
import threading
import time
from collections.abc import Collection, Iterator
from typing import Any, Literal, NamedTuple, Protocol

import cloudpickle
import joblib
import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from entangle.errors import cause_of
from entangle.types import Inputs

#: A probability of zero is raised to this, or to half of the least other, whichever is lower.
ZERO = 1e-3
#: The table's columns in a DataFrame, the same values or the user's own array, those as float32,
#: or the numbers that a network would get.
InputForm = Literal["columns", "array", "float32", "encoded"]


class SupportsFit(Protocol):
    """A user's estimator. More of scikit-learn's methods are used if it has them."""

    def fit(self, inputs: Inputs, targets: np.ndarray, /) -> object: ...

    def predict(self, inputs: Inputs, /) -> ArrayLike: ...


class Labels(NamedTuple):
    """What an estimator calls the classes.

    Attributes:
        width: How many there are, or 1 for a regression.
        written: Each one's label. With None, those that it is fitted on are numbered from 0.
    """

    width: int
    written: np.ndarray | None = None

    def indices(self, fitted: object, seen: np.ndarray) -> dict[object, int]:
        """Returns the index of each class that it knows, by label, in the order of its outputs."""
        if self.written is None:
            known = dict(enumerate(seen.tolist()))
        else:
            known = {label: index for index, label in enumerate(self.written.tolist())}
        own = getattr(fitted, "classes_", None)
        if own is None:
            return {label: known[label] for label in sorted(known) if known[label] in seen}
        order = np.asarray(own).tolist()
        if not known.keys() >= set(order):
            raise ValueError("it was fitted on other labels than these")
        return {label: known[label] for label in order}


class Queries(NamedTuple):
    """Some inputs, of which the first `records` are real, and the rest probe around those."""

    inputs: Inputs
    records: int


class Outputs(NamedTuple):
    """What an estimator answers.

    Attributes:
        values: `[queries, width]` logits, or a regression's predictions.
        predicted: For the real records, what its own `predict` gives: a class's index or a number.
    """

    values: np.ndarray
    predicted: np.ndarray


def fit_each(
    estimator: SupportsFit,
    users_modules: Collection[str],
    seeds: list[int],
    members: np.ndarray,
    pool: tuple[Inputs, np.ndarray],
    queries: Queries,
    labels: Labels,
) -> Iterator[Outputs | str]:
    """Yields each model's outputs, or else why it failed."""
    # A worker cannot import a config file or a notebook, so their code has to travel with the rest.
    loaded = (sys.modules[name] for name in users_modules if name in sys.modules)
    local = [module for module in loaded if not _is_importable(module.__name__)]
    done = 0
    try:
        for module in local:
            cloudpickle.register_pickle_by_value(module)
        packed = cloudpickle.dumps(estimator)
        jobs = (
            joblib.delayed(_fit_in_worker)(
                packed, seed, rows_of(pool[0], rows), pool[1][rows], queries, labels
            )
            for seed, rows in zip(seeds, map(np.flatnonzero, members), strict=True)
        )
        # With one job, joblib would fit in this process, and reseed the caller's generators.
        workers = joblib.Parallel(
            max(joblib.cpu_count(), 2),
            return_as="generator",
            batch_size=1,
            initializer=_end_with,
            initargs=(os.getpid(),),
        )
        for result in workers(jobs):
            done += 1
            yield result
    except Exception as error:  # It cannot be sent, or it took its worker down.
        yield from [cause_of(error)[:400]] * (len(seeds) - done)
    finally:
        for module in local:
            cloudpickle.unregister_pickle_by_value(module)


def _end_with(parent: int) -> None:
    """Makes a worker end once its parent has, even if that was killed with no time to say so."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _is_importable(module: str) -> bool:
    return importlib.machinery.PathFinder.find_spec(module.partition(".")[0]) is not None


def _fit_in_worker(
    packed: bytes, seed: int, inputs: Inputs, targets: np.ndarray, queries: Queries, labels: Labels
) -> Outputs | str:
    try:
        estimator = cloudpickle.loads(packed)
        return fit_and_ask(estimator, seed, inputs, targets, queries, labels)
    except Exception as error:  # The user's program.
        return cause_of(error)[:400]


def fit_and_ask(
    estimator: SupportsFit,
    seed: int,
    inputs: Inputs,
    targets: np.ndarray,
    queries: Queries,
    labels: Labels,
) -> Outputs:
    """Fits a new copy, and returns its outputs. It seeds this process's generators."""
    seen = np.unique(targets)
    try:
        fitted = fit(seeded(estimator, seed), inputs, targets, labels)
        return outputs_of(fitted, queries, labels, seen)
    except Exception:
        if labels.written is None or len(seen) == labels.width:
            raise
    # XGBoost takes only labels with no gaps, and these members lack a class.
    return fit_and_ask(estimator, seed, inputs, targets, queries, Labels(labels.width))


def fit(estimator: SupportsFit, inputs: Inputs, targets: np.ndarray, labels: Labels) -> SupportsFit:
    """Fits the estimator in this process, and returns it. Classes are given by their indices."""
    if labels.width == 1:
        answers = targets.copy()
    elif labels.written is None:
        answers = np.unique_inverse(targets).inverse_indices
    else:
        answers = labels.written[targets]
    estimator.fit(inputs.copy(), answers)
    return estimator


def outputs_of(
    fitted: SupportsFit, queries: Queries, labels: Labels, seen: np.ndarray, *, exact: bool = False
) -> Outputs:
    """Asks a fitted estimator. A classifier was fitted on the classes whose indices are `seen`.

    With `exact`, a classifier's values are its probabilities, and not logits.
    """
    inputs, asked = queries
    if labels.width == 1:
        values = _shaped(fitted.predict(inputs.copy()), len(inputs), 1, "predict")
        return Outputs(values, values[:asked, 0])
    indices = labels.indices(fitted, seen)
    classes = np.array(list(indices.values()))
    chosen = None
    if hasattr(fitted, "predict"):
        has_scores = hasattr(fitted, "predict_proba") or hasattr(fitted, "decision_function")
        chosen = _chosen(fitted, (inputs[:asked] if has_scores else inputs).copy(), list(indices))
    if hasattr(fitted, "predict_proba"):
        shares = _shaped(
            fitted.predict_proba(inputs.copy()), len(inputs), len(classes), "predict_proba"
        )
        if shares.min() < 0 or not np.allclose(shares.sum(1), 1, atol=1e-2):
            raise ValueError("predict_proba gave rows that are not probabilities. Apply a softmax")
        scores = shares if exact else _logarithms(shares)
    elif hasattr(fitted, "decision_function"):
        margins = _margins(
            fitted.decision_function(inputs.copy()), len(inputs), len(classes), chosen
        )
        scores = special.softmax(margins, axis=1) if exact else margins
    else:
        shares = np.eye(len(classes))[chosen]
        scores = shares if exact else _logarithms(shares)
    values = np.full((len(inputs), labels.width), 0.0 if exact else min(scores.min(), np.log(ZERO)))
    values[:, classes] = scores
    return Outputs(values, classes[scores.argmax(1) if chosen is None else chosen][:asked])


def in_form(inputs: Inputs, form: InputForm) -> Inputs:
    """Returns the user's own columns or array in the type that an estimator takes."""
    if form in ("array", "float32"):
        return np.asarray(inputs, np.float32 if form == "float32" else None)
    return inputs


def rows_of(inputs: Inputs, rows: np.ndarray) -> Inputs:
    """Returns some records of an array or of a DataFrame."""
    return (
        inputs[rows] if isinstance(inputs, np.ndarray) else inputs.take(rows).reset_index(drop=True)
    )


def fresh(estimator: SupportsFit) -> Any:
    """Returns a new copy. One that has `get_params` forgets any earlier fit."""
    if not hasattr(estimator, "get_params"):
        return copy.deepcopy(estimator)
    from sklearn.base import clone  # Slow to import.

    return copy.deepcopy(clone(estimator))  # A part may refuse to be cloned.


def parameters(estimator: object) -> dict[str, Any]:
    """Returns an estimator's parameters and those of its parts, if it has `get_params`."""
    return estimator.get_params() if hasattr(estimator, "get_params") else {}


def unseeded(estimator: SupportsFit) -> SupportsFit:
    """Returns a new copy with no `random_state`, since a known seed gives its noise away."""
    states = {key: None for key in parameters(estimator) if key.endswith("random_state")}
    return _with(fresh(estimator), states)


def seeded(estimator: SupportsFit, seed: int) -> SupportsFit:
    """Returns a new copy to fit on some of the records, and seeds whatever is left unseeded."""
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
    own = parameters(estimator)
    changes: dict[str, object] = {}
    for key, value in own.items():
        part = key.removesuffix("handle_unknown")
        if key.endswith("random_state") and value is None:
            changes[key] = seed
        # Its members may lack a rare category. This changes no answer that it could give before.
        elif part != key and value == "error" and f"{part}sparse_output" in own:
            changes[key] = "ignore"
        elif part != key and value == "error" and f"{part}unknown_value" in own:
            changes |= {key: "use_encoded_value", f"{part}unknown_value": -1}
    return _with(fresh(estimator), changes)


def _with(estimator: Any, changes: dict[str, Any]) -> SupportsFit:
    if changes:
        estimator.set_params(**changes)
    return estimator


def _chosen(fitted: SupportsFit, inputs: Inputs, names: list[object]) -> np.ndarray:
    """The place among `names` of each of the estimator's own predictions."""
    predicted = np.asarray(fitted.predict(inputs))
    if predicted.size != len(inputs):
        raise ValueError(f"predict gave the shape {predicted.shape}, not {(len(inputs),)}")
    places = {name: place for place, name in enumerate(names)}
    chosen = np.array([places.get(value, -1) for value in predicted.ravel().tolist()], int)
    if (chosen < 0).any():
        raise ValueError("predict gave values that are not classes. For those, set data.task")
    return chosen


def _margins(given: ArrayLike, records: int, classes: int, chosen: np.ndarray | None) -> np.ndarray:
    """One margin for each class, from one for each class or for each pair of them."""
    margins = np.asarray(given, np.float64)
    if margins.ndim == 1:
        margins = np.c_[np.zeros(len(margins)), margins]
    first, second = np.triu_indices(classes, 1)
    if classes > 2 and margins.shape[1:] == first.shape:
        signs = np.eye(classes)[first] - np.eye(classes)[second]
        votes = np.sign(margins) @ signs / 2
        total = margins @ signs
        by_pairs = votes + total / (3 * (abs(total) + 1))
        # Three classes make three pairs, so only its predictions can tell which these are.
        agreement = [
            0 if chosen is None else np.sum(each[: len(chosen)].argmax(1) == chosen)
            for each in (margins, by_pairs)
        ]
        if classes > 3 or agreement[1] > agreement[0]:
            margins = by_pairs
    return _shaped(margins, records, classes, "decision_function")


def _logarithms(shares: np.ndarray) -> np.ndarray:
    return np.log(np.where(shares > 0, shares, min(ZERO, shares[shares > 0].min() / 2)))


def _shaped(given: ArrayLike, records: int, width: int, method: str) -> np.ndarray:
    values = np.asarray(given, np.float64)
    is_column = width == 1 and values.shape == (records,)
    if values.shape != (records, width) and not is_column:
        raise ValueError(f"{method} gave the shape {values.shape}, not {(records, width)}")
    if not np.isfinite(values).all():
        raise ValueError(f"{method} gave NaN or infinity")
    return values.reshape(records, width)
