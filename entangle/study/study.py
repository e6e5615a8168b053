"""One study, from its config to its findings."""

import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from entangle import devices
from entangle.audit import splits
from entangle.audit.fleet import Fleet
from entangle.devices import hosts
from entangle.report.findings import Findings, Records
from entangle.study import claims, measures, resources, workdir
from entangle.study.plan import Plan
from entangle.study.progress import clock, say
from entangle.study.questions import Questions
from entangle.study.runner import Runner
from entangle.study.stages import Stage
from entangle.study.store import Store
from entangle.study.trial import Trial


class Study(Plan):
    """A plan that can run."""

    def __init__(self, config: ConfigDict, data: Any = None):
        super().__init__(config, data)
        self._questions = Questions(self) if self.settings["audit.claims"] else None
        self._layout = resources.Layout.fit(self)
        self.settings.refuse_unused()

    def run(self, folder: Path) -> Findings:
        """Computes what the workdir lacks, and publishes the results in it."""
        with workdir.claim(folder):
            say(self.introduction())
            say(
                f"Auditing {len(self.arms)} arms with {len(self.models)} models each, "
                f"on {devices.describe()}."
            )
            store, fleet = Store(folder / "store"), resources.build_fleet(self, self._layout)
            if pending := self._pending(store, fleet):
                needed = resources.disk_bytes(self, pending)
                hosts.by_leader(lambda: resources.require_disk(folder, needed))
                # On CPU, one model at a time is never clearly slower; see docs/performance.md.
                if jax.default_backend() != "cpu":
                    fleet.tune(functools.partial(resources.probe(self, fleet), 1))
            found = self._findings(store, fleet)
            config = self.settings.resolved()
            hosts.by_leader(lambda: workdir.publish(folder, found, config, devices.describe()))
        return found

    def estimate(self, folder: Path) -> str:
        """What running would take, in words. It changes nothing in the workdir."""
        fleet = resources.build_fleet(self, self._layout)
        pending = self._pending(Store(folder / "store", read_only=True), fleet)
        seconds = resources.seconds(self, fleet, pending) if pending else 0
        return (
            f"{self.introduction()}\n"
            f"{len(self.arms)} arms with {len(self.models)} models each leave {len(pending)} "
            f"stages to compute on {devices.describe()}, {fleet.group_size} models at a time.\n"
            f"time    about {clock(seconds)}, before the attacks and the report\n"
            f"memory  about {resources.in_words(self._layout.memory)}\n"
            f"disk    about {resources.in_words(resources.disk_bytes(self, pending))} more"
        )

    def _pending(self, store: Store, fleet: Fleet) -> list[tuple[Stage, int]]:
        goals = [
            stage for arm in self.arms.values() for stage in self.readings.stages(arm).values()
        ]
        return Runner(store, fleet, self.models).pending([*goals, self.inspection])

    def _findings(self, store: Store, fleet: Fleet) -> Findings:
        trial = Trial(self, store, fleet, self.models, selecting=False)
        trial.runner.complete([("entanglement", self.inspection), *trial.goals(self.arms)])
        entries, measured = trial.measure(self.arms)
        twins = splits.has_twin(self.dataset.inputs)
        found = measures.assemble(self.summary(twins), entries, measured, self._records(twins))
        if trial.runner.divergence([self.inspection.needs["privacy"]]):
            return found
        inspected = trial.runner.results(self.inspection)
        found.results["entanglement"] = measures.entanglement(
            inspected, trial.auditor, self.settings["rewind.rate"]
        )
        for key, values in inspected.items():
            if key.startswith("sample/"):
                found.score_samples[key.removeprefix("sample/")] = values[0]
        if self._questions:
            found.results["claims"] = claims.judge(found.results, measured)
            found.results["questions"] = self._questions.answer(store, fleet)
        return found

    def _records(self, twins: np.ndarray) -> Records:
        dataset, pool = self.dataset, self.splits.pool
        return Records(
            rows=dataset.rows[pool],
            ids=None if dataset.ids is None else dataset.ids[pool],
            labels=np.array(dataset.classes)[dataset.labels[pool]],
            is_canary=self.splits.is_canary,
            has_twin=twins[pool],
        )
