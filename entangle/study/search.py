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
from entangle.measure.measures import Measures
from entangle.measure.trial import Trial
from entangle.plan.plan import Plan
from entangle.progress import say
from entangle.results import AUC, ArmResult, Search, judged_groups
from entangle.stats.intervals import Estimate
from entangle.tasks.utility import ACCURACY, Utility

#: How many models show an arm's utility, and how many face the first attacks.
SCREENING_MODELS = 2
FIRST_MODELS = 6
FINALISTS = 4
#: How many standard errors under the budget the choice must be. The test set, which must confirm
#: it, is smaller than the pool, and so has the larger error.
MARGIN = 1.5
#: By how many an arm may miss that mark after the screening, and after the first attacks.
HOPELESS = 3.0
LENIENCY = 1.0


@dataclasses.dataclass(frozen=True)
class Goal:
    """What a search looks for. The config's `frontier` fields describe these, in points.

    Attributes:
        utilities: The measures on the test set that must each stay within the budget.
        whose: `average`, `worst_group` or `auto`.
    """

    budget: float
    utilities: Sequence[Utility] = (ACCURACY.on("test"),)
    whose: str = "average"
    tolerance: float = 0.0

    @classmethod
    def of(cls, plan: Plan) -> "Goal":
        """Reads a search's settings, and refuses a study that has nothing to search."""
        if not plan.baseline or len(plan.arms) < 2:
            raise UsageError(
                "A search needs the arm undefended, or another with role='baseline', and at least "
                "one candidate."
            )
        frontier = plan.settings.frontier
        return cls((plan.budget or 0) / 100, plan.judged, frontier.goal, frontier.tolerance / 100)

    def costs(self, arm: dict[str, Estimate], baseline: dict[str, Estimate]) -> list[Estimate]:
        """Returns what an arm loses in each measure, away from the test set."""
        costs = []
        for utility in self.utilities:
            key = utility.name.replace("test_", "unseen_")
            if key in baseline:  # A class can be too rare for AUROC.
                costs.append(utility.cost(baseline[key], arm[key]))
        if not costs:
            raise UsageError(
                "A class is too rare to search by AUROC. Choose another audit.utility."
            )
        return costs


@dataclasses.dataclass(frozen=True)
class Candidate:
    """An arm's loss of utility against the baseline in one or two measures, and its worst AUC."""

    cost: Estimate
    leak: Estimate
    learned: bool = True
    second_cost: Estimate | None = None

    @classmethod
    def of(cls, arm: Measures, baseline: Measures, goal: Goal) -> "Candidate":
        """Leakage is on whichever records, canaries, people or subgroups the attacks find most."""
        aucs = [arm.leakage[group].worst[AUC] for group in judged_groups(arm.leakage)]
        if goal.whose == "worst_group":
            aucs.append(arm.worst_group_auc)
        leak = max(filter(None, aucs), key=lambda estimate: estimate.value)
        cost, *further = goal.costs(arm.utility, baseline.utility)
        return cls(cost, leak, arm.learned, *further)

    def fits(self, budget: float, errors: float) -> bool:
        """Whether it learned, and each cost plus so many standard errors is within the budget."""
        return self.learned and _within(filter(None, [self.cost, self.second_cost]), budget, errors)


def _within(costs: Iterable[Estimate], budget: float, errors: float) -> bool:
    return all(cost.value + errors * np.nanstd(cost.draws) <= budget for cost in costs)


def least_leaky(arms: dict[str, Candidate], baseline: str, goal: Goal, errors: float) -> list[str]:
    """Lists the candidates that fit the budget and leak less than the baseline, best first."""
    leaks = {name: arm.leak.value for name, arm in arms.items() if arm.fits(goal.budget, errors)}
    safer = (name for name in leaks if leaks[name] < arms[baseline].leak.value)
    fitting = sorted(safer, key=leaks.__getitem__)
    close = [name for name in fitting if leaks[name] < leaks[fitting[0]] + goal.tolerance]
    # Where accuracy needs a second measure, it cannot tell useful arms from useless ones.
    by_second = goal.utilities[0].name.endswith("test_accuracy")
    close.sort(key=lambda name: ((by_second and arms[name].second_cost) or arms[name].cost).value)
    return list(dict.fromkeys([*close, *fitting]))


def finalists(arms: dict[str, Candidate], baseline: str, goal: Goal) -> list[str]:
    """Lists the best that might fit, and the best that surely do in case those turn out not to."""
    possible = least_leaky(arms, baseline, goal, MARGIN - LENIENCY)
    safe = least_leaky(arms, baseline, goal, MARGIN)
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
    costs = {name: goal.costs(utility[name], utility[baseline]) for name in utility}
    for name in costs:
        cost, second, *_ = *(estimate.interval() for estimate in costs[name]), None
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
        trial = trial_on(range(count))
        arms = trial.train(names)
        measured = {
            name: Measures.of(trial.observe(name), subgroups=goal.whose != "average")
            for name in names
            if not arms[name].error
        }
        if baseline not in measured:
            return Search(goal.budget, candidates | arms, None)
        if goal.whose == "auto":
            is_uneven = bool(measured[baseline].added_to(arms[baseline]).most_exposed)
            whose = "worst_group" if hosts.gather(is_uneven)[0] else "average"
            goal = dataclasses.replace(goal, whose=whose)
        judged = {name: Candidate.of(measured[name], measured[baseline], goal) for name in measured}
        candidates |= {name: dataclasses.replace(arm, models=count) for name, arm in arms.items()}
        for name, candidate in judged.items():
            candidates[name] = _summary(measured[name].added_to(candidates[name]), candidate)
        if count < models:
            kept = finalists(judged, baseline, goal)
        else:
            kept = least_leaky(judged, baseline, goal, MARGIN)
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
