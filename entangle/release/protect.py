"""One model in, a defended model out."""

import contextlib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from entangle import files
from entangle.engine.fleet import model_key, stream_number
from entangle.engine.stages import Stage
from entangle.errors import NotApplicableError, UsageError, choose
from entangle.numerics import trees
from entangle.release import hub_checkpoints, single, weights
from entangle.release import records as roles
from entangle.release.utility import utility_of
from entangle.report.progress import say
from entangle.results import CONVENTIONS, LeakageChange, Protected, Role, as_json
from entangle.settings.fields import FinetuneFields, ScoreFields
from entangle.settings.reading import Settings
from entangle.settings.sweeps import arms_of
from entangle.store import checkpoints, workdir
from entangle.store.memory import MemoryStore
from entangle.study import architecture, loading
from entangle.study.one_model import OneModelAudit, Suspects, read_model
from entangle.study.origin import Counts
from entangle.study.planner import Planner, own_architecture
from entangle.types import Variables


class _Unnamed(str):
    """Tells the default apart from the same name when a user gives it."""


#: Stands for the config's candidate, and in a config without one, for the customary name.
DEFAULT_ARM: str = _Unnamed(
    next(n for n, custom in CONVENTIONS.items() if custom.role == Role.CANDIDATE)
)
#: The version of `protect.json` and of the folder that it is in.
FORMAT = 1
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
        arm: str,
        data: Any = None,
        held_out: Any = None,
        checkpoint: Any = None,
        initial: Any = None,
        without_members: bool = False,
        overrides: Collection[str] = (),
    ):
        self.settings = settings = Settings(config)
        self.source = loading.name_of(settings, data)
        self._without_members, self._doubts = without_members, list[str]()
        # A user's own module may have safetensors too.
        tuned = None if settings.model.module else hub_checkpoints.fine_tune_at(checkpoint)
        if tuned:
            self._doubts += hub_checkpoints.configure(settings, tuned, overrides)
        task = loading.load_task(settings, data)
        if tuned:
            task, notes = hub_checkpoints.with_its_classes(task, tuned)
            self._doubts += notes
        shared_model = architecture.build(settings.model, task)
        arms = {each.name: each for each in arms_of(settings)}
        if isinstance(arm, _Unnamed):
            arm = next((name for name, each in arms.items() if each.is_candidate), arm)
        chosen = choose("arm", arm, arms)
        trained = None
        if checkpoint is not None:
            model = own_architecture(chosen, task) or shared_model
            trained = weights.load(checkpoint, model, "The checkpoint", notes=self._doubts)
            self._doubts += hub_checkpoints.doubts(tuned, model, task) if tuned else []
            task, notes, warnings = task.as_seen_by(model.network, trained)
            self._doubts += [*warnings, *notes]
        self.task = task
        if without_members:
            if checkpoint is None or held_out is not None:
                raise UsageError(
                    "Without members, pass a checkpoint, and the non-members as the data, not as "
                    "held-out records."
                )
            settings.values[FinetuneFields.data.path] = "reference"
            if settings.score.name == "privacy":
                settings.values[ScoreFields.name.path] = "movement"
            self.data, self._people, _ = roles.without_members(settings, task.dataset)
        else:
            found = roles.with_members(settings, task, held_out, checkpoint is not None)
            self.data, self._people = found.data, found.people
            self._doubts += [*task.dataset.warnings, *found.notes]
        counts = Counts(trees.length(self.data.pool), trees.length(self.data.reference))
        # Nothing is kept, so the records need no hash.
        planner = Planner(settings, task, shared_model, self.data, counts, identify=lambda _: "")
        self.arm = planner.arm(chosen)
        if self.arm.recipe is None:
            raise UsageError(
                f"The arm {arm} is an outside estimator, and protect writes only Flax models. "
                "Audit it in a study, and then entangle.ship returns it fitted."
            )
        self._recipe = self.arm.recipe
        self.origin, self.model = self.arm.origin, self.arm.origin.architecture
        self._check_records()
        self._refuse_unused(planner, overrides)
        self._store, self._was_trained = MemoryStore(), checkpoint is not None
        for stage, variables in self._given(trained, initial):
            self._store.put_one(stage, {"variables": variables})

    def run(self, output: Path) -> Protected:
        """Writes the folder, whole or not at all, and returns its summary."""
        with single.new_folder(output) as draft:
            say(loading.describe(self.task, self.source))
            single.train(
                self.arm, self.settings.seed, self._store, [self.origin.base, self.arm.model]
            )
            self._write(draft)
            summary = self._summary()
            (draft / "protect.json").write_text(files.to_json(as_json(summary)), encoding="utf-8")
        return summary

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
        read = single.sets_scored(self.arm)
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
                raise UsageError(weights.MISSING_INITIAL)
            if initial is None and not self._starts_pretrained:
                self._doubts.append(hub_checkpoints.unknown_start(self.model))
            given.append((self.origin.base, trained))
        if initial is not None:
            # Not the study's stream, in case the checkpoint came from it.
            key = model_key(self.settings.seed, 0, stream_number("fresh"))
            fresh = self.model.network.init(key, self.data.pool[0][:1])
            start = weights.initial(
                initial, self.model, self.data.pool[0], fresh, notes=self._doubts
            )
            given.append((self.origin.initial, jax.device_get(start)))
            if str(initial) == "fresh":
                self._doubts.append(
                    "The initial weights are a fresh draw, not those that training began with."
                )
            elif trained:
                self._doubts += weights.doubts(start, trained)
        return given

    def _write(self, folder: Path) -> None:
        defended, earlier = self._store.one(self.arm.model), {}
        single.write_model(folder, self.arm, defended["variables"])
        if not self._was_trained:
            earlier = {} if self._starts_pretrained else {"initial": self.origin.initial}
            earlier["base"] = self.origin.base
        for name, stage in earlier.items():
            variables = self._store.one(stage)["variables"]
            checkpoints.save(folder / name, self.model.network.to_module(variables))
        if mask := defended.get("mask"):
            checkpoints.save(folder / "mask", mask)

    def _summary(self) -> Protected:
        sets = {"test": self.data.test} | (
            {} if self._without_members else {"train": self.data.pool}
        )
        sets = {name: records for name, records in sets.items() if trees.length(records)}
        base, defended = map(self._store.one, (self.origin.base, self.arm.model))
        before, after = (
            utility_of(self.task, self.model.network, model["variables"], sets, self._people)
            for model in (base, defended)
        )
        leakage, doubts = self._leakage(base["variables"], defended["variables"])
        sizes = {name: trees.length(records) for name, records in sets.items()}
        return Protected(
            format=FORMAT,
            arm=self.arm.settings.name,
            settings=self.arm.settings.used,
            privacy=self.arm.guarantee,
            records={"reference": trees.length(self.data.reference), **sizes},
            weights=self.model.weights,
            masked=int(sum(map(np.sum, jax.tree.leaves(defended.get("mask"))))),
            before={name: estimate.interval() for name, estimate in before.items()},
            after={name: estimate.interval() for name, estimate in after.items()},
            change={name: (after[name] - before[name]).interval() for name in before},
            cautions=[*doubts, *self._doubts, *single.cautions_about(self.arm)],
            classes=self.task.class_names,
            encoding=list(self.task.dataset.encoding),
            config=self.settings.resolved(),
            versions=workdir.versions(),
            target=self.task.target_scaling,
            leakage=leakage,
        )

    def _leakage(self, *models: Variables) -> tuple[LeakageChange | None, list[str]]:
        """Audits the model before and after. The reference set is out, since the arm used it."""
        if self._without_members:
            return None, ["Leakage was not measured, since that takes the training data."]
        people = self._people.get("train"), self._people.get("test")
        suspects = Suspects.of(self.data.pool, self.data.test, *people)
        if shortage := suspects.shortage():
            return None, [f"Leakage was not measured. {shortage} Hold out more records."]
        initial = hub_checkpoints.reading_base(self.task, self.model, suspects.examples)
        audit = OneModelAudit(self.task, suspects, initial=initial)
        before, after = (
            audit.measure(read_model(self.task, self.model.network, variables, suspects.examples))
            for variables in models
        )
        found = LeakageChange(
            audit.description, before.worst, after.worst, after.minus(before).leakage
        )
        return found, audit.doubts(before)
