"""Everything that is measured on one arm, with the bootstrap draws that comparisons need."""

import dataclasses
from typing import cast

import numpy as np

from entangle.attacks import suite
from entangle.attacks.signals import KKT, SPAN, WHITE_BOX, Signals
from entangle.audit.leakage import Auditor, Estimates, Exposure, Leakage, from_shadows, worst_of
from entangle.results import (
    AUC,
    CLASS_COLUMN,
    KNOWN_START,
    METRICS,
    RECORDS,
    ArmResult,
    Difference,
    EpsilonBound,
    OperatingPoint,
    Rates,
)
from entangle.stats.intervals import Estimate, Interval, one_of_many


@dataclasses.dataclass(frozen=True)
class Measures:
    """One arm's estimates. `ArmResult` describes them.

    Attributes:
        learned: Whether it does clearly better than a constant prediction.
    """

    utility: dict[str, Estimate]
    leakage: dict[str, Leakage]
    exposure: Exposure
    learned: bool
    shadow_threshold: dict[str, dict[str, OperatingPoint]] | None = None
    white_box_gain: dict[str, Rates] = dataclasses.field(default_factory=dict)
    epsilon_lower_bound: EpsilonBound | None = None

    @classmethod
    def take(
        cls,
        auditor: Auditor,
        attacks: suite.Attacks,
        signals: Signals,
        utility: dict[str, Estimate],
        learned: bool,
        *,
        subgroups: bool = True,
        with_start: suite.Attacks | None = None,
    ) -> "Measures":
        """Runs the attacks, as `Auditor.leakage` does."""
        leakage = auditor.leakage(signals, attacks, subgroups=subgroups, with_start=with_start)
        of_weights = {*WHITE_BOX, *KKT, SPAN}
        white = {name for name, attack in attacks.items() if of_weights & {*attack.needs.signals}}
        compared = leakage.keys() - {KNOWN_START} if 0 < len(white) < len(attacks) else ()
        return cls(
            utility,
            leakage,
            Exposure.measure(signals.records, auditor.design),
            learned,
            from_shadows(auditor, signals, list(attacks)),
            {group: _gain(found, white) for group, found in leakage.items() if group in compared},
        )

    @property
    def auc(self) -> Estimate:
        """The worst case over the attacks, on ordinary records."""
        return cast(Estimate, self.leakage[RECORDS].worst[AUC])

    @property
    def worst(self) -> dict[str, Rates]:
        """By group of records, the highest rates over the attacks."""
        return {group: _rates(found.worst) for group, found in self.leakage.items()}

    @property
    def worst_group_auc(self) -> Estimate | None:
        """The highest AUC of any subgroup or of all records, chosen afresh in each resample."""
        aucs = [cast(Estimate, rates[AUC]) for rates in self.leakage[RECORDS].subgroups.values()]
        if not aucs:
            return None
        draws = np.fmax.reduce([each.draws for each in (self.auc, *aucs)])
        return Estimate(max(each.value for each in (self.auc, *aucs)), draws)

    def added_to(self, arm: ArmResult) -> ArmResult:
        """Returns an arm's result with these figures in it."""
        subgroups, by_column = self.leakage[RECORDS].subgroups, dict[str, dict[str, Rates]]()
        for (column, value), rates in subgroups.items():
            by_column.setdefault(column, {})[value] = _rates(rates, among=len(subgroups))
        return dataclasses.replace(
            arm,
            by_class=by_column.pop(CLASS_COLUMN, {}),
            by_column=by_column,
            utility={name: estimate.interval() for name, estimate in self.utility.items()},
            leakage={
                group: {attack: _rates(rates) for attack, rates in found.attacks.items()}
                for group, found in self.leakage.items()
            },
            worst=self.worst,
            shadow_threshold=self.shadow_threshold,
            learned=self.learned,
            white_box_gain=self.white_box_gain,
            epsilon_lower_bound=self.epsilon_lower_bound,
        )

    def minus(self, other: "Measures") -> Difference:
        """Returns the paired differences in utility and in worst-case leakage."""
        mine, theirs = self.worst_group_auc, other.worst_group_auc
        return Difference(
            {
                name: (ours - other.utility[name]).interval()
                for name, ours in self.utility.items()
                if name in other.utility
            },
            {
                group: _minus(ours.worst, other.leakage[group].worst)
                for group, ours in self.leakage.items()
                if group in other.leakage
            },
            (mine - theirs).interval() if mine and theirs else None,
        )


def _rates(estimates: Estimates, among: int = 1) -> Rates:
    """With `among`, the intervals allow for there being so many subgroups."""
    plain = (found.interval() if (found := estimates[name]) else None for name in METRICS)
    auc, *tprs = (one_of_many(each, among) if each and among > 1 else each for each in plain)
    return Rates(cast(Interval, auc), *tprs)


def _minus(ours: Estimates, theirs: Estimates) -> Rates:
    pairs = {metric: (mine, theirs[metric]) for metric, mine in ours.items()}
    return _rates({metric: a - b if a and b else None for metric, (a, b) in pairs.items()})


def _gain(found: Leakage, white: set[str]) -> Rates:
    """The best attack that reads the weights, minus the best that does not."""
    sides = (
        [rates for name, rates in found.attacks.items() if (name in white) == side]
        for side in (True, False)
    )
    return _minus(*map(worst_of, sides))
