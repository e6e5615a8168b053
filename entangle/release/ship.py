"""Trains the model to ship by the recipe that a study audited, and audits that model too."""

import dataclasses
import numbers
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from entangle import files
from entangle.audit.splits import numbered, rows_of_each
from entangle.engine.stages import Data
from entangle.errors import UsageError
from entangle.measure.one_model import OneModelAudit, read_weights
from entangle.plan import loading
from entangle.plan.estimators import FitEstimator
from entangle.progress import say
from entangle.release import disclosure, serving, training
from entangle.release.model import LoadedModel, load
from entangle.release.records import ShippingRows, by_coin
from entangle.report import cautions, terminal, wording
from entangle.results import RECORDS, Figures, Json, OneModel, Shipped, as_json
from entangle.settings.config import Settings
from entangle.store import buckets, ownership, workdir
from entangle.store.base import MemoryStore
from entangle.study.finished import FinishedStudy, Reading
from entangle.tasks import Task
from entangle.types import PyTree

#: The version of `ship.json` and of the folder that it is in.
FORMAT = 2
FILE = "ship.json"
DEFAULT_HELD_OUT = 0.2


def rows_of(summary: Json, task: Task) -> ShippingRows:
    """Finds again which of its study's records a shipped model trained on, from its summary."""
    count = len(task.dataset.labels)
    if "held_out_rows" in summary:
        return ShippingRows.all_but(np.isin(np.arange(count), summary["held_out_rows"]))
    settings = Settings(workdir.as_config(summary["config"]))
    splits, has_reference = loading.split(settings, task), bool(summary["records"]["reference"])
    return ShippingRows.of(settings.seed, count, splits, summary["held_out"], has_reference)


class Shipment:
    """A checked plan for the model to ship."""

    def __init__(self, study: FinishedStudy, held_out: float = DEFAULT_HELD_OUT):
        _require_share(held_out)
        self._study, self._held_out, self._estimator = study, held_out, None
        settings = study.plan.settings
        published = training.for_publishing(settings, study.data, study.task, study.arm)
        self._task, self._is_noisy = published.task, bool(published.noisy)
        self._rows = self._draw_rows()
        dataset = self._task.dataset
        members, reference, test = ((dataset.inputs[r], dataset.labels[r]) for r in self._rows)
        people = None if dataset.people is None else numbered(dataset.people[self._rows.members])
        table = None if people is None else rows_of_each(people)
        counts = published.counts(len(self._rows.members), people, len(self._rows.reference))
        self._arm = study.arm_for(self._task, Data(members, reference, test, people=table), counts)

    def run(self, output: Path) -> Shipped:
        """Writes the folder, whole or not at all, and returns the whole summary."""
        with training.new_folder(output) as draft:
            say(loading.describe(self._task, self._study.plan.source))
            summary = self._summary(*self._audit(*self._train(draft)))
            content = disclosure.published(summary)
            (draft / FILE).write_text(files.to_json(content), encoding="utf-8")
            (draft / "README.txt").write_text(f"{_readme(summary, content)}\n", "utf-8")
            disclosure.require_nothing_rare(draft, self._task)
            if self._is_noisy:
                self._keep_in_workdir(serving.name_of(draft), summary)
            disclosure.remember(draft, summary)
        return summary

    def load(self, folder: str | os.PathLike[str]) -> LoadedModel:
        """Opens the folder that `run` wrote, with the user's code that it cannot hold."""
        if not (recipe := self._arm.recipe):
            return load(folder, estimator=self._estimator)
        defense = recipe.defense if recipe.defense.masks_outputs else None
        return load(folder, module=self._arm.model.workload.network.module, defense=defense)

    def _draw_rows(self) -> ShippingRows:
        plan, arm, dataset = self._study.plan, self._study.arm, self._task.dataset
        count = len(dataset.labels)
        if self._is_noisy:
            return ShippingRows.all_but(by_coin(count, dataset.people, self._held_out))
        needs_others = arm.trains_on_reference or "reference" in training.sets_scored(arm)
        return ShippingRows.of(plan.settings.seed, count, plan.splits, self._held_out, needs_others)

    def _train(self, folder: Path) -> tuple[Reading, PyTree]:
        """Writes the model. Returns how the study reads it, and it as the study's stage would."""
        arm, reading = self._arm, self._study.reading_of(self._task)
        if isinstance(fitting := arm.model.procedure, FitEstimator):
            members = arm.model.workload.data.pool
            self._estimator = fitting.fit_one(members)
            serving.write(folder, self._task, arm, None)
            return reading, fitting.read_one(self._estimator, members[1], reading.readings.data)
        store = MemoryStore()
        training.train(arm, store, [arm.model])
        training.write_model(folder, arm, store.one(arm.model)["variables"])
        return reading, store.one(arm.model)

    def _audit(
        self, reading: Reading, model: PyTree
    ) -> tuple[Figures | None, OneModel | None, list[str]]:
        study, splits = self._study, self._study.plan.splits
        if study.lack_of_shadows:
            return None, None, [f"This model was not itself tested. {study.lack_of_shadows}"]
        rows = np.flatnonzero(~splits.is_canary)
        suspects = study.pool_suspects(self._task, ~np.isin(splits.pool, self._rows.held_out), rows)
        if shortage := suspects.shortage():
            return None, None, [f"This model was not itself tested. {shortage} Raise --held_out."]
        say("Auditing it, with the study's models as shadows.")
        found, shadows = study.on_pool(reading, model, rows)
        audit = OneModelAudit(self._task, suspects, shadows)
        of_weights = None
        if self._arm.recipe:
            workload, variables = self._arm.model.workload, model["variables"]
            of_weights = read_weights(workload, None, variables, suspects.examples, shadows)
        ours = audit.measure(found, of_weights)
        utility = {name: estimate.interval() for name, estimate in ours.utility.items()}
        figures = Figures(len(self._rows.members), utility, ours.worst)
        return figures, audit.description, audit.doubts(ours)

    def _keep_in_workdir(self, name: str, summary: Shipped) -> None:
        path = self._study.folder / ownership.SHIPPED / f"{name}.json"
        files.write_texts({path: files.to_json(as_json(summary))}, private=True)
        buckets.upload(path.parent)
        where = Path(buckets.name_of(self._study.folder), ownership.SHIPPED, path.name)
        say(f"The ε does not cover the model's exact sizes and figures, so they are in {where}")

    def _summary(
        self, measured: Figures | None, audit: OneModel | None, doubts: list[str]
    ) -> Shipped:
        study, arm = self._study, self._arm
        audited = Figures(
            study.arm.base_model.counts.members, study.result.utility, study.result.worst
        )
        return Shipped(
            format=FORMAT,
            arm=arm.settings.name,
            settings=arm.settings.used,
            privacy=training.stated_guarantee(arm),
            differences=list(self._differences()),
            cautions=[*doubts, *self._cautions(measured), *training.cautions_about(arm)],
            fingerprint=study.task.fingerprint,
            held_out=self._held_out,
            records=dict(zip(("train", "reference", "test"), map(len, self._rows), strict=True)),
            audited=audited,
            measured=measured,
            audit=audit,
            inputs_fingerprint=self._task.fingerprint,
            held_out_rows=self._rows.held_out.tolist() if self._is_noisy else None,
            config=study.plan.settings.resolved(),
            versions=workdir.versions(),
        )

    def _differences(self) -> Iterator[str]:
        study, then, now = (
            self._study,
            self._study.arm.base_model.counts,
            self._arm.base_model.counts,
        )
        epochs = " With as many epochs, it took more steps." * bool(self._arm.recipe)
        yield (
            f"It trained on {now.members:,} records, and each audited model on {then.members:,}."
            f"{epochs * (now.members > then.members)}"
        )
        if now.known:
            yield f"Its recipe used {now.known:,} reference records, and theirs {then.known:,}."
        if canaries := study.results.data.canaries:
            yield f"The study made {canaries:,} records into canaries. It saw them unchanged."
        yield "Its initial weights and the randomness of its training came from a secret seed."
        ours, theirs = training.stated_guarantee(self._arm), study.arm.guarantee
        if ours and theirs:
            yield (
                f"Its ε is {ours.epsilon:.3g} with a noise of {ours.noise:.3g}, and theirs was "
                f"{theirs.epsilon:.3g} with {theirs.noise:.3g}. Its own also pays for noisy "
                "preprocessing, which can lose categories and detail that theirs had."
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
        for key in ("test_log_loss", "test_rmse"):
            ours, constant = measured.utility.get(key), results.constant.get(key)
            if ours and constant and ours.low > constant.high:
                yield f"Its {wording.Utility(key).name} is clearly worse than a constant's."
        if cautions.is_at_chance(results, measured.utility.get("test_balanced_accuracy")):
            yield (
                "It nearly always gives the same class. Use its probabilities, with a threshold of "
                "your own."
            )


def _require_share(held_out: object) -> None:
    if not (isinstance(held_out, numbers.Real) and 0 <= float(held_out) < 1):
        raise UsageError(f"Cannot hold out {held_out!r} of the pool. Give a share below 1, or 0.")


def _readme(summary: Shipped, content: Json) -> str:
    """Puts what `ship.json` holds into words."""
    if summary.privacy:
        return terminal.private_shipment_text(content["arm"], content["cautions"])
    said = dataclasses.replace(summary, arm=content["arm"], cautions=content["cautions"])
    return terminal.shipment_text(said)
