"""Runs one study, from its plan to its published findings.

A run leaves a hash of all that its results came from, and of the files that it left. Any change to
either, or to the installed code, makes the next run compute the results anew.
"""

import dataclasses
import functools
import importlib.metadata
from pathlib import Path
from typing import Any, cast

import jax
import joblib
import numpy as np
from ml_collections import ConfigDict

from entangle import files, procedures
from entangle.audit import inspection, splits
from entangle.engine import devices, hosts
from entangle.engine.fleet import Fleet
from entangle.engine.stages import Stage
from entangle.errors import UsageError
from entangle.measure import comparisons
from entangle.measure.findings import Findings, Records
from entangle.measure.trial import Trial
from entangle.messages import counted
from entangle.plan import loading
from entangle.plan.plan import Plan
from entangle.progress import clock, say
from entangle.results import Results, Role
from entangle.scenarios import claims
from entangle.scenarios.mask_stability import StabilityPlan
from entangle.settings.config import names_code
from entangle.store import checkpoints, ownership, workdir
from entangle.store.blocks import Store
from entangle.store.executor import Executor
from entangle.study import resources, search
from entangle.study.publishing import publish
from entangle.tasks.utility import ACCURACY

NAME = ".receipt"
_PACKAGE = Path(__file__).parent.parent
_LIBRARIES = ("scipy", "scikit-learn", "matplotlib", "jinja2")


class Receipt:
    """Make it before the run, since code that is edited meanwhile is not the code that ran."""

    def __init__(self, plan: Plan, folder: Path):
        config, self._folder = plan.settings.resolved(), folder
        # A user's attack is known by its name alone, and may have been edited.
        self._can_vouch = not names_code(config["audit"]["attacks"])
        code = [path for path in files.files_in(_PACKAGE) if path.suffix != ".pyc"]
        self._origin = (
            config,
            str(Path.cwd()),
            dataclasses.replace(plan.dataset, tokenizer=None),
            [arm.model.key for arm in plan.arms.values()] + [plan.inspection.key],
            [files.checksum(path) for path in code],
            workdir.versions() | {name: importlib.metadata.version(name) for name in _LIBRARIES},
        )

    def holds(self) -> bool:
        """Whether the last run had the same inputs, and none of its files has changed since."""
        path = self._folder / NAME
        return self._can_vouch and path.is_file() and path.read_bytes() == self._hash().encode()

    def write(self) -> None:
        """Vouches for the workdir as it is now."""
        files.write_texts({self._folder / NAME: self._hash()}, private=True)

    def _hash(self) -> str:
        ours = (self._folder / name for name in ownership.WORKDIR if not name.startswith("."))
        found = (path for each in ours for path in files.files_in(each))
        stamps = [(str(path), (now := path.stat()).st_size, now.st_mtime_ns) for path in found]
        return joblib.hash((self._origin, stamps), "sha1")


class Study(Plan):
    """A plan that can run."""

    def __init__(self, config: ConfigDict, data: Any = None):
        super().__init__(config, data)
        # The paper's claims are in terms of accuracy, so other tasks refuse that field.
        can_judge = self.task.utilities[0] is ACCURACY and self.budget is None
        self._judging, self._goal = can_judge and self.settings.audit.claims, None
        if self.budget is not None:
            whose, tolerance = self.settings.frontier.goal, self.settings.frontier.tolerance
            self._goal = search.Goal(self.budget / 100, self.yardsticks(), whose, tolerance / 100)
        self._baseline = self.single_with(Role.BASELINE)
        if self.budget is not None and (not self._baseline or len(self.arms) < 2):
            raise UsageError(
                "A search needs the arm undefended, or another with role='baseline', and at least "
                "one candidate."
            )
        self._layout = resources.Layout.fit(self)
        self.settings.refuse_unused()

    def refresh(self, folder: Path) -> Results:
        """Like `run`, but it keeps results that are up to date.

        It takes the code on disk to be the code that runs, which holds only in a new process.
        """
        receipt = Receipt(self, folder)
        if hosts.count() == 1 and receipt.holds():
            with workdir.claim(folder):
                say(loading.describe(self.task, self.source))
                say("Nothing has changed since the last run, so its results stand.")
                return workdir.read_results(folder)
        results = self.run(folder).results
        if hosts.count() == 1 and not results.failures:  # What failed may work the next time.
            receipt.write()
        return results

    def run(self, folder: Path) -> Findings:
        """Computes what the workdir lacks, and publishes the results in it."""
        hosts.by_leader(lambda: checkpoints.require_plain_path(folder))
        with workdir.claim(folder):
            say(loading.describe(self.task, self.source))
            say(f"Auditing {self._size()}, on {devices.describe()}.")
            store, fleet = Store(folder / "store"), resources.build_fleet(self, self._layout)
            self.adopt_earlier_keys(store)
            if pending := self._pending(store, fleet):
                needed = resources.disk_bytes(self, pending)
                hosts.by_leader(lambda: resources.require_disk(folder, needed))
                # On CPU, one model at a time is never clearly slower.
                if jax.default_backend() != "cpu":
                    fleet.tune(functools.partial(resources.probe(self, fleet), 1))
            found = self._consistent_findings(store, fleet)
            config = self.settings.resolved()
            config["data"]["source"] = self.source
            hosts.by_leader(lambda: publish(folder, found, config, devices.describe()))
        return found

    def estimate(self, folder: Path) -> str:
        """What running would take, in words. It changes nothing in the workdir."""
        checkpoints.require_plain_path(folder)
        ownership.require_workdir(folder)
        fleet = resources.build_fleet(self, self._layout)
        store = Store(folder / "store", read_only=True)
        self.adopt_earlier_keys(store)
        pending = self._pending(store, fleet)
        seconds = resources.of_stages(self, fleet, pending) + self._seconds_of_attacks()
        return (
            f"{loading.describe(self.task, self.source)}\n"
            f"Auditing {self._size()} leaves {len(pending)} stages to compute on "
            f"{devices.describe()}, {fleet.group_size} models at a time.\n"
            f"time    about {clock(seconds)}\n"
            f"memory  about {resources.in_words(self._layout.memory)}\n"
            f"disk    about {resources.in_words(resources.disk_bytes(self, pending))} more"
        )

    def _seconds_of_attacks(self) -> float:
        if self.budget is None:
            return len(self.arms) * resources.of_attacks(self, self.models)
        return 2 * len(self.arms) * resources.of_attacks(self, self.models[: search.FIRST_MODELS])

    def _size(self) -> str:
        limit = "" if self.budget is None else "up to "
        return f"{counted(len(self.arms), 'arm')} with {limit}{len(self.models)} models each"

    def _pending(self, store: Store, fleet: Fleet) -> list[tuple[Stage, int]]:
        goals = [stage for name in self.arms for stage in self.stages_of(name)]
        goals += [stage for stages in self.clean_queries.values() for stage in stages]
        if self.budget is not None:  # The first round, and as much again for the later ones.
            return 2 * Executor(store, fleet, self.models[: search.FIRST_MODELS]).pending(goals)
        further = StabilityPlan(self).pending(store, fleet) if self._judging else []
        goals += [self.inspection] * self.has_networks(self.arms)
        return Executor(store, fleet, self.models).pending(goals) + further

    def _consistent_findings(self, store: Store, fleet: Fleet) -> Findings:
        """Measures again after a repair, since earlier figures may rest on what it replaced."""
        while True:
            dropped = store.dropped()
            found = self._findings(store, fleet)
            if store.dropped() == dropped:
                return found

    def _findings(self, store: Store, fleet: Fleet) -> Findings:
        if self._goal is None or self._baseline is None:
            return self._audit(store, fleet, self.models, list(self.arms))
        count = len(self.models)
        trial_on = functools.partial(Trial, self, store, fleet, selecting=True)
        searched = search.search(trial_on, list(self.arms), self._baseline, count, self._goal)
        names = [self._baseline, *filter(None, [searched.choice])]
        say(f"Confirming {searched.choice or 'that nothing fits'} on {count} fresh models.")
        found = self._audit(store, fleet, range(count, 2 * count), names)
        # The choice stands alone here, so it is no longer part of a series.
        arms = {
            name: dataclasses.replace(arm, role=Role.CONTROL, series=None, point={})
            if arm.series
            else arm
            for name, arm in found.results.arms.items()
        }
        chosen = search.confirmed(searched, found.results, self._goal)
        return found.with_results(arms=arms, frontier=searched, chosen=chosen, equal_utility={})

    def _audit(self, store: Store, fleet: Fleet, models: range, names: list[str]) -> Findings:
        trial = Trial(self, store, fleet, models, selecting=False)
        inspecting = self.inspection_of(names)
        trial.executor.complete(
            [("entanglement", inspecting)] * self.has_networks(names) + trial.goals(names)
        )
        arms, measured = trial.measure(names)
        twins = splits.has_twin(self.task.contents)
        summary, records = self.summary(int(twins.sum())), self._records(twins)
        sizes, constant = trial.auditor.subgroup_sizes(), self.readings.constant(trial.auditor)
        found = comparisons.assemble(
            *summary, self.yardsticks(), arms, measured, records, sizes, constant
        )
        found = dataclasses.replace(found, record_description=self.task.description)
        ranking = inspecting.needs.get("ranking")
        scores = [inspecting.needs["privacy"], *filter(None, [ranking])]
        if not self.has_networks(names) or trial.executor.divergence(scores):
            return found
        inspected = trial.executor.results(inspecting)
        rate = cast(inspection.Inspect, inspecting.procedure).rate
        ranked_by = cast(procedures.Score, ranking.procedure).name if ranking else None
        found = dataclasses.replace(found, score_samples=inspection.samples(inspected))
        found = found.with_results(
            entanglement=inspection.summarize(inspected, trial.auditor, rate, ranked_by)
        )
        if not self._judging:
            return found
        stability = StabilityPlan(self).measure(store, fleet)
        return found.with_results(claims=claims.judge(found.results, measured), questions=stability)

    def _records(self, twins: np.ndarray) -> Records:
        dataset, pool = self.dataset, self.splits.pool
        return Records(
            rows=dataset.rows[pool],
            ids=None if dataset.ids is None else dataset.ids[pool],
            labels=self.task.captions(pool),
            is_canary=self.splits.is_canary,
            has_twin=twins[pool],
            people=None if dataset.people is None else dataset.people[pool],
            has_own_order=self.is_stratified or dataset.people is not None,
        )
