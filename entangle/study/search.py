"""Searches a study's arms for the least leaky one within a budget of accuracy.

The search sees accuracy only on reference records that nothing trains on, and never the test set.
Its choice is then confirmed on fresh models, since the best of many estimates flatters itself.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from entangle.engine import hosts
from entangle.report.findings import BASELINE, CLEAN, Results, learned
from entangle.report.progress import say
from entangle.stats.intervals import Estimate
from entangle.study.measures import Measures
from entangle.study.trial import Trial

FIRST_MODELS = 6
FINALISTS = 4
#: How many standard errors over the budget a candidate may be after the first round, and must be
#: under it after the last, so that the choice is likely to be confirmed.
LENIENCY, MARGIN = 1.0, 1.0
_MEASURE = "reference_accuracy"


@dataclasses.dataclass(frozen=True)
class Candidate:
    """An arm's loss of accuracy against the undefended model, and its worst-case AUC."""

    cost: Estimate
    leak: Estimate
    learned: bool = True

    @classmethod
    def of(cls, ours: Measures, baseline: Measures) -> "Candidate":
        """Leakage is on canaries or ordinary records, whichever the attacks find more."""
        groups = [
            ours.leakage[g].worst["auc"] for g in ("records", "canaries") if g in ours.leakage
        ]
        measure = CLEAN * (CLEAN + _MEASURE in ours.utility) + _MEASURE
        leak = max(filter(None, groups), key=lambda estimate: estimate.value)
        return cls(baseline.utility[measure] - ours.utility[measure], leak, ours.learned)

    def fits(self, budget: float, errors: float) -> bool:
        """Whether it learned, and its cost plus so many standard errors is within the budget."""
        cost = self.cost.value + errors * float(np.nanstd(self.cost.draws))
        return self.learned and cost <= budget


def least_leaky(found: dict[str, Candidate], budget: float, errors: float) -> list[str]:
    """The candidates that fit the budget and leak less than no defense does, best first."""
    limit = found[BASELINE].leak.value
    fitting = [name for name, c in found.items() if c.fits(budget, errors) and c.leak.value < limit]
    return sorted(fitting, key=lambda name: found[name].leak.value)


def finalists(found: dict[str, Candidate], budget: float) -> list[str]:
    """The best that might fit, and the best that surely do, in case the others turn out not to."""
    possible, safe = least_leaky(found, budget, -LENIENCY), least_leaky(found, budget, MARGIN)
    return list(dict.fromkeys([*possible[: FINALISTS // 2], *safe, *possible]))[:FINALISTS]


def search(
    trial_on: Callable[[range], Trial], names: list[str], models: int, budget: float
) -> Results:
    """The `frontier` entry of the results, before its `choice` is confirmed."""
    candidates: dict[str, Any] = {}
    for count in sorted({min(FIRST_MODELS, models), models}):
        say(f"Searching {len(names)} arms on {count} models.")
        entries, measured = trial_on(range(count)).measure(names)
        if BASELINE not in measured:
            return {"budget": budget, "candidates": entries, "choice": None}
        found = {name: Candidate.of(ours, measured[BASELINE]) for name, ours in measured.items()}
        for name, entry in entries.items():
            candidates[name] = entry | {"models": count}
            if name in found:
                figures = {"cost": found[name].cost.figure(), "leak": found[name].leak.figure()}
                candidates[name] |= figures | measured[name].further
        kept = finalists(found, budget) if count < models else least_leaky(found, budget, MARGIN)
        # The leader decides, since hosts can differ in the last bit.
        names = [BASELINE, *hosts.gather(kept)[0]]
    return {"budget": budget, "candidates": candidates, "choice": next(iter(names[1:]), None)}


def confirmed(results: Results) -> str | None:
    """The choice, if on fresh models it is within budget on the test set and clearly leaks less."""
    choice, budget = results["frontier"]["choice"], results["frontier"]["budget"]
    change = results["comparisons"].get(choice, {}).get(BASELINE)
    if change is None or -change[results["utility"]]["value"] > budget:
        return None
    if not learned(results["arms"][choice]):
        return None
    aucs = {group: change[group]["auc"] for group in ("records", "canaries") if group in change}
    before = results["arms"][BASELINE]["worst"]
    leakiest = max(aucs, key=lambda group: before[group]["auc"]["value"])
    improves = aucs[leakiest]["high"] < 0 and all(auc["low"] <= 0 for auc in aucs.values())
    return choice if improves else None
