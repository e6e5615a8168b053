"""Judges the paper's five claims, by the criteria in docs/explanation/claims.md.

Each criterion is a figure that must lie on one side of a threshold. Arms are found by their
settings, not their names, and a claim whose arms are missing is not judged.
"""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

from entangle.measure.comparisons import Yardstick
from entangle.measure.measures import Measures
from entangle.results import Claim, Criterion, Entanglement, Outcome, Results
from entangle.stats.intervals import Estimate, Interval
from entangle.tasks.utility import ACCURACY

FEW_WEIGHTS = 0.01
PRUNED = 0.9
PAPER_DEFENSES = ("relaxloss", "ccl", "hamp", "dpsgd")
_ACCURACY = Yardstick("test_accuracy", ACCURACY.cost)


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
    found = set(verdicts)
    return "fails" if "fails" in found else "undecided" if "undecided" in found else "holds"


class _Arms:
    def __init__(self, results: Results, measured: dict[str, Measures], baseline: str):
        self.results, self.measured, self.baseline = results, measured, baseline
        self.accuracy = {name: ours.utility[_ACCURACY.key] for name, ours in measured.items()}
        self.auc = {name: ours.auc for name, ours in measured.items()}

    def having(self, **wanted: Any) -> list[str]:
        return [name for name, arm in self.results.measured.items() if arm.has(**wanted)]

    def rate(self, name: str) -> float:
        return self.results.arms[name].rate or 0.0

    def leak_left(self, name: str) -> Interval | None:
        """An arm's AUC above chance, as a share of the baseline's, if that is clear."""
        before = self.auc[self.baseline]
        # An arm that learned nothing has no leak left, wherever the leak was.
        is_clear = (found := before.interval()) and found.low > 0.5 and self.measured[name].learned
        return ((self.auc[name] - 0.5) / (before - 0.5)).interval() if is_clear else None


def _few_weights(arms: _Arms) -> Iterator[Criterion]:
    def largest(score: str) -> str | None:
        untuned = arms.having(procedure="rewind", score=score, epochs=0)
        few = [name for name in untuned if 0 < arms.rate(name) <= FEW_WEIGHTS]
        return max(few, key=arms.rate, default=None)

    if (critical := largest("privacy")) and (random := largest("random")):
        what = f"leak left after rewinding the top {arms.rate(critical):.1%}"
        yield criterion(what, arms.leak_left(critical), "below", 0.5)
        gap = arms.auc[critical] - arms.auc[random]
        yield criterion("its AUC minus that of a random mask", gap.interval(), "below", 0)


def _entangled(entanglement: Entanglement) -> Iterator[Criterion]:
    found = entanglement.statistics
    yield criterion("Pearson correlation of the scores", found["pearson"], "above", 0.5)
    yield criterion("the same with |w| partialled out", found["partial_pearson"], "above", 0.25)
    yield criterion("overlap of their top 1%", found["overlap@0.01"], "above", 0.25)


def _pruning(arms: _Arms) -> Iterator[Criterion]:
    for name in arms.having(procedure="prune", rate=PRUNED, defense="none")[:1]:
        yield criterion("leak left after pruning 90%", arms.leak_left(name), "above", 0.5)


def _location(arms: _Arms) -> Iterator[Criterion]:
    removed, candidate = arms.having(procedure="remove"), arms.results.candidate
    if removed and candidate in arms.having(procedure="rewind"):
        ours, base = arms.accuracy[candidate], arms.accuracy[arms.baseline]
        gap = (ours - arms.accuracy[removed[0]]).interval()
        yield criterion("accuracy after rewinding minus after removal", gap, "above", 0.1)
        yield criterion("accuracy lost by rewinding", (base - ours).interval(), "below", 0.05)


def _beats_scratch(arms: _Arms) -> Iterator[Criterion]:
    def area(procedure: str, defense: str) -> Estimate | None:
        names = arms.having(procedure=procedure, defense=defense)
        line = [arms.measured[name] for name in names if arms.results.arms[name].varies_strength]
        return _ACCURACY.least_auc(arms.measured[arms.baseline], line) if line else None

    for defense in PAPER_DEFENSES:
        if (rewound := area("rewind", defense)) and (scratch := area("scratch", defense)):
            what = f"{defense}: AUC after rewinding minus from scratch, at equal accuracy"
            yield criterion(what, (rewound - scratch).interval(), "below", 0)
