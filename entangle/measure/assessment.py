"""What an audit comes to. The verdict and the summary both put this one judgment into words."""

import enum
from typing import NamedTuple

from entangle.report import wording
from entangle.results import KNOWN_START, RECORDS, Results, Role, Search, first_with_role
from entangle.stats.intervals import Interval


class Outcome(enum.Enum):
    """Every way in which an audit can end."""

    # A search.
    CONFIRMED = enum.auto()
    UNCONFIRMED = enum.auto()
    NOTHING_FITS = enum.auto()
    BASELINE_FAILED = enum.auto()
    # A candidate against a baseline.
    REDUCED = enum.auto()
    NO_DIFFERENCE = enum.auto()
    INCREASED = enum.auto()
    LEARNED_NOTHING = enum.auto()
    # One arm by itself.
    LEAKS = enum.auto()
    NO_CLEAR_LEAK = enum.auto()
    NO_FIGURES = enum.auto()


class Judgment(NamedTuple):
    """An outcome, with the measured arms that it is about.

    Attributes:
        arm: The arm that was judged, or None if there is none with figures.
        baseline: The arm that it was compared with, or None if it was judged by itself.
    """

    outcome: Outcome
    arm: str | None = None
    baseline: str | None = None

    @property
    def arms(self) -> list[str]:
        """The baseline and then the judged arm, as far as they exist."""
        return [name for name in (self.baseline, self.arm) if name]


def direction(difference: Interval | None) -> int:
    """The sign of a difference: -1 or 1 if its whole interval is on that side of zero, else 0."""
    if difference is None:
        return 0
    return (difference.low > 0) - (difference.high < 0)


def judge(results: Results) -> Judgment:
    """Judges a search by its choice, a study by its candidate, and anything else by one arm."""
    if results.frontier:
        return _of_search(results, results.frontier)
    candidate, baseline = results.candidate, results.baseline
    if not (candidate and baseline and baseline in results.comparisons.get(candidate, {})):
        return _of_one_arm(results)
    if results.arms[candidate].learned_nothing:
        return Judgment(Outcome.LEARNED_NOTHING, candidate, baseline)
    outcomes = {-1: Outcome.REDUCED, 0: Outcome.NO_DIFFERENCE, 1: Outcome.INCREASED}
    return Judgment(outcomes[leakage_against(results, candidate, baseline)], candidate, baseline)


def leakage_against(results: Results, arm: str, other: str) -> int:
    """Whether an arm clearly leaks less (-1) or more (1) than another, by the headline figure."""
    headline = results.headline
    return direction(results.comparisons[arm][other].leakage[headline.group][headline.metric])


def leaks_somewhere(results: Results, name: str) -> bool:
    """Whether the attacks clearly beat guessing on any set of records, or on people."""
    arm = results.arms[name]
    groups = (rates for group, rates in arm.worst.items() if group != KNOWN_START)
    return any(rates.auc.low > 0.5 for rates in (*groups, *arm.subgroups.values()))


def may_exceed_budget(results: Results, choice: str, baseline: str, budget: float) -> bool:
    """Whether the interval of a choice's cost, in any measure, reaches past a search's budget."""
    for utility in wording.utilities(results):
        change = results.comparisons[choice][baseline].utility[utility.key]
        if change and (start := results.arms[baseline].utility[utility.key]):
            is_score = utility.measure.higher_is_better
            if (-change.low if is_score else change.high / start.value) > budget:
                return True
    return False


def _of_search(results: Results, search: Search) -> Judgment:
    baseline = first_with_role(results.arms, Role.BASELINE)
    if baseline and results.arms[baseline].error:
        return Judgment(Outcome.BASELINE_FAILED)
    if search.choice is None or baseline not in results.comparisons.get(search.choice, {}):
        return Judgment(Outcome.NOTHING_FITS, baseline)
    outcome = Outcome.CONFIRMED if results.chosen else Outcome.UNCONFIRMED
    return Judgment(outcome, search.choice, baseline)


def _of_one_arm(results: Results) -> Judgment:
    arms = results.singles or results.measured
    if not arms:
        return Judgment(Outcome.NO_FIGURES)
    name = results.baseline or results.candidate or next(iter(arms))
    # The interval's lower end allows for the luck of the best of several attacks.
    leaks = arms[name].worst[RECORDS].auc.low > 0.5
    return Judgment(Outcome.LEAKS if leaks else Outcome.NO_CLEAR_LEAK, name)
