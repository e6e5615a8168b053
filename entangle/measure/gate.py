"""Whether an audit shows that one arm's leakage is under some limits.

Unlike a verdict, this reads the upper bounds, so that a small or a blind audit never passes.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from entangle.errors import UsageError, choose
from entangle.measure.assessment import WORST_SUBGROUP, Assessment, assess
from entangle.messages import some
from entangle.results import ArmResult, Figures, Rates, Results
from entangle.stats.intervals import Interval

#: Beside the `METRICS` of membership, a limit can be on each sensitive column's advantage, and on
#: the share of the members' texts that come out.
ADVANTAGE = "advantage"
EXTRACTED = "extracted"
#: A key of an arm's `worst`, `attributes` or `extraction`, or a subgroup's column and value. It is
#: empty for a figure that the audit did not measure at all.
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

    @property
    def is_broken(self) -> bool:
        """Whether the figure is shown to be over the limit."""
        return self.figure is not None and self.figure.low >= self.limit


@dataclasses.dataclass(frozen=True)
class Gate:
    """One arm, held to some limits.

    Attributes:
        assessment: That of the arm by itself, or None if it failed and has no figures.
        bounds: Each limit, on each group that the audit measured.
        of_shipped: The limits that a shipped model is shown to break. One model's intervals are
            too wide to ask more of it.
    """

    arm: str
    assessment: Assessment | None
    bounds: list[Bound]
    of_shipped: Sequence[Bound] = ()

    @property
    def misses_reference(self) -> bool:
        """Whether the arm trained on the reference set, and the attacks on that are unresolved."""
        return bool(self.assessment and self.assessment.reference.get(self.arm, False) is None)

    @property
    def passes(self) -> bool:
        """Whether every bound holds, in an audit that could have seen a leak."""
        if not self.assessment or self.assessment.blindness or self.misses_reference:
            return False
        return all(bound.holds for bound in self.bounds) and not self.of_shipped


def check(results: Results, limits: Mapping[str, float], name: str | None = None) -> Gate:
    """Holds an arm to limits by metric. By default, it is the shipped, chosen or only one."""
    shipped = results.shipped
    name = name or _default_arm(results)
    own = shipped.figures if shipped and name == shipped.arm else None
    arm = choose("arm", name, results.arms)
    if arm.error:
        return Gate(name, None, [])
    # `known_start` counts too, since nothing here shows that a released model's seed is secret.
    bounds = _bounds(results, arm, [*arm.worst.items(), *arm.subgroups.items()], limits)
    of_shipped = _bounds(results, own, _groups_of(own), limits) if own else []
    return Gate(name, assess(results, only=name), bounds, [b for b in of_shipped if b.is_broken])


def _groups_of(shipped: Figures) -> list[tuple[Group, Rates]]:
    groups: list[tuple[Group, Rates]] = [*shipped.worst.items()]
    if shipped.worst_subgroup_auc:
        groups.append((WORST_SUBGROUP, Rates(shipped.worst_subgroup_auc, None, None)))
    return groups


def _bounds(
    results: Results,
    tested: ArmResult | Figures,
    groups: list[tuple[Group, Rates]],
    limits: Mapping[str, float],
) -> list[Bound]:
    bounds = []
    for metric, limit in limits.items():
        figures: dict[Group, Interval | None]
        if metric == ADVANTAGE:
            figures = dict.fromkeys(results.audit.sensitive)
            figures |= {column: own.advantage for column, own in tested.attributes.items()}
        elif metric == EXTRACTED:
            figures = {way: own.members for way, own in tested.extraction.items()}
        else:
            figures = {g: rates[metric] if rates.is_resolved else None for g, rates in groups}
        for group, figure in (figures or {"": None}).items():
            bounds.append(Bound(group, metric, figure, limit))
    return bounds


def _default_arm(results: Results) -> str:
    names = list(results.arms)
    if results.shipped and results.shipped.arm not in names:  # Another arm must not pass for it.
        raise UsageError(
            f"The search has no full figures for the shipped arm, {results.shipped.arm}. Run "
            "`entangle audit MODEL --shadows=WORKDIR --workdir=AUDIT`, and check that. Or pass "
            f"--arm=NAME, with one of {some(names, 30)}."
        )
    if results.shipped:
        return results.shipped.arm
    if results.chosen:
        return results.chosen
    if len(names) == 1 and not results.frontier:
        return names[0]
    problem = "The search confirmed no arm" if results.frontier else "The study has several arms"
    raise UsageError(f"{problem}. Pass --arm=NAME, with one of {some(names, 30)}.")
