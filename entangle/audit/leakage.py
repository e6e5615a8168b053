"""Turns one arm's signals into estimates of its leakage."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np
import threadpoolctl

from entangle.attacks import suite
from entangle.attacks.design import Membership
from entangle.attacks.signals import Signals
from entangle.results import METRICS
from entangle.stats import intervals
from entangle.stats.intervals import Estimate, Resamples
from entangle.stats.ranking import Ranking, Sides

FPRS = (0.01, 0.001)
#: Estimates by metric; None where a rate is unresolved.
Estimates = dict[str, Estimate | None]
#: With more scores than this, the attacks run one at a time to bound memory.
_SMALL = 2**18
T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Leakage:
    """What the attacks found on one group of records.

    Attributes:
        attacks: Each attack's estimates.
        worst: Each metric's highest value over the attacks.
        curves: Each attack's ROC curve, as its TPR at each of `fprs`.
        fprs: From one false positive to all, evenly spaced on a log scale.
    """

    attacks: dict[str, Estimates]
    worst: Estimates
    curves: dict[str, np.ndarray]
    fprs: np.ndarray


def worst_of(attacks: list[Estimates]) -> Estimates:
    """Each metric's highest value over some attacks."""
    resolved = {metric: [rate for each in attacks if (rate := each[metric])] for metric in METRICS}
    return {
        metric: intervals.highest(rates) if rates else None for metric, rates in resolved.items()
    }


class Auditor:
    """Measures any number of arms on the same resamples, so that their differences are paired."""

    def __init__(
        self, design: Membership, groups: dict[str, np.ndarray], seed: int, resamples: int
    ):
        """`groups` marks the sets of records that are reported apart."""
        self.design = design
        self._seed, self._count = seed, resamples
        self.groups = {name: np.flatnonzero(mark) for name, mark in groups.items() if mark.any()}
        self._resamples: dict[int, Resamples] = {}
        is_member = design.is_member[design.targets]
        self._sides = {
            name: Sides(self._resample(len(records)), is_member[:, records], design.unequal)
            for name, records in self.groups.items()
        }

    def leakage(self, signals: Signals, attacks: suite.Attacks) -> dict[str, Leakage]:
        """Runs the attacks, and measures each group."""
        found = {
            name: Leakage({}, {}, {}, np.geomspace(1 / len(sides.others.entries), 1, 60))
            for name, sides in self._sides.items()
        }

        def measure(attack: str) -> dict[str, tuple[Estimates, np.ndarray]]:
            scores, measured = suite.run(attack, signals, self.design, attacks[attack]), {}
            for name, records in self.groups.items():
                ranking = Ranking(self._sides[name], scores.take(records, axis=1))
                rates = dict(zip(METRICS, [ranking.auc(), *map(ranking.tpr, FPRS)], strict=True))
                measured[name] = rates, ranking.roc(found[name].fprs)
            return measured

        is_small = self.design.is_member.size <= _SMALL
        outcomes = _side_by_side(measure, list(attacks)) if is_small else map(measure, attacks)
        for attack, measured in zip(attacks, outcomes, strict=True):
            for name, (rates, curve) in measured.items():
                found[name].attacks[attack], found[name].curves[attack] = rates, curve
        for group in found.values():
            group.worst.update(worst_of(list(group.attacks.values())))
        return found

    def mean(self, values: np.ndarray, where: np.ndarray | None = None) -> Estimate:
        """The targets' mean of a `[models, records]` table, such as who is classified right."""
        targets = self.design.targets
        marked = None if where is None else where[targets]
        return self._resample(values.shape[1]).mean(values[targets], marked)

    def rate(self, flagged: np.ndarray, among: np.ndarray) -> Estimate:
        """The share of one side's entries that are flagged, weighted as the attacks' rates are."""
        if not self.design.unequal:
            return self.mean(flagged, among)
        weights = among / np.maximum(among.sum(1, keepdims=True), 1)
        return self.mean(flagged * weights) / self.mean(weights)

    def _resample(self, records: int) -> Resamples:
        if records not in self._resamples:
            self._resamples[records] = self.design.resamples(self._seed, records, self._count)
        return self._resamples[records]


def _side_by_side(measure: Callable[[str], T], attacks: Sequence[str]) -> list[T]:
    """Gives each attack one core. BLAS's own threads gain little here, and stall a busy machine."""
    workers = min(os.cpu_count() or 1, 4)
    with threadpoolctl.threadpool_limits(1, "blas"), ThreadPoolExecutor(workers) as pool:
        # The slowest attacks come last in the table, and must start first.
        return list(pool.map(measure, attacks[::-1]))[::-1]
