"""An attack's pooled AUC and TPRs with their intervals, from one sort of its scores."""

import numpy as np

from entangle import metrics
from entangle.intervals import BLOCK, MIN_FALSE_POSITIVES, Estimate, Resamples


class Sides:
    """The members and non-members of a `[models, records]` table. All attacks share them."""

    def __init__(self, resamples: Resamples, is_member: np.ndarray):
        self.resamples, marks = resamples, (is_member, ~is_member)
        self.entries = [np.flatnonzero(mark) for mark in marks]
        self.totals = [resamples.total(mark) for mark in marks]


class Ranking:
    """One attack's scores, in rising order on each side."""

    def __init__(self, sides: Sides, scores: np.ndarray):
        self._sides, self._shape = sides, scores.shape
        self._entries = [side[np.argsort(scores.take(side))] for side in sides.entries]
        self._members, self._others = (scores.take(side) for side in self._entries)

    def roc(self, fprs: np.ndarray) -> np.ndarray:
        """The TPR at each FPR."""
        return metrics.roc_of_sorted(self._members, self._others, fprs)

    def auc(self) -> Estimate:
        """The AUC.

        A resample's is taken to first order, from each score's place among the other side's scores
        (as in DeLong's method), so that it needs no sort of its own.
        """
        wins = metrics.share_below(self._members, self._others)
        losses = metrics.share_below(self._others, self._members)
        with np.errstate(invalid="ignore"):
            ours, theirs = (
                self._total(self._entries[side], values) / self._sides.totals[side]
                for side, values in enumerate((wins, 1 - losses))
            )
        return Estimate(float(wins.mean()), np.clip(ours + theirs - wins.mean(), 0, 1))

    def tpr(self, fpr: float) -> Estimate | None:
        """The TPR at an FPR, with the threshold set afresh in each resample."""
        if metrics.false_positives(fpr, len(self._others)) < MIN_FALSE_POSITIVES:
            return None
        firsts = np.searchsorted(self._members, self._thresholds(fpr), side="right")
        # Members above every threshold are counted at once; only those in between need a look.
        found = self._total(self._entries[0][firsts.max() :], np.True_)
        for start in range(firsts.min(), firsts.max(), BLOCK):
            places = np.arange(start, min(start + BLOCK, firsts.max()))
            counts = self._sides.resamples.occurrences(self._entries[0][places])
            found += (counts * (places[:, None] >= firsts)).sum(0)
        with np.errstate(invalid="ignore"):
            return Estimate(float(self.roc(np.array([fpr]))[0]), found / self._sides.totals[0])

    def _thresholds(self, fpr: float) -> np.ndarray:
        """In each resample, the highest non-member score that may not count as a member."""
        left = np.array([metrics.false_positives(fpr, n) for n in self._sides.totals[1]], np.int32)
        passed, falling = np.zeros(len(left), int), self._entries[1][::-1]
        step = min(int(left.max()) + 1, BLOCK)
        for start in range(0, len(falling), step):
            counts = self._sides.resamples.occurrences(falling[start : start + step])
            running = np.cumsum(counts, axis=0, dtype=np.int32)
            passed += (running <= left).sum(0)
            left -= running[-1]
            if (left < 0).all():
                break
        return np.where(passed < len(falling), self._others.take(~passed, mode="wrap"), -np.inf)

    def _total(self, entries: np.ndarray, values: np.ndarray | np.bool_) -> np.ndarray:
        table = np.zeros(self._shape, values.dtype)
        table.put(entries, values)
        return self._sides.resamples.total(table)
