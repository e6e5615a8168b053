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
from entangle.data.statistics import Statistics
from entangle.engine import devices
from entangle.engine.fleet import model_key, stream_number
from entangle.engine.procedure import Data
from entangle.engine.stages import Workload, digest
from entangle.errors import UsageError
from entangle.measure.findings import Findings
from entangle.measure.one_model import (
    AuditedRecords,
    OneModelAudit,
    Shadows,
    joined,
    read_model,
    read_weights,
)
from entangle.models import pretrained
from entangle.models.fine_tunes import FineTune
from entangle.models.network import Network, sample_inputs
from entangle.numerics import trees
from entangle.plan import architecture, loading
from entangle.progress import say
from entangle.release import disclosure, legacy, records, ship
from entangle.release import folder as model_folder
from entangle.release.serving import ModuleDescription, Serving
from entangle.results import CLASS_COLUMN, Json
from entangle.settings.config import Settings, default_config
from entangle.settings.fields import ModelFields
from entangle.store import buckets, ownership, workdir
from entangle.study import finished
from entangle.study.finished import FinishedStudy
from entangle.study.publishing import publish
from entangle.tasks import Task
from entangle.tasks.base import Found
from entangle.types import Examples, Variables
from entangle.weights import hub, reader


@dataclasses.dataclass(frozen=True)
class _Made:
    """A folder that `ship` or `protect` wrote. `summary` is its `ship.json` or `protect.json`."""

    serving: Serving
    variables: Variables
    summary: Json

    @classmethod
    def open(cls, model: Any, study: Path | None) -> "_Made | None":
        """Returns None for anything else, which is then a checkpoint. `study` is its workdir."""
        if not isinstance(model, str | os.PathLike):
            return None
        folder = files.local_path(model).absolute()
        file = next((f for n in (ship.FILE, legacy.FILE) if (f := folder / n).is_file()), None)
        if file is None:
            return None
        serving, variables = model_folder.read(folder)
        if variables is None:
            raise UsageError(
                f"{folder} is for an outside estimator, which it does not hold. Its audit is in "
                f"{ship.FILE}. For another, save its outputs and run: entangle audit OUTPUTS.npz"
            )
        try:
            summary = json.loads(file.read_bytes())
        except ValueError:
            raise UsageError(f"{file} is damaged. Copy the whole folder again.") from None
        if serving.format > 1:
            summary = disclosure.recalled(folder, summary, study and study / ownership.SHIPPED)
        return cls(serving, variables, summary)

    @property
    def encoding(self) -> loading.Encoding:
        return getattr(self.serving.inputs, "columns", ())


def _texts(notices: list[Any]) -> list[str]:
    return [getattr(notice, "text", notice) for notice in notices]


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
        initial: Any = None,
    ):
        folder = buckets.workdir(shadows) if shadows else None
        self._made, self._study = _Made.open(model, folder), None
        self._notes, self._doubts = list[Any](), list[Any]()
        if folder:
            arm = arm or (self._made.summary["arm"] if self._made else None)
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
        self._tuned = None if is_other else hub.fine_tune_at(model)
        self._knows_base = bool(self._settings.values[ModelFields.pretrained.path])
        if self._tuned and not self._study:
            self._configure(self._tuned, flags)
        self._reading = self._study and self._study.reading_of(self._studys_records(self._study))
        self.task = self._read_members(members)
        self._given = {
            "model": str(model) if isinstance(model, str | os.PathLike) else "variables",
            "members": loading.name_of(self._settings, members),
            "non_members": non_members and loading.name_of(self._settings, non_members),
            "shadows": shadows and str(shadows),
        }
        self._network, self._variables = self._model(model, "model.module" in flags or bool(config))
        self._initial = self._known_start(initial)
        self._suspects = self._gather(members, non_members)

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
            ours = audit.measure(found, self._read_weights(suspects.examples, shadows))
            findings = audit.findings(ours, source, _texts(self._notes), _texts(self._doubts))
            publish(folder, findings, self._given, devices.describe())
        return findings

    def _configure(self, tuned: FineTune, flags: Mapping[str, Any]) -> None:
        self._knows_base |= bool(tuned.adapter)
        if not self._knows_base:  # The fine-tune then serves as its own architecture.
            self._settings.values[ModelFields.pretrained.path] = tuned.files.name
            if pretrained.find(tuned.files.name).takes == "texts":
                self._doubts.append(hub.NO_BASE)
        self._doubts += hub.configure(self._settings, tuned, flags)

    def _reading_base(self, records: Examples) -> Callable[[], Found] | None:
        if not self._knows_base:
            return None
        model = self._study.arm.base_model.architecture if self._study else self._architecture
        return hub.reading_base(self.task, model, records)

    def _known_start(self, given: Any) -> Variables | None:
        """Returns θ₀, if the user has it or if anyone can draw it from the folder's seed."""
        encoder, made = self.task.encoder, self._made
        inputs = sample_inputs(encoder.shape, encoder.dtype)
        if made and given is not None:
            raise UsageError("--initial is for a checkpoint, and not for a folder. Leave it out.")
        if made and made.serving.format == 1 and not self._knows_base:
            key = model_key(made.summary["config"]["seed"], 0, stream_number("initial"))
            return self._network.init(key, inputs)
        if given is None or str(given) == "fresh":
            return None
        model = self._study.arm.base_model.architecture if self._study else self._architecture
        records = self.task.dataset.inputs
        return reader.initial(given, model, records, self._variables, notices=self._notes)

    def _read_weights(self, records: Examples, shadows: Shadows | None) -> Found:
        pretrained = self._architecture.pretrained if self._knows_base else None
        data = Data(records, records, records, pretrained)
        workload = Workload(self._network, self._variables, data)
        return read_weights(workload, self._initial, self._variables, records, shadows)

    @functools.cached_property
    def _architecture(self) -> architecture.Architecture:
        return architecture.build(self._settings.model, self.task)

    def _studys_records(self, study: FinishedStudy) -> Task:
        """Returns the records of the shadows' study, as the model encodes them."""
        task, made = study.task, self._made
        if not made:
            return task
        if bool(made.encoding) != bool(task.dataset.encoding) or _kinds_differ(made, task):
            raise UsageError(
                "The model and the study's models read their records differently, since they were "
                "made from different data. Leave out --shadows, or pass the model's own study."
            )
        if made.encoding != task.dataset.encoding:
            task = loading.load_task(self._settings, study.data, made.encoding)
        return task.in_terms_of(made.serving.answers)[0]

    def _read_members(self, given: Any) -> Task:
        made, reading = self._made, self._reading
        is_shipped = made and "held_out" in made.summary
        if given is None and made and "records" not in made.summary:
            raise UsageError(
                "A model with an ε does not say which records it trained on. Pass those as "
                "--members, or the workdir that it was shipped from as --shadows."
            )
        if reading and given is None and not is_shipped:
            raise UsageError("The model's training records are missing. Pass them as --members.")
        if reading:
            if given is None:
                return reading.readings.task
            task, self._notes = records.read_like(self._settings, given, reading.readings.task)
        elif made:
            task = loading.load_task(self._settings, given, made.encoding)
            if task.answers.kind != made.serving.answers.kind:
                raise UsageError(f"The members are {task.description}, unlike the model's data.")
            task, self._notes = task.in_terms_of(made.serving.answers)
        else:
            # A checkpoint has an input for every category.
            task = loading.load_task(self._settings, given, statistics=Statistics())
            if self._tuned:
                task, self._notes = hub.with_its_classes(task, self._tuned)
        return task

    def _model(self, given: Any, trusts_module: bool) -> tuple[Network, Variables]:
        made, study = self._made, self._study
        if study and study.arm.recipe is None:
            raise UsageError(f"The arm {study.arm.settings.name} has no networks. Name another.")
        if not made:
            model = study.arm.base_model.architecture if study else self._architecture
            variables = reader.load(given, model, "The checkpoint", notices=self._notes)
            if tuned := self._tuned:
                self._doubts += hub.doubts(tuned, model, self.task)
            if tuned and study and model.source:
                variables = hub.in_order_of(self.task, tuned, model, variables)
                self._notes += hub.classes_of(tuned, self.task)[1]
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
        if study and self._reading:
            network = self._reading.arm.base_model.architecture.network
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
        described.check(network, variables, self.task.encoder)
        return network, variables

    def _compare_recipes(self, made: _Made, study: FinishedStudy) -> None:
        if made.summary["settings"] != study.result.settings:
            self._doubts.append(
                f"The shadows' arm, {study.arm.settings.name}, has other settings than the model "
                "was made with. The attacks are then weaker than they could be."
            )

    def _gather(self, given: Any, non_members: Any) -> AuditedRecords:
        members, others = _Side.of(self.task, self._as_in_study(given, self.task)), None
        summary = self._made.summary if self._made else {}
        whole = summary.get("inputs_fingerprint", summary.get("fingerprint"))
        is_sorted = "held_out" in summary or "held_out_rows" in summary
        if whole == self.task.fingerprint and is_sorted:  # The whole table that it was made from.
            rows = ship.rows_of(summary, self.task)
            members, others = trees.take(members, rows.members), trees.take(members, rows.held_out)
            others = self._never_used(others)
        elif len(members.rows) > (trained := summary.get("records", {}).get("train", np.inf)):
            raise UsageError(
                f"There are {len(members.rows):,} members, but the model trained on {trained:,} "
                "records. Pass only those as --members."
            )
        if non_members is not None:
            task, notes = records.read_like(self._settings, non_members, self.task)
            others = self._never_used(_Side.of(task, self._as_in_study(non_members, task)))
            self._notes += notes
            self._doubts += records.doubts(members.examples[0], others.examples[0])
        if others is None:
            raise UsageError("Pass some records that the model never trained on, as --non_members.")
        suspects = AuditedRecords.of(
            members.examples, others.examples, members.people, others.people
        )
        self._in_study = suspects._replace(examples=joined(members.in_study, others.in_study))
        if names := self.task.class_names:
            columns = {CLASS_COLUMN: np.array(names)[suspects.examples[1]]}
            suspects = suspects._replace(columns=columns)
        return suspects._replace(rows=np.concatenate([members.rows, others.rows]))

    def _as_in_study(self, given: Any, task: Task) -> Task:
        """Returns the records of `task`, which are from `given`, as the shadows encode them."""
        study = self._study
        if not study or (task.dataset.encoding, task.answers) == (
            study.task.dataset.encoding,
            study.task.answers,
        ):
            return task
        if given is None:
            return study.task
        return records.read_like(self._settings, given, study.task)[0]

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

    def _query(self) -> tuple[AuditedRecords, Found, Shadows | None]:
        suspects, variables = self._suspects, self._variables
        study, reading = self._study, self._reading
        if study and reading and (shared := study.in_pool(reading.readings.task, self._in_study)):
            on_pool, rows = shared
            self._notes.append(
                f"Only the {len(rows):,} records that are in the study's pool were audited, since "
                "some shadows trained on each of those."
            )
            model, from_seed = {"variables": variables}, self._started_from_seed()
            return on_pool, *study.on_pool(reading, model, rows, from_seed=from_seed)
        found = read_model(self.task, self._network, variables, suspects.examples)
        if not (study and reading):
            return suspects, found, None
        both = suspects.examples, self._in_study.examples
        return suspects, found, study.shadows_elsewhere(reading, variables, *both)

    def _started_from_seed(self) -> bool:
        """Whether anyone can draw the model's θ₀, as for every folder of format 1."""
        made = self._made
        return bool(
            made
            and made.serving.format == 1
            and made.summary["config"]["seed"] == self._settings.seed
        )


def _kinds_differ(made: _Made, task: Task) -> bool:
    """Whether a model predicts something else than a task's models. Their units may differ."""
    ours, theirs = made.serving.answers, task.answers
    return ours.kind != theirs.kind or (not ours.target_scaling and ours != theirs)


class _Side(NamedTuple):
    """The members or the non-members, with each one's place in its source.

    Attributes:
        in_study: The same examples, as the shadows encode them.
    """

    examples: Examples
    in_study: Examples
    people: np.ndarray | None
    rows: np.ndarray

    @classmethod
    def of(cls, task: Task, in_study: Task) -> "_Side":
        ours, theirs = task.dataset, in_study.dataset
        return cls(
            (ours.inputs, ours.labels), (theirs.inputs, theirs.labels), ours.people, ours.rows
        )
