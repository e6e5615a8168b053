"""Measures how much some models leak.

An `Auditor` runs the attacks, and measures each at its best threshold. `from_shadows` measures two
of them at a threshold that an attacker could really choose, without knowing the target's members.
`Exposure` says how easily each single record's membership can be told.
"""

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, cast

import numpy as np
from scipy import special

from entangle import metrics
from entangle.attacks import suite
from entangle.attacks.base import USUAL_MEMORY
from entangle.attacks.design import IN, OUT, Membership, Moments
from entangle.attacks.likelihood_ratio import variances
from entangle.attacks.signals import Signals
from entangle.audit.splits import mean_by_person, numbered
from entangle.data.dataset import MOST_SUBGROUPS
from entangle.errors import UsageError
from entangle.numerics.threads import side_by_side
from entangle.results import KNOWN_START, METRICS, PEOPLE, RECORDS, REVERSED, OperatingPoint
from entangle.stats import intervals
from entangle.stats.intervals import Estimate, Resamples
from entangle.stats.ranking import Ranking, Sides

FPRS = (0.01, 0.001)
#: Estimates by metric; None where a rate is unresolved.
Estimates = dict[str, Estimate | None]
#: A column's name and one of its values.
Subgroup = tuple[str, str]
#: A group with fewer observations of members, or of non-members, is unresolved. With fewer, even a
#: perfect attack would not stand out among many groups.
FEWEST_OBSERVATIONS = 10
#: A subgroup also needs this many records, or people.
SMALLEST_SUBGROUP = 5
#: With more scores than this, only two attacks run at a time, to bound memory.
_MOST_SIDE_BY_SIDE = 2**18
#: The attacks whose threshold `from_shadows` chooses, and the false-positive rate that it aims at.
_CALIBRATED_ATTACKS = ("lira", "rmia")
AIMED_FPR = 0.01
#: Each group of targets needs an audit among its shadows, so a large audit tries only a few.
_MOST_CALIBRATION_SCORES = 8_000_000
#: The share of the records whose exposure is said to have risen that may be marked by chance.
FALSE_DISCOVERY_RATE = 0.05


@dataclasses.dataclass(frozen=True)
class Leakage:
    """What the attacks found on one group of records.

    Attributes:
        attacks: Each attack's estimates.
        worst: Each metric's highest value over the attacks.
        curves: Each attack's ROC curve, as its TPR at each of `fprs`.
        fprs: From one false positive to all, evenly spaced on a log scale.
        observations: How many there are of members or of non-members, whichever are fewer.
        draws_models: Whether the resamples draw models as well as records.
        subgroups: The worst case within each subgroup that was measured.
    """

    attacks: dict[str, Estimates]
    worst: Estimates
    curves: dict[str, np.ndarray]
    fprs: np.ndarray
    observations: float
    draws_models: bool
    subgroups: dict[Subgroup, Estimates] = dataclasses.field(default_factory=dict)

    def joined(self, other: "Leakage") -> "Leakage":
        """Adds what further attacks found on the same records."""
        attacks = self.attacks | other.attacks
        worst = worst_of(list(attacks.values()))
        curves = self.curves | other.curves
        return dataclasses.replace(self, attacks=attacks, worst=worst, curves=curves)


def worst_of(attacks: list[Estimates]) -> Estimates:
    """Each metric's highest value over some attacks."""
    worst: Estimates = {}
    for metric in METRICS:
        resolved = list(filter(None, (estimates[metric] for estimates in attacks)))
        worst[metric] = intervals.highest(resolved) if resolved else None
    return worst


class _Measured(NamedTuple):
    """One attack's estimates on one view, and its ROC curve there."""

    estimates: Estimates
    curve: np.ndarray


class _View(NamedTuple):
    """What one set of figures is about: `select` cuts or merges a `[targets, records]` table."""

    sides: Sides
    select: Callable[[np.ndarray], np.ndarray]

    @property
    def fprs(self) -> np.ndarray:
        return np.geomspace(1 / self.sides.others.size, 1, 60)

    def measure(self, scores: np.ndarray, *, with_curve: bool = True) -> _Measured:
        ranking = Ranking(self.sides, self.select(scores))
        rates = dict(zip(METRICS, [ranking.auc(), *map(ranking.tpr, FPRS)], strict=True))
        return _Measured(rates, ranking.roc(self.fprs) if with_curve else np.empty(0))

    def leakage(self, by_attack: Mapping[str, _Measured]) -> Leakage:
        estimates = {name: measured.estimates for name, measured in by_attack.items()}
        curves = {name: measured.curve for name, measured in by_attack.items()}
        return Leakage(
            attacks=estimates,
            worst=worst_of(list(estimates.values())),
            curves=curves,
            fprs=self.fprs,
            observations=self.sides.observations,
            draws_models=self.sides.draws_models,
        )


class Auditor:
    """Measures any number of arms on the same resamples, so that their differences are paired."""

    def __init__(
        self,
        design: Membership,
        groups: dict[str, np.ndarray],
        seed: int,
        resamples: int,
        columns: Mapping[str, np.ndarray] | None = None,
        *,
        people_group: str | None = None,
        is_two_sided: bool = False,
    ):
        """`groups` marks the sets of records that are reported apart.

        Each of the `columns` names a subgroup for every record. The first group is also reported
        by those subgroups, and if it is `RECORDS` or has a `people_group`, by person.

        A two-sided auditor counts each attack's reverse as a further attack. Unlike folding an AUC
        at a half, that leaves a lower bound which allows for the choice of side.
        """
        self.design = design
        self.seed = seed
        self._count = resamples
        self.groups = {name: np.flatnonzero(mark) for name, mark in groups.items() if mark.any()}
        self._drawn: dict[tuple[int, bytes], Resamples] = {}
        self._is_member = design.is_member[design.targets]
        self._views = {
            name: self._view(records, self.resamples(len(records), self.people_of(records)))
            for name, records in self.groups.items()
        }
        self._first, self._ordinary = next(iter(self.groups.items()))
        self._columns = {name: values[self._ordinary] for name, values in (columns or {}).items()}
        self._suffixes = ("", REVERSED) if is_two_sided else ("",)
        people_group = PEOPLE if self._first == RECORDS else people_group
        if design.keeps_people_whole and people_group:
            self._views[people_group] = self._by_person(cast(np.ndarray, design.people))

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
        views = self._views
        subgroup_views = self._subgroups if subgroups else {}
        everything = with_start or attacks
        measured: dict[tuple[str | Subgroup, str], _Measured] = {}

        def measure(attack: str) -> None:
            scores = suite.run(attack, signals, self.design, everything[attack])
            for group in views if attack in attacks else [self._first]:
                for suffix in self._suffixes:
                    measured[group, attack + suffix] = views[group].measure(
                        -scores if suffix else scores
                    )
            for subgroup, view in subgroup_views.items() if attack in attacks else ():
                measured[subgroup, attack] = view.measure(scores, with_curve=False)

        def leakage_of(group: str, names: Collection[str]) -> Leakage:
            signed = (name + suffix for suffix in self._suffixes for name in names)
            return views[group].leakage({name: measured[group, name] for name in signed})

        is_large = self.design.is_member.size > _MOST_SIDE_BY_SIDE
        in_turn = [n for n, each in everything.items() if is_large and each.memory > USUAL_MEMORY]
        # The slowest attacks come last in the table, and must start first.
        lanes = [in_turn, *([name] for name in list(everything)[::-1] if name not in in_turn)]
        with side_by_side(2 if is_large else 4) as pool:
            list(pool.map(lambda lane: list(map(measure, lane)), lanes))
        by_group = {group: leakage_of(group, attacks) for group in views}
        if with_start:
            by_group[KNOWN_START] = leakage_of(self._first, with_start)
        for subgroup in subgroup_views:
            estimates = [measured[subgroup, name].estimates for name in attacks]
            by_group[self._first].subgroups[subgroup] = worst_of(estimates)
        return by_group

    def subgroup_sizes(self) -> dict[str, dict[str, int]]:
        """Counts each subgroup's ordinary records, by column."""
        counts = {name: Counter(values.tolist()) for name, values in self._columns.items()}
        return {name: dict(sorted(sizes.items())) for name, sizes in counts.items()}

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
        return self.resamples(values.shape[1], people).mean(values[targets], marked)

    def rate(
        self, flagged: np.ndarray, among: np.ndarray, people: np.ndarray | None = None
    ) -> Estimate:
        """The share of one side's entries that are flagged, weighted as the attacks' rates are."""
        if not self.design.unequal:
            return self.mean(flagged, among, people)
        weights = among / np.maximum(among.sum(1, keepdims=True), 1)
        return self.mean(flagged * weights, None, people) / self.mean(weights, None, people)

    def resamples(self, records: int, people: np.ndarray | None) -> Resamples:
        """Returns the draws of the targets, and of so many records or else of their `people`."""
        key = records, b"" if people is None else people.tobytes()
        if key not in self._drawn:
            self._drawn[key] = self.design.resamples(self.seed, records, self._count, people)
        return self._drawn[key]

    def on(self, groups: dict[str, np.ndarray]) -> "Auditor":
        """Returns an auditor of the same models, on other groups of the records."""
        return Auditor(self.design, groups, self.seed, self._count)

    @functools.cached_property
    def _subgroups(self) -> dict[Subgroup, _View]:
        """Those large enough to measure. Of too many, it keeps the smallest, as most at risk."""
        drawn = self.resamples(len(self._ordinary), self.people_of(self._ordinary))
        views: dict[Subgroup, _View] = {}
        for column, values in self._columns.items():
            names, codes, sizes = np.unique(values, return_inverse=True, return_counts=True)
            large = np.flatnonzero(sizes >= SMALLEST_SUBGROUP)
            kept: dict[int, _View] = {}
            for code in large[np.argsort(sizes[large], stable=True)]:
                rows = np.flatnonzero(codes == code)
                records = self._ordinary[rows]
                part = drawn.among(rows)
                is_member = self._is_member[:, records]
                people = len(rows) if part.people is None else len(set(part.people))
                if people < SMALLEST_SUBGROUP or is_member.all() or not is_member.any():
                    continue
                view = self._view(records, part)
                if view.sides.observations >= FEWEST_OBSERVATIONS:
                    kept[code] = view
                if len(kept) == MOST_SUBGROUPS:
                    break
            views |= {(column, str(names[code])): kept[code] for code in sorted(kept)}
        return views

    def _view(self, records: np.ndarray, resamples: Resamples) -> _View:
        sides = Sides(resamples, self._is_member.take(records, axis=1), self.design.unequal)
        if len(records) == self._is_member.shape[1]:
            return _View(sides, lambda table: table)
        return _View(sides, lambda table: table.take(records, axis=1))

    def _by_person(self, people: np.ndarray) -> _View:
        """A person's score is the mean over their records. One who has a canary is left out."""
        records = np.flatnonzero(~np.isin(people, np.delete(people, self._ordinary)))
        numbers = numbered(people[records])
        is_member = mean_by_person(self._is_member[:, records], numbers) > 0
        unequal = bool(np.ptp(is_member.sum(1))) and not self.design.paired
        sides = Sides(self.resamples(is_member.shape[1], None), is_member, unequal)
        return _View(sides, lambda table: mean_by_person(table[:, records], numbers))


def from_shadows(
    auditor: Auditor, signals: Signals, attacks: Collection[str]
) -> dict[str, dict[str, OperatingPoint]]:
    """By group of records and attack, the FPR and TPR at the shadows' threshold for 1% FPR."""
    design = auditor.design
    tried = design.groups[: max(_MOST_CALIBRATION_SCORES // signals.records.size, 1)]

    def points_of(attack: str) -> dict[str, OperatingPoint]:
        try:
            cuts = [_thresholds(attack, signals, design.shadows(group), auditor) for group in tried]
        except UsageError:
            return {}  # The shadows are too few to attack each other.
        scores = np.zeros(design.is_member.shape)
        scored = suite.ATTACKS[attack].score_all(signals, design)
        for targets, values in itertools.islice(scored, len(tried)):
            scores[targets] = values
        by_group = {}
        for name, records in auditor.groups.items():
            threshold = np.full((len(scores), 1), np.nan)
            for targets, cut in zip(tried, cuts, strict=True):
                threshold[targets] = cut[name]
            by_group[name] = _operating_point(auditor, records, scores.take(records, 1), threshold)
        return by_group

    calibrated = [name for name in _CALIBRATED_ATTACKS if name in attacks]
    points: dict[str, dict[str, OperatingPoint]] = {}
    with side_by_side(2) as pool:
        for attack, by_group in zip(calibrated, pool.map(points_of, calibrated), strict=True):
            for name, point in by_group.items():
                points.setdefault(name, {})[attack] = point
    return points


def _operating_point(
    auditor: Auditor, records: np.ndarray, scores: np.ndarray, threshold: np.ndarray
) -> OperatingPoint:
    """The rates on some records, over the models whose threshold is not NaN."""
    is_member = auditor.design.is_member.take(records, axis=1)
    members = is_member & ~np.isnan(threshold)
    others = ~is_member & ~np.isnan(threshold)
    if AIMED_FPR * others.sum() < intervals.MIN_FALSE_POSITIVES:
        return OperatingPoint(None, None)
    rate = functools.partial(auditor.rate, scores > threshold, people=auditor.people_of(records))
    return OperatingPoint(rate(others).interval(), rate(members).interval())


def _thresholds(
    attack: str, signals: Signals, shadows: np.ndarray, auditor: Auditor
) -> dict[str, float]:
    """By group of records, the score that gives the aimed rate as shadows attack each other."""
    design = auditor.design.among(shadows)
    if not design.groups:
        raise UsageError("No shadow has both members and non-members.")
    design.require(attack, online=True)
    scores = suite.run(attack, signals.of_models(shadows), design)
    outside = ~design.is_member[design.targets]

    def threshold(records: np.ndarray) -> float:
        others = np.extract(outside.take(records, axis=1), scores.take(records, axis=1))
        place = len(others) - 1 - metrics.false_positives(AIMED_FPR, len(others))
        return float(np.partition(others, place)[place])

    return {name: threshold(records) for name, records in auditor.groups.items()}


@dataclasses.dataclass(frozen=True)
class Exposure:
    """How much a model's confidence on each record rises when it trains on that record.

    It is the record's mean signal in the models that trained on it (IN) minus that in the others
    (OUT), in units of the signal's standard deviation across models.

    Attributes:
        value: `[records]`. NaN for a record that all models trained on, or none.
        by_pair: `[pairs, records]`, the same from each pair of models alone. None unless the models
            come in complementary pairs.
    """

    value: np.ndarray
    by_pair: np.ndarray | None

    @classmethod
    def measure(cls, signals: np.ndarray, design: Membership) -> "Exposure":
        """Measures each record's exposure from `[models, records, queries]` signals."""
        is_in = design.is_member
        averaged = signals.mean(-1, keepdims=True)
        moments = Moments.of(averaged, np.stack([~is_in, is_in]))
        deviation = np.sqrt(variances(moments).mean(0))[:, 0]
        gap = (moments.mean[IN] - moments.mean[OUT])[:, 0] / deviation
        value = np.where((moments.number[..., 0] > 0).all(0), gap, np.nan)
        if not design.paired:
            return cls(value, None)
        signed = np.where(is_in, averaged[..., 0], -averaged[..., 0])
        return cls(value, np.stack([signed[pair].sum(0) for pair in design.groups]) / deviation)

    def rose_from(self, before: "Exposure") -> np.ndarray:
        """Marks the records whose exposure rose from `before` by more than chance explains.

        Each record gets a one-sided t-test over the pairs of models. Among thousands of records
        many would pass by luck, so the Benjamini-Hochberg procedure limits the false discovery
        rate. With fewer than two pairs there is no test, and no record is marked.
        """
        if self.by_pair is None or before.by_pair is None or len(self.by_pair) < 2:
            return np.zeros(len(self.value), bool)
        change = self.by_pair - before.by_pair
        error = np.maximum(change.std(0, ddof=1) / np.sqrt(len(change)), 1e-12)
        p = special.stdtr(len(change) - 1, -change.mean(0) / error)
        return discoveries(p)


def discoveries(p: np.ndarray) -> np.ndarray:
    """Marks the p-values that pass the Benjamini-Hochberg procedure. SciPy's is slow to import."""
    ascending = np.sort(p)
    passing = ascending <= FALSE_DISCOVERY_RATE * np.arange(1, len(p) + 1) / len(p)
    return p <= ascending[passing].max(initial=-1)
