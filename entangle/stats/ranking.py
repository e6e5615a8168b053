"""Ranks members among non-members, for an attack's ROC curve, AUC and TPRs with their resamples.

The attack's scores form a `[models, records]` table, which is pooled over the models. The scores
are sorted once. A bootstrap resample changes only how often each one counts, so it needs no sort
of its own.
"""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from entangle import metrics
from entangle.stats.intervals import MIN_FALSE_POSITIVES, Estimate, Resamples

#: For each value, how many values of another array are below it, and how many are not above it.
Places = tuple[np.ndarray, np.ndarray]
#: So many entries' counts in all resamples stay in the processor's cache.
_STRETCH = 256
#: Beyond so many members' entries, the resamples' products take most of an audit's time.
_MANY = 100_000


class Side:
    """One side of a `[models, records]` table: its members, or its non-members.

    Attributes:
        marked: The entries that are on this side.
        size: How many those are.
        weights: For each model, the weight of its entries, or None if all have weight 1.
        totals: The side's total weight in each resample.
        effective_size: How many entries of equal weight would be as precise (Kish's formula).
        worth: How much of an observation an entry is. Models that are each other's shadows err
            together, so that theirs count half.
    """

    def __init__(self, resamples: Resamples, marked: np.ndarray, balanced: bool):
        self.marked = marked
        counts = marked.sum(1)
        self.size = int(counts.sum())
        self.worth = 0.5 if resamples.draws_models else 1.0
        self.weights = counts.mean() / np.maximum(counts, 1) if balanced else None
        self.effective_size = float(self.size)
        if self.weights is not None:
            resamples = dataclasses.replace(resamples, models=resamples.models * self.weights)
            self.effective_size = float((counts @ self.weights) ** 2 / (counts @ self.weights**2))
        self.resamples = resamples
        self.totals = resamples.total(marked)
        self.shape = marked.shape

    def count_sources(self) -> int:
        """How many entries it has, if a person gives only one in each model."""
        if self.resamples.people is None:
            return self.size
        return int(np.count_nonzero(np.bincount(self.sources_of(np.flatnonzero(self.marked)))))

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

    def table(self, entries: np.ndarray, values: np.ndarray | np.bool_) -> np.ndarray:
        """A table with `values` at the given entries, and zeros elsewhere."""
        flat = np.zeros(self.marked.size, values.dtype)
        flat[entries] = values
        return flat.reshape(self.shape)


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
        return min(side.worth * side.count_sources() for side in sides)


class Order(NamedTuple):
    """The ascending order of a vector.

    Attributes:
        entries: The index of the value at each place.
        close: Some places, among which are all whose value occurs more than once.
        firsts: For each of those, the first place that has its value.
    """

    entries: np.ndarray
    close: np.ndarray
    firsts: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "Order":
        """NumPy sorts numbers several times as fast as it finds their order.

        So each value's index replaces its last bits, and only the values that agree in all the
        other bits are sorted again.
        """
        index_bits = (1 << len(values).bit_length()) - 1
        keys = np.add(values, 0.0, dtype=np.float64).view(np.int64)  # This turns -0 into 0.
        keys ^= (keys >> 63) & np.iinfo(np.int64).max  # Negative floats would run backward.
        keys &= ~index_bits
        keys |= np.arange(len(values))
        keys.sort()
        agrees = (keys[1:] ^ keys[:-1]).view(np.uint64) <= index_bits
        close = np.flatnonzero(np.r_[agrees, False] | np.r_[False, agrees])
        entries = np.bitwise_and(keys, index_bits, out=keys)
        exact = values[entries[close]]
        mended = np.argsort(exact, stable=True)
        entries[close] = entries[close[mended]]
        exact = exact[mended]
        is_first = np.r_[True, exact[1:] != exact[:-1]]
        return cls(entries, close, np.maximum.accumulate(close * is_first))


class _SortedSide:
    """One side's entries, in ascending order of their scores.

    Attributes:
        ranks: They stand for the scores: each is how many scores of both sides are lower.
        below: `below[i]` is the total weight of the lowest i.
        close: The indices of some entries, among which are all that tie.
    """

    def __init__(self, side: Side, order: Order, is_own: np.ndarray):
        self.side = side
        self.ranks = np.flatnonzero(is_own)
        self.entries = order.entries[self.ranks]
        own_close = is_own[order.close]
        self.close = np.searchsorted(self.ranks, order.close[own_close])
        self.ranks[self.close] = order.firsts[own_close]
        self.weights = side.weights_of(self.entries)
        self.below = np.arange(side.size + 1.0)
        if self.weights is not None:
            self.below = np.r_[0, np.cumsum(self.weights)]

    def outscores(self, other: "_SortedSide") -> np.ndarray:
        """For each entry, the share of the other side's weight below it. Ties count half."""
        weight = other.below.take(self.ranks - np.arange(len(self.ranks)), mode="clip")
        tied = self.ranks[self.close]
        low, high = (np.searchsorted(other.ranks, tied, end) for end in ("left", "right"))
        weight[self.close] = (other.below[low] + other.below[high]) / 2
        weight /= other.below[-1]
        return weight

    def influence(self, deviations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Splits the error of the side's mean by source, given a table of deviations from it.

        Returns:
            Each record's contribution, and the shift in each resample when only models are drawn.
        """
        weights = self.side.weights
        by_record = deviations.sum(0, float) if weights is None else weights @ deviations
        by_models = self.side.resamples.models @ deviations.sum(1, float)
        return by_record / self.below[-1], by_models / self.below[-1]

    def independent_entries(self, shares: np.ndarray) -> float:
        """How many independent entries it is worth, given the share that each one outscores."""
        side = self.side
        size = side.worth * side.effective_size
        if side.resamples.people is None or (shares == 0.5).all():
            return size
        deviations = shares - 0.5
        by_source = np.bincount(side.sources_of(self.entries), deviations)
        return size / max((by_source @ by_source) / (deviations @ deviations), 1)


class Ranking:
    """One attack's sorted scores, from which its ROC curve, AUC and TPRs are read."""

    def __init__(self, sides: Sides, scores: np.ndarray):
        order = Order.of(scores.ravel())
        is_member = sides.members.marked.take(order.entries)
        self._members = _SortedSide(sides.members, order, is_member)
        self._others = _SortedSide(sides.others, order, ~is_member)

    def roc(self, fprs: np.ndarray) -> np.ndarray:
        """For each false-positive rate, the highest TPR of any threshold that stays within it."""
        members = self._members
        others = self._others
        total = others.below[-1]
        passed = len(others.ranks) - np.searchsorted(others.below, total - _allowed(fprs, total))
        missed = members.below[
            np.searchsorted(members.ranks, self._threshold_passing(passed), side="right")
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
        wins = members.outscores(others)
        losses = others.outscores(members)
        value = float(np.average(wins, weights=members.weights))
        # The deviations are centered, so float32 leaves the draws exact to about 1e-8.
        dtype = np.float32 if members.side.size > _MANY else np.float64
        deviations = (
            members.side.table(members.entries, (wins - value).astype(dtype)),
            others.side.table(others.entries, (1 - value - losses).astype(dtype)),
        )
        draws = value + self._sum_of_means(*deviations)
        of_members = members.influence(deviations[0])
        of_others = others.influence(deviations[1])
        by_record, by_models = map(np.add, of_members, of_others)
        people = members.side.resamples.people
        if people is not None:  # A person's rows err together.
            by_record = np.bincount(people, by_record)
        error = float(np.sqrt(by_record @ by_record + by_models.var()))
        # With no leak, the variance is (m + n + 1) / 12mn (Mann and Whitney).
        m = members.independent_entries(wins)
        n = others.independent_entries(losses)
        return Estimate(value, np.clip(draws, 0, 1), error=error, trials=3 * m * n / (m + n + 1))

    def tpr(self, fpr: float) -> Estimate | None:
        """The TPR at a false-positive rate, with the threshold chosen anew in each resample.

        Returns None if the rate allows too few false positives for a reliable estimate.
        """
        if metrics.false_positives(fpr, self._others.side.effective_size) < MIN_FALSE_POSITIVES:
            return None
        side = self._members.side
        entries = self._members.entries
        firsts = np.searchsorted(self._members.ranks, self._thresholds(fpr), side="right")
        # Members above every threshold are counted at once; only those in between need a look.
        flagged = side.resamples.total(side.table(entries[firsts.max() :], np.True_))
        for start in range(firsts.min(), firsts.max(), _STRETCH):
            places = np.arange(start, min(start + _STRETCH, int(firsts.max())))
            counts = side.resamples.occurrences(entries[places])
            flagged += (counts * (places[:, None] >= firsts)).sum(0)
        with np.errstate(invalid="ignore"):
            return Estimate(float(self.roc(np.array([fpr]))[0]), flagged / side.totals)

    def _sum_of_means(self, of_members: np.ndarray, of_others: np.ndarray) -> np.ndarray:
        """In each resample, the members' mean of one table plus the non-members' of another."""
        members = self._members.side
        others = self._others.side
        parts = [(members, of_members), (others, of_others)]
        # Paired models give both sides the same total, so that one matrix product serves both.
        if members.weights is None and np.array_equal(members.totals, others.totals):
            parts = [(members, of_members + of_others)]
        with np.errstate(invalid="ignore"):
            return np.sum([side.resamples.total(table) / side.totals for side, table in parts], 0)

    def _thresholds(self, fpr: float) -> np.ndarray:
        """For each resample, the rank that a record must exceed to be flagged at this rate."""
        side = self._others.side
        falling = self._others.entries[::-1]
        # Whole counts add up faster, and give the same answer where all weights are one.
        left = _allowed(fpr, side.totals).astype(np.int32 if side.weights is None else float)
        passed = np.zeros(len(left), int)
        step = min(int(left.max()) + 1, _STRETCH)
        for start in range(0, len(falling), step):
            counts = side.resamples.occurrences(falling[start : start + step])
            sums = counts.sum(0, left.dtype)
            passed += len(counts) * (sums <= left)
            # Only the resamples whose allowance runs out here need a running sum.
            ending = np.flatnonzero((left >= 0) & (sums > left))
            running = np.cumsum(counts[:, ending], axis=0, dtype=left.dtype)
            passed[ending] += (running <= left[ending]).sum(0)
            left -= sums
            if (left < 0).all():
                break
        return self._threshold_passing(passed)

    def _threshold_passing(self, passed: np.ndarray) -> np.ndarray:
        """The threshold that lets the `passed` highest non-members through: the next rank."""
        ranks = self._others.ranks
        return np.where(passed < len(ranks), ranks.take(~passed, mode="wrap"), -1)


def count_below(values: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each value, the number of `others` that are smaller. Neither needs to be sorted."""
    # A binary search is several times as fast when the values that it looks up ascend too.
    order = Order.of(values).entries
    # It is also the quicker, the fewer values it looks up, and `others` are usually the fewer.
    firsts = np.searchsorted(values[order], np.sort(others), side="right")
    counts = np.empty(len(values), int)
    counts[order] = np.bincount(firsts, minlength=len(values) + 1)[:-1].cumsum()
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
