"""What an attacker gets who must set the threshold without knowing the target's members."""

import dataclasses

import numpy as np

from entangle import metrics
from entangle.attacks import suite
from entangle.attacks.shadows import Design
from entangle.attacks.signals import Signals
from entangle.audit.leakage import Auditor
from entangle.errors import UsageError
from entangle.stats import intervals
from entangle.stats.intervals import Figure

ATTACKS = ("lira", "rmia")
AIMED_FPR = 0.01
#: Each group of targets needs an audit among its shadows, so a large audit tries only a few.
_MOST_SCORES = 8_000_000


def from_shadows(
    auditor: Auditor, signals: Signals, attacks: list[str]
) -> dict[str, dict[str, dict[str, Figure | None]]]:
    """By group of records and attack, the FPR and TPR at the shadows' threshold for 1% FPR."""
    design, found = auditor.design, dict[str, dict[str, dict[str, Figure | None]]]()
    tried = design.groups[: max(_MOST_SCORES // signals.records.size, 1)]
    for attack in (name for name in ATTACKS if name in attacks):
        try:
            cuts = [_thresholds(attack, signals, design.shadows(t), auditor) for t in tried]
        except UsageError:
            continue  # The shadows are too few to attack each other.
        scores = np.zeros(design.membership.shape)
        scores[design.targets] = suite.run(attack, signals, design)
        for name, records in auditor.groups.items():
            threshold = np.full((len(scores), 1), np.nan)
            for targets, cut in zip(tried, cuts, strict=True):
                threshold[targets] = cut[name]
            flagged, is_member = scores[:, records] > threshold, design.membership[:, records]
            sides = {"fpr": ~is_member, "tpr": is_member}
            sides = {rate: side & ~np.isnan(threshold) for rate, side in sides.items()}
            resolved = AIMED_FPR * sides["fpr"].sum() >= intervals.MIN_FALSE_POSITIVES
            found.setdefault(name, {})[attack] = {
                rate: auditor.rate(flagged, side).figure() if resolved else None
                for rate, side in sides.items()
            }
    return found


def _thresholds(
    attack: str, signals: Signals, shadows: np.ndarray, auditor: Auditor
) -> dict[str, float]:
    among = Design(auditor.design.membership[shadows])
    if not among.groups:
        raise UsageError("No shadow has both members and non-members.")
    among.require(attack, online=True)
    population = None if signals.population is None else signals.population[shadows]
    theirs = dataclasses.replace(signals, records=signals.records[shadows], population=population)
    scores, outside = suite.run(attack, theirs, among), ~among.membership[among.targets]

    def threshold(records: np.ndarray) -> float:
        others = scores[:, records][outside[:, records]]
        place = len(others) - 1 - metrics.false_positives(AIMED_FPR, len(others))
        return float(np.partition(others, place)[place])

    return {name: threshold(records) for name, records in auditor.groups.items()}
