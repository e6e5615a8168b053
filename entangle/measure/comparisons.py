"""Joins the arms' measures into findings, comparing each with the arms that its role calls for."""

import dataclasses
from collections.abc import Callable

from entangle.measure import doubts
from entangle.measure.findings import Findings, Records
from entangle.measure.measures import Measures
from entangle.results import (
    AUC,
    CANARIES,
    CLASS_COLUMN,
    RECORDS,
    TPR_AT_1_PERCENT,
    ArmResult,
    AuditSummary,
    DataSummary,
    Difference,
    EqualUtility,
    Headline,
    Results,
    Role,
)
from entangle.stats import tradeoff
from entangle.stats.intervals import Estimate
from entangle.tasks import Task

#: Ten points of a measure such as accuracy, or 10% more of an error such as perplexity.
LARGEST_BUDGET = 0.1
OUTSIDE_ARM = "model"


@dataclasses.dataclass(frozen=True)
class Yardstick:
    """How arms' utility is compared.

    Attributes:
        key: The measure, such as `test_accuracy`.
        cost: `cost(before, after)` is how much of it an arm loses.
    """

    key: str
    cost: Callable[[Estimate, Estimate], Estimate]

    def least_auc(self, baseline: Measures, line: list[Measures]) -> Estimate:
        """Returns the mean, over budgets of lost utility, of the least AUC that some arms reach."""
        points = [baseline, *line]
        costs = [self.cost(baseline.utility[self.key], ours.utility[self.key]) for ours in points]
        return tradeoff.mean_least_leak(costs, [ours.auc for ours in points], LARGEST_BUDGET)


def assemble(
    data: DataSummary,
    audit: AuditSummary,
    yardsticks: list[Yardstick],
    arms: dict[str, ArmResult],
    measured: dict[str, Measures],
    records: Records,
    sizes: dict[str, dict[str, int]],
    constant: dict[str, Estimate],
) -> Findings:
    """Joins the arms. `arms` has all of them, and `measured` those that did not fail.

    `sizes` counts the subgroups' records, and `constant` measures a constant prediction.
    """
    yardstick, *others = yardsticks
    held = [each.key for each in others if all(each.key in m.utility for m in measured.values())]
    by_column = {column: counts for column, counts in sizes.items() if column != CLASS_COLUMN}
    data = dataclasses.replace(
        data, class_sizes=sizes.get(CLASS_COLUMN, {}), subgroup_sizes=by_column
    )
    idle = [name for name, ours in measured.items() if not ours.learned]
    warnings = [*data.warnings, *doubts.learned_nothing(idle, alone=len(arms) == 1)]
    results = Results(
        data=dataclasses.replace(data, warnings=warnings),
        audit=audit,
        utility=yardstick.key,
        headline=headline(measured),
        arms=arms | {name: ours.added_to(arms[name]) for name, ours in measured.items()},
        comparisons={},
        equal_utility={},
        second_utility=next(iter(held), None),
        constant={name: estimate.interval() for name, estimate in constant.items()},
    )
    results = dataclasses.replace(
        results,
        comparisons=_differences(results, measured),
        equal_utility=_equal_utility(results, measured, yardstick),
    )
    return Findings(
        results=results,
        records=records,
        exposure={name: ours.exposure.value for name, ours in measured.items()},
        worsened={
            name: ours.exposure.rose_from(measured[results.baseline].exposure)
            for name, ours in measured.items()
            if results.baseline and name != results.baseline
        },
        curves={
            name: {group: (found.fprs, found.curves) for group, found in ours.leakage.items()}
            for name, ours in measured.items()
        },
    )


def of_one_arm(
    task: Task,
    data: DataSummary,
    audit: AuditSummary,
    ours: Measures,
    records: Records,
    sizes: dict[str, dict[str, int]],
    constant: dict[str, Estimate],
) -> Findings:
    """`assemble` for models that were trained elsewhere, which make up the arm `model`."""
    measures = filter(None, [task.utilities[0], task.guard])
    yardsticks = [Yardstick(f"test_{each.name}", each.cost) for each in measures]
    arms, measured = {OUTSIDE_ARM: ArmResult(Role.CONTROL)}, {OUTSIDE_ARM: ours}
    return assemble(data, audit, yardsticks, arms, measured, records, sizes, constant)


def headline(measured: dict[str, Measures]) -> Headline:
    """Picks the figure that verdicts rest on, by the audit's size and never by its outcome."""
    for ours in measured.values():
        if CANARIES in ours.leakage and ours.leakage[CANARIES].worst[TPR_AT_1_PERCENT]:
            return Headline(CANARIES, TPR_AT_1_PERCENT)
    return Headline(RECORDS, AUC)


def _differences(
    results: Results, measured: dict[str, Measures]
) -> dict[str, dict[str, Difference]]:
    found = {}
    for name, arm in results.measured.items():
        rivals: list[str | None]
        rivals = [*results.singles] if name == results.candidate else [results.baseline]
        if any(key.startswith("score") for key in arm.point):  # It varies how the mask is chosen.
            rivals.append(results.candidate)
        if arm.series and arm.series == results.candidate_series:
            rivals += [n for n, other in results.measured.items() if other.point == arm.point]
        found[name] = {n: measured[name].minus(measured[n]) for n in rivals if n and n != name}
    return {name: differences for name, differences in found.items() if differences}


def _equal_utility(
    results: Results, measured: dict[str, Measures], yardstick: Yardstick
) -> dict[str, EqualUtility]:
    """Compares the candidate series with each other series, if the study has one."""
    if not (results.candidate_series and results.baseline):
        return {}
    areas = {
        series: yardstick.least_auc(
            measured[results.baseline],
            [ours for name, ours in measured.items() if results.arms[name].series == series],
        )
        for series in results.series
    }
    ours = areas[results.candidate_series]
    return {
        name: EqualUtility(area.interval(), None if area is ours else (ours - area).interval())
        for name, area in areas.items()
    }
