"""Bootstrap intervals that resample both models and records.

Every statistic here is of a `[models, records]` table. Estimates from one `Resamples` share their
draws, so the difference of two of them has a paired interval.
"""

import dataclasses
from collections.abc import Iterable, Iterator

import numpy as np

from entangle import metrics

Figure = dict[str, float]
CONFIDENCE = 0.95
#: A rate that rests on fewer false positives than this is unresolved.
MIN_FALSE_POSITIVES = 10


@dataclasses.dataclass(frozen=True)
class Estimate:
    """A measured value, and the value in each resample."""

    value: float
    draws: np.ndarray

    def __sub__(self, other: "Estimate | float") -> "Estimate":
        if not isinstance(other, Estimate):
            return Estimate(self.value - other, self.draws - other)
        return Estimate(self.value - other.value, self.draws - other.draws)

    def __truediv__(self, other: "Estimate") -> "Estimate":
        with np.errstate(divide="ignore", invalid="ignore"):
            return Estimate(float(np.divide(self.value, other.value)), self.draws / other.draws)

    def figure(self) -> Figure | None:
        """The value with its percentile interval, or None if it is undefined."""
        draws = self.draws[np.isfinite(self.draws)]
        if not np.isfinite(self.value) or not draws.size:
            return None
        low, high = np.quantile(draws, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
        bounds = {"value": self.value, "low": min(low, self.value), "high": max(high, self.value)}
        return {name: round(float(number), 8) for name, number in bounds.items()}


def highest(estimates: Iterable[Estimate]) -> Estimate:
    """The largest of several estimates, chosen afresh in each resample."""
    listed = list(estimates)
    return Estimate(max(e.value for e in listed), np.max([e.draws for e in listed], axis=0))


@dataclasses.dataclass(frozen=True)
class Resamples:
    """How often each model and each record occurs in each resample."""

    models: np.ndarray  # [resamples, models]
    records: np.ndarray  # [resamples, records]

    @classmethod
    def draw(cls, seed: int, units: np.ndarray, records: int, count: int) -> "Resamples":
        """Draws `count` resamples. Models with the same entry in `units` are drawn together."""
        model_rng, record_rng = (np.random.RandomState([seed, stream]) for stream in (0, 1))
        names, unit = np.unique(units, return_inverse=True)

        def occurrences(rng: np.random.RandomState, size: int) -> np.ndarray:
            rows = (np.bincount(rng.randint(size, size=size), minlength=size) for _ in range(count))
            return np.stack([row.astype(np.uint16) for row in rows])

        return cls(occurrences(model_rng, len(names))[:, unit], occurrences(record_rng, records))

    def mean(self, values: np.ndarray, where: np.ndarray | None = None) -> Estimate:
        """The mean of a table's entries, or of those marked by `where`."""
        where = np.ones(values.shape, bool) if where is None else where
        with np.errstate(invalid="ignore"):
            draws = self._total(np.where(where, values, 0)) / self._total(where)
        return Estimate(float(values[where].mean(dtype=np.float64)), draws)

    def auc(self, scores: np.ndarray, is_member: np.ndarray) -> Estimate:
        """The pooled AUC.

        A resample's AUC is taken to first order, from each score's place among the other side's
        scores (as in DeLong's method). That needs one sort in all, not one pass a resample.
        """
        members, others = scores[is_member], scores[~is_member]
        wins = np.empty(scores.shape)
        wins[is_member] = _places(members, others)
        wins[~is_member] = 1 - _places(others, members)
        ours, theirs = self.mean(wins, is_member), self.mean(wins, ~is_member)
        return Estimate(ours.value, np.clip(ours.draws + theirs.draws - ours.value, 0, 1))

    def tpr(self, scores: np.ndarray, is_member: np.ndarray, fpr: float) -> Estimate | None:
        """The pooled TPR at an FPR, with the threshold set afresh in each resample."""
        if metrics.false_positives(fpr, np.sum(~is_member)) < MIN_FALSE_POSITIVES:
            return None
        thresholds = self._thresholds(scores, ~is_member, fpr)
        # Members above every threshold are counted at once; only those in between need a look.
        always = is_member & (scores > thresholds.max())
        models, records = np.nonzero(is_member & ~always & (scores > thresholds.min()))
        between = scores[models, records]
        sometimes = [
            np.sum(weights, where=between > threshold)
            for weights, threshold in zip(self._weights(models, records), thresholds, strict=True)
        ]
        with np.errstate(invalid="ignore"):
            draws = (self._total(always) + sometimes) / self._total(is_member)
        return Estimate(metrics.tpr_at_fpr(scores, is_member, fpr), draws)

    def _thresholds(self, scores: np.ndarray, outside: np.ndarray, fpr: float) -> np.ndarray:
        """In each resample, the highest non-member score that may not count as a member."""
        models, records = np.nonzero(outside)
        values = scores[models, records]
        allowed = [metrics.false_positives(fpr, total) for total in self._total(outside)]
        order = np.argsort(-values)
        reach = 2 * max(allowed) + 64  # Only the top of the ranking matters.
        while True:
            top = order[:reach]
            stops = [
                np.searchsorted(np.cumsum(weights), limit, side="right")
                for weights, limit in zip(
                    self._weights(models[top], records[top]), allowed, strict=True
                )
            ]
            if max(stops) < len(top) or len(top) == len(order):
                return np.append(values[top], -np.inf)[stops]
            reach *= 4

    def _weights(self, models: np.ndarray, records: np.ndarray) -> Iterator[np.ndarray]:
        """For each resample, how often the given entries of the table occur."""
        for model_counts, record_counts in zip(self.models, self.records, strict=True):
            yield model_counts.take(models) * record_counts.take(records)

    def _total(self, table: np.ndarray) -> np.ndarray:
        """The table's sum in each resample."""
        by_model = np.zeros(self.models.shape)
        for start in range(0, table.shape[1], 4096):  # Bounds the float64 copies.
            part = slice(start, start + 4096)
            by_model += self.records[:, part].astype(float) @ table[:, part].astype(float).T
        return np.sum(by_model * self.models, axis=1)


def _places(values: np.ndarray, among: np.ndarray) -> np.ndarray:
    order = np.argsort(values)  # Searching in order is several times faster.
    places = np.empty(len(values))
    places[order] = metrics.share_below(values[order], np.sort(among))
    return places
