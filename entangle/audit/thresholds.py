"""What an attacker gets who must set the threshold without knowing the target's members."""

import dataclasses
from collections.abc import Collection

import numpy as np

from entangle import metrics
from entangle.attacks import suite
from entangle.attacks.signals import Signals
from entangle.audit.leakage import Auditor
from entangle.errors import UsageError
from entangle.results import OperatingPoint
from entangle.stats import intervals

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
