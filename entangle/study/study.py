"""One study, from its config to its findings."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from entangle.audit import splits
from entangle.data.texts.tokens import text_of
from entangle.engine import devices, hosts
from entangle.engine.fleet import Fleet
from entangle.engine.stages import Stage
from entangle.errors import UsageError
from entangle.report.findings import BASELINE, Findings, Records
from entangle.report.progress import clock, say
from entangle.store import checkpoints, workdir
from entangle.store.blocks import Store
from entangle.study import claims, measures, resources
from entangle.study import search as frontier
from entangle.study.executor import Runner
from entangle.study.plan import Plan
from entangle.study.questions import Questions
from entangle.study.trial import Trial


class Study(Plan):
    """A plan that can run."""

    def __init__(self, config: ConfigDict, data: Any = None):
        super().__init__(config, data)
        # Claims and searches are in terms of accuracy, so text refuses their fields as unused.
        classifies = self.dataset.kind != "texts"
        self._budget = self.settings["frontier.budget"] if classifies else None
        judging = classifies and self._budget is None and self.settings["audit.claims"]
        self._judging, self._planned = judging, self.architecture
        if self._budget is not None and (BASELINE not in self.arms or len(self.arms) < 2):
            raise UsageError(f"A search needs the arm {BASELINE}, and at least one candidate.")
        self._layout = resources.Layout.fit(self)
        self.settings.refuse_unused()

    def run(self, folder: Path) -> Findings:
        """Computes what the workdir lacks, and publishes the results in it."""
        hosts.by_leader(lambda: checkpoints.require_plain_path(folder))
        with workdir.claim(folder):
            say(self.introduction())
            say(f"Auditing {self._size()}, on {devices.describe()}.")
            store, fleet = Store(folder / "store"), resources.build_fleet(self, self._layout)
            self._adopt_earlier_keys(store)
            if pending := self._pending(store, fleet):
                needed = resources.disk_bytes(self, pending)
                hosts.by_leader(lambda: resources.require_disk(folder, needed))
                # On CPU, one model at a time is never clearly slower; see docs/performance.md.
                if jax.default_backend() != "cpu":
                    fleet.tune(functools.partial(resources.probe(self, fleet), 1))
            found = self._consistent_findings(store, fleet)
            config = self.settings.resolved()
            config["data"]["source"] = self.source
            hosts.by_leader(lambda: workdir.publish(folder, found, config, devices.describe()))
        return found

    def estimate(self, folder: Path) -> str:
        """What running would take, in words. It changes nothing in the workdir."""
        checkpoints.require_plain_path(folder)
        fleet = resources.build_fleet(self, self._layout)
        store = Store(folder / "store", read_only=True)
        self._adopt_earlier_keys(store)
        pending = self._pending(store, fleet)
        seconds = resources.seconds(self, fleet, pending) if pending else 0
        return (
            f"{self.introduction()}\n"
            f"Auditing {self._size()} leaves {len(pending)} stages to compute on "
            f"{devices.describe()}, {fleet.group_size} models at a time.\n"
            f"time    about {clock(seconds)}, before the attacks and the report\n"
            f"memory  about {resources.in_words(self._layout.memory)}\n"
            f"disk    about {resources.in_words(resources.disk_bytes(self, pending))} more"
        )

    def _adopt_earlier_keys(self, store: Store) -> None:
        """Uses stages keyed by a module's forward pass alone, if the store vouches for them."""
        identity = dict(self._planned.identity)
        if gradient := identity.pop("gradient", None):
            context = {**(self.planner.initial.context or {}), "model": identity}
            earlier = dataclasses.replace(self.planner.initial, context=context)
            adopted = store.adopt(earlier, identity["fingerprint"], gradient)
            self.architecture = self._planned
            if adopted:
                self.architecture = dataclasses.replace(self._planned, identity=identity)
            self.lay_out_stages()

    def _size(self) -> str:
        limit = "" if self._budget is None else "up to "
        return f"{len(self.arms)} arms with {limit}{len(self.models)} models each"

    def _pending(self, store: Store, fleet: Fleet) -> list[tuple[Stage, int]]:
        goals = [stage for arm in self.arms.values() for stage in self.readings.stages(arm)]
        goals += self.clean_queries.values()
        if self._budget is not None:  # The first round, and as much again for the later ones.
            return 2 * Runner(store, fleet, self.models[: frontier.FIRST_MODELS]).pending(goals)
        questions = Questions(self).pending(store, fleet) if self._judging else []
        return Runner(store, fleet, self.models).pending([*goals, self.inspection]) + questions

    def _consistent_findings(self, store: Store, fleet: Fleet) -> Findings:
        """Measures again after a repair, since earlier figures may rest on what it replaced."""
        while True:
            dropped = store.dropped()
            found = self._findings(store, fleet)
            if store.dropped() == dropped:
                return found

    def _findings(self, store: Store, fleet: Fleet) -> Findings:
        if self._budget is None:
            return self._audit(store, fleet, self.models, list(self.arms))
        count = len(self.models)
        trial_on = functools.partial(Trial, self, store, fleet, selecting=True)
        searched = frontier.search(trial_on, list(self.arms), count, self._budget / 100)
        names = [BASELINE, *filter(None, [searched["choice"]])]
        say(f"Confirming {searched['choice'] or 'that nothing fits'} on {count} fresh models.")
        found = self._audit(store, fleet, range(count, 2 * count), names)
        for arm in found.results["arms"].values():  # Alone here, so no longer part of a series.
            for key in ("series", "point"):
                arm.pop(key, None)
        found.results["frontier"] = searched
        found.results["chosen"] = frontier.confirmed(found.results)
        return found

    def _audit(self, store: Store, fleet: Fleet, models: range, names: list[str]) -> Findings:
        trial = Trial(self, store, fleet, models, selecting=False)
        inspection = self.inspection_of(names)
        trial.runner.complete([("entanglement", inspection), *trial.goals(names)])
        entries, measured = trial.measure(names)
        twins = splits.has_twin(
            self.dataset.labels if self.dataset.tokenizer else self.dataset.inputs
        )
        found = measures.assemble(self.summary(twins), entries, measured, self._records(twins))
        if trial.runner.divergence([inspection.needs["privacy"]]):
            return found
        inspected = trial.runner.results(inspection)
        found.results["entanglement"] = measures.entanglement(
            inspected, trial.auditor, vars(inspection.procedure)["rate"]
        )
        if ranking := inspection.needs.get("ranking"):
            found.results["entanglement"]["ranked_by"] = vars(ranking.procedure)["name"]
        for key, values in inspected.items():
            if key.startswith("sample/"):
                found.score_samples[key.removeprefix("sample/")] = values[0]
        if self._judging:
            found.results["claims"] = claims.judge(found.results, measured)
            found.results["questions"] = Questions(self).answer(store, fleet)
        return found

    def _records(self, twins: np.ndarray) -> Records:
        dataset, pool = self.dataset, self.splits.pool
        if dataset.tokenizer:  # A text has no label, and is best known by how it starts.
            labels = np.array([text_of(t, dataset.tokenizer)[:40] for t in dataset.labels[pool]])
        else:
            labels = np.array(dataset.classes)[dataset.labels[pool]]
        return Records(
            rows=dataset.rows[pool],
            ids=None if dataset.ids is None else dataset.ids[pool],
            labels=labels,
            is_canary=self.splits.is_canary,
            has_twin=twins[pool],
        )
