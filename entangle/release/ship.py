"""Trains the model to ship by the recipe that a study audited, and audits that model too."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from entangle import files
from entangle.audit.people import numbered, rows_of_each
from entangle.engine.procedure import Data
from entangle.release import serving, single
from entangle.release.model import LoadedModel, load
from entangle.release.records import ShippingRows
from entangle.report import cautions, terminal
from entangle.report.progress import say
from entangle.results import RECORDS, Figures, Json, OneModel, Shipped, as_json
from entangle.settings.reading import Settings
from entangle.settings.sweeps import arms_of
from entangle.store import workdir
from entangle.store.memory import MemoryStore
from entangle.study import loading
from entangle.study.estimators import FitEstimator
from entangle.study.finished import FinishedStudy
from entangle.study.one_model import OneModelAudit
from entangle.study.origin import Counts
from entangle.study.planner import Planner
from entangle.tasks import Task
from entangle.types import PyTree

#: The version of `ship.json` and of the folder that it is in.
FORMAT = 1
FILE = "ship.json"
DEFAULT_HELD_OUT = 0.2


def rows_of(summary: Json, task: Task) -> ShippingRows:
    """Finds again which of its study's records a shipped model trained on, from its `ship.json`."""
    settings = Settings(workdir.as_config(summary["config"]))
    splits, has_reference = loading.split(settings, task), bool(summary["records"]["reference"])
    count = len(task.dataset.labels)
    return ShippingRows.of(settings.seed, count, splits, summary["held_out"], has_reference)


class Shipment:
    """A checked plan for the model to ship."""

    def __init__(self, study: FinishedStudy, held_out: float = DEFAULT_HELD_OUT):
        plan, dataset = study.plan, study.task.dataset
        self._study, self._held_out, self._estimator = study, held_out, None
        needs_others = study.arm.trains_on_reference or "reference" in single.sets_scored(study.arm)
        self._rows = ShippingRows.of(
            plan.settings.seed, len(dataset.labels), plan.splits, held_out, needs_others
        )
        members, reference, test = ((dataset.inputs[r], dataset.labels[r]) for r in self._rows)
        people = None
        if dataset.people is not None:
            people = rows_of_each(numbered(dataset.people[self._rows.members]))
        data = Data(members, reference, test, people=people)
        counts = Counts(len(self._rows.members), len(self._rows.reference))
        # Nothing is kept, so the records need no hash.
        planner = Planner(
            plan.settings, study.task, plan.architecture, data, counts, identify=lambda _: ""
        )
        name = study.arm.settings.name
        self._arm = planner.arm(next(arm for arm in arms_of(plan.settings) if arm.name == name))

    def run(self, output: Path) -> Shipped:
        """Writes the folder, whole or not at all, and returns its summary."""
        with single.new_folder(output) as draft:
            say(loading.describe(self._study.task, self._study.plan.source))
            summary = self._summary(*self._audit(self._train(draft)))
            (draft / FILE).write_text(files.to_json(as_json(summary)), encoding="utf-8")
            (draft / "README.txt").write_text(f"{terminal.shipment_text(summary)}\n", "utf-8")
        return summary

    def load(self, folder: str | os.PathLike[str]) -> LoadedModel:
        """Opens the folder that `run` wrote, with the user's code that it cannot hold."""
        if not (recipe := self._arm.recipe):
            return load(folder, estimator=self._estimator)
        defense = recipe.defense if recipe.defense.masks_outputs else None
        return load(folder, module=self._arm.model.workload.network.module, defense=defense)

    def _train(self, folder: Path) -> PyTree:
        """Writes the model, and returns it as the study's stage would have."""
        arm, plan = self._arm, self._study.plan
        if isinstance(fitting := arm.model.procedure, FitEstimator):
            members = arm.model.workload.data.pool
            self._estimator = fitting.fit_one(plan.settings.seed % 2**31, members)
            serving.write(folder, plan.task, arm, None)
            return fitting.read_one(self._estimator, members[1], plan.data)
        store = MemoryStore()
        single.train(arm, plan.settings.seed, store, [arm.model])
        single.write_model(folder, arm, store.one(arm.model)["variables"])
        return store.one(arm.model)

    def _audit(self, model: PyTree) -> tuple[Figures | None, OneModel | None, list[str]]:
        study, splits = self._study, self._study.plan.splits
        if study.lack_of_shadows:
            return None, None, [f"This model was not itself tested. {study.lack_of_shadows}"]
        rows = np.flatnonzero(~splits.is_canary)
        suspects = study.pool_suspects(~np.isin(splits.pool, self._rows.held_out), rows)
        if shortage := suspects.shortage():
            return None, None, [f"This model was not itself tested. {shortage} Raise --held_out."]
        say("Auditing it, with the study's models as shadows.")
        found, shadows = study.on_pool(model, rows)
        audit = OneModelAudit(study.task, suspects, shadows)
        ours = audit.measure(found)
        utility = {name: estimate.interval() for name, estimate in ours.utility.items()}
        figures = Figures(len(self._rows.members), utility, ours.worst)
        return figures, audit.description, audit.doubts(ours)

    def _summary(
        self, measured: Figures | None, audit: OneModel | None, doubts: list[str]
    ) -> Shipped:
        study, arm = self._study, self._arm
        audited = Figures(study.arm.origin.counts.members, study.result.utility, study.result.worst)
        return Shipped(
            format=FORMAT,
            arm=arm.settings.name,
            settings=arm.settings.used,
            privacy=arm.guarantee,
            differences=list(self._differences()),
            cautions=[*doubts, *self._cautions(measured), *single.cautions_about(arm)],
            fingerprint=study.task.fingerprint,
            held_out=self._held_out,
            records=dict(zip(("train", "reference", "test"), map(len, self._rows), strict=True)),
            audited=audited,
            measured=measured,
            audit=audit,
            config=study.plan.settings.resolved(),
            versions=workdir.versions(),
        )

    def _differences(self) -> Iterator[str]:
        study, then, now = self._study, self._study.arm.origin.counts, self._arm.origin.counts
        epochs = " With as many epochs, it took more steps." * bool(self._arm.recipe)
        yield (
            f"It trained on {now.members:,} records, and each audited model on {then.members:,}."
            f"{epochs * (now.members > then.members)}"
        )
        if now.known:
            yield f"Its recipe used {now.known:,} reference records, and theirs {then.known:,}."
        if canaries := study.results.data.canaries:
            yield f"The study made {canaries:,} records into canaries. It saw them unchanged."
        if (ours := self._arm.guarantee) and (theirs := study.arm.guarantee) and ours.epsilon:
            yield (
                f"Its ε is {ours.epsilon:.3g} with a noise of {ours.noise:.3g}, and theirs was "
                f"{theirs.epsilon:.3g} with {theirs.noise:.3g}. Its noise came from a secret seed."
            )
        now_has = workdir.versions()
        if changed := [n for n, v in study.versions.items() if now_has.get(n) != v]:
            yield f"The study ran with other versions of {', '.join(changed)}."

    def _cautions(self, measured: Figures | None) -> Iterator[str]:
        results, result, name = self._study.results, self._study.result, self._arm.settings.name
        if result.procedure == "base":
            yield f"The arm {name} has no defense."
        if result.learned_nothing:
            yield f"In the study, the arm {name} did no better than a constant prediction."
        if results.frontier and name != results.chosen:
            yield f"The search did not recommend the arm {name}."
        if not result.worst:
            yield "Nor did it audit that arm in full, so no figures stand beside this model's."
        if not measured:
            return
        if result.worst and measured.worst[RECORDS].auc.low > result.worst[RECORDS].auc.high:
            yield "This model leaks clearly more than the audited ones did."
        if cautions.is_at_chance(results, measured.utility.get("test_balanced_accuracy")):
            yield (
                "It nearly always gives the same class. Use its probabilities, with a threshold of "
                "your own."
            )
