"""Gathers an arm's estimates, and writes them in the form of `results.json`."""

import dataclasses
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from entangle.attacks.signals import Signals
from entangle.audit import thresholds
from entangle.audit.exposure import Exposure
from entangle.audit.leakage import Auditor, Leakage, Rates, worst_of
from entangle.report.findings import BASELINE, FORMAT, METHOD, Findings, Records
from entangle.stats import tradeoff
from entangle.stats.intervals import Estimate, Figure
from entangle.study import doubts

#: The series that the others are compared with at equal utility.
SWEEP = "critical_tuned"
#: Ten points of accuracy, or 10% of perplexity.
LARGEST_BUDGET = 0.1


@dataclasses.dataclass(frozen=True)
class Measures:
    """Everything measured on one arm."""

    utility: dict[str, Estimate]
    leakage: dict[str, Leakage]
    exposure: Exposure
    #: Whether it does clearly better than a constant prediction.
    learned: bool
    #: Whatever else goes into its entry in the results.
    further: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def take(
        cls,
        auditor: Auditor,
        attacks: Sequence[str],
        signals: Signals,
        utility: dict[str, Estimate],
        learned: bool,
    ) -> "Measures":
        """Runs the attacks."""
        leakage = auditor.leakage(signals, attacks)
        further: dict[str, Any] = {
            "shadow_threshold": thresholds.from_shadows(auditor, signals, list(attacks)),
            "learned": learned,
        }
        if 0 < sum(name.startswith("white_") for name in attacks) < len(attacks):
            further["white_box_gain"] = {g: _white_box_gain(found) for g, found in leakage.items()}
        exposure = Exposure.measure(signals.records, auditor.design)
        return cls(utility, leakage, exposure, learned, further)

    @property
    def auc(self) -> Estimate:
        """The worst case over the attacks, on ordinary records."""
        return cast(Estimate, self.leakage["records"].worst["auc"])

    def figures(self) -> dict[str, Any]:
        """The arm's entry in the results."""
        by_attack = {
            group: {attack: _figures(rates) for attack, rates in found.attacks.items()}
            for group, found in self.leakage.items()
        }
        worst = {group: _figures(found.worst) for group, found in self.leakage.items()}
        return {**_figures(dict(self.utility)), **by_attack, "worst": worst, **self.further}

    def minus(self, other: "Measures") -> dict[str, Any]:
        """Paired differences in utility and in worst-case leakage."""
        differences: dict[str, Any] = {
            name: (ours - other.utility[name]).figure() for name, ours in self.utility.items()
        }
        for group in filter(other.leakage.__contains__, self.leakage):
            differences[group] = _minus(self.leakage[group].worst, other.leakage[group].worst)
        return differences


def assemble(
    summary: dict[str, Any],
    entries: dict[str, dict[str, Any]],
    measured: dict[str, Measures],
    records: Records,
) -> Findings:
    """Joins the arms. `entries` has all of them, and `measured` those that did not fail."""
    arms = {
        name: {**entry, **(measured[name].figures() if name in measured else {})}
        for name, entry in entries.items()
    }
    comparisons: dict[str, dict[str, Any]] = {}
    for name, ours in measured.items():
        rivals = [n for n in measured if "point" not in arms[n]] if name == METHOD else [BASELINE]
        if any(key.startswith("score") for key in arms[name].get("point", {})):
            rivals.append(METHOD)
        if found := {n: ours.minus(measured[n]) for n in rivals if n != name and n in measured}:
            comparisons[name] = found
    baseline, data = measured.get(BASELINE), summary["data"]
    idle = [name for name, ours in measured.items() if not ours.learned]
    warnings = [*data["warnings"], *doubts.learned_nothing(idle, alone=len(arms) == 1)]
    return Findings(
        results={
            "format": FORMAT,
            **summary,
            "data": {**data, "warnings": warnings},
            "headline": headline(measured),
            "arms": arms,
            "comparisons": comparisons,
            "equal_utility": _equal_utility(summary["utility"], arms, measured),
        },
        records=records,
        exposure={name: ours.exposure.value for name, ours in measured.items()},
        worsened={
            name: ours.exposure.rose_from(baseline.exposure)
            for name, ours in measured.items()
            if baseline and name != BASELINE
        },
        curves={
            name: {group: (found.fprs, found.curves) for group, found in ours.leakage.items()}
            for name, ours in measured.items()
        },
    )


def headline(measured: dict[str, Measures]) -> dict[str, str]:
    """The figure that verdicts rest on. It follows from the audit's size, never its outcome."""
    for ours in measured.values():
        if "canaries" in ours.leakage and ours.leakage["canaries"].worst["tpr@0.01"]:
            return {"group": "canaries", "metric": "tpr@0.01"}
    return {"group": "records", "metric": "auc"}


def entanglement(
    inspected: dict[str, np.ndarray], over_models: Auditor, rate: float
) -> dict[str, Any]:
    """The means over models of what `Inspect` found."""
    by_kind: dict[str, dict[str, Any]] = {}
    layers = {}
    for key, values in inspected.items():
        section, _, name = key.partition("/")
        if section == "statistic":
            kind, statistic = name.split("/")
            by_kind.setdefault(kind, {})[statistic] = over_models.mean(values[:, None]).figure()
        elif section == "critical":
            count = over_models.mean(values[:, None]).figure()
            layers[name] = {"weights": int(inspected[f"weights/{name}"][0]), "critical": count}
    return {**by_kind.pop("all"), "by_kind": by_kind, "rate": rate, "layers": layers}


def _figures(rates: Rates) -> dict[str, Figure | None]:
    return {name: estimate.figure() if estimate else None for name, estimate in rates.items()}


def _minus(ours: Rates, theirs: Rates) -> dict[str, Figure | None]:
    return {
        metric: (mine - other).figure() if mine and (other := theirs[metric]) else None
        for metric, mine in ours.items()
    }


def _white_box_gain(found: Leakage) -> dict[str, Figure | None]:
    white, black = (
        worst_of(
            [rates for name, rates in found.attacks.items() if name.startswith("white_") == side]
        )
        for side in (True, False)
    )
    return _minus(white, black)


def _equal_utility(
    utility: str, arms: dict[str, Any], measured: dict[str, Measures]
) -> dict[str, dict[str, Figure | None]]:
    """Compares the rate sweep with each other series, if the study has one."""
    series: dict[str, list[Measures]] = {}
    for name, ours in measured.items():
        if "series" in arms[name]:
            series.setdefault(arms[name]["series"], []).append(ours)
    if SWEEP not in series or BASELINE not in measured:
        return {}
    areas = {name: least_auc(utility, measured[BASELINE], line) for name, line in series.items()}
    return {
        name: {
            "auc": area.figure(),
            **({"gap": (areas[SWEEP] - area).figure()} if name != SWEEP else {}),
        }
        for name, area in areas.items()
    }


def least_auc(utility: str, baseline: Measures, line: list[Measures]) -> Estimate:
    """The mean, over budgets of lost utility, of the least AUC that some arms reach."""
    base, points = baseline.utility[utility], [baseline, *line]
    costs = [
        base - ours.utility[utility]
        if utility.endswith("accuracy")
        else ours.utility[utility] / base - 1
        for ours in points
    ]
    return tradeoff.mean_least_leak(costs, [ours.auc for ours in points], LARGEST_BUDGET)
