"""Measures an audit's evidence, and compares each arm with those that its role calls for."""

import dataclasses
from typing import Any

import numpy as np

from entangle.measure import assessment
from entangle.measure.evidence import Evidence, Records
from entangle.measure.measures import Measures
from entangle.measure.training_curves import Curves
from entangle.messages import Notice, warnings_among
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
    Intervals,
    Results,
    Role,
)
from entangle.stats import seeds, tradeoff
from entangle.stats.intervals import Estimate
from entangle.tasks.utility import Utility

#: Ten points of a measure such as accuracy, or 10% more of an error such as perplexity.
LARGEST_BUDGET = 0.1


@dataclasses.dataclass(frozen=True)
class Findings:
    """The results, and the detail that is too bulky for `results.json`.

    Attributes:
        exposure: By arm, how much training on each record moves the model's output on it.
        worsened: The records that an arm exposes more than the baseline does, beyond chance.
        curves: By arm and group, the false-positive rates and each attack's true-positive rates.
        score_samples: By layer kind, `[2, weights]` privacy and learnability scores of one model.
        record_description: What the records are, such as "texts of up to 48 tokens". It is empty
            for an audit of outputs, which never sees the data.
        measured: By arm, the bootstrap draws from which any further comparison can be made.
        training: By arm, its training curves, if it has any.
    """

    results: Results
    records: Records
    exposure: dict[str, np.ndarray]
    worsened: dict[str, np.ndarray]
    curves: dict[str, dict[str, tuple[np.ndarray, dict[str, np.ndarray]]]]
    score_samples: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    record_description: str = ""
    measured: dict[str, Measures] = dataclasses.field(default_factory=dict)
    training: dict[str, Curves] = dataclasses.field(default_factory=dict)

    def with_results(self, **changes: Any) -> "Findings":
        """Returns a copy in which some fields of the results are changed."""
        return dataclasses.replace(self, results=dataclasses.replace(self.results, **changes))


def measure(evidence: Evidence) -> Findings:
    """Runs the attacks on every arm that did not fail, and joins all that they find."""
    arms = evidence.arms
    measured = {name: Measures.of(evidence.observe(name)) for name in arms if not arms[name].error}
    sizes = evidence.auditor.subgroup_sizes()
    class_sizes = sizes.pop(CLASS_COLUMN, {})
    return conclude(
        dataclasses.replace(evidence.data, class_sizes=class_sizes, subgroup_sizes=sizes),
        evidence.audit,
        evidence.records,
        arms,
        measured,
        evidence.judged,
        {name: estimate.interval() for name, estimate in evidence.constant.items()},
    )


def conclude(
    data: DataSummary,
    audit: AuditSummary,
    records: Records,
    arms: dict[str, ArmResult],
    measured: dict[str, Measures],
    judged: list[Utility],
    constant: Intervals,
) -> Findings:
    """Compares the measured arms, whether their estimates are one seed's or pooled."""
    utility, *others = judged
    held = (each.name for each in others if all(each.name in m.utility for m in measured.values()))
    results = Results(
        data=data,
        audit=audit,
        utility=utility.name,
        headline=_headline(measured),
        arms=arms | {name: measures.added_to(arms[name]) for name, measures in measured.items()},
        comparisons={},
        equal_utility={},
        second_utility=next(held, None),
        constant=constant,
    )
    results = dataclasses.replace(
        results,
        comparisons=_differences(results, measured),
        equal_utility=_equal_utility(results, measured, utility),
    )
    doubts = [doubt for measures in measured.values() for doubt in measures.doubts]
    notices = [*doubts, *data.notices, *assessment.learning_notices(results)]
    return Findings(
        results=_with_notices(results, notices),
        records=records,
        exposure={name: measures.exposure.value for name, measures in measured.items()},
        worsened={
            name: measures.exposure.rose_from(measured[results.baseline].exposure)
            for name, measures in measured.items()
            if results.baseline and name != results.baseline
        },
        curves={
            name: {group: (each.fprs, each.curves) for group, each in measures.leakage.items()}
            for name, measures in measured.items()
        },
        measured=measured,
    )


def least_auc(utility: Utility, baseline: Measures, line: list[Measures]) -> Estimate:
    """Returns the mean, over budgets of lost utility, of the least AUC that some arms reach."""
    points = [baseline, *line]
    if baseline.by_seed:  # The choice of points needs draws with the true spread, as a seed's have.
        by_seed = zip(*(point.by_seed for point in points), strict=True)
        areas = [least_auc(utility, own, own_line) for own, *own_line in by_seed]
        return seeds.pool(areas, baseline.overlap, (0.0, 1.0))
    start = baseline.utility[utility.name]
    costs = [utility.cost(start, point.utility[utility.name]) for point in points]
    return tradeoff.mean_least_leak(costs, [point.auc for point in points], LARGEST_BUDGET)


def _with_notices(results: Results, notices: list[Notice]) -> Results:
    data = dataclasses.replace(results.data, notices=notices, warnings=warnings_among(notices))
    return dataclasses.replace(results, data=data)


def _headline(measured: dict[str, Measures]) -> Headline:
    """Picks the figure that verdicts rest on, by the audit's size and never by its outcome."""
    for measures in measured.values():
        if CANARIES in measures.leakage and measures.leakage[CANARIES].worst[TPR_AT_1_PERCENT]:
            return Headline(CANARIES, TPR_AT_1_PERCENT)
    return Headline(RECORDS, AUC)


def _differences(
    results: Results, measured: dict[str, Measures]
) -> dict[str, dict[str, Difference]]:
    by_arm = {}
    for name, arm in results.measured.items():
        rivals: list[str | None]
        rivals = [*results.singles] if name == results.candidate else [results.baseline]
        if any(key.startswith("score") for key in arm.point):  # It varies how the mask is chosen.
            rivals.append(results.candidate)
        if arm.series and arm.series == results.candidate_series:
            rivals += [n for n, other in results.measured.items() if other.point == arm.point]
            if not results.candidate:  # The verdict is then about one of its points.
                rivals += results.singles
        # A sweep of the base model has a baseline for each of its values.
        rivals += [
            n
            for n, other in results.measured.items()
            if other.series
            and other.role == Role.BASELINE
            and all(item in arm.point.items() for item in other.point.items())
        ]
        by_arm[name] = {n: measured[name].minus(measured[n]) for n in rivals if n and n != name}
    return {name: differences for name, differences in by_arm.items() if differences}


def _equal_utility(
    results: Results, measured: dict[str, Measures], utility: Utility
) -> dict[str, EqualUtility]:
    """Compares the candidate series with each other series, if the study has one."""
    if not (results.candidate_series and results.baseline):
        return {}
    areas = {}
    for series in results.series:
        line = [each for name, each in measured.items() if results.arms[name].series == series]
        areas[series] = least_auc(utility, measured[results.baseline], line)
    candidate = areas[results.candidate_series]
    return {
        series: EqualUtility(
            area.interval(), None if area is candidate else (candidate - area).interval()
        )
        for series, area in areas.items()
    }
