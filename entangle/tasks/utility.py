"""What models give on records, and the measures of how useful that makes them."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, Self

import numpy as np

from entangle.stats import ranking
from entangle.stats.intervals import Estimate
from entangle.types import PyTree

#: The set of all records that a model did not train on, by which a search judges it.
UNSEEN = "unseen"
#: The choice of `audit.utility` that holds a classifier's probabilities as well as its ranking.
STRICT = "strict"


class Responses(NamedTuple):
    """What one model gave on each of some records, or with a further first axis, several models.

    A task fills only the fields that apply to it, and the others stay empty.

    Attributes:
        signal: `[records, queries]`, the membership signal φ.
        correct: Whether the predicted class is right, or how many tokens are.
        scores: `[records, classes]` log-probabilities, where there are few enough to keep.
        residual: A regression's signed error.
        surprise: A text's negative log-likelihood.
        tokens: How many of a text's tokens count.
        min_k: The mean log-probability of a text's least likely tokens.
        min_k_plus: The same, after each token's was standardized.
        log_p: `[records, tokens]` log-probabilities.
        is_right: `[records, tokens]`, whether each token was the most likely one.
        whole_loss: A chat's mean loss for a token, with its prompts.
        sampled: `log_p` under a decoder's settings, if any were given.
        is_likeliest: With those, `is_right` for a chat's prompts too.
    """

    signal: np.ndarray
    correct: np.ndarray = np.empty(0)
    scores: np.ndarray = np.empty(0)
    residual: np.ndarray = np.empty(0)
    surprise: np.ndarray = np.empty(0)
    tokens: np.ndarray = np.empty(0)
    min_k: np.ndarray = np.empty(0)
    min_k_plus: np.ndarray = np.empty(0)
    log_p: np.ndarray = np.empty(0)
    is_right: np.ndarray = np.empty(0)
    whole_loss: np.ndarray = np.empty(0)
    sampled: np.ndarray = np.empty(0)
    is_likeliest: np.ndarray = np.empty(0)

    @classmethod
    def among(cls, arrays: Mapping[str, PyTree], prefix: str = "") -> Self:
        """Picks them from a query's arrays, whose names are such as `pool` and `pool_correct`."""
        names = {field: f"{prefix}_{field}" for field in cls._fields}
        further = {field: arrays[name] for field, name in names.items() if name in arrays}
        return cls(arrays[prefix], **further)

    def named(self, prefix: str) -> dict[str, np.ndarray]:
        """Undoes `among`."""
        filled = {field: values for field, values in self._asdict().items() if values.size}
        signal = filled.pop("signal")
        return {prefix: signal} | {f"{prefix}_{field}": filled[field] for field in filled}

    def map(self, function: Callable[[np.ndarray], np.ndarray]) -> Self:
        """Applies a function to each array that is filled."""
        return type(self)(*(function(values) if values.size else values for values in self))

    def repeated(self, models: int) -> Self:
        """Returns one model's responses as those of so many, without copying them."""
        return self.map(lambda values: np.broadcast_to(values, (models, *values.shape)))


class Sample(NamedTuple):
    """What some models gave on one set of records.

    Attributes:
        targets: `[records]`.
        where: `[models, records]`, the entries that count.
        average: Returns the mean of a table over such entries, with its resamples.
    """

    responses: Responses
    targets: np.ndarray
    where: np.ndarray
    average: Callable[[np.ndarray, np.ndarray], Estimate]

    def mean(self, table: np.ndarray) -> Estimate:
        """Returns the mean of the entries that count."""
        return self.average(table, self.where)


class Utility(NamedTuple):
    """A measure of how useful a model is.

    Attributes:
        estimate: Measures a sample, or returns None if the sample cannot tell.
        cost: `cost(before, after)` is how much of it a defense loses.
    """

    name: str
    estimate: Callable[[Sample], Estimate | None]
    cost: Callable[[Estimate, Estimate], Estimate]

    def on(self, records: str) -> Self:
        """Returns the measure under the name that it has for one set, such as `test_accuracy`."""
        return self._replace(name=f"{records}_{self.name}")


def estimates(name: str, sample: Sample, utilities: Iterable[Utility]) -> dict[str, Estimate]:
    """Returns figures such as `test_accuracy` for the set `name`, as far as they are defined."""
    figures = {utility.on(name).name: utility.estimate(sample) for utility in utilities}
    return {key: estimate for key, estimate in figures.items() if estimate}


def points_lost(before: Estimate, after: Estimate) -> Estimate:
    """The cost in a measure where higher is better."""
    return before - after


def relative_rise(before: Estimate, after: Estimate) -> Estimate:
    """The cost in a measure of error."""
    return after / before - 1


def transformed(estimate: Estimate, function: Callable[[np.ndarray], np.ndarray]) -> Estimate:
    """Applies a function to an estimate's value and to each of its draws."""
    return Estimate(float(function(np.array(estimate.value))), function(estimate.draws))


def _accuracy(sample: Sample) -> Estimate:
    return sample.mean(sample.responses.correct)


def _log_loss(sample: Sample) -> Estimate:
    return sample.mean(np.logaddexp(0, -sample.responses.signal[..., 0], dtype=float))


def _balanced_accuracy(sample: Sample) -> Estimate:
    def shares(correct: np.ndarray, labels: np.ndarray) -> np.ndarray:
        _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
        recalls = np.bincount(classes, correct) / sizes
        weights = len(labels) / (len(sizes) * sizes[classes])
        return recalls.mean() + (correct - recalls[classes]) * weights

    return _linearized(sample, sample.responses.correct, shares)


def _auroc(sample: Sample) -> Estimate | None:
    """One class against the rest, averaged over the classes, for each model by itself."""
    if not sample.responses.scores.size:
        return None
    if any(len(set(sample.targets[counted])) < 2 for counted in sample.where if counted.any()):
        return None

    def shares(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        classes = np.unique(labels)
        by_class = (_delong(scores[:, label], labels == label) for label in classes)
        return functools.reduce(np.add, by_class) / len(classes)

    return _linearized(sample, sample.responses.scores, shares)


def _auroc_of_two(sample: Sample) -> Estimate | None:
    """With two classes, φ says all that the scores would."""
    signal = sample.responses.signal[..., 0]
    second = np.where(sample.targets == 1, signal, -signal)
    responses = sample.responses._replace(scores=np.stack([-second, second], -1))
    return _auroc(sample._replace(responses=responses))


def _delong(scores: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """One AUROC, plus each record's influence on it (DeLong et al. 1988)."""
    order = np.argsort(scores)
    positives = order[is_positive[order]]
    negatives = order[~is_positive[order]]
    places = ranking.places_among(scores[positives], scores[negatives])
    wins = np.empty(len(scores))
    wins[positives] = np.add(*places) / (2 * len(negatives))
    wins[negatives] = 1 - np.add(*ranking.inverse(places, len(negatives))) / (2 * len(positives))
    value = wins[is_positive].mean()
    own_side = np.where(is_positive, len(positives), len(negatives))
    return value + (wins - value) * len(wins) / own_side


def _linearized(
    sample: Sample, values: np.ndarray, shares: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> Estimate:
    """Measures a rate that is no plain mean, from numbers that have its mean and its variance."""
    table = np.zeros(sample.where.shape)
    for row, own, counted in zip(table, values, sample.where, strict=True):
        if counted.any():
            row[counted] = shares(own[counted], sample.targets[counted])
    mean = sample.mean(table)
    return dataclasses.replace(mean, draws=mean.draws.clip(0, 1))


ACCURACY = Utility("accuracy", _accuracy, points_lost)
BALANCED_ACCURACY = Utility("balanced_accuracy", _balanced_accuracy, points_lost)
AUROC = Utility("auroc", _auroc, points_lost)
AUROC_OF_TWO = Utility("auroc", _auroc_of_two, points_lost)
LOG_LOSS = Utility("log_loss", _log_loss, relative_rise)
