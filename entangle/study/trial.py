"""Some arms, trained and attacked on one set of models."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

from entangle.attacks import suite
from entangle.attacks.shadows import Design
from entangle.audit import epsilon
from entangle.audit.leakage import Auditor
from entangle.engine.fleet import Fleet
from entangle.engine.stages import Stage, in_order
from entangle.report.findings import CLEAN
from entangle.store.blocks import Store
from entangle.study.arms import Arm
from entangle.study.executor import Runner
from entangle.study.measures import Measures
from entangle.study.plan import Plan


class Trial:
    """All its arms share the models' splits and the resamples, so their differences are paired."""

    def __init__(self, plan: Plan, store: Store, fleet: Fleet, models: range, selecting: bool):
        """With `selecting`, no attack sees the test set."""
        self._plan, self._selecting = plan, selecting
        self.runner = Runner(store, fleet, models)
        self._clean = plan.clean_data and Runner(store, fleet.on(plan.clean_data), models)
        seed, is_canary, design = plan.assignment.seed, plan.splits.is_canary, plan.design(models)
        self._attacks, _ = plan.attacks_for(design)
        groups = {"records": ~is_canary, "canaries": is_canary}
        self.auditor = Auditor(design, groups, seed, plan.resamples)
        self._reference_auditor = None
        if audited := plan.assignment.audited:
            used = Design(plan.assignment.known(np.array(models))[:, :audited], design.limit)
            if used.paired:  # With very few records, two pairs can draw the same half.
                everything = {"reference": np.ones(audited, bool)}
                self._reference_auditor = Auditor(used, everything, seed, plan.resamples)

    def goals(self, names: Iterable[str]) -> list[tuple[str, Stage]]:
        """The stages that these arms need for their figures, each with its arm's name."""
        stages = self._plan.readings.stages
        return [(name, stage) for name in names for stage in stages(self._plan.arms[name])]

    def measure(self, names: Iterable[str]) -> tuple[dict[str, Any], dict[str, Measures]]:
        """Each arm's entry in the results, and the measures of those that did not fail."""
        arms = {name: self._plan.arms[name] for name in names}
        self.runner.complete(self.goals(arms))
        if self._clean:
            queries = self._plan.clean_queries
            self._clean.complete([(f"{name} without canaries", queries[name]) for name in arms])
        entries = {name: self._entry(arm) for name, arm in arms.items()}
        sound = [name for name in arms if "error" not in entries[name]]
        return entries, {name: self._measure(arms[name]) for name in sound}

    def _entry(self, arm: Arm) -> dict[str, Any]:
        stages = self._plan.readings.stages(arm)
        entry = {
            "settings": arm.settings.used,
            "checkpoints": f"store/{arm.model.key}",
            "signals": f"store/{stages[0].key}",
            "cost_epochs": sum(stage.procedure.passes() for stage in in_order([arm.model])),
        }
        if arm.settings.point:
            entry |= {"series": arm.settings.series, "point": arm.settings.point}
        if arm.trains_on_reference:
            entry["trains_on_reference"] = True
        if arm.guarantee:
            entry["privacy"] = arm.guarantee
        clean = self._plan.clean_queries.get(arm.settings.name)
        if failure := self.runner.divergence([*stages, *filter(None, [clean])]):
            stage, models = failure
            remedy = (arm.model if stage.kind == "signals" else stage).remedy
            entry["error"] = (
                f"Arm {arm.settings.name} has no figures: training gave NaN in "
                f"model{'s' * (len(models) > 1)} {', '.join(map(str, models))}. {remedy}"
            )
        return entry

    def _measure(self, arm: Arm) -> Measures:
        readings = self._plan.readings
        read = readings.read(arm, self.runner.results)
        signals = readings.signals(arm, read, selecting=self._selecting)
        attacks = suite.applicable(self._attacks, signals.extras)
        utility = readings.measure(read, self.auditor)
        if self._clean:
            clean = self._clean.results(self._plan.clean_queries[arm.settings.name])
            utility |= {CLEAN + k: v for k, v in readings.measure(clean, self.auditor).items()}
        learned = readings.learned(read, self.auditor)
        measures = Measures.take(self.auditor, attacks, signals, utility, learned)
        if arm.trains_on_reference and self._reference_auditor:
            theirs = readings.reference_signals(signals, read)
            if usable := suite.applicable(attacks, theirs.extras):
                leakage = self._reference_auditor.leakage(theirs, usable)
                measures = dataclasses.replace(measures, leakage=measures.leakage | leakage)
        deltas = [a.guarantee["delta"] for a in self._plan.arms.values() if a.guarantee]
        if deltas:
            is_canary = self._plan.splits.is_canary
            rows = is_canary if is_canary.any() else ~is_canary
            measures.further["epsilon_lower_bound"] = epsilon.lower_bound(
                self._plan.assignment.seed,
                signals.records[:, rows],
                self.auditor.design.membership[:, rows],
                arm.guarantee["delta"] if arm.guarantee else max(deltas),
            )
        return measures
