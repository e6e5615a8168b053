"""Whether an audit shows that one arm's leakage is under some limits.

Unlike a verdict, this reads the upper bounds, so that a small or a blind audit never passes.
"""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

from entangle.errors import UsageError, choose
from entangle.measure.assessment import Assessment, assess
from entangle.messages import some
from entangle.results import Rates, Results
from entangle.stats.intervals import Interval

#: A key of an arm's `worst`, or a subgroup's column and value.
Group = str | tuple[str, str]


class Bound(NamedTuple):
    """One figure on one group, which is None if it is unresolved, and its limit."""

    group: Group
    metric: str
    figure: Interval | None
    limit: float

    @property
    def holds(self) -> bool:
        """Whether the figure is shown to be under the limit."""
        return self.figure is not None and self.figure.high < self.limit


@dataclasses.dataclass(frozen=True)
class Gate:
    """One arm, held to some limits.

    Attributes:
        assessment: That of the arm by itself, or None if it failed and has no figures.
        bounds: Each limit, on each group that the audit measured.
    """

    arm: str
    assessment: Assessment | None
    bounds: list[Bound]

    @property
    def misses_reference(self) -> bool:
        """Whether the arm trained on the reference set, and the attacks on that are unresolved."""
        return bool(self.assessment and self.assessment.reference.get(self.arm, False) is None)

    @property
    def passes(self) -> bool:
        """Whether every bound holds, in an audit that could have seen a leak."""
        if not self.assessment or self.assessment.blindness or self.misses_reference:
            return False
        return all(bound.holds for bound in self.bounds)


def check(results: Results, limits: Mapping[str, float], name: str | None = None) -> Gate:
    """Holds an arm to limits by metric. By default, it is a search's choice or the only arm."""
    name = name or _default_arm(results)
    arm = choose("arm", name, results.arms)
    if arm.error:
        return Gate(name, None, [])
    # `known_start` counts too, since nothing here shows that a released model's seed is secret.
    groups: list[tuple[Group, Rates]] = [*arm.worst.items(), *arm.subgroups.items()]
    bounds = [
        Bound(group, metric, rates[metric] if rates.is_resolved else None, limit)
        for metric, limit in limits.items()
        for group, rates in groups
    ]
    return Gate(name, assess(results, only=name), bounds)


def _default_arm(results: Results) -> str:
    names = list(results.arms)
    if results.chosen:
        return results.chosen
    if len(names) == 1 and not results.frontier:
        return names[0]
    problem = "The search confirmed no arm" if results.frontier else "The study has several arms"
    raise UsageError(f"{problem}. Pass --arm=NAME, with one of {some(names, 30)}.")
