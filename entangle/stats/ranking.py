"""Ranks members among non-members, for an attack's ROC curve, AUC and TPRs with their resamples.

The attack's scores form a `[models, records]` table, which is pooled over the models. The scores
are sorted once. A bootstrap resample changes only how often each one counts, so it needs no sort
of its own.
"""

import dataclasses
import functools

import numpy as np

from entangle import metrics
from entangle.stats.intervals import BLOCK, MIN_FALSE_POSITIVES, Estimate, Resamples

#: For each value, how many values of another array are below it, and how many are not above it.
Places = tuple[np.ndarray, np.ndarray]


class Side:
    """One side of a `[models, records]` table: its members, or its non-members.

    Attributes:
        entries: The indices of this side's entries in the flattened table.
        weights: For each model, the weight of its entries, or None if all have weight 1.
        totals: The side's total weight in each resample.
        effective_size: How many entries of equal weight would be as precise (Kish's formula).
        worth: How much of an observation an entry is. Models that are each other's shadows err
            together, so that theirs count half.
    """

    def __init__(self, resamples: Resamples, marked: np.ndarray, balanced: bool):
        self.entries = np.flatnonzero(marked)
        counts = marked.sum(1)
        self.worth = 0.5 if resamples.draws_models else 1.0
        self.weights = counts.mean() / np.maximum(counts, 1) if balanced else None
        self.effective_size = float(counts.sum())
        if self.weights is not None:
            resamples = dataclasses.replace(resamples, models=resamples.models * self.weights)
            self.effective_size = float((counts @ self.weights) ** 2 / (counts @ self.weights**2))
        self.resamples = resamples
        self.totals = resamples.total(marked)
        self.shape = marked.shape

    def sources_of(self, entries: np.ndarray) -> np.ndarray:
        """A number for each given entry, shared by one person's entries in one model."""
        people = self.resamples.people
        if people is None:
            return entries
        models, records = np.divmod(entries, self.shape[1])
        return models * (people.max() + 1) + people[records]

    def weights_of(self, entries: np.ndarray) -> np.ndarray | None:
        """The weight of each given entry, or None if all have weight 1."""
        return None if self.weights is None else self.weights[entries // self.shape[1]]

    def total(self, entries: np.ndarray, values: np.ndarray | np.bool_) -> np.ndarray:
        """For each resample, the weighted sum of `values`, which belong to the given entries."""
        table = np.zeros(self.shape, values.dtype)
        table.put(entries, values)
        return self.resamples.total(table)


class Sides:
    """The members and the non-members of a table, prepared once for all attacks.

    If the models differ in their share of members, an attack could look successful just by
    guessing which model it faces. `balanced` prevents that, by giving each model's members the
    same total weight as its non-members.
    """

    def __init__(self, resamples: Resamples, is_member: np.ndarray, balanced: bool = False):
        self.draws_models = resamples.draws_models
        self.members = Side(resamples, is_member, balanced)
        self.others = Side(resamples, ~is_member, balanced)

    @functools.cached_property
    def observations(self) -> float:
        """How many the smaller side has. A person gives one entry in each model."""
        sides = self.members, self.others
        return min(side.worth * len(np.unique(side.sources_of(side.entries))) for side in sides)


class _SortedSide:
    """One side's scores in ascending order. `below[i]` is the total weight of the lowest i."""

    def __init__(self, side: Side, scores: np.ndarray):
        self.side = side
        self.entries = side.entries[np.argsort(scores.take(side.entries))]
        self.scores = scores.take(self.entries)
        self.weights = side.weights_of(self.entries)
        self.below = np.arange(len(self.entries) + 1)
        if self.weights is not None:
            self.below = np.r_[0, np.cumsum(self.weights)]

    def share_below(self, places: Places) -> np.ndarray:
        """The share of this side's weight that scores below each place. Ties count half."""
        low, high = places if self.weights is None else (self.below[place] for place in places)
        return (low + high) / (2 * self.below[-1])

    def influence(self, deviations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Splits the error of the side's mean by source, given each entry's deviation from it.

        Returns:
            Each record's contribution, and the shift in each resample when only models are drawn.
        """
        models, records = self.side.shape
        rows, columns = np.divmod(self.entries, records)
        shares = deviations / self.below[-1]
        weighted = shares if self.weights is None else shares * self.weights
        by_model = np.bincount(rows, shares, models)
        return np.bincount(columns, weighted, records), self.side.resamples.models @ by_model

    def independent_entries(self, deviations: np.ndarray) -> float:
        """How many independent entries it is worth, given each one's deviation from chance."""
        side = self.side
        size = side.worth * side.effective_size
        if side.resamples.people is None or not deviations.any():
            return size
        by_source = np.bincount(side.sources_of(self.entries), deviations)
        return size / max((by_source @ by_source) / (deviations @ deviations), 1)


class Ranking:
    """One attack's sorted scores, from which its ROC curve, AUC and TPRs are read."""

    def __init__(self, sides: Sides, scores: np.ndarray):
        self._members = _SortedSide(sides.members, scores)
        self._others = _SortedSide(sides.others, scores)

    def roc(self, fprs: np.ndarray) -> np.ndarray:
        """For each false-positive rate, the highest TPR of any threshold that stays within it."""
        members = self._members
        others = self._others
        above = (others.below[-1] - others.below)[::-1]
        allowed = _allowed(fprs, float(others.below[-1]))
        passed = np.searchsorted(above.astype(float), allowed, side="right") - 1
        missed = members.below[
            np.searchsorted(members.scores, self._threshold_passing(passed), side="right")
        ]
        return (members.below[-1] - missed) / members.below[-1]

    def auc(self) -> Estimate:
        """The chance that a member outscores a non-member, with its value in each resample.

        A resample's AUC is approximated to first order, from each score's rank among the other
        side's scores, as in DeLong's method.

        Resampling models and records together counts each score's own noise three times, so the
        draws spread too widely. The standard error therefore adds the variance from records alone
        to that from models alone. This counts the noise twice, which is needed when two models
        serve as each other's shadow models.
        """
        members = self._members
        others = self._others
        wins, losses = self._wins_and_losses()
        value = float(np.average(wins, weights=members.weights))
        draws = self._sum_of_means(wins, 1 - losses) - value
        of_members = members.influence(wins - value)
        of_others = others.influence(1 - losses - value)
        by_record, by_models = map(np.add, of_members, of_others)
        people = members.side.resamples.people
        if people is not None:  # A person's rows err together.
            by_record = np.bincount(people, by_record)
        error = float(np.sqrt(by_record @ by_record + by_models.var()))
        # With no leak, the variance is (m + n + 1) / 12mn (Mann and Whitney).
        m = members.independent_entries(wins - 0.5)
        n = others.independent_entries(losses - 0.5)
        return Estimate(value, np.clip(draws, 0, 1), error=error, trials=3 * m * n / (m + n + 1))

    def tpr(self, fpr: float) -> Estimate | None:
        """The TPR at a false-positive rate, with the threshold chosen anew in each resample.

        Returns None if the rate allows too few false positives for a reliable estimate.
        """
        if metrics.false_positives(fpr, self._others.side.effective_size) < MIN_FALSE_POSITIVES:
            return None
        side = self._members.side
        entries = self._members.entries
        firsts = np.searchsorted(self._members.scores, self._thresholds(fpr), side="right")
        # Members above every threshold are counted at once; only those in between need a look.
        flagged = side.total(entries[firsts.max() :], np.True_)
        for start in range(firsts.min(), firsts.max(), BLOCK):
            places = np.arange(start, min(start + BLOCK, int(firsts.max())))
            counts = side.resamples.occurrences(entries[places])
            flagged += (counts * (places[:, None] >= firsts)).sum(0)
        with np.errstate(invalid="ignore"):
            return Estimate(float(self.roc(np.array([fpr]))[0]), flagged / side.totals)

    def _wins_and_losses(self) -> tuple[np.ndarray, np.ndarray]:
        """For each member, and each non-member, the share of the other side that it outscores."""
        members = self._members
        others = self._others
        places = places_among(members.scores, others.scores)
        wins = others.share_below(places)
        return wins, members.share_below(inverse(places, len(others.scores)))

    def _sum_of_means(self, of_members: np.ndarray, of_others: np.ndarray) -> np.ndarray:
        """In each resample, the mean of the members' values plus that of the non-members'."""
        members = self._members
        others = self._others
        parts = [
            (members.side, members.entries, of_members),
            (others.side, others.entries, of_others),
        ]
        # Paired models give both sides the same total, so that one matrix product serves both.
        if members.weights is None and np.array_equal(members.side.totals, others.side.totals):
            entries = np.r_[members.entries, others.entries]
            parts = [(members.side, entries, np.r_[of_members, of_others])]
        with np.errstate(invalid="ignore"):
            return np.sum([side.total(*part) / side.totals for side, *part in parts], axis=0)

    def _thresholds(self, fpr: float) -> np.ndarray:
        """For each resample, the score that a record must exceed to be flagged at this rate."""
        side = self._others.side
        falling = self._others.entries[::-1]
        # Whole counts add up faster, and give the same answer where all weights are one.
        left = _allowed(fpr, side.totals).astype(np.int32 if side.weights is None else float)
        passed = np.zeros(len(left), int)
        step = min(int(left.max()) + 1, BLOCK)
        for start in range(0, len(falling), step):
            counts = side.resamples.occurrences(falling[start : start + step])
            running = np.cumsum(counts, axis=0, dtype=left.dtype)
            passed += (running <= left).sum(0)
            left -= running[-1]
            if (left < 0).all():
                break
        return self._threshold_passing(passed)

    def _threshold_passing(self, passed: np.ndarray) -> np.ndarray:
        """The threshold that lets the `passed` highest non-members through: the next score."""
        scores = self._others.scores
        return np.where(passed < len(scores), scores.take(~passed, mode="wrap"), -np.inf)


def count_below(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each value, the number of `others` that are smaller. Neither needs to be sorted."""
    # A binary search is several times as fast when the values that it looks up ascend too.
    order = np.argsort(values)
    counts = np.empty(len(values), int)
    counts[order] = np.searchsorted(np.sort(others), values[order])
    return counts


def places_among(values: np.ndarray, others: np.ndarray) -> Places:
    """The places of `values` among `others`. Both must ascend, and `others` must not be empty."""
    low = np.searchsorted(others, values)
    high = low.copy()
    is_tied = ~(values < others.take(low, mode="clip"))
    high[is_tied] = np.searchsorted(others, values[is_tied], side="right")
    return low, high


def inverse(places: Places, size: int) -> Places:
    """Turns the places of one array among `size` others into the places of the others in it."""
    low, high = (np.bincount(counts, minlength=size + 1)[:size].cumsum() for counts in places[::-1])
    return low, high


def _allowed(fpr: float | np.ndarray, total: float | np.ndarray) -> np.ndarray:
    """The total weight of false positives that a rate allows, with a tolerance for rounding."""
    return np.multiply(fpr, total) * (1 + 1e-10)
