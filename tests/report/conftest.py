"""Small results that are made by hand, so that the report is tested without training."""

import dataclasses
import html
import re
import tarfile

import numpy as np
import pytest

from entangle.measure.evidence import Records
from entangle.measure.findings import Findings
from entangle.results import (
    ArmResult,
    AuditSummary,
    DataSummary,
    Difference,
    Figures,
    Headline,
    OneModel,
    Rates,
    Recovery,
    Results,
    Role,
    Search,
    ShippedModel,
)
from entangle.stats.intervals import Interval


class Make:
    """Builds arms, and the results and findings that follow from them."""

    @staticmethod
    def interval(value):
        return Interval(value, value - 0.01, value + 0.01)

    def rates(self, auc, tpr=None):
        return Rates(self.interval(auc), None if tpr is None else self.interval(tpr), None)

    def arm(self, role="control", auc=0.7, utility=0.9, attack="lira", settings=None, **fields):
        worst = {"records": self.rates(auc)} | fields.pop("worst", {})
        return ArmResult(
            role=Role(role),
            settings=settings or {"procedure": "base"},
            utility=dict.fromkeys(["test_accuracy", "test_perplexity"], self.interval(utility)),
            leakage={group: {attack: rates} for group, rates in worst.items()},
            worst=worst,
            **fields,
        )

    def baseline(self, **fields):
        return self.arm("baseline", auc=0.8, **fields)

    def blank(self, role="control", **fields):
        """An arm that is shown to be no better than a constant prediction."""
        return self.arm(role, **{"auc": 0.5, "utility": 0.4, "learned": False} | fields)

    def unproven(self, role="control", **fields):
        """An arm whose accuracy could be a constant's, or 20 points above it."""
        utility = dict.fromkeys(["test_accuracy", "test_perplexity"], Interval(0.5, 0.4, 0.6))
        return dataclasses.replace(self.blank(role, **fields), utility=utility)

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
        leakage = {}
        for group in (group for group in ours.worst if group in theirs.worst):
            a = ours.worst[group]
            b = theirs.worst[group]
            tprs = a.tpr_at_1_percent, b.tpr_at_1_percent
            tpr = tprs[0].value - tprs[1].value if all(tprs) else None
            leakage[group] = self.rates(a.auc.value - b.auc.value, tpr)
        return Difference(utility, leakage)

    def results(self, arms, canaries=0, audit=None, data=None, **fields):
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
        constant = {"test_accuracy": self.interval(0.4)}
        what = {"source": "data.csv", "classes": 2, "notes": [], "warnings": []}
        how = {"models": 8, "targets": 8, "paired": True, "resamples": 100, "skipped": {}}
        return Results(
            data=DataSummary(**what | sizes | {"canaries": canaries} | (data or {})),
            audit=AuditSummary(**how | {"attacks": ["lira"]} | (audit or {})),
            headline=fields.pop("headline", Headline("records", "auc")),
            arms=arms,
            comparisons=comparisons,
            **{"utility": "test_accuracy", "equal_utility": {}, "constant": constant} | fields,
        )

    def visits(self, name="mine", label="yes", **data):
        """A confirmed search on a table about people, whose rare class is the most exposed."""

        def figures(auc, tpr, by_person, tpr_by_person, rare):
            worst = {
                "records": self.rates(auc, tpr),
                "people": self.rates(by_person, tpr_by_person),
            }
            by_class = {"no": self.rates(auc - 0.02), label: self.rates(rare)}
            return {"worst": worst, "by_class": by_class, "learned": True}

        arms = {
            "plain": self.baseline(cost_epochs=10, **figures(0.66, 0.1, 0.74, 0.19, 0.98)),
            name: self.rewinding(
                "control", utility=0.885, cost_epochs=14, **figures(0.55, 0.03, 0.57, 0.04, 0.58)
            ),
        }
        sizes = {"pool": 1800, "people": 560, "class_sizes": {"no": 1650, label: 150}}
        return self.results(
            arms,
            data=sizes | {"fingerprint": "0123456789abcdef"} | data,
            frontier=Search(0.03, dict.fromkeys("abcde", self.arm()), name),
            chosen=name,
            constant={"test_accuracy": self.interval(0.7)},
        )

    def recovery(self, members, others, **controls):
        figures = members, others, members - others
        controls = {name: self.interval(value) for name, value in controls.items()}
        return Recovery(*map(self.interval, figures), **controls)

    def shipped(self, name, arm, **fields):
        """A model of the arm `name`, with the figures of `arm` as its own."""
        audit = OneModel(1500, 300, 16, blind=self.interval(0.5))
        figures = Figures.of(2400, arm)
        return ShippedModel("00aa11bb", name, "fedcba", 0.2, figures, ["lira"], audit, **fields)

    def one_model(self, shadows=0, name=None, arm=None):
        given = OneModel(3, 1, shadows, blind=self.interval(0.5), name=name)
        arm = dataclasses.replace(arm or self.arm(learned=True), settings={})
        audit = {"models": 1 + shadows, "targets": 1, "paired": False, "one_model": given}
        return self.results({"model": arm}, audit=audit, data={"reference": None})

    def findings(self, results, **fields):
        """Each arm exposes the records more than the arm before it does."""
        arms = results.measured
        none = np.zeros(4, bool)
        fprs = np.array([0.01, 0.1, 1])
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


@pytest.fixture
def provenance():
    config = {"seed": 7, "data": {"label": "admitted"}}
    return {"config": config, "devices": "cpu", "versions": {"entangle": "9.8.7", "jax": "1.2"}}


@pytest.fixture(scope="session")
def words():
    """Gives the text of a page, or of its section with some id, on one line."""

    def read(page, section=None):
        pattern = rf'id="{section}">(.*?)</section>' if section else "<body>(.*)"
        inside = re.search(pattern, page, re.S)[1]
        return " ".join(html.unescape(re.sub("<[^>]*>", " ", inside.replace("<wbr>", ""))).split())

    return read


@pytest.fixture(scope="session")
def released(root, tmp_path_factory):
    """The stored workdirs, without their models: `run`, `claims`, `images` and `language`."""
    folder = tmp_path_factory.mktemp("released")
    for name in ("format-1", "format-1-studies"):
        with tarfile.open(root / f"tests/samples/{name}.tar.xz") as archive:
            wanted = [
                each for each in archive if each.name.endswith(("results.json", "config.json"))
            ]
            archive.extractall(folder, wanted, filter="data")
    return folder
