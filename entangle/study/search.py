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
from entangle.tasks.utility import ACCURACY, UNSEEN, Utility

#: How many models show an arm's utility, and how many face the first attacks.
SCREENING_MODELS = 2
FIRST_MODELS = 6
FINALISTS = 4
_MANY_RECORDS = 10_000
#: How many standard errors under the budget a choice should be, for its cost to be settled.
MARGIN = 1.5
#: By how many an arm may miss that mark after the screening, and after the first attacks.
HOPELESS = 3.0
LENIENCY = 1.0
#: How many it should be under a limit on its AUC, for fresh models to stay there.
LEAK_MARGIN = 0.5

#: An arm's measures of utility, by name.
Figures = dict[str, Estimate]


@dataclasses.dataclass(frozen=True)
class Goal:
    """What a search looks for. The config's `frontier` fields describe these, in points.

    Attributes:
        utilities: The measures that must each stay within the budget.
        whose: `average`, `worst_group` or `auto`.
    """

    budget: float
    utilities: Sequence[Utility] = (ACCURACY.on(UNSEEN),)
    whose: str = "average"
    tolerance: float = 0.0
    max_auc: float | None = None
    screening_models: int = SCREENING_MODELS

    @classmethod
    def of(cls, plan: Plan) -> "Goal":
        """Reads a search's settings, and refuses a study that has nothing to search."""
        if len(plan.arms) < 2:
            raise UsageError("A search needs at least two arms. Add one, or unset frontier.budget.")
        frontier = plan.settings.frontier
        budget = (plan.budget or 0) / 100
        max_auc = frontier.max_auc and frontier.max_auc / 100
        # Two models of few records differ too much by chance to show which arm is the most useful.
        is_noisy = not plan.baseline and plan.assignment.pool < _MANY_RECORDS
        screening = FIRST_MODELS if is_noisy else SCREENING_MODELS
        return cls(budget, plan.judged, frontier.goal, frontier.tolerance / 100, max_auc, screening)

    def costs(self, arm: Figures, baseline: Figures) -> list[Estimate]:
        """Returns what an arm loses in each measure."""
        # A class can be too rare for AUROC.
        measured = (each for each in self.utilities if each.name in baseline)
        costs = [each.cost(baseline[each.name], arm[each.name]) for each in measured]
        if not costs:
            raise UsageError(
                "A class is too rare to search by AUROC. Choose another audit.utility."
            )
        return costs

    def most_useful(self, arms: dict[str, Figures]) -> str | None:
        """Names the arm that loses least against any other, in the measure where it loses most."""

        def largest_cost(name: str) -> float:
            return max(c.value for other in arms.values() for c in self.costs(arms[name], other))

        return min(arms, key=largest_cost, default=None)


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

    @property
    def costs(self) -> list[Estimate]:
        return [cost for cost in (self.cost, self.second_cost) if cost]

    def fits(self, budget: float, errors: float) -> bool:
        """Whether it learned, and each cost plus so many standard errors is within the budget."""
        return self.learned and _within(self.costs, budget, errors)


def _within(figures: Iterable[Estimate], limit: float, errors: float) -> bool:
    return all(figure.value + errors * np.nanstd(figure.draws) <= limit for figure in figures)


def least_leaky(
    arms: dict[str, Candidate], baseline: str, goal: Goal, errors: float, leak_errors: float = 0
) -> list[str]:
    """Lists the candidates that fit the budget and leak little enough, best first.

    Each must be within the budget by `errors` standard errors, and any limit by `leak_errors`.
    """

    def leaks_little(arm: Candidate) -> bool:
        if goal.max_auc:
            is_no_worse = arm.leak.value <= arms[baseline].leak.value
            return is_no_worse and _within([arm.leak], goal.max_auc, leak_errors)
        return arm.leak.value < arms[baseline].leak.value

    fit = (name for name, arm in arms.items() if arm.fits(goal.budget, errors))
    leaks = {name: arms[name].leak.value for name in fit if leaks_little(arms[name])}
    fitting = sorted(leaks, key=leaks.__getitem__)
    close = [name for name in fitting if leaks[name] < leaks[fitting[0]] + goal.tolerance]
    # A second measure is there because the first cannot tell all useful arms from useless ones.
    close.sort(key=lambda name: arms[name].costs[-1].value)
    return list(dict.fromkeys([*close, *fitting]))


def finalists(arms: dict[str, Candidate], baseline: str, goal: Goal) -> list[str]:
    """Lists the best that might fit, and the best that surely do in case those turn out not to."""
    possible = least_leaky(arms, baseline, goal, MARGIN - LENIENCY)
    possible = possible or least_leaky(arms, baseline, goal, -LENIENCY)
    safe = least_leaky(arms, baseline, goal, MARGIN)
    return list(dict.fromkeys([*possible[: FINALISTS // 2], *safe, *possible]))[:FINALISTS]


def choice_among(arms: dict[str, Candidate], baseline: str, goal: Goal) -> str | None:
    """Names the best arm that fits with both margins, or failing that, with fewer."""
    margins = (MARGIN, LEAK_MARGIN), (0, LEAK_MARGIN), (0, 0)
    fitting = (name for each in margins for name in least_leaky(arms, baseline, goal, *each))
    return next(fitting, None)


@dataclasses.dataclass
class _Rounds:
    """What a search knows so far.

    Attributes:
        candidates: Every arm as it was last measured.
    """

    trial_on: Callable[[range], Trial]
    goal: Goal
    baseline: str
    candidates: dict[str, ArmResult]
    _of_baseline: dict[int, Measures] = dataclasses.field(default_factory=dict)

    def attack(self, names: list[str], count: int) -> dict[str, Candidate]:
        """Judges some arms on so many models, and the baseline too if it has not been."""
        if count not in self._of_baseline:
            names = list(dict.fromkeys([self.baseline, *names]))
        say(
            f"Searching {len(names)} arms on {count} models."
            if names[1:]
            else f"Trying {names[0]}."
        )
        trial = self.trial_on(range(count))
        arms = trial.train(names)
        self.candidates |= {n: dataclasses.replace(arm, models=count) for n, arm in arms.items()}
        if self.candidates[self.baseline].error:
            return {}
        measured = {
            name: Measures.of(trial.observe(name), subgroups=self.goal.whose != "average")
            for name in names
            if not arms[name].error
        }
        if self.baseline in measured:
            self._of_baseline[count] = measured[self.baseline]
        baseline = self._of_baseline[count]
        if self.goal.whose == "auto":
            is_uneven = bool(baseline.added_to(arms[self.baseline]).most_exposed)
            whose = "worst_group" if hosts.gather(is_uneven)[0] else "average"
            self.goal = dataclasses.replace(self.goal, whose=whose)
        judged = {name: Candidate.of(measured[name], baseline, self.goal) for name in measured}
        for name, candidate in judged.items():
            arm = measured[name].added_to(self.candidates[name])
            self.candidates[name] = _summary(arm, candidate)
        return judged

    def choose(self, hopeful: list[str], models: int) -> str | None:
        """Attacks the hopeful arms on a few models, and the most promising ones on all of them."""
        # The leader decides, since hosts can differ in the last bit.
        judged = self.attack(hosts.gather(hopeful)[0], min(FIRST_MODELS, models))
        if judged and models > FIRST_MODELS:
            kept = finalists(judged, self.baseline, self.goal)
            judged = self.attack(hosts.gather(kept)[0], models)
        if not judged:
            return None
        limit = self.goal.max_auc
        choice = hosts.gather(choice_among(judged, self.baseline, self.goal))[0]
        if choice or not limit:
            return choice
        # The user must then give up one side, and needs to see the nearest arm on each.
        others = {n: arm for n, arm in self.candidates.items() if n not in judged and arm.cost}
        for name in hosts.gather(sorted(others, key=lambda name: others[name].largest_cost))[0]:
            judged |= self.attack([name], models)
            if hosts.gather(name in judged and judged[name].leak.value <= limit)[0]:
                break
        return hosts.gather(choice_among(judged, self.baseline, self.goal))[0]


def search(
    trial_on: Callable[[range], Trial],
    names: list[str],
    baseline: str | None,
    models: int,
    goal: Goal,
) -> tuple[Search, str]:
    """Returns what it found, and its baseline. If none is given, that is the most useful arm."""
    count = min(goal.screening_models, models)
    say(f"Screening {len(names)} arms by their utility on {count} models.")
    arms, utility = trial_on(range(count)).utility(names)
    arms = {name: dataclasses.replace(arm, models=count) for name, arm in arms.items()}
    most_useful = None if baseline else hosts.gather(goal.most_useful(utility))[0]
    baseline = baseline or most_useful or names[0]
    hopeful = []
    for name in utility if baseline in utility else ():
        costs = goal.costs(utility[name], utility[baseline])
        cost, second, *_ = *(estimate.interval() for estimate in costs), None
        arms[name] = dataclasses.replace(arms[name], cost=cost, second_cost=second)
        if _within(costs, goal.budget, MARGIN - HOPELESS):
            hopeful.append(name)
    rounds = _Rounds(trial_on, goal, baseline, arms)
    choice = rounds.choose(hopeful, models)
    by_group = rounds.goal.whose == "worst_group"
    return Search(
        goal.budget, rounds.candidates, choice, by_group, goal.max_auc, most_useful
    ), baseline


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
