"""Runs the attacks on some models, and measures how well they find the members."""

import dataclasses
import functools
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar, cast

import numpy as np
import threadpoolctl

from entangle import metrics
from entangle.attacks import suite
from entangle.attacks.design import Membership
from entangle.attacks.signals import Signals
from entangle.audit.people import mean_by_person, numbered
from entangle.errors import UsageError
from entangle.results import KNOWN_START, METRICS, PEOPLE, RECORDS, OperatingPoint
from entangle.stats import intervals
from entangle.stats.intervals import Estimate, Resamples
from entangle.stats.ranking import Ranking, Sides

FPRS = (0.01, 0.001)
#: Estimates by metric; None where a rate is unresolved.
Estimates = dict[str, Estimate | None]
#: A column's name and one of its values.
Subgroup = tuple[str, str]
#: A subgroup needs this many records, or people, and a column has at most so many measured.
SMALLEST_SUBGROUP, MOST_SUBGROUPS = 5, 200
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
        subgroups: The worst case within each subgroup that was measured.
    """

    attacks: dict[str, Estimates]
    worst: Estimates
    curves: dict[str, np.ndarray]
    fprs: np.ndarray
    subgroups: dict[Subgroup, Estimates] = dataclasses.field(default_factory=dict)


def worst_of(attacks: list[Estimates]) -> Estimates:
    """Each metric's highest value over some attacks."""
    resolved = {metric: [rate for each in attacks if (rate := each[metric])] for metric in METRICS}
    return {
        metric: intervals.highest(rates) if rates else None for metric, rates in resolved.items()
    }


class _View(NamedTuple):
    """What one set of figures is about: `select` cuts or merges a `[targets, records]` table."""

    sides: Sides
    select: Callable[[np.ndarray], np.ndarray]

    def measure(self, scores: np.ndarray, fprs: np.ndarray) -> tuple[Estimates, np.ndarray]:
        """An attack's estimates, and its ROC curve at `fprs`."""
        ranking = Ranking(self.sides, self.select(scores))
        rates = dict(zip(METRICS, [ranking.auc(), *map(ranking.tpr, FPRS)], strict=True))
        return rates, ranking.roc(fprs)


class Auditor:
    """Measures any number of arms on the same resamples, so that their differences are paired."""

    def __init__(
        self,
        design: Membership,
        groups: dict[str, np.ndarray],
        seed: int,
        resamples: int,
        columns: Mapping[str, np.ndarray] | None = None,
    ):
        """`groups` marks the sets of records that are reported apart.

        Each of the `columns` names a subgroup for every record. The first group is also reported
        by those subgroups, and by person if the design has people.
        """
        self.design, self._seed, self._count = design, seed, resamples
        self.groups = {name: np.flatnonzero(mark) for name, mark in groups.items() if mark.any()}
        self._resamples: dict[tuple[int, bytes], Resamples] = {}
        self._is_member = design.is_member[design.targets]
        self._views = {
            name: self._view(records, self._resample(len(records), self.people_of(records)))
            for name, records in self.groups.items()
        }
        self._first, self._ordinary = next(iter(self.groups.items()))
        self._columns = {name: values[self._ordinary] for name, values in (columns or {}).items()}
        if design.keeps_people_whole and self._first == RECORDS:
            self._views[PEOPLE] = self._by_person(cast(np.ndarray, design.people))

    def leakage(
        self,
        signals: Signals,
        attacks: suite.Attacks,
        *,
        subgroups: bool = True,
        with_start: suite.Attacks | None = None,
    ) -> dict[str, Leakage]:
        """Runs the attacks, and measures each group, and unless told not to, each subgroup.

        `with_start` has all of those and any that need θ₀. They give the group `KNOWN_START`, which
        has the records of the first.
        """
        found = {
            name: Leakage({}, {}, {}, np.geomspace(1 / len(view.sides.others.entries), 1, 60))
            for name, view in self._views.items()
        }
        views, parts = self._views, self._subgroups if subgroups else {}
        everything = with_start or attacks

        def measure(attack: str) -> tuple[dict[str, tuple[Estimates, np.ndarray]], list[Estimates]]:
            scores = suite.run(attack, signals, self.design, everything[attack])
            groups = views if attack in attacks else [self._first]
            own_parts = parts.values() if attack in attacks else ()
            # The subgroups are small, so they can take a second core at little cost in memory.
            with ThreadPoolExecutor(1) as pool:
                within = pool.map(lambda view: view.measure(scores, np.empty(0))[0], own_parts)
                whole = {name: views[name].measure(scores, found[name].fprs) for name in groups}
                return whole, list(within)

        # BLAS's own threads gain little here, and stall a busy machine.
        with threadpoolctl.threadpool_limits(1, "blas"):
            run = _side_by_side if self.design.is_member.size <= _SMALL else map
            outcomes = dict(zip(everything, run(measure, list(everything)), strict=True))
        sources = {name: (name, attacks) for name in views}
        if with_start:
            found[KNOWN_START] = Leakage({}, {}, {}, found[self._first].fprs)
            sources[KNOWN_START] = self._first, with_start
        for name, (view, counted) in sources.items():
            group = found[name]
            for attack in counted:
                group.attacks[attack], group.curves[attack] = outcomes[attack][0][view]
            group.worst.update(worst_of(list(group.attacks.values())))
        for index, part in enumerate(parts):
            found[self._first].subgroups[part] = worst_of([outcomes[a][1][index] for a in attacks])
        return found

    def subgroup_sizes(self) -> dict[str, dict[str, int]]:
        """Counts each subgroup's ordinary records, by column."""
        counted = {name: np.unique_counts(values) for name, values in self._columns.items()}
        return {
            name: dict(sorted(zip(v.tolist(), n.tolist(), strict=True)))
            for name, (v, n) in counted.items()
        }

    def people_of(self, records: np.ndarray | slice) -> np.ndarray | None:
        """Returns the people of some of the audited records, if they belong to people."""
        return None if self.design.people is None else self.design.people[records]

    def mean(
        self, values: np.ndarray, where: np.ndarray | None = None, people: np.ndarray | None = None
    ) -> Estimate:
        """Returns the targets' mean of a `[models, records]` table, such as correct answers.

        The resamples draw `people` if given, and else single records.
        """
        targets = self.design.targets
        marked = None if where is None else where[targets]
        return self._resample(values.shape[1], people).mean(values[targets], marked)

    def rate(
        self, flagged: np.ndarray, among: np.ndarray, people: np.ndarray | None = None
    ) -> Estimate:
        """The share of one side's entries that are flagged, weighted as the attacks' rates are."""
        if not self.design.unequal:
            return self.mean(flagged, among, people)
        weights = among / np.maximum(among.sum(1, keepdims=True), 1)
        return self.mean(flagged * weights, None, people) / self.mean(weights, None, people)

    @functools.cached_property
    def _subgroups(self) -> dict[Subgroup, _View]:
        """Those large enough to measure. Of too many, it keeps the smallest, as most at risk."""
        drawn, views = self._resample(len(self._ordinary), self.people_of(self._ordinary)), {}
        for column, values in self._columns.items():
            names, codes, sizes = np.unique(values, return_inverse=True, return_counts=True)
            large = np.flatnonzero(sizes >= SMALLEST_SUBGROUP)
            for code in np.sort(large[np.argsort(sizes[large], stable=True)][:MOST_SUBGROUPS]):
                rows = np.flatnonzero(codes == code)
                records, part = self._ordinary[rows], drawn.among(rows)
                is_member = self._is_member[:, records]
                people = len(rows) if part.people is None else len(set(part.people))
                if people >= SMALLEST_SUBGROUP and is_member.any() and not is_member.all():
                    views[column, str(names[code])] = self._view(records, part)
        return views

    def _view(self, records: np.ndarray, resamples: Resamples) -> _View:
        sides = Sides(resamples, self._is_member[:, records], self.design.unequal)
        return _View(sides, lambda table: table.take(records, axis=1))

    def _by_person(self, people: np.ndarray) -> _View:
        """A person's score is the mean over their records. One who has a canary is left out."""
        records = np.flatnonzero(~np.isin(people, np.delete(people, self._ordinary)))
        theirs = numbered(people[records])
        is_member = mean_by_person(self._is_member[:, records], theirs) > 0
        unequal = bool(np.ptp(is_member.sum(1))) and not self.design.paired
        sides = Sides(self._resample(is_member.shape[1], None), is_member, unequal)
        return _View(sides, lambda table: mean_by_person(table[:, records], theirs))

    def _resample(self, records: int, people: np.ndarray | None) -> Resamples:
        key = records, b"" if people is None else people.tobytes()
        if key not in self._resamples:
            self._resamples[key] = self.design.resamples(self._seed, records, self._count, people)
        return self._resamples[key]


def _side_by_side(measure: Callable[[str], T], attacks: Sequence[str]) -> list[T]:
    """Gives each attack one core."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
        # The slowest attacks come last in the table, and must start first.
        return list(pool.map(measure, attacks[::-1]))[::-1]


ATTACKS = ("lira", "rmia")
AIMED_FPR = 0.01
#: Each group of targets needs an audit among its shadows, so a large audit tries only a few.
_MOST_SCORES = 8_000_000


def from_shadows(
    auditor: Auditor, signals: Signals, attacks: Collection[str]
) -> dict[str, dict[str, OperatingPoint]]:
    """By group of records and attack, the FPR and TPR at the shadows' threshold for 1% FPR."""
    design, found = auditor.design, dict[str, dict[str, OperatingPoint]]()
    tried = design.groups[: max(_MOST_SCORES // signals.records.size, 1)]
    for attack in (name for name in ATTACKS if name in attacks):
        try:
            cuts = [_thresholds(attack, signals, design.shadows(t), auditor) for t in tried]
        except UsageError:
            continue  # The shadows are too few to attack each other.
        scores = np.zeros(design.is_member.shape)
        scores[design.targets] = suite.run(attack, signals, design)
        for name, records in auditor.groups.items():
            threshold = np.full((len(scores), 1), np.nan)
            for targets, cut in zip(tried, cuts, strict=True):
                threshold[targets] = cut[name]
            flagged, is_member = scores[:, records] > threshold, design.is_member[:, records]
            others, members = (side & ~np.isnan(threshold) for side in (~is_member, is_member))
            resolved = AIMED_FPR * others.sum() >= intervals.MIN_FALSE_POSITIVES
            rates = (
                auditor.rate(flagged, s, auditor.people_of(records)).interval()
                if resolved
                else None
                for s in (others, members)
            )
            found.setdefault(name, {})[attack] = OperatingPoint(*rates)
    return found


def _thresholds(
    attack: str, signals: Signals, shadows: np.ndarray, auditor: Auditor
) -> dict[str, float]:
    among = auditor.design.among(shadows)
    if not among.groups:
        raise UsageError("No shadow has both members and non-members.")
    among.require(attack, online=True)
    population = None if signals.population is None else signals.population[shadows]
    theirs = dataclasses.replace(signals, records=signals.records[shadows], population=population)
    scores, outside = suite.run(attack, theirs, among), ~among.is_member[among.targets]

    def threshold(records: np.ndarray) -> float:
        others = scores[:, records][outside[:, records]]
        place = len(others) - 1 - metrics.false_positives(AIMED_FPR, len(others))
        return float(np.partition(others, place)[place])

    return {name: threshold(records) for name, records in auditor.groups.items()}
