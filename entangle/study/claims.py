"""Judges the paper's five claims, by the criteria in docs/claims.md.

Each criterion is a figure that must lie on one side of a threshold. Arms are found by their
settings, not their names, and a claim whose arms are missing is not judged.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from entangle.report.findings import BASELINE, METHOD, Results, varies_strength
from entangle.stats.intervals import Estimate, Figure
from entangle.study.measures import Measures, least_auc

HOLDS, FAILS, UNDECIDED = "holds", "fails", "undecided"
FEW_WEIGHTS = 0.01
PRUNED = 0.9
PAPER_DEFENSES = ("relaxloss", "ccl", "hamp", "dpsgd")

Criterion = dict[str, Any]


def judge(results: Results, measured: dict[str, Measures]) -> dict[str, Any]:
    """The `claims` entry of the results: each claim's verdict and criteria, by number."""
    if BASELINE not in measured:
        return {}
    arms = _Arms(results, measured)
    criteria = {
        "1": _few_weights(arms),
        "2": _entangled(results["entanglement"]),
        "3": _pruning(arms),
        "4": _location(arms),
        "5": _beats_scratch(arms),
    }
    listed = {number: list(each) for number, each in criteria.items()}
    return {
        number: {"verdict": _together(c["verdict"] for c in each), "criteria": each}
        for number, each in listed.items()
        if each
    }


def criterion(what: str, figure: Figure | None, side: str, threshold: float) -> Criterion:
    """Holds if the whole interval is on the `side` ("above" or "below") of the threshold."""
    verdict = UNDECIDED
    if figure and not figure["low"] <= threshold <= figure["high"]:
        verdict = HOLDS if (figure["low"] > threshold) == (side == "above") else FAILS
    return {
        "what": what,
        "figure": figure,
        "side": side,
        "threshold": threshold,
        "verdict": verdict,
    }


def _together(verdicts: Iterable[str]) -> str:
    found = set(verdicts)
    return FAILS if FAILS in found else UNDECIDED if UNDECIDED in found else HOLDS


class _Arms:
    def __init__(self, results: Results, measured: dict[str, Measures]):
        self.measured = measured
        self.settings = {name: results["arms"][name]["settings"] for name in measured}
        self.series = {name: results["arms"][name].get("point", {}) for name in measured}
        self.accuracy = {name: ours.utility["test_accuracy"] for name, ours in measured.items()}
        self.auc = {name: ours.auc for name, ours in measured.items()}

    def having(self, **wanted: Any) -> list[str]:
        return [name for name, used in self.settings.items() if wanted.items() <= used.items()]

    def leak_left(self, name: str) -> Estimate | None:
        """An arm's AUC above chance, as a share of the undefended model's, if that is clear."""
        figure, excess = self.auc[BASELINE].figure(), self.auc[BASELINE] - 0.5
        # An arm that learned nothing has no leak left, wherever the leak was.
        is_clear = figure and figure["low"] > 0.5 and self.measured[name].learned
        return (self.auc[name] - 0.5) / excess if is_clear else None


def _figure(estimate: Estimate | None) -> Figure | None:
    return estimate.figure() if estimate else None


def _few_weights(arms: _Arms) -> Iterator[Criterion]:
    def largest(score: str) -> str | None:
        untuned = arms.having(procedure="rewind", score=score, epochs=0)
        few = [name for name in untuned if 0 < arms.settings[name]["rate"] <= FEW_WEIGHTS]
        return max(few, key=lambda name: arms.settings[name]["rate"], default=None)

    if (critical := largest("privacy")) and (random := largest("random")):
        what = f"leak left after rewinding the top {arms.settings[critical]['rate']:.1%}"
        yield criterion(what, _figure(arms.leak_left(critical)), "below", 0.5)
        gap = arms.auc[critical] - arms.auc[random]
        yield criterion("its AUC minus that of a random mask", gap.figure(), "below", 0)


def _entangled(found: Results) -> Iterator[Criterion]:
    yield criterion("Pearson correlation of the scores", found["pearson"], "above", 0.5)
    yield criterion("the same with |w| partialled out", found["partial_pearson"], "above", 0.25)
    yield criterion("overlap of their top 1%", found["overlap@0.01"], "above", 0.25)


def _pruning(arms: _Arms) -> Iterator[Criterion]:
    for name in arms.having(procedure="prune", rate=PRUNED, defense="none")[:1]:
        yield criterion("leak left after pruning 90%", _figure(arms.leak_left(name)), "above", 0.5)


def _location(arms: _Arms) -> Iterator[Criterion]:
    removed = arms.having(procedure="remove")
    if removed and METHOD in arms.accuracy:
        ours, base = arms.accuracy[METHOD], arms.accuracy[BASELINE]
        gap = (ours - arms.accuracy[removed[0]]).figure()
        yield criterion("accuracy after rewinding minus after removal", gap, "above", 0.1)
        yield criterion("accuracy lost by rewinding", (base - ours).figure(), "below", 0.05)


def _beats_scratch(arms: _Arms) -> Iterator[Criterion]:
    def area(procedure: str, defense: str) -> Estimate | None:
        names = arms.having(procedure=procedure, defense=defense)
        names = [name for name in names if varies_strength(arms.series[name])]
        line = [arms.measured[name] for name in names]
        return least_auc("test_accuracy", arms.measured[BASELINE], line) if line else None

    for defense in PAPER_DEFENSES:
        if (rewound := area("rewind", defense)) and (scratch := area("scratch", defense)):
            what = f"{defense}: AUC after rewinding minus from scratch, at equal accuracy"
            yield criterion(what, (rewound - scratch).figure(), "below", 0)
