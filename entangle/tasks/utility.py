"""The measures of how useful a model is. Each is a mean over models and records."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from entangle.stats import ranking
from entangle.stats.intervals import Estimate


class Sample(NamedTuple):
    """What some models gave on some records.

    Attributes:
        found: A query's `[models, records, ...]` arrays, by the suffix of their names.
        targets: `[records]`.
        where: `[models, records]`, the entries that count.
        average: Returns the mean of a table over such entries, with its resamples.
    """

    found: Mapping[str, np.ndarray]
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
    return sample.mean(sample.found["_correct"])


def _log_loss(sample: Sample) -> Estimate:
    return sample.mean(np.logaddexp(0, -sample.found[""][..., 0], dtype=float))


def _balanced_accuracy(sample: Sample) -> Estimate:
    def shares(correct: np.ndarray, labels: np.ndarray) -> np.ndarray:
        _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
        recalls = np.bincount(classes, correct) / sizes
        weights = len(labels) / (len(sizes) * sizes[classes])
        return recalls.mean() + (correct - recalls[classes]) * weights

    return _linearized(sample, sample.found["_correct"], shares)


def _auroc(sample: Sample) -> Estimate | None:
    """One class against the rest, averaged over the classes, for each model by itself."""
    if (scores := sample.found.get("_scores")) is None:
        return None
    if any(len(set(sample.targets[counted])) < 2 for counted in sample.where if counted.any()):
        return None

    def shares(scores: np.ndarray, labels: np.ndarray) -> np.ndarray:
        classes = np.unique(labels)
        return functools.reduce(
            np.add, (_delong(scores[:, k], labels == k) for k in classes)
        ) / len(classes)

    return _linearized(sample, scores, shares)


def _delong(scores: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """One AUROC, plus each record's influence on it (DeLong et al. 1988)."""
    order, wins = np.argsort(scores), np.empty(len(scores))
    positives, negatives = order[is_positive[order]], order[~is_positive[order]]
    places = ranking.places_among(scores[positives], scores[negatives])
    wins[positives] = np.add(*places) / (2 * len(negatives))
    wins[negatives] = 1 - np.add(*ranking.inverse(places, len(negatives))) / (2 * len(positives))
    value = wins[is_positive].mean()
    return value + (wins - value) * len(wins) / np.where(
        is_positive, len(positives), len(negatives)
    )


def _linearized(
    sample: Sample, values: np.ndarray, shares: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> Estimate:
    """Measures a rate that is no plain mean, from numbers that have its mean and its variance."""
    table = np.zeros(sample.where.shape)
    for row, own, counted in zip(table, values, sample.where, strict=True):
        if counted.any():
            row[counted] = shares(own[counted], sample.targets[counted])
    found = sample.mean(table)
    return dataclasses.replace(found, draws=found.draws.clip(0, 1))


ACCURACY = Utility("accuracy", _accuracy, points_lost)
BALANCED_ACCURACY = Utility("balanced_accuracy", _balanced_accuracy, points_lost)
AUROC = Utility("auroc", _auroc, points_lost)
LOG_LOSS = Utility("log_loss", _log_loss, relative_rise)
