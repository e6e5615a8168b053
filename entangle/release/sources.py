"""Finds and reads the network that is to be audited, with its records and its settings."""

import dataclasses
import functools
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from ml_collections import ConfigDict

from entangle import files
from entangle.data.statistics import Statistics
from entangle.engine.fleet import model_key, stream_number
from entangle.engine.stages import digest
from entangle.errors import UsageError
from entangle.measure import one_model
from entangle.measure.one_model import AuditedRecords, Shadows
from entangle.messages import Notice, note, warning
from entangle.models import pretrained
from entangle.models.fine_tunes import FineTune
from entangle.models.network import Network, sample_inputs
from entangle.plan import architecture, loading
from entangle.plan.architecture import Architecture
from entangle.release import disclosure, legacy, records, ship
from entangle.release import folder as model_folder
from entangle.release.serving import ModuleDescription, Serving
from entangle.results import Guarantee
from entangle.settings.config import Settings, default_config
from entangle.settings.fields import FIELDS, ModelFields
from entangle.store import buckets, ownership, workdir
from entangle.study import finished
from entangle.study.finished import FinishedStudy
from entangle.study.shadows import Reading
from entangle.tasks import Task
from entangle.tasks.utility import Responses
from entangle.types import Json, PathLike, Source, Variables
from entangle.weights import hub, reader

#: A folder's own config takes these from one that is given with it.
_OF_THE_AUDIT = (
    *("seed", "audit.attacks", "audit.by", "audit.models", "audit.resamples", "audit.utility"),
    *("audit.white_box", "audit.label_only", "run.devices", "run.models_per_device"),
    *("audit.sensitive", "audit.spans", "audit.temperature", "audit.top_k", "audit.top_p"),
)
#: With a study's shadows, only these can differ from the study's.
_OF_ITS_FIGURES = "audit.by", "audit.resamples"


@dataclasses.dataclass(frozen=True)
class Folder:
    """A folder that `ship` or `protect` wrote. `summary` is its `ship.json` or `protect.json`."""

    serving: Serving
    variables: Variables
    summary: Json

    @classmethod
    def open(cls, model: object, study: Path | None) -> "Folder | None":
        """Returns None for anything else, which is then a checkpoint. `study` is its workdir."""
        if not isinstance(model, str | os.PathLike):
            return None
        path = files.local_path(model).absolute()
        file = next(filter(Path.is_file, (path / ship.FILE, path / legacy.FILE)), None)
        if file is None:
            return None
        serving, variables = model_folder.read(path)
        if variables is None:
            raise UsageError(
                f"{path} is for an outside estimator, which it does not hold. Its audit is in "
                f"{ship.FILE}. For another, save its outputs and run: entangle audit OUTPUTS.npz"
            )
        try:
            summary = json.loads(file.read_bytes())
        except ValueError:
            raise UsageError(f"{file} is damaged. Copy the whole folder again.") from None
        if serving.format > 1:
            summary = disclosure.recalled(path, summary, study and study / ownership.SHIPPED)
        return cls(serving, variables, summary)

    @property
    def encoding(self) -> tuple[Json, ...]:
        """How a table's columns become its inputs."""
        return getattr(self.serving.inputs, "columns", ())

    @property
    def guarantee(self) -> Guarantee | None:
        """Its ε, if that covers the whole folder, as none of format 1 does."""
        stated = self.summary.get("privacy")
        return Guarantee(**stated) if stated and self.serving.format > 1 else None

    @property
    def public_seed(self) -> int | None:
        """The seed from which anyone can draw its θ₀, as for every folder of format 1."""
        return self.summary["config"]["seed"] if self.serving.format == 1 else None

    def variables_for(self, network: Network) -> Variables:
        """Returns its variables in a network's form, whose frozen ones must be its own."""
        variables = network.from_module(self.variables)
        if network.frozen and digest(network.whole(variables)) != digest(self.variables):
            raise UsageError(
                "The model and the shadows were made from different pretrained weights. Pass "
                "--shadows=none, or the model's own study."
            )
        return variables


class GivenModel(NamedTuple):
    """The audited model, with its members in its own terms.

    Attributes:
        architecture: What a checkpoint was read as, or a folder's if it has a pretrained base.
    """

    task: Task
    network: Network
    variables: Variables
    architecture: Architecture | None


@dataclasses.dataclass(frozen=True)
class Sources:
    """Where the model and its records are from. Reading them adds to `notices`.

    Attributes:
        tuned: The checkpoint's files, if it is a fine-tune in the hub's format.
        knows_base: Whether it has a pretrained base that is at hand.
        study: That of the shadows, if there are any.
    """

    settings: Settings
    folder: Folder | None
    tuned: FineTune | None
    knows_base: bool
    study: FinishedStudy | None
    notices: list[Notice]

    @functools.cached_property
    def reading(self) -> Reading:
        """The queries of the shadows' study, on its records as the model encodes them."""
        study = cast(FinishedStudy, self.study)
        task = study.task
        if not self.folder:
            return study.reading_of(task)
        answers = self.folder.serving.answers
        # Their units may differ.
        predicts_alike = answers.kind == task.answers.kind and (
            answers.target_scaling or answers == task.answers
        )
        if bool(self.folder.encoding) != bool(task.dataset.encoding) or not predicts_alike:
            raise UsageError(
                "The model and the study's models read their records differently, since they were "
                "made from different data. Leave out --shadows, or pass the model's own study."
            )
        if self.folder.encoding != task.dataset.encoding:
            task = loading.load_task(self.settings, study.data, self.folder.serving.inputs)
        return study.reading_of(task.in_terms_of(answers)[0])

    def read_members(self, given: Source | None, others: Source | None) -> Task:
        """Reads the records that the model trained on, or the whole table that those are from."""
        folder = self.folder
        if given is None and folder and "records" not in folder.summary:
            raise UsageError(
                "A model with an ε does not say which records it trained on. Pass those as "
                "--members, or the workdir that it was shipped from as --shadows."
            )
        notices: list[Notice] = []
        if self.study and given is not None:
            task, notices = records.read_like(self.settings, given, self.reading.readings.task)
        elif self.study:
            task = self.reading.readings.task
            if not (folder and "held_out" in folder.summary):
                raise UsageError(
                    "The model's training records are missing. Pass them as --members."
                )
        elif folder:
            task = loading.load_task(self.settings, given, folder.serving.inputs)
            if task.answers.kind != folder.serving.answers.kind:
                raise UsageError(f"The members are {task.description}, unlike the model's data.")
            task, notices = task.in_terms_of(folder.serving.answers)
        else:
            # A checkpoint has an input for every category.
            task = loading.load_task(self.settings, given, statistics=Statistics(), beside=others)
            loading.require_people(task)
            if self.tuned:
                task, notices = hub.with_its_classes(task, self.tuned)
        self.notices.extend(notices)
        return task

    def read_checkpoint(self, given: object, task: Task) -> GivenModel:
        """Reads a model that was trained elsewhere."""
        study = self.study
        model = self._architecture(task)
        variables = reader.load(given, model, "The checkpoint", notices=self.notices)
        if self.tuned:
            self.notices.extend(hub.doubts(self.tuned, model, task))
        if self.tuned and study and model.source:
            variables = hub.in_order_of(task, self.tuned, model, variables)
            self.notices.extend(hub.classes_of(self.tuned, task)[1])
        self.notices.extend(hub.blind_spots(task))
        in_its_units, notices = task.as_seen_by(model.network, variables)
        if study and in_its_units.answers != task.answers:
            raise UsageError(
                "The model's outputs are in other units than the shadows'. Pass --shadows=none."
            )
        self.notices.extend(notices)
        return GivenModel(in_its_units, model.network, variables, model)

    def read_folder(self, folder: Folder, task: Task, trusts_module: bool) -> GivenModel:
        """Reads a model of ours. A module that the folder only names is imported if trusted."""
        for caution in folder.summary["cautions"]:
            self.notices.append(note("folder_caution", f"Its folder says: {caution}"))
        described = cast(ModuleDescription, folder.serving.module)
        if self.study:
            network = self.reading.arm.base_model.architecture.network
        else:
            own = trusts_module and described.options is None and self.settings.model.module
            network = described.network(own or None, task.outputs)
        if self.study and folder.summary["settings"] != self.study.result.settings:
            text = (
                f"The shadows' arm, {self.study.arm.settings.name}, has other settings than the "
                "model was made with. The attacks are then weaker than they could be."
            )
            self.notices.append(warning("other_recipe", text))
        variables = folder.variables_for(network)
        described.check(network, variables, task.encoder)
        return GivenModel(
            task, network, variables, self._architecture(task) if self.knows_base else None
        )

    def read_start(self, given: object, model: GivenModel) -> Variables | None:
        """Returns θ₀, if the user has it or if anyone can draw it from the folder's seed."""
        if self.folder and given is not None:
            raise UsageError("--initial is for a checkpoint, and not for a folder. Leave it out.")
        if self.folder and self.folder.public_seed is not None and not self.knows_base:
            encoder = model.task.encoder
            key = model_key(self.folder.public_seed, 0, stream_number("initial"))
            return model.network.init(key, sample_inputs(encoder.shape, encoder.dtype))
        if given is None or str(given) == "fresh" or not model.architecture:
            return None
        inputs = model.task.dataset.inputs
        return reader.initial(
            given, model.architecture, inputs, model.variables, notices=self.notices
        )

    def read_sides(
        self, task: Task, members: Source | None, non_members: Source | None
    ) -> tuple[AuditedRecords, AuditedRecords]:
        """Returns the records to audit, as the model encodes them and as any shadows do."""
        inside = self._encodings(task, members, is_member=True)
        outside = None
        summary = self.folder.summary if self.folder else {}
        whole = summary.get("inputs_fingerprint", summary.get("fingerprint"))
        trained = summary.get("records", {}).get("train", np.inf)
        if whole == task.fingerprint and ("held_out" in summary or "held_out_rows" in summary):
            rows = ship.rows_of(summary, task)  # It is the whole table that it was made from.
            outside = [encoded.held_out(rows.held_out) for encoded in inside]
            inside = [encoded.take(rows.members) for encoded in inside]
        elif inside[0].size > trained:
            raise UsageError(
                f"There are {inside[0].size:,} members, but the model trained on {trained:,} "
                "records. Pass only those as --members, or for a shipped model, its workdir as "
                "--shadows."
            )
        if non_members is not None:
            further, notices = records.read_like(self.settings, non_members, task)
            outside = self._encodings(further, non_members, is_member=False)
            self.notices.extend(notices)
        if outside is None:
            raise UsageError("Pass some records that the model never trained on, as --non_members.")
        unused = self._never_used(outside[0], summary)
        outside = [encoded.take(unused) for encoded in outside]
        if non_members is not None:
            self.notices.extend(records.overlap(inside[0], outside[0]._replace(people=None)))
        return inside[0].followed_by(outside[0]), inside[1].followed_by(outside[1])

    def query(
        self,
        model: GivenModel,
        start: Variables | None,
        audited: AuditedRecords,
        in_study: AuditedRecords,
    ) -> tuple[AuditedRecords, Responses, Shadows | None]:
        """Queries the model and any shadows, on the records that those serve best."""
        study = self.study
        shared = study and study.in_pool(self.reading.readings.task, in_study)
        if study and shared:
            audited, rows = shared
            text = (
                f"Only the {len(rows):,} records that are in the study's pool were audited, since "
                "some shadows trained on each of those."
            )
            self.notices.append(note("only_the_pool", text, count=len(rows)))
            stage = {"variables": model.variables}
            return audited, *study.shadows.beside(stage, rows, reading=self.reading, initial=start)
        examples = audited.examples
        responses = one_model.read_model(model.task, model.network, model.variables, examples)
        if not study:
            return audited, responses, None
        shadows = study.shadows_elsewhere(
            self.reading, model.variables, examples, in_study.examples
        )
        return audited, responses, shadows

    def _architecture(self, task: Task) -> Architecture:
        if self.study:
            return self.study.arm.base_model.architecture
        return architecture.build(self.settings.model, task)

    def _encodings(self, task: Task, given: Source | None, is_member: bool) -> list[AuditedRecords]:
        """Returns the records of `task`, which are from `given`, in both encodings."""
        studied = self.study.task if self.study else task
        if (task.dataset.encoding, task.answers) == (studied.dataset.encoding, studied.answers):
            studied = task
        elif given is not None:
            studied, _ = records.read_like(self.settings, given, studied)
        return [AuditedRecords.of(encoded, is_member=is_member) for encoded in (task, studied)]

    def _never_used(self, others: AuditedRecords, summary: Json) -> np.ndarray:
        """Marks the non-members to keep. Of those that `protect` held out, it used a half."""
        sizes = summary.get("records", {})
        if "held_out" in summary or not sizes.get("reference"):
            return np.ones(others.size, bool)
        if others.size != sizes["reference"] + sizes.get("test", 0):
            text = "The non-members must not include the records that the defense used."
            self.notices.append(note("reference_unknown", text))
            return np.ones(others.size, bool)
        text = (
            "The non-members are as many as `protect` held out, so the half of those that the "
            "defense could use was left out."
        )
        self.notices.append(note("reference_left_out", text))
        return records.drawn(summary["config"]["seed"], others.size, others.people, 0.5)


def locate(
    model: object,
    config: ConfigDict | None,
    flags: Mapping[str, object],
    shadows: PathLike | None,
    arm: str | None,
    data: Source | None,
) -> Sources:
    """Finds what kind of model it is, and the settings that go with it."""
    place = buckets.workdir(shadows) if shadows else None
    folder = Folder.open(model, place)
    study = None
    if place:
        arm = arm or (folder.summary["arm"] if folder else None)
        study = finished.reopen(
            place, config, flags, data=data, arm=arm, changeable=_OF_ITS_FIGURES
        )
        settings = study.plan.settings
        if not study.arm.has_weights:
            raise UsageError(f"The arm {study.arm.settings.name} has no networks. Name another.")
    elif arm or data is not None:
        raise UsageError("An arm and a study's data serve only with --shadows=WORKDIR. Pass that.")
    elif folder:
        stored = workdir.as_config(folder.summary["config"])
        stored.audit.attacks = None  # Those two were for its study, with shadows and other tables.
        stored.audit.by = None
        asked = Settings(config).values if config else {}
        own = {
            key: asked[key] for key in _OF_THE_AUDIT if config and asked[key] != FIELDS[key].default
        }
        settings = Settings(workdir.amended(stored, config, {**own, **flags}))
    else:
        settings = Settings(workdir.amended(config or default_config(), None, flags))
    is_ours_or_flax = folder or settings.values[ModelFields.module.path]
    tuned = None if is_ours_or_flax else hub.fine_tune_at(model)
    knows_base = bool(settings.values[ModelFields.pretrained.path])
    notices = []
    if tuned and not study:
        knows_base |= bool(tuned.adapter)
        if not knows_base:  # The fine-tune then serves as its own architecture.
            settings.values[ModelFields.pretrained.path] = tuned.files.name
        if not knows_base and pretrained.find(tuned.files.name).takes == "texts":
            notices.append(hub.NO_BASE)
        notices += hub.configure(settings, tuned, flags)
    return Sources(settings, folder, tuned, knows_base, study, notices)
