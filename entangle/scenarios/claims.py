"""Judges the paper's five claims, by the criteria in docs/explanation/findings.md.

Each criterion is a figure that must lie on one side of a threshold. Arms are found by their
settings, not their names, and a claim whose arms are missing is not judged.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Literal

from entangle.measure.findings import least_auc
from entangle.measure.measures import Measures
from entangle.results import AUC, RECORDS, Entanglement, Results
from entangle.stats import seeds, tradeoff
from entangle.stats.intervals import Estimate, Interval
from entangle.tasks.utility import ACCURACY

FEW_WEIGHTS = 0.01
PRUNED = 0.9
#: Two single arms are compared at equal accuracy only if theirs differ by at most this.
CLOSE = 0.02
PAPER_DEFENSES = ("relaxloss", "ccl", "hamp", "dpsgd")

Outcome = Literal["holds", "fails", "undecided"]


@dataclasses.dataclass(frozen=True)
class Criterion:
    """A figure whose whole interval must lie on one side of a threshold."""

    what: str
    figure: Interval | None
    side: Literal["above", "below"]
    threshold: float
    verdict: Outcome


@dataclasses.dataclass(frozen=True)
class Claim:
    """One of the paper's claims, as judged."""

    verdict: Outcome
    criteria: list[Criterion]


@dataclasses.dataclass(frozen=True)
class Rival:
    """The candidate minus another arm, by the paper's measure and by ours.

    Attributes:
        lira: In LiRA's AUC, whatever the accuracy. It is None if that attack did not run.
        at_equal_accuracy: In the worst case's AUC, at the higher of the two accuracies. It is None
            unless those are `CLOSE`.
    """

    lira: Interval | None
    at_equal_accuracy: Interval | None


def rivals(results: Results, measured: dict[str, Measures]) -> dict[str, Rival]:
    """Compares the candidate with each other single arm that is fine-tuned or trained anew."""
    if not (results.baseline and results.candidate):
        return {}
    candidate = measured[results.candidate]
    compared = {}
    for name, arm in results.singles.items():
        is_rival = arm.procedure in ("rewind", "spectral", "scratch") and not arm.has(epochs=0)
        if is_rival and name != results.candidate:
            ours = candidate.leakage[RECORDS].attacks.get("lira", {}).get(AUC)
            theirs = measured[name].leakage[RECORDS].attacks.get("lira", {}).get(AUC)
            gap = _at_equal_accuracy(measured[results.baseline], candidate, measured[name])
            lira = (ours - theirs).interval() if ours and theirs else None
            compared[name] = Rival(lira, gap)
    return compared


def _at_equal_accuracy(baseline: Measures, arm: Measures, rival: Measures) -> Interval | None:
    apart = arm.utility["test_accuracy"].value - rival.utility["test_accuracy"].value
    return _gap(baseline, arm, rival).interval() if abs(apart) <= CLOSE else None


def _gap(baseline: Measures, *pair: Measures) -> Estimate:
    if baseline.by_seed:  # A ratio needs draws with the true spread, as a seed's have.
        by_seed = zip(*(arm.by_seed for arm in (baseline, *pair)), strict=True)
        return seeds.pool([_gap(*own) for own in by_seed], baseline.overlap)
    costs = [baseline.utility["test_accuracy"] - arm.utility["test_accuracy"] for arm in pair]
    return tradeoff.gap_at_equal_cost(costs, [baseline.auc - arm.auc for arm in pair])


def judge(results: Results, measured: dict[str, Measures]) -> dict[str, Claim]:
    """Returns each claim's verdict and criteria, by its number."""
    if not (results.baseline and results.entanglement):
        return {}
    arms = _Arms(results, measured, results.baseline)
    criteria = {
        "1": _few_weights(arms),
        "2": _entangled(results.entanglement),
        "3": _pruning(arms),
        "4": _location(arms),
        "5": _beats_scratch(arms),
    }
    listed = {number: list(each) for number, each in criteria.items()}
    return {
        number: Claim(_together(c.verdict for c in each), each)
        for number, each in listed.items()
        if each
    }


def criterion(
    what: str, figure: Interval | None, side: Literal["above", "below"], threshold: float
) -> Criterion:
    """Builds a criterion, which holds if the whole interval is on one side of the threshold."""
    verdict: Outcome = "undecided"
    if figure and not figure.low <= threshold <= figure.high:
        verdict = "holds" if (figure.low > threshold) == (side == "above") else "fails"
    return Criterion(what, figure, side, threshold, verdict)


def _together(verdicts: Iterable[Outcome]) -> Outcome:
    reached = set(verdicts)
    if "fails" in reached:
        return "fails"
    return "undecided" if "undecided" in reached else "holds"


class _Arms:
    def __init__(self, results: Results, measured: dict[str, Measures], baseline: str):
        self.results = results
        self.measured = measured
        self.baseline = baseline
        self.accuracy = {name: arm.utility["test_accuracy"] for name, arm in measured.items()}
        self.auc = {name: arm.auc for name, arm in measured.items()}

    def having(self, **wanted: object) -> list[str]:
        return [name for name, arm in self.results.measured.items() if arm.has(**wanted)]

    def rate(self, name: str) -> float:
        return self.results.arms[name].rate or 0.0

    def leak_left(self, name: str) -> Interval | None:
        """An arm's AUC above chance, as a share of the baseline's, if that is clear."""
        before = self.auc[self.baseline]
        interval = before.interval()
        # An arm that learned nothing has no leak left, wherever the leak was.
        is_clear = interval and interval.low > 0.5 and self.measured[name].learned
        return ((self.auc[name] - 0.5) / (before - 0.5)).interval() if is_clear else None


def _few_weights(arms: _Arms) -> Iterator[Criterion]:
    def largest(score: str) -> str | None:
        untuned = arms.having(procedure="rewind", score=score, epochs=0)
        few = [name for name in untuned if 0 < arms.rate(name) <= FEW_WEIGHTS]
        return max(few, key=arms.rate, default=None)

    critical = largest("privacy")
    random = largest("random")
    if critical and random:
        what = f"leak left after rewinding the top {arms.rate(critical):.1%}"
        yield criterion(what, arms.leak_left(critical), "below", 0.5)
        gap = arms.auc[critical] - arms.auc[random]
        yield criterion("its AUC minus that of a random mask", gap.interval(), "below", 0)


def _entangled(entanglement: Entanglement) -> Iterator[Criterion]:
    figures = entanglement.statistics
    yield criterion("Pearson correlation of the scores", figures["pearson"], "above", 0.5)
    yield criterion("the same with |w| partialled out", figures["partial_pearson"], "above", 0.25)
    yield criterion("overlap of their top 1%", figures["overlap@0.01"], "above", 0.25)


def _pruning(arms: _Arms) -> Iterator[Criterion]:
    for name in arms.having(procedure="prune", rate=PRUNED, defense="none")[:1]:
        yield criterion("leak left after pruning 90%", arms.leak_left(name), "above", 0.5)


def _location(arms: _Arms) -> Iterator[Criterion]:
    removed = arms.having(procedure="remove")
    candidate = arms.results.candidate
    if removed and candidate in arms.having(procedure="rewind"):
        rewound = arms.accuracy[candidate]
        lost = arms.accuracy[arms.baseline] - rewound
        gap = (rewound - arms.accuracy[removed[0]]).interval()
        yield criterion("accuracy after rewinding minus after removal", gap, "above", 0.1)
        yield criterion("accuracy lost by rewinding", lost.interval(), "below", 0.05)


def _beats_scratch(arms: _Arms) -> Iterator[Criterion]:
    def area(procedure: str, defense: str) -> Estimate | None:
        names = arms.having(procedure=procedure, defense=defense)
        line = [arms.measured[name] for name in names if arms.results.arms[name].varies_strength]
        return least_auc(ACCURACY.on("test"), baseline, line) if line else None

    baseline = arms.measured[arms.baseline]
    candidate = arms.results.candidate
    singles = arms.results.singles
    for defense in PAPER_DEFENSES:
        what = f"{defense}: AUC after rewinding minus from scratch, at equal accuracy"
        rewound = area("rewind", defense)
        scratch = area("scratch", defense)
        tuned = [n for n in arms.having(procedure="scratch", defense=defense) if n in singles]
        if rewound and scratch:
            yield criterion(what, (rewound - scratch).interval(), "below", 0)
        elif tuned and candidate in arms.having(procedure="rewind", defense=defense):
            gap = _at_equal_accuracy(baseline, arms.measured[candidate], arms.measured[tuned[0]])
            yield criterion(what, gap, "below", 0)
