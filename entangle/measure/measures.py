"""Everything that is measured on one arm, with the bootstrap draws that comparisons need."""

import dataclasses
from typing import cast

import numpy as np

from entangle.attacks import suite
from entangle.attacks.signals import KKT, SPAN, WHITE_BOX
from entangle.audit import attributes, epsilon, extraction
from entangle.audit.leakage import (
    FEWEST_OBSERVATIONS,
    Estimates,
    Exposure,
    Leakage,
    from_shadows,
    worst_of,
)
from entangle.audit.splits import mean_by_person, numbered
from entangle.measure import doubts
from entangle.measure.evidence import ArmEvidence, Viewpoint
from entangle.messages import Notice
from entangle.results import (
    AUC,
    CANARIES,
    CLASS_COLUMN,
    KNOWN_START,
    METRICS,
    RECORDS,
    ArmResult,
    Difference,
    EpsilonBound,
    OperatingPoint,
    Rates,
    Recovery,
)
from entangle.stats.intervals import Allowance, Estimate, Interval, difference_of

#: In a study, a group with fewer observations on a side is small, as a few canaries are.
_MANY_OBSERVATIONS = 100
#: Resampling many models overstates the noise, which leaves room for all intervals to hold at once,
#: except in small groups. With n observations on each side, an AUC has about 1.5 n trials.
_OF_SUBGROUPS = Allowance(1, 1, most_trials=1.5 * _MANY_OBSERVATIONS)
#: One model leaves no such room, so its two sets of intervals divide the 5%. Subgroups need the
#: most for a leak to be found in them.
_OF_ONE_MODELS_SUBGROUPS = Allowance(1, 1 / 4)
_OF_GROUPS = Allowance(1 / 2, 1 / 4)
#: By column or by way of trying, the fields of a `Recovery`.
Recoveries = dict[str, dict[str, Estimate]]


@dataclasses.dataclass(frozen=True)
class Measures:
    """One arm's estimates, which `ArmResult` describes, and any doubts that they raise.

    Attributes:
        by_seed: If they pool several seeds, each one's own.
        overlap: The share of its records that one of those seeds has in common with another.
    """

    utility: dict[str, Estimate]
    leakage: dict[str, Leakage]
    exposure: Exposure
    learned: bool
    shadow_threshold: dict[str, dict[str, OperatingPoint]] | None = None
    white_box_gain: dict[str, Rates] = dataclasses.field(default_factory=dict)
    epsilon_lower_bound: EpsilonBound | None = None
    doubts: tuple[Notice, ...] = ()
    by_seed: tuple["Measures", ...] = ()
    overlap: float = 1.0
    attributes: Recoveries = dataclasses.field(default_factory=dict)
    extraction: Recoveries = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, evidence: ArmEvidence, *, subgroups: bool = True) -> "Measures":
        """Runs the attacks, and measures each group, and unless told not to, each subgroup."""
        auditor, signals, attacks = evidence.attacker
        leakage = auditor.leakage(
            signals, attacks, subgroups=subgroups, with_start=evidence.with_start
        )
        gains = _white_box_gains(leakage, attacks)
        for other in evidence.others:
            for group, own in other.auditor.leakage(other.signals, other.attacks).items():
                leakage[group] = leakage[group].joined(own) if group in leakage else own
        leakage |= extraction.leakage_of_spans(auditor, signals)
        inferred = {
            each.column.name: attributes.infer(auditor, each) for each in evidence.attributes
        }
        inverted = _inverted(evidence.attacker, leakage[RECORDS]) if evidence.is_stated else []
        return cls(
            utility=evidence.utility,
            leakage=leakage,
            exposure=Exposure.measure(signals.records, auditor.design),
            learned=evidence.learned,
            shadow_threshold=from_shadows(auditor, signals, list(attacks)),
            white_box_gain=gains,
            epsilon_lower_bound=_epsilon_bound(evidence.attacker, evidence.delta),
            doubts=tuple(inverted),
            attributes={column: figures for column, figures in inferred.items() if figures},
            extraction=extraction.shares(auditor, signals),
        )

    @property
    def auc(self) -> Estimate:
        """The worst case over the attacks, on ordinary records."""
        return cast(Estimate, self.leakage[RECORDS].worst[AUC])

    @property
    def worst_group_auc(self) -> Estimate | None:
        """The highest AUC of any subgroup or of all records, chosen afresh in each resample."""
        aucs = [cast(Estimate, rates[AUC]) for rates in self.leakage[RECORDS].subgroups.values()]
        if not aucs:
            return None
        aucs.append(self.auc)
        draws = np.fmax.reduce([auc.draws for auc in aucs])
        return Estimate(max(auc.value for auc in aucs), draws)

    def added_to(self, arm: ArmResult) -> ArmResult:
        """Returns an arm's result with these figures in it."""
        ordinary = self.leakage[RECORDS]
        by_column: dict[str, dict[str, Rates]] = {}
        allowance = _OF_SUBGROUPS if ordinary.draws_models else _OF_ONE_MODELS_SUBGROUPS
        for (column, value), rates in ordinary.subgroups.items():
            each = allowance.among(len(ordinary.subgroups))
            by_column.setdefault(column, {})[value] = _rates(rates, each)
        return dataclasses.replace(
            arm,
            by_class=by_column.pop(CLASS_COLUMN, {}),
            by_column=by_column,
            utility={name: estimate.interval() for name, estimate in self.utility.items()},
            leakage={
                group: {attack: _rates(rates) for attack, rates in leakage.attacks.items()}
                for group, leakage in self.leakage.items()
            },
            worst={group: _worst(self.leakage, group) for group in self.leakage},
            shadow_threshold=self.shadow_threshold,
            learned=self.learned,
            white_box_gain=self.white_box_gain,
            epsilon_lower_bound=self.epsilon_lower_bound,
            attributes={column: _recovery(own) for column, own in self.attributes.items()},
            extraction={way: _recovery(own) for way, own in self.extraction.items()},
        )

    def minus(self, other: "Measures") -> Difference:
        """Returns the paired differences in utility and in worst-case leakage."""
        utility = {
            name: (estimate - other.utility[name]).interval()
            for name, estimate in self.utility.items()
            if name in other.utility
        }
        leakage = {
            group: _minus(own.worst, other.leakage[group].worst)
            for group, own in self.leakage.items()
            if group in other.leakage
        }
        worst_group = _subtract(self.worst_group_auc, other.worst_group_auc)
        return Difference(utility, leakage, worst_group.interval() if worst_group else None)


def _worst(groups: dict[str, Leakage], group: str) -> Rates:
    """The worst case on one group of records, with intervals that allow for the others."""
    leakage = groups[group]
    if leakage.observations < FEWEST_OBSERVATIONS:
        return Rates.unresolved(_rates(leakage.worst).auc.value)
    is_small = leakage.observations < _MANY_OBSERVATIONS and group not in (RECORDS, KNOWN_START)
    if leakage.draws_models and not is_small:
        return _rates(leakage.worst)
    return _rates(leakage.worst, _OF_GROUPS.among(len(groups)))


def _rates(estimates: Estimates, allowance: Allowance | None = None) -> Rates:
    """With an `allowance`, the intervals allow for there being others."""

    def interval(estimate: Estimate | None) -> Interval | None:
        if estimate is None:
            return None
        return allowance.interval(estimate) if allowance else estimate.interval()

    auc, *tprs = (interval(estimates[metric]) for metric in METRICS)
    return Rates(cast(Interval, auc), *tprs)


def _recovery(figures: dict[str, Estimate]) -> Recovery:
    """A share that states its `trials` also covers Wilson's interval, and so must its advantage."""
    if not figures["members"].trials:
        return Recovery(**{name: cast(Interval, own.interval()) for name, own in figures.items()})
    shares = {
        name: cast(Interval, Allowance(1, 1).interval(own))
        for name, own in figures.items()
        if name != "advantage"
    }
    return Recovery(**shares, advantage=difference_of(shares["members"], shares["non_members"]))


def _subtract(first: Estimate | None, second: Estimate | None) -> Estimate | None:
    return first - second if first and second else None


def _minus(first: Estimates, second: Estimates) -> Rates:
    return _rates({metric: _subtract(first[metric], second[metric]) for metric in first})


def _white_box_gains(leakage: dict[str, Leakage], attacks: suite.Attacks) -> dict[str, Rates]:
    """By group, the best attack that reads the weights, minus the best that does not."""
    of_weights = {*WHITE_BOX, *KKT, SPAN}
    white = [name for name, attack in attacks.items() if of_weights & {*attack.needs.signals}]
    black = [name for name in attacks if name not in white]
    if not (white and black):
        return {}
    return {
        group: _minus(*(worst_of([own.attacks[name] for name in side]) for side in (white, black)))
        for group, own in leakage.items()
        if group != KNOWN_START
    }


def _inverted(attacker: Viewpoint, leakage: Leakage) -> list[Notice]:
    auditor, signals, attacks = attacker
    if "loss" not in attacks:
        leakage = auditor.leakage(signals, suite.named(["loss"]), subgroups=False)[RECORDS]
    return doubts.inverted_membership(auditor.design, cast(Estimate, leakage.attacks["loss"][AUC]))


def _epsilon_bound(attacker: Viewpoint, delta: float | None) -> EpsilonBound | None:
    if delta is None:
        return None
    auditor, signals, _ = attacker
    rows = auditor.groups.get(CANARIES, auditor.groups[RECORDS])
    values = signals.records[:, rows]
    is_member = auditor.design.is_member[:, rows]
    people = auditor.people_of(rows)
    if people is not None:  # Each person is one coin toss.
        values = mean_by_person(values.mean(-1), numbered(people))[..., None]
        is_member = mean_by_person(is_member, numbered(people)) > 0
    return epsilon.lower_bound(auditor.seed, values, is_member, delta)
