"""Audits one model: a folder that Entangle wrote, or any checkpoint."""

import dataclasses
import functools
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from ml_collections import ConfigDict

from entangle import files
from entangle.engine import devices
from entangle.engine.stages import digest
from entangle.errors import UsageError
from entangle.models import pretrained
from entangle.models.fine_tunes import FineTune
from entangle.models.network import Network
from entangle.numerics import trees
from entangle.release import folder as model_folder
from entangle.release import format_one, hub_checkpoints, records, ship, weights
from entangle.release.modules import ModuleDescription
from entangle.release.serving import Serving
from entangle.report.findings import Findings
from entangle.report.progress import say
from entangle.results import CLASS_COLUMN, Json
from entangle.settings.config import default_config
from entangle.settings.fields import ModelFields
from entangle.settings.reading import Settings
from entangle.store import buckets, workdir
from entangle.study import architecture, finished, loading
from entangle.study.finished import FinishedStudy
from entangle.study.one_model import OneModelAudit, Shadows, Suspects, read_model
from entangle.study.publishing import publish
from entangle.tasks import Task
from entangle.tasks.base import Found
from entangle.types import Examples, Variables


@dataclasses.dataclass(frozen=True)
class _Made:
    """A folder that `ship` or `protect` wrote. `summary` is its `ship.json` or `protect.json`."""

    serving: Serving
    variables: Variables
    summary: Json

    @classmethod
    def open(cls, model: Any) -> "_Made | None":
        """Returns None for anything else, which is then a checkpoint."""
        if not isinstance(model, str | os.PathLike):
            return None
        folder = files.local_path(model).absolute()
        file = next((f for n in (ship.FILE, format_one.FILE) if (f := folder / n).is_file()), None)
        if file is None:
            return None
        serving, variables = model_folder.read(folder)
        if variables is None:
            raise UsageError(
                f"{folder} is for an outside estimator, which it does not hold. Its audit is in "
                f"{ship.FILE}. For another, save its outputs and run: entangle audit OUTPUTS.npz"
            )
        try:
            return cls(serving, variables, json.loads(file.read_bytes()))
        except ValueError:
            raise UsageError(f"{file} is damaged. Copy the whole folder again.") from None


class ModelAudit:
    """A checked plan. The arguments are those of `entangle.audit_model`.

    `flags` has the config fields that were set as flags, by path.
    """

    def __init__(
        self,
        model: Any,
        config: ConfigDict | None,
        flags: Mapping[str, Any],
        *,
        members: Any = None,
        non_members: Any = None,
        shadows: str | os.PathLike[str] | None = None,
        arm: str | None = None,
        data: Any = None,
    ):
        self._made, self._study = _Made.open(model), None
        self._notes, self._doubts = list[str](), list[str]()
        if shadows:
            arm = arm or (self._made.summary["arm"] if self._made else None)
            folder = buckets.workdir(shadows)
            self._study = FinishedStudy(
                folder, finished.config_of(folder, config, flags), data, arm
            )
            self._settings = self._study.plan.settings
        elif arm or data is not None:
            raise UsageError("An arm and a study's data serve only with shadows. Pass --shadows.")
        elif self._made:
            stored = workdir.as_config(self._made.summary["config"])
            self._settings = Settings(workdir.amended(stored, config, flags))
        else:
            self._settings = Settings(workdir.amended(config or default_config(), None, flags))
        is_other = self._made or self._settings.values[ModelFields.module.path]
        self._tuned = None if is_other else hub_checkpoints.fine_tune_at(model)
        self._knows_base = bool(self._settings.values[ModelFields.pretrained.path])
        if self._tuned and not self._study:
            self._configure(self._tuned, flags)
        self.task = self._read_members(members)
        self._given = {
            "model": str(model) if isinstance(model, str | os.PathLike) else "variables",
            "members": loading.name_of(self._settings, members),
            "non_members": non_members and loading.name_of(self._settings, non_members),
            "shadows": shadows and str(shadows),
        }
        self._network, self._variables = self._model(model, "model.module" in flags or bool(config))
        self._suspects = self._gather(non_members)

    def run(self, folder: Path) -> Findings:
        """Attacks the model, and publishes the results in a workdir."""
        with workdir.claim(folder):
            workdir.refuse_study(folder)
            say(loading.describe(self.task, str(self._given["members"])))
            suspects, found, shadows = self._query()
            is_masked = bool(self._made and self._made.serving.output_defense)
            audit = OneModelAudit(
                self.task,
                suspects,
                shadows,
                skips_output_defense=is_masked,
                initial=self._reading_base(suspects.examples),
            )
            source = str(self._given["members"])
            findings = audit.findings(found, source, self._notes, self._doubts)
            publish(folder, findings, self._given, devices.describe())
        return findings

    def _configure(self, tuned: FineTune, flags: Mapping[str, Any]) -> None:
        self._knows_base |= bool(tuned.adapter)
        if not self._knows_base:  # The fine-tune then serves as its own architecture.
            self._settings.values[ModelFields.pretrained.path] = tuned.files.name
            if pretrained.find(tuned.files.name).takes == "texts":
                self._doubts.append(hub_checkpoints.NO_BASE)
        self._doubts += hub_checkpoints.configure(self._settings, tuned, flags)

    def _reading_base(self, records: Examples) -> Callable[[], Found] | None:
        if not self._knows_base:
            return None
        model = self._study.arm.origin.architecture if self._study else self._architecture
        return hub_checkpoints.reading_base(self.task, model, records)

    @functools.cached_property
    def _architecture(self) -> architecture.Architecture:
        return architecture.build(self._settings.model, self.task)

    def _read_members(self, given: Any) -> Task:
        made, study = self._made, self._study
        if study and given is None and not (made and "held_out" in made.summary):
            raise UsageError("The model's training records are missing. Pass them as --members.")
        if study:
            if given is None:
                return study.task
            task, self._notes = records.read_like(self._settings, given, study.task)
        elif made:
            encoding = getattr(made.serving.inputs, "columns", ())
            task = loading.load_task(self._settings, given, encoding)
            if task.answers.kind != made.serving.answers.kind:
                raise UsageError(f"The members are {task.description}, unlike the model's data.")
            task, self._notes = task.in_terms_of(made.serving.answers)
        else:
            task = loading.load_task(self._settings, given)
            if self._tuned:
                task, self._notes = hub_checkpoints.with_its_classes(task, self._tuned)
        return task

    def _model(self, given: Any, trusts_module: bool) -> tuple[Network, Variables]:
        made, study = self._made, self._study
        if study and study.arm.recipe is None:
            raise UsageError(f"The arm {study.arm.settings.name} has no networks. Name another.")
        if not made:
            model = study.arm.origin.architecture if study else self._architecture
            variables = weights.load(given, model, "The checkpoint", notes=self._notes)
            if tuned := self._tuned:
                self._doubts += hub_checkpoints.doubts(tuned, model, self.task)
            if tuned and study and model.source:
                variables = hub_checkpoints.in_order_of(self.task, tuned, model, variables)
                self._notes += hub_checkpoints.classes_of(tuned, self.task)[1]
            task, notes, warnings = self.task.as_seen_by(model.network, variables)
            if study and task.answers != self.task.answers:
                raise UsageError(
                    "The model's outputs are in other units than the shadows'. Leave out --shadows."
                )
            self.task, self._notes = task, self._notes + notes
            self._doubts += warnings
            return model.network, variables
        self._notes += [f"Its folder says: {caution}" for caution in made.summary["cautions"]]
        described = cast(ModuleDescription, made.serving.module)
        if study:
            network = study.arm.origin.architecture.network
            self._compare_recipes(made, study)
        else:
            own = trusts_module and described.options is None and self._settings.model.module
            network = described.network(own or None, self.task.outputs)
        variables = network.from_module(made.variables)
        if network.frozen and digest(network.whole(variables)) != digest(made.variables):
            raise UsageError(
                "The model and the study's models were made from different pretrained weights. "
                "Leave out --shadows, or pass the model's own study."
            )
        described.check(network, variables, self.task.form)
        return network, variables

    def _compare_recipes(self, made: _Made, study: FinishedStudy) -> None:
        encodings = getattr(made.serving.inputs, "columns", ()), study.task.dataset.encoding
        if made.serving.answers != study.task.answers or encodings[0] != encodings[1]:
            raise UsageError(
                "The model and the study's models read their records differently, since they were "
                "made from different data. Leave out --shadows, or pass the model's own study."
            )
        if made.summary["settings"] != study.result.settings:
            self._doubts.append(
                f"The shadows' arm, {study.arm.settings.name}, has other settings than the model "
                "was made with. The attacks are then weaker than they could be."
            )

    def _gather(self, non_members: Any) -> Suspects:
        members, others = _Side.of(self.task), None
        summary = self._made.summary if self._made else {}
        if summary.get("fingerprint") == self.task.fingerprint:  # The whole table of its study.
            rows = ship.rows_of(summary, self.task)
            members, others = trees.take(members, rows.members), trees.take(members, rows.held_out)
        elif len(members.rows) > (trained := summary.get("records", {}).get("train", np.inf)):
            raise UsageError(
                f"There are {len(members.rows):,} members, but the model trained on {trained:,} "
                "records. Pass only those as --members."
            )
        if non_members is not None:
            task, notes = records.read_like(self._settings, non_members, self.task)
            others = self._never_used(_Side.of(task))
            self._notes += notes
            self._doubts += records.doubts(members.examples[0], others.examples[0])
        if others is None:
            raise UsageError("Pass some records that the model never trained on, as --non_members.")
        suspects = Suspects.of(members.examples, others.examples, members.people, others.people)
        if names := self.task.class_names:
            columns = {CLASS_COLUMN: np.array(names)[suspects.examples[1]]}
            suspects = suspects._replace(columns=columns)
        return suspects._replace(rows=np.concatenate([members.rows, others.rows]))

    def _never_used(self, others: "_Side") -> "_Side":
        """Of the records that `protect` was given as held out, the defense used a half."""
        summary = self._made.summary if self._made else {}
        sizes = summary.get("records", {})
        if "held_out" in summary or not sizes.get("reference"):
            return others
        if len(others.rows) != sizes["reference"] + sizes.get("test", 0):
            self._notes.append(
                "The non-members must not include the records that the defense used."
            )
            return others
        self._notes.append(
            "The non-members are as many as `protect` held out, so the half of those that the "
            "defense could use was left out."
        )
        is_test = records.drawn(summary["config"]["seed"], len(others.rows), others.people, 0.5)
        return trees.take(others, np.flatnonzero(is_test))

    def _query(self) -> tuple[Suspects, Found, Shadows | None]:
        suspects, study, variables = self._suspects, self._study, self._variables
        if study and (shared := study.in_pool(suspects)):
            on_pool, rows = shared
            self._notes.append(
                f"Only the {len(rows):,} records that are in the study's pool were audited, since "
                "some shadows trained on each of those."
            )
            return on_pool, *study.on_pool({"variables": variables}, rows)
        found = read_model(self.task, self._network, variables, suspects.examples)
        if not study:
            return suspects, found, None
        return suspects, found, study.shadows_elsewhere(variables, suspects.examples)


class _Side(NamedTuple):
    """The members or the non-members, with each one's place in its source."""

    examples: Examples
    people: np.ndarray | None
    rows: np.ndarray

    @classmethod
    def of(cls, task: Task) -> "_Side":
        dataset = task.dataset
        return cls((dataset.inputs, dataset.labels), dataset.people, dataset.rows)
