"""Gathers an arm's estimates, and writes them in the form of `results.json`."""

import dataclasses
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from entangle.attacks.signals import Signals
from entangle.audit.exposure import Exposure
from entangle.audit.leakage import Auditor, Leakage, Rates
from entangle.intervals import Estimate, Figure
from entangle.report.findings import BASELINE, FORMAT, METHOD, Findings, Records


@dataclasses.dataclass(frozen=True)
class Measures:
    """Everything measured on one arm."""

    utility: dict[str, Estimate]
    leakage: dict[str, Leakage]
    exposure: Exposure
    #: Whatever else goes into its entry in the results.
    further: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def take(
        cls,
        auditor: Auditor,
        attacks: Sequence[str],
        signals: Signals,
        utility: dict[str, Estimate],
    ) -> "Measures":
        """Runs the attacks."""
        exposure = Exposure.measure(signals.records, auditor.design)
        return cls(utility, auditor.leakage(signals, attacks), exposure)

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
            found, theirs = self.leakage[group], other.leakage[group].worst
            differences[group] = {
                metric: (ours - rate).figure() if ours and (rate := theirs[metric]) else None
                for metric, ours in found.worst.items()
            }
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
        if found := {n: ours.minus(measured[n]) for n in rivals if n != name and n in measured}:
            comparisons[name] = found
    baseline = measured.get(BASELINE)
    return Findings(
        results={
            "format": FORMAT,
            **summary,
            "headline": headline(measured),
            "arms": arms,
            "comparisons": comparisons,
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
