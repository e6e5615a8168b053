"""Picks the best point of a series, and tells whether the sweep went far enough."""

import dataclasses
import statistics
from typing import NamedTuple

from entangle.results import ERRORS, Results, Role, default_role
from entangle.settings.arms import ARM_FIELDS
from entangle.settings.fields import FIELDS
from entangle.stats.intervals import CONFIDENCE, Interval

#: The best point may cost 3 points of a measure such as accuracy, or 3% more of an error.
BUDGET = 0.03


class Edge(NamedTuple):
    """An end of the range of one setting.

    Attributes:
        beyond: The next value to try, or None if the setting can go no further.
    """

    setting: str
    is_highest: bool
    beyond: float | None


@dataclasses.dataclass(frozen=True)
class Sweep:
    """What a series comes to. Its intervals are widened, so that they hold for any point picked.

    Attributes:
        tried: The names of its arms, with those that failed.
        best: The arm to choose, if any useful one clearly leaks less than the baseline.
        is_affordable: Whether that is within `BUDGET`. If none is, the budget starts from the cost
            of the cheapest.
        leakage: Its change in the headline figure, against the baseline.
        utility: The same for each measure of utility.
        other_costs: The same for the further measures that clearly got worse.
        close: The other affordable arms whose leakage cannot be told apart from its own.
        edges: The settings in which it is the lowest or the highest that was tried.
    """

    series: str
    tried: list[str]
    best: str | None = None
    is_affordable: bool = False
    leakage: Interval | None = None
    utility: dict[str, Interval] = dataclasses.field(default_factory=dict)
    other_costs: dict[str, Interval] = dataclasses.field(default_factory=dict)
    close: list[str] = dataclasses.field(default_factory=list)
    edges: list[Edge] = dataclasses.field(default_factory=list)


def main_series(results: Results) -> str | None:
    """The candidate series, or else the one that bears the candidate's customary name."""
    named = (n for n in results.series if default_role(n, is_series=False) is Role.CANDIDATE)
    return results.candidate_series or (None if results.candidate else next(named, None))


def judge(results: Results, series: str, costs: dict[str, float]) -> Sweep:
    """Picks the cheapest affordable arm whose leakage is within the least leaky one's interval.

    Args:
        results: What a study with a baseline found.
        series: The name of one of its series.
        costs: For each arm that is fit to be chosen, what it loses, in the unit of `BUDGET`.
    """
    tried = [name for name, arm in results.arms.items() if arm.series == series]
    differences = {n: results.comparisons[n][results.baseline or ""] for n in tried if n in costs}
    falls = {}
    for name, difference in differences.items():
        change = difference.leakage[results.headline.group][results.headline.metric]
        if change and _widened(change, len(tried)).high < 0:
            falls[name] = change
    if not falls:
        return Sweep(series, tried)
    cheapest = min(costs[name] for name in falls)
    budget = BUDGET if cheapest <= BUDGET else cheapest + BUDGET
    affordable = {name: fall for name, fall in falls.items() if costs[name] <= budget}
    least = min(affordable.values(), key=lambda fall: fall.value)
    contenders = [name for name, fall in affordable.items() if fall.value <= least.high]
    best = min(contenders, key=lambda name: (costs[name], falls[name].value))
    records = results.utility.partition("test_")[0] + "test_"
    changes = {
        key: _widened(change, len(tried))
        for key, change in differences[best].utility.items()
        if change and key.startswith(records)
    }
    worse = (key for key, change in changes.items() if _is_worse(key, change))
    return Sweep(
        series,
        tried,
        best,
        is_affordable=cheapest <= BUDGET,
        leakage=_widened(falls[best], len(tried)),
        utility={key: changes[key] for key in results.utilities if key in changes},
        other_costs={key: changes[key] for key in worse if key not in results.utilities},
        close=[n for n, fall in affordable.items() if n != best and fall.low <= falls[best].high],
        edges=_edges(results, tried, best),
    )


def _is_worse(utility: str, change: Interval) -> bool:
    return change.low > 0 if utility.endswith(ERRORS) else change.high < 0


def _widened(change: Interval, count: int) -> Interval:
    """One of `count` intervals that all hold at once, by Bonferroni and a normal approximation."""
    quantile = statistics.NormalDist().inv_cdf
    tail = (1 - CONFIDENCE) / 2
    factor = quantile(tail / count) / quantile(tail)
    low, high = (change.value + factor * (end - change.value) for end in (change.low, change.high))
    return Interval(change.value, low, high)


def _edges(results: Results, tried: list[str], best: str) -> list[Edge]:
    edges = []
    for setting, value in results.arms[best].point.items():
        given = [results.arms[name].point[setting] for name in tried]
        if not all(type(each) in (int, float) for each in given):
            continue
        values = sorted(set(given))
        if values[1:] and value in (values[0], values[-1]):
            is_highest = value == values[-1]
            neighbor = values[-2] if is_highest else values[1]
            edges.append(Edge(setting, is_highest, _beyond(setting, value, neighbor)))
    return edges


def _beyond(setting: str, value: float, neighbor: float) -> float | None:
    """One more step of the sweep's last ratio, as far as the setting allows."""
    step = value * value / neighbor if neighbor else 2 * value
    if type(value) is int and type(neighbor) is int:
        step = max(round(step), value + 1) if value > neighbor else min(round(step), value - 1)
    else:
        # A value below 1 may be a share, so the step goes at most halfway to 1.
        step = min(step, (1 + value) / 2) if value < 1 else step
        rounded = float(f"{step:.2g}")
        step = rounded if abs(rounded - step) < abs(step - value) / 4 else round(step, 12)
    is_allowed = setting not in ARM_FIELDS or FIELDS[ARM_FIELDS[setting]].rule.accepts(step)
    return step if value and is_allowed else None
