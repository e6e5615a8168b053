"""Searches a study's arms for the least leaky one within a budget of accuracy.

The search sees accuracy only on reference records that nothing trains on, and never the test set.
Its choice is then confirmed on fresh models, since the best of many estimates flatters itself.
"""

import dataclasses
from collections.abc import Callable

import numpy as np

from entangle.engine import hosts
from entangle.report.progress import say
from entangle.results import AUC, CANARIES, CLEAN, RECORDS, ArmResult, Results, Search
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
    """An arm's loss of accuracy against the baseline, and its worst-case AUC."""

    cost: Estimate
    leak: Estimate
    learned: bool = True

    @classmethod
    def of(cls, ours: Measures, baseline: Measures) -> "Candidate":
        """Leakage is on canaries or ordinary records, whichever the attacks find more."""
        groups = [ours.leakage[g].worst[AUC] for g in (RECORDS, CANARIES) if g in ours.leakage]
        measure = CLEAN * (CLEAN + _MEASURE in ours.utility) + _MEASURE
        leak = max(filter(None, groups), key=lambda estimate: estimate.value)
        return cls(baseline.utility[measure] - ours.utility[measure], leak, ours.learned)

    def fits(self, budget: float, errors: float) -> bool:
        """Whether it learned, and its cost plus so many standard errors is within the budget."""
        cost = self.cost.value + errors * float(np.nanstd(self.cost.draws))
        return self.learned and cost <= budget


def least_leaky(
    found: dict[str, Candidate], baseline: str, budget: float, errors: float
) -> list[str]:
    """Lists the candidates that fit the budget and leak less than the baseline, best first."""
    limit = found[baseline].leak.value
    fitting = [name for name, c in found.items() if c.fits(budget, errors) and c.leak.value < limit]
    return sorted(fitting, key=lambda name: found[name].leak.value)


def finalists(found: dict[str, Candidate], baseline: str, budget: float) -> list[str]:
    """Lists the best that might fit, and the best that surely do in case those turn out not to."""
    possible, safe = (least_leaky(found, baseline, budget, e) for e in (-LENIENCY, MARGIN))
    return list(dict.fromkeys([*possible[: FINALISTS // 2], *safe, *possible]))[:FINALISTS]


def search(
    trial_on: Callable[[range], Trial], names: list[str], baseline: str, models: int, budget: float
) -> Search:
    """Tries all the arms on a few models, and the most promising ones on all of them."""
    candidates: dict[str, ArmResult] = {}
    for count in sorted({min(FIRST_MODELS, models), models}):
        say(f"Searching {len(names)} arms on {count} models.")
        arms, measured = trial_on(range(count)).measure(names)
        if baseline not in measured:
            return Search(budget, arms, None)
        found = {name: Candidate.of(ours, measured[baseline]) for name, ours in measured.items()}
        candidates |= {name: dataclasses.replace(arm, models=count) for name, arm in arms.items()}
        for name, ours in found.items():
            figures = measured[name].added_to(candidates[name])
            # The figures on the test set are left out, since they play no part in the choice.
            candidates[name] = dataclasses.replace(
                figures,
                utility={},
                leakage={},
                worst={},
                cost=ours.cost.interval(),
                leak=ours.leak.interval(),
            )
        if count < models:
            kept = finalists(found, baseline, budget)
        else:
            kept = least_leaky(found, baseline, budget, MARGIN)
        # The leader decides, since hosts can differ in the last bit.
        names = [baseline, *hosts.gather(kept)[0]]
    return Search(budget, candidates, next(iter(names[1:]), None))


def confirmed(searched: Search, fresh: Results) -> str | None:
    """Returns the choice, if on fresh models it is within budget and clearly leaks less."""
    choice, baseline = searched.choice, fresh.baseline
    if not (choice and baseline) or choice not in fresh.measured:
        return None
    change, before = fresh.comparisons[choice][baseline], fresh.arms[baseline].worst
    gained = change.utility[fresh.utility]
    if not gained or -gained.value > searched.budget or fresh.arms[choice].learned_nothing:
        return None
    aucs = {g: change.leakage[g].auc for g in (RECORDS, CANARIES) if g in change.leakage}
    leakiest = max(aucs, key=lambda group: before[group].auc.value)
    improves = aucs[leakiest].high < 0 and all(auc.low <= 0 for auc in aucs.values())
    return choice if improves else None
