"""One model in, a defended model out."""

import contextlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from entangle import files
from entangle.data.statistics import Unpooled
from entangle.engine.stages import Stage
from entangle.errors import NotApplicableError, UsageError, choose
from entangle.measure.measures import Measures
from entangle.measure.one_model import AuditedRecords, OneModelAudit, read_model, read_weights
from entangle.models.network import sample_inputs
from entangle.numerics import secret_keys, trees
from entangle.plan import architecture, loading
from entangle.plan.architecture import Architecture
from entangle.plan.planner import Planner, own_architecture
from entangle.progress import say
from entangle.release import disclosure, training
from entangle.release import records as roles
from entangle.release.training import Preprocessed, utility_of
from entangle.results import LeakageChange, Protected, as_json
from entangle.settings.arms import ArmSettings, arms_of
from entangle.settings.config import Settings
from entangle.settings.fields import FinetuneFields, ScoreFields
from entangle.store import checkpoints, workdir
from entangle.store.base import MemoryStore
from entangle.types import Variables
from entangle.weights import hub, reader

#: The version of `protect.json` and of the folder that it is in.
FORMAT = 2
FILE = "protect.json"
#: The whole summary, in the folder that stays private.
KEPT = "figures.json"
#: A study's config serves as it is, so the fields that only size an audit are passed over.
_AUDIT_FIELDS = (
    "audit.",
    "run.",
    "frontier.",
    "data.pool",
    "data.reference",
    "data.sample",
    "data.stratify",
    "data.test",
    "data.val",
)


class Protection:
    """A checked plan for one model. The arguments are those of `entangle.protect`.

    `overrides` names the fields that were set as flags, and so are meant for this very arm.
    """

    def __init__(
        self,
        config: ConfigDict,
        *,
        arm: str | None,
        data: Any = None,
        held_out: Any = None,
        checkpoint: Any = None,
        initial: Any = None,
        without_members: bool = False,
        overrides: Collection[str] = (),
    ):
        self.settings = settings = Settings(config)
        self.source = loading.name_of(settings, data)
        self._without_members, self._doubts = without_members, list[Any]()
        # A user's own module may have safetensors too.
        tuned = None if settings.model.module else hub.fine_tune_at(checkpoint)
        if tuned:
            self._doubts += hub.configure(settings, tuned, overrides)
        # A checkpoint has an input for every category, and was trained on their exact scales.
        own = None if checkpoint is None else Unpooled(settings.data.min_people)
        task = loading.load_task(settings, data, statistics=own)
        if tuned:
            task, notices = hub.with_its_classes(task, tuned)
            self._doubts += notices
        shared_model = architecture.build(settings.model, task)
        arms = {each.name: each for each in arms_of(settings)}
        arm = arm or next((name for name, each in arms.items() if each.is_candidate), "cwrf")
        chosen = choose("arm", arm, arms)
        trained = None
        if checkpoint is not None:
            model = own_architecture(chosen, task) or shared_model
            trained = reader.load(checkpoint, model, "The checkpoint", notices=self._doubts)
            self._doubts += hub.doubts(tuned, model, task) if tuned else []
            task, notes, warnings = task.as_seen_by(model.network, trained)
            self._doubts += [*warnings, *notes]
        if without_members:
            if checkpoint is None or held_out is not None:
                raise UsageError(
                    "Without members, pass a checkpoint, and the non-members as the data, not as "
                    "held-out records."
                )
            settings.values[FinetuneFields.data.path] = "reference"
            if settings.score.name == "privacy":
                settings.values[ScoreFields.name.path] = "movement"
        self._was_trained = checkpoint is not None
        self._has_own_start = initial is not None and str(initial) != "fresh"
        planner, notes = self._plan(Preprocessed(task), shared_model, chosen, held_out)
        if self._was_trained and (task.dataset.encoding or task.target_scaling):
            training.require_common(task, settings.data.min_people)
            notes.append(
                "The folder has the data's exact medians and scales, as the checkpoint needs."
            )
        else:  # Only a planned arm can say whether it has an ε, which its preprocessing must keep.
            published = training.for_publishing(
                settings, data, task, self.arm, has_own_start=self._has_own_start
            )
            if task.dataset.encoding:
                shared_model = architecture.build(settings.model, published.task)
            _, notes = self._plan(published, shared_model, chosen, held_out)
        self._doubts += notes
        if self.arm.recipe is None:
            raise UsageError(
                f"The arm {arm} is an outside estimator, and protect writes only Flax models. "
                "Audit it in a study, and then entangle.ship returns it fitted."
            )
        self._recipe = self.arm.recipe
        self.base_model, self.model = self.arm.base_model, self.arm.base_model.architecture
        self._check_records()
        self._refuse_unused(planner, overrides)
        self._store = MemoryStore()
        for stage, variables in self._given(trained, initial):
            self._store.put_one(stage, {"variables": variables})

    def run(self, output: Path, keep: Path | None = None) -> Protected:
        """Writes the folder, and any folder to `keep`, whole or not at all. Returns the summary."""
        with contextlib.ExitStack() as stack:
            if keep:
                _require_apart(output, keep)
            draft = stack.enter_context(training.new_folder(output))
            kept = keep and stack.enter_context(training.new_folder(keep, "--keep", private=True))
            say(loading.describe(self.task, self.source))
            training.train(self.arm, self._store, [self.base_model.trained, self.arm.model])
            training.write_model(draft, self.arm, self._store.one(self.arm.model)["variables"])
            summary = self._summary()
            content = files.to_json(disclosure.published(summary))
            (draft / FILE).write_text(content, encoding="utf-8")
            disclosure.require_nothing_rare(draft, self.task)
            if kept:
                self._keep(kept, summary)
            disclosure.remember(draft, summary)
        return summary

    def _plan(
        self, published: Preprocessed, model: Architecture, arm: ArmSettings, held_out: Any
    ) -> tuple[Planner, list[str]]:
        """Sorts the records and plans the arm on them. Returns the planner, and any doubts."""
        self.task, settings = published.task, self.settings
        if self._without_members:
            found, notes = roles.without_members(settings, self.task.dataset), []
        else:
            found = roles.with_members(
                settings, self.task, held_out, self._was_trained, privately=bool(published.noisy)
            )
            notes = [*self.task.dataset.warnings, *found.notes]
        self.data, self._people, self._held_out = found.data, found.people, found.held_out
        members, known = trees.length(self.data.pool), trees.length(self.data.reference)
        counts = published.counts(members, self._people.get("train"), known)
        # Nothing is kept, so the records need no hash.
        planner = Planner(settings, self.task, model, self.data, counts, identify=lambda _: "")
        self.arm = planner.arm(arm)
        return planner, notes

    def _refuse_unused(self, planner: Planner, overrides: Collection[str]) -> None:
        for path in filter(self.settings.is_unused, overrides):
            if path.startswith(("score.", "rewind.", "finetune.")):
                raise UsageError(
                    f"{path} is set, but the arm {self.arm.settings.name} does not use it. Leave "
                    "it out, or choose another --arm."
                )
        if self.arm.settings.is_candidate and self.arm.ranking:
            self.settings.refuse_unused(_AUDIT_FIELDS)
            return
        for other in arms_of(self.settings):  # The shared settings may be there for these.
            with contextlib.suppress(NotApplicableError):
                planner.arm(other)
        self.settings.refuse_unused((*_AUDIT_FIELDS, "score.", "rewind."))

    def _check_records(self) -> None:
        read = training.sets_scored(self.arm)
        if self._without_members and ("members" in read or not self._recipe.on_reference):
            raise UsageError(
                f"The arm {self.arm.settings.name} needs the training data. Without it, choose a "
                "rewinding arm with the score movement, synflow or magnitude."
            )
        needs_others = "reference" in read or self.arm.trains_on_reference
        if needs_others and not trees.length(self.data.reference):
            raise UsageError(
                f"The arm {self.arm.settings.name} needs records that the model never trained on. "
                "Pass some as --held_out=SOURCE, or rewind by --config.score.name=learnability."
            )

    @property
    def _starts_pretrained(self) -> bool:
        """Whether all of θ₀ is public, with no adapter or head to draw."""
        return trees.size(self.model.pretrained) == trees.size(self.model.shapes)

    def _given(self, trained: Variables | None, initial: Any) -> list[tuple[Stage, Variables]]:
        """The stages whose results the user brings."""
        given = []
        if trained is not None:
            if initial is None and not self.model.source:
                raise UsageError(reader.MISSING_INITIAL)
            if initial is None and not self._starts_pretrained:
                self._doubts.append(hub.unknown_start(self.model))
            given.append((self.base_model.trained, trained))
        if initial is not None:
            key, encoder = secret_keys.key_of(secret_keys.secret_seed()), self.task.encoder
            fresh = self.model.network.init(key, sample_inputs(encoder.shape, encoder.dtype))
            start = reader.initial(
                initial, self.model, self.data.pool[0], fresh, notices=self._doubts
            )
            given.append((self.base_model.initial, jax.device_get(start)))
            if str(initial) == "fresh":
                self._doubts.append(
                    "The initial weights are a fresh draw, not those that training began with."
                )
            elif trained:
                self._doubts += reader.doubts(start, trained)
        return given

    def _keep(self, folder: Path, summary: Protected) -> None:
        """Writes all that would help an attacker."""
        (folder / KEPT).write_text(files.to_json(as_json(summary)), encoding="utf-8")
        earlier = {}
        if not self._was_trained:
            earlier = {} if self._starts_pretrained else {"initial": self.base_model.initial}
            earlier["base"] = self.base_model.trained
        for name, stage in earlier.items():
            variables = self._store.one(stage)["variables"]
            checkpoints.save(folder / name, self.model.network.to_module(variables))
        if mask := self._store.one(self.arm.model).get("mask"):
            checkpoints.save(folder / "mask", mask)

    def _summary(self) -> Protected:
        sets = {"test": self.data.test} | (
            {} if self._without_members else {"train": self.data.pool}
        )
        sets = {name: records for name, records in sets.items() if trees.length(records)}
        base, defended = map(self._store.one, (self.base_model.trained, self.arm.model))
        before, after = (
            utility_of(self.task, self.model.network, model["variables"], sets, self._people)
            for model in (base, defended)
        )
        leakage, doubts = self._leakage(base["variables"], defended["variables"])
        sizes = {name: trees.length(records) for name, records in sets.items()}
        config = self.settings.resolved()
        config["data"]["source"] = self.source
        return Protected(
            format=FORMAT,
            arm=self.arm.settings.name,
            settings=self.arm.settings.used,
            privacy=training.stated_guarantee(self.arm),
            records={"reference": trees.length(self.data.reference), **sizes},
            weights=self.model.weights,
            masked=int(sum(map(np.sum, jax.tree.leaves(defended.get("mask"))))),
            before={name: estimate.interval() for name, estimate in before.items()},
            after={name: estimate.interval() for name, estimate in after.items()},
            change={name: (after[name] - before[name]).interval() for name in before},
            cautions=[
                *doubts,
                *(getattr(n, "text", n) for n in self._doubts),
                *training.cautions_about(self.arm),
            ],
            classes=self.task.class_names,
            encoding=list(self.task.dataset.encoding),
            config=config,
            versions=workdir.versions(),
            target=self.task.target_scaling,
            leakage=leakage,
            inputs_fingerprint=self.task.fingerprint if self._held_out else None,
            held_out_rows=self._held_out,
        )

    def _leakage(self, *models: Variables) -> tuple[LeakageChange | None, list[str]]:
        """Audits the model before and after. The reference set is out, since the arm used it."""
        if self._without_members:
            return None, ["Leakage was not measured, since that takes the training data."]
        people = self._people.get("train"), self._people.get("test")
        suspects = AuditedRecords.of(self.data.pool, self.data.test, *people)
        if shortage := suspects.shortage():
            return None, [f"Leakage was not measured. {shortage} Hold out more records."]
        initial = hub.reading_base(self.task, self.model, suspects.examples)
        audit = OneModelAudit(self.task, suspects, initial=initial)
        start = (
            self._store.one(self.base_model.initial)["variables"] if self._has_own_start else None
        )

        def measure(variables: Variables) -> Measures:
            found = read_model(self.task, self.model.network, variables, suspects.examples)
            of_weights = read_weights(self.base_model.workload, start, variables, suspects.examples)
            return audit.measure(found, of_weights)

        before, after = map(measure, models)
        found = LeakageChange(
            audit.description, before.worst, after.worst, after.minus(before).leakage
        )
        return found, audit.doubts(before)


def _require_apart(output: Path, keep: Path) -> None:
    first, second = output.resolve(), keep.resolve()
    if first.is_relative_to(second) or second.is_relative_to(first):
        raise UsageError(
            "--output is for publishing and --keep must stay private, so neither can be in the "
            "other. Name two separate folders."
        )
