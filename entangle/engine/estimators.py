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
from collections.abc import Callable, Collection, Iterator
from typing import Protocol

import cloudpickle
import joblib
import numpy as np
from numpy.typing import ArrayLike

#: A probability of zero is raised to this, or to half of the least other, whichever is lower.
ZERO = 1e-3


class SupportsFit(Protocol):
    """A user's estimator. More of scikit-learn's methods are used if it has them."""

    def fit(self, inputs: np.ndarray, targets: np.ndarray, /) -> object: ...

    def predict(self, inputs: np.ndarray, /) -> ArrayLike: ...


def fit_each(
    estimator: SupportsFit,
    users_modules: Collection[str],
    seeds: list[int],
    members: np.ndarray,
    pool: tuple[np.ndarray, np.ndarray],
    queries: np.ndarray,
    outputs: int,
) -> Iterator[np.ndarray | str]:
    """Yields each model's `[queries, outputs]` logits or predictions, or else why it failed."""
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
                packed, seed, pool[0][rows], pool[1][rows], queries, outputs
            )
            for seed, rows in zip(seeds, members, strict=True)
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
        yield from [_cause(error)] * (len(seeds) - done)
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
    packed: bytes,
    seed: int,
    inputs: np.ndarray,
    targets: np.ndarray,
    queries: np.ndarray,
    outputs: int,
) -> np.ndarray | str:
    try:
        fitted = fit(_seeded(cloudpickle.loads(packed), seed), inputs, targets, outputs)
        return outputs_of(fitted, queries, outputs, np.unique(targets))
    except Exception as error:  # The user's program.
        return _cause(error)


def fit(
    estimator: SupportsFit, inputs: np.ndarray, targets: np.ndarray, outputs: int
) -> SupportsFit:
    """Fits the estimator in this process, and returns it."""
    # XGBoost takes only labels with no gaps, and these members may lack a class.
    answers = np.array(targets) if outputs == 1 else np.unique_inverse(targets).inverse_indices
    estimator.fit(np.array(inputs), answers)
    return estimator


def outputs_of(
    fitted: SupportsFit, inputs: np.ndarray, outputs: int, seen: np.ndarray
) -> np.ndarray:
    """Returns `[inputs, outputs]` logits or predictions. A classifier knows the `seen` classes."""
    if outputs == 1:
        return _shaped(fitted.predict(np.array(inputs)), len(inputs), 1, "predict")
    of_seen = _logits(fitted, np.array(inputs), len(seen))
    logits = np.full((len(inputs), outputs), min(of_seen.min(), np.log(ZERO)))
    logits[:, seen] = of_seen
    return logits


def unseeded(estimator: SupportsFit) -> SupportsFit:
    """Returns a new copy with no `random_state`, since a known seed gives its noise away."""
    return _cloned(estimator, lambda _: None)


def _seeded(estimator: SupportsFit, seed: int) -> SupportsFit:
    """Returns a new copy, and seeds whatever the user left unseeded."""
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
    return _cloned(estimator, lambda own: seed if own is None else own)


def _cloned(estimator: SupportsFit, new_state: Callable[[object], object]) -> SupportsFit:
    """Forgets any earlier fit, and passes each `random_state` through a function."""
    if not hasattr(estimator, "get_params"):
        return copy.deepcopy(estimator)
    from sklearn.base import clone  # Slow to import.

    cloned = clone(estimator)
    settings = cloned.get_params()
    states = {key: new_state(settings[key]) for key in settings if key.endswith("random_state")}
    return cloned.set_params(**states) if states else cloned


def _logits(estimator: SupportsFit, inputs: np.ndarray, classes: int) -> np.ndarray:
    """From the most telling output that the estimator has."""
    if hasattr(estimator, "predict_proba"):
        shares = _shaped(estimator.predict_proba(inputs), len(inputs), classes, "predict_proba")
        if shares.min() < 0 or not np.allclose(shares.sum(1), 1, atol=1e-2):
            raise ValueError("predict_proba gave rows that are not probabilities. Apply a softmax")
    elif hasattr(estimator, "decision_function"):
        margins = np.asarray(estimator.decision_function(inputs))
        margins = np.c_[np.zeros(len(margins)), margins] if margins.ndim == 1 else margins
        return _shaped(margins, len(inputs), classes, "decision_function")
    else:
        shares = _shaped(estimator.predict(inputs), len(inputs), 1, "predict") == np.arange(classes)
        if not shares.any(1).all():
            raise ValueError("predict gave values that are not classes. For those, set data.task")
    return np.log(np.where(shares > 0, shares, min(ZERO, shares[shares > 0].min() / 2)))


def _shaped(given: ArrayLike, records: int, width: int, method: str) -> np.ndarray:
    values = np.asarray(given, np.float64)
    is_column = width == 1 and values.shape == (records,)
    if values.shape != (records, width) and not is_column:
        raise ValueError(f"{method} gave the shape {values.shape}, not {(records, width)}")
    if not np.isfinite(values).all():
        raise ValueError(f"{method} gave NaN or infinity")
    return values.reshape(records, width)


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split()).rstrip('.')}"[:400]
