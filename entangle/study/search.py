"""Searches a study's arms for the least leaky one within a budget of utility.

The search sees utility only on the pool's records that a model never trained on, and never on the
test set. Each of its rounds gives more models to fewer arms. Its choice is then confirmed on fresh
models, since the best of many estimates flatters itself.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from entangle.engine import hosts
from entangle.errors import UsageError
from entangle.measure.comparisons import Yardstick
from entangle.measure.measures import Measures
from entangle.measure.trial import Trial
from entangle.progress import say
from entangle.results import AUC, CANARIES, PEOPLE, RECORDS, SERVER, ArmResult, Results, Search
from entangle.stats.intervals import Estimate
from entangle.tasks.utility import ACCURACY

#: How many models show an arm's utility, and how many face the first attacks.
SCREENING_MODELS, FIRST_MODELS = 2, 6
FINALISTS = 4
#: How many standard errors under the budget the choice must be. The test set, which must confirm
#: it, is smaller than the pool, and so has the larger error.
MARGIN = 1.5
#: By how many an arm may miss that mark after the screening, and after the first attacks.
HOPELESS, LENIENCY = 3.0, 1.0
_JUDGED = RECORDS, CANARIES, PEOPLE, SERVER


@dataclasses.dataclass(frozen=True)
class Goal:
    """What a search looks for. The config's `frontier` fields describe these, in points.

    Attributes:
        yardsticks: The measures on the test set that must each stay within the budget.
        whose: `average`, `worst_group` or `auto`.
    """

    budget: float
    yardsticks: Sequence[Yardstick] = (Yardstick("test_accuracy", ACCURACY.cost),)
    whose: str = "average"
    tolerance: float = 0.0

    def costs(self, ours: dict[str, Estimate], baseline: dict[str, Estimate]) -> list[Estimate]:
        """Returns what an arm loses in each measure, away from the test set."""
        found = []
        for each in self.yardsticks:
            key = each.key.replace("test_", "unseen_")
            if key in baseline:  # A class can be too rare for AUROC.
                found.append(each.cost(baseline[key], ours[key]))
        if not found:
            raise UsageError(
                "A class is too rare to search by AUROC. Choose another audit.utility."
            )
        return found


@dataclasses.dataclass(frozen=True)
class Candidate:
    """An arm's loss of utility against the baseline in one or two measures, and its worst AUC."""

    cost: Estimate
    leak: Estimate
    learned: bool = True
    second_cost: Estimate | None = None

    @classmethod
    def of(cls, ours: Measures, baseline: Measures, goal: Goal) -> "Candidate":
        """Leakage is on whichever records, canaries, people or subgroups the attacks find most."""
        aucs = [ours.leakage[group].worst[AUC] for group in _JUDGED if group in ours.leakage]
        aucs += [ours.worst_group_auc] * (goal.whose == "worst_group")
        leak = max(filter(None, aucs), key=lambda estimate: estimate.value)
        cost, *further = goal.costs(ours.utility, baseline.utility)
        return cls(cost, leak, ours.learned, *further)

    def fits(self, budget: float, errors: float) -> bool:
        """Whether it learned, and each cost plus so many standard errors is within the budget."""
        return self.learned and _within(filter(None, [self.cost, self.second_cost]), budget, errors)


def _within(costs: Iterable[Estimate], budget: float, errors: float) -> bool:
    return all(cost.value + errors * np.nanstd(cost.draws) <= budget for cost in costs)


def least_leaky(found: dict[str, Candidate], baseline: str, goal: Goal, errors: float) -> list[str]:
    """Lists the candidates that fit the budget and leak less than the baseline, best first."""
    leaks = {name: c.leak.value for name, c in found.items() if c.fits(goal.budget, errors)}
    fitting = sorted(
        (n for n in leaks if leaks[n] < found[baseline].leak.value), key=leaks.__getitem__
    )
    close = [name for name in fitting if leaks[name] < leaks[fitting[0]] + goal.tolerance]
    # Where accuracy needs a second measure, it cannot tell useful arms from useless ones.
    by_second = goal.yardsticks[0].key.endswith("test_accuracy")
    close.sort(key=lambda n: ((by_second and found[n].second_cost) or found[n].cost).value)
    return list(dict.fromkeys([*close, *fitting]))


def finalists(found: dict[str, Candidate], baseline: str, goal: Goal) -> list[str]:
    """Lists the best that might fit, and the best that surely do in case those turn out not to."""
    possible, safe = (least_leaky(found, baseline, goal, e) for e in (MARGIN - LENIENCY, MARGIN))
    return list(dict.fromkeys([*possible[: FINALISTS // 2], *safe, *possible]))[:FINALISTS]


def screen(
    trial: Trial, names: list[str], baseline: str, goal: Goal
) -> tuple[dict[str, ArmResult], list[str]]:
    """Returns every arm with its cost, and the names of those that might fit the budget."""
    say(f"Screening {len(names)} arms by their utility on {SCREENING_MODELS} models.")
    arms, utility = trial.utility(names)
    arms = {name: dataclasses.replace(arm, models=SCREENING_MODELS) for name, arm in arms.items()}
    if baseline not in utility:
        return arms, [baseline]
    costs = {name: goal.costs(ours, utility[baseline]) for name, ours in utility.items()}
    for name, found in costs.items():
        cost, second, *_ = *(each.interval() for each in found), None
        arms[name] = dataclasses.replace(arms[name], cost=cost, second_cost=second)
    return arms, [name for name in costs if _within(costs[name], goal.budget, MARGIN - HOPELESS)]


def search(
    trial_on: Callable[[range], Trial], names: list[str], baseline: str, models: int, goal: Goal
) -> Search:
    """Attacks the useful arms on a few models, and the most promising ones on all of them."""
    candidates, hopeful = screen(trial_on(range(SCREENING_MODELS)), names, baseline, goal)
    # The leader decides, since hosts can differ in the last bit.
    names = hosts.gather(hopeful)[0]
    for count in sorted({min(FIRST_MODELS, models), models}):
        say(f"Searching {len(names)} arms on {count} models.")
        arms, measured = trial_on(range(count)).measure(names, subgroups=goal.whose != "average")
        if baseline not in measured:
            return Search(goal.budget, candidates | arms, None)
        if goal.whose == "auto":
            is_uneven = hosts.gather(
                bool(measured[baseline].added_to(arms[baseline]).most_exposed)
            )[0]
            goal = dataclasses.replace(goal, whose="worst_group" if is_uneven else "average")
        found = {n: Candidate.of(ours, measured[baseline], goal) for n, ours in measured.items()}
        candidates |= {name: dataclasses.replace(arm, models=count) for name, arm in arms.items()}
        candidates |= {
            n: _summary(measured[n].added_to(candidates[n]), c) for n, c in found.items()
        }
        if count < models:
            kept = finalists(found, baseline, goal)
        else:
            kept = least_leaky(found, baseline, goal, MARGIN)
        names = [baseline, *hosts.gather(kept)[0]]
    return Search(goal.budget, candidates, next(iter(names[1:]), None), goal.whose == "worst_group")


def _summary(arm: ArmResult, candidate: Candidate) -> ArmResult:
    """Keeps the figures that played a part in the choice, and so none from the test set."""
    return dataclasses.replace(
        arm,
        utility={},
        leakage={},
        worst={},
        by_class={},
        by_column={},
        cost=candidate.cost.interval(),
        second_cost=candidate.second_cost.interval() if candidate.second_cost else None,
        leak=candidate.leak.interval(),
    )


def confirmed(searched: Search, fresh: Results, goal: Goal) -> str | None:
    """Returns the choice, if on fresh models it is within budget and clearly leaks less."""
    choice, baseline = searched.choice, fresh.baseline
    if (
        not (choice and baseline)
        or choice not in fresh.measured
        or fresh.arms[choice].learned_nothing
    ):
        return None
    for each in goal.yardsticks:
        values = [fresh.arms[name].utility.get(each.key) for name in (baseline, choice)]
        points = [Estimate(found.value, np.zeros(0)) for found in values if found]
        if points and not each.cost(*points).value <= goal.budget:
            return None
    change, before = fresh.comparisons[choice][baseline], fresh.arms[baseline].worst
    aucs = {group: change.leakage[group].auc for group in _JUDGED if group in change.leakage}
    deciding = aucs[max(aucs, key=lambda group: before[group].auc.value)]
    if searched.worst_group and change.worst_group_auc:
        deciding = change.worst_group_auc
    return choice if deciding.high < 0 and all(auc.low <= 0 for auc in aucs.values()) else None
