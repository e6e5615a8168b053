"""Small results that are made by hand, so that the report is tested without training."""

import numpy as np
import pytest

from entangle.report.findings import Findings, Records
from entangle.results import (
    ArmResult,
    AuditSummary,
    DataSummary,
    Difference,
    Headline,
    Rates,
    Results,
    Role,
)
from entangle.stats.intervals import Interval


class Make:
    """Builds arms, and the results and findings that follow from them."""

    @staticmethod
    def interval(value):
        return Interval(value, value - 0.01, value + 0.01)

    def rates(self, auc):
        return Rates(self.interval(auc), None, None)

    def arm(self, role="control", auc=0.7, utility=0.9, attack="lira", settings=None, **fields):
        return ArmResult(
            role=Role(role),
            settings=settings or {"procedure": "base"},
            utility=dict.fromkeys(["test_accuracy", "test_perplexity"], self.interval(utility)),
            leakage={"records": {attack: self.rates(auc)}},
            worst={"records": self.rates(auc)},
            **fields,
        )

    def baseline(self, **fields):
        return self.arm("baseline", auc=0.8, **fields)

    def rewinding(self, role="candidate", settings=None, **fields):
        usual = {"procedure": "rewind", "rate": 0.05, "train": "rest", "epochs": 2}
        return self.arm(role, settings=usual | (settings or {}), **fields)

    def series(self, name, field, values, role="control", **settings):
        return {
            f"{name}:{field}={value}": self.arm(
                role,
                auc=0.7 - 0.05 * position,
                settings={"procedure": "base", **settings, field: value},
                series=name,
                point={field: value},
            )
            for position, value in enumerate(values)
        }

    def difference(self, ours, theirs):
        utility = {
            key: self.interval(each.value - theirs.utility[key].value)
            for key, each in ours.utility.items()
        }
        auc = ours.worst["records"].auc.value - theirs.worst["records"].auc.value
        return Difference(utility, {"records": self.rates(auc)})

    def results(self, arms, canaries=0, audit=None, **fields):
        singles = {name: arm for name, arm in arms.items() if not arm.series and not arm.error}
        comparisons = {
            name: {
                other: self.difference(ours, theirs)
                for other, theirs in singles.items()
                if other != name and (ours.role == "candidate" or theirs.role == "baseline")
            }
            for name, ours in arms.items()
            if not ours.error
        }
        sizes = {"records": 8, "pool": 4, "reference": 2, "test": 2, "duplicates": 0}
        how = {"models": 8, "targets": 8, "paired": True, "resamples": 100, "skipped": {}}
        return Results(
            data=DataSummary(
                source="data.csv", classes=2, canaries=canaries, notes=[], warnings=[], **sizes
            ),
            audit=AuditSummary(attacks=["lira"], **how | (audit or {})),
            headline=Headline("records", "auc"),
            arms=arms,
            comparisons=comparisons,
            **{"utility": "test_accuracy", "equal_utility": {}} | fields,
        )

    def findings(self, results, **fields):
        """Each arm exposes the records more than the arm before it does."""
        arms, none, fprs = results.measured, np.zeros(4, bool), np.array([0.01, 0.1, 1])
        return Findings(
            results,
            Records(np.arange(4), None, np.array(list("abab")), none, none),
            exposure={name: np.arange(4.0) + position for position, name in enumerate(arms)},
            worsened={n: ~none for n in arms if results.baseline not in (None, n)},
            curves={
                name: {"records": (fprs, dict.fromkeys(arm.leakage["records"], fprs**0.5))}
                for name, arm in arms.items()
            },
            **fields,
        )


@pytest.fixture
def make():
    return Make()
