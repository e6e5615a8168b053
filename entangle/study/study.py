"""One study, from its config to its findings."""

from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from entangle import devices, trees
from entangle.attacks import suite
from entangle.attacks.shadows import Design
from entangle.attacks.signals import Signals
from entangle.audit import splits
from entangle.audit.fleet import Fleet
from entangle.audit.leakage import Auditor
from entangle.report.findings import Findings, Records
from entangle.study import measures, setup, workdir
from entangle.study.arms import Arm, Planner
from entangle.study.measures import Measures
from entangle.study.progress import say
from entangle.study.runner import Runner
from entangle.study.settings import Settings
from entangle.study.stages import digest, in_order
from entangle.study.store import Store

_REMEDIES = {
    "base": "Lower train.learning_rate, or scale the inputs.",
    "scores": "Lower score.learning_rate.",
    "defended": "Lower the arm's learning rate (finetune.learning_rate), or soften its defense.",
}


class Study:
    """A checked plan: building one raises on any mistake in the config, and trains nothing."""

    def __init__(self, config: ConfigDict):
        self.settings = settings = Settings(config)
        self.dataset = setup.load_dataset(settings)
        sizes = {name: settings[f"data.{name}"] for name in ("pool", "reference", "test")}
        sizes["canaries"] = settings["audit.canaries"]
        self.splits = splits.split(settings["seed"], self.dataset, **sizes)
        self.data = self.splits.data(self.dataset)
        self.architecture = setup.build_architecture(settings, self.dataset)
        self.planner = Planner(settings, self.architecture, {"data": digest(self.data)})
        self.arms = {arm.name: self.planner.arm(arm) for arm in settings.arms()}
        self.inspection = self.planner.inspection()
        self.models = range(settings["audit.models"])
        membership = splits.membership(
            settings["seed"], np.array(self.models), len(self.splits.pool)
        )
        design = Design(membership, settings["audit.shadows"])
        self.attacks, self.skipped = suite.select(
            settings["audit.attacks"], design, has_population=True
        )
        groups = {"records": ~self.splits.is_canary, "canaries": self.splits.is_canary}
        self.auditor = Auditor(design, groups, settings["seed"], settings["audit.resamples"])
        self._per_device = settings["run.models_per_device"] or 4
        settings.refuse_unused()

    def run(self, folder: Path) -> Findings:
        """Computes what the workdir lacks, and publishes the results in it."""
        with workdir.claim(folder):
            say(self._introduction())
            network, count = self.architecture.network, len(self.models)
            fleet = Fleet(self.settings["seed"], network, self.data, count, self._per_device)
            runner = Runner(Store(folder / "store"), fleet, self.models)
            goals = {name: arm.signals for name, arm in self.arms.items()}
            runner.complete({**goals, "entanglement": self.inspection})
            found = self._findings(runner)
            workdir.publish(folder, found, self.settings.resolved(), devices.describe())
        return found

    def _findings(self, runner: Runner) -> Findings:
        entries = {name: self._entry(arm, runner) for name, arm in self.arms.items()}
        measured = {
            name: self._measure(runner.results(arm.signals))
            for name, arm in self.arms.items()
            if "error" not in entries[name]
        }
        pool, twins = self.splits.pool, splits.has_twin(self.dataset.inputs)
        records = Records(
            rows=self.dataset.rows[pool],
            ids=None if self.dataset.ids is None else self.dataset.ids[pool],
            labels=np.array(self.dataset.classes)[self.dataset.labels[pool]],
            is_canary=self.splits.is_canary,
            has_twin=twins[pool],
        )
        summary = {"data": self._data_summary(twins), "audit": self._audit_summary()}
        found = measures.assemble(summary, entries, measured, records)
        if not runner.divergence(self.inspection.needs["privacy"]):
            inspected = runner.results(self.inspection)
            found.results["entanglement"] = measures.entanglement(
                inspected,
                self.auditor.design.units,
                *(self.settings[path] for path in ("rewind.rate", "seed", "audit.resamples")),
            )
            for key, values in inspected.items():
                if key.startswith("sample/"):
                    found.score_samples[key.removeprefix("sample/")] = values[0]
        return found

    def _entry(self, arm: Arm, runner: Runner) -> dict[str, Any]:
        entry = {
            "settings": arm.settings.used,
            "checkpoints": f"store/{arm.model.key}",
            "signals": f"store/{arm.signals.key}",
            "cost_epochs": sum(stage.procedure.passes() for stage in in_order([arm.model])),
        }
        if arm.settings.point:
            entry |= {"series": arm.settings.series, "point": arm.settings.point}
        if failure := runner.divergence(arm.signals):
            stage, models = failure
            remedy = _REMEDIES.get(stage.kind) or _REMEDIES[arm.model.kind]
            entry["error"] = (
                f"Arm {arm.settings.name} has no figures: training gave NaN in "
                f"model{'s' * (len(models) > 1)} {', '.join(map(str, models))}. {remedy}"
            )
        return entry

    def _measure(self, read: dict[str, np.ndarray]) -> Measures:
        signals = Signals(read["pool"], self.data.pool[1], read["test"], self.data.test[1])
        sets = {"test": "test", "train": "pool", "reference": "reference"}
        scored = {name: read[f"{source}_correct"] for name, source in sets.items()}
        return Measures.take(self.auditor, self.attacks, signals, scored)

    def _data_summary(self, twins: np.ndarray) -> dict[str, Any]:
        return {
            "source": self.settings["data.source"],
            "records": len(self.dataset.labels),
            "shape": list(self.dataset.inputs.shape[1:]),
            "classes": len(self.dataset.classes),
            "pool": len(self.splits.pool),
            "reference": len(self.splits.reference),
            "test": len(self.splits.test),
            "canaries": int(self.splits.is_canary.sum()),
            "duplicates": int(twins.sum()),
            "notes": list(self.dataset.notes),
        }

    def _audit_summary(self) -> dict[str, Any]:
        return {
            "models": len(self.models),
            "targets": len(self.models),
            "paired": True,
            "weights": trees.size(self.architecture.shapes["params"]),
            "attacks": self.attacks,
            "skipped": self.skipped,
            "resamples": self.settings["audit.resamples"],
        }

    def _introduction(self) -> str:
        shape = " × ".join(map(str, self.dataset.inputs.shape[1:]))
        return "\n".join(
            [
                f"Read {len(self.dataset.labels):,} records of {shape} features in "
                f"{len(self.dataset.classes)} classes from {self.settings['data.source']}.",
                *self.dataset.notes,
                f"Auditing {len(self.arms)} arms with {len(self.models)} models each, "
                f"on {devices.describe()}.",
            ]
        )
