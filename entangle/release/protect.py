"""One model in, a defended model out."""

import contextlib
import dataclasses
from collections.abc import Collection
from pathlib import Path
from typing import Any, cast

import jax
import numpy as np
from ml_collections import ConfigDict

from entangle import files, procedures
from entangle.engine.fleet import Fleet, model_key, stream_number
from entangle.engine.procedure import Data, Model
from entangle.engine.stages import Stage
from entangle.errors import NotApplicableError, UsageError, choose
from entangle.models import pretrained
from entangle.numerics import trees
from entangle.release import records as roles
from entangle.release import serving, weights
from entangle.release.utility import utility_of
from entangle.report import cautions
from entangle.report.progress import say
from entangle.results import CONVENTIONS, Protected, Role, as_json
from entangle.settings.fields import FinetuneFields, ScoreFields
from entangle.settings.reading import Settings
from entangle.settings.sweeps import arms_of
from entangle.store import checkpoints, workdir
from entangle.store.memory import MemoryStore
from entangle.study import architecture, loading, plugins
from entangle.study.executor import Executor
from entangle.study.origin import Counts
from entangle.study.planner import Planner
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
    "data.stratify",
    "data.test",
    "data.val",
)


@dataclasses.dataclass(frozen=True)
class _AllRecords:
    """The roster of a single model, which uses every record that it is given."""

    seed: int
    data: Data

    def members(self, models: np.ndarray) -> np.ndarray:
        return np.ones((len(models), trees.length(self.data.pool)), bool)

    def known(self, models: np.ndarray) -> np.ndarray:
        return np.ones((len(models), trees.length(self.data.reference)), bool)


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
        self.task = task = loading.load_task(settings, data)
        shared_model = architecture.build(settings.model, task)
        self._without_members, self._doubts = without_members, list[str]()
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
            self._doubts += [*task.dataset.warnings, *found.notes, *roles.doubts(self.data)]
        counts = Counts(trees.length(self.data.pool), trees.length(self.data.reference))
        # Nothing is kept, so the records need no hash.
        planner = Planner(settings, task, shared_model, self.data, counts, identify=lambda _: "")
        arms = {each.name: each for each in arms_of(settings)}
        if isinstance(arm, _Unnamed):
            arm = next((name for name, each in arms.items() if each.is_candidate), arm)
        self.arm = planner.arm(choose("arm", arm, arms))
        if self.arm.recipe is None:
            raise UsageError(
                f"The arm {arm} is an outside estimator, and protect writes only Flax models. Fit "
                f"{self.arm.settings.used['estimator']} on your data as you usually do."
            )
        self._recipe = self.arm.recipe
        self.origin, self.model = self.arm.origin, self.arm.origin.architecture
        self._check_records()
        self._refuse_unused(planner, overrides)
        self._store, self._was_trained = MemoryStore(), checkpoint is not None
        for stage, variables in self._given(checkpoint, initial):
            self._store.save(stage, [0], {"variables": jax.tree.map(lambda w: w[None], variables)})

    def run(self, output: Path) -> Protected:
        """Writes the folder, whole or not at all, and returns its summary."""
        output = output.resolve()
        checkpoints.require_plain_path(output)
        files.sweep(output.parent)  # A killed run's draft can hold the undefended model.
        if output == Path.cwd():
            raise UsageError("The output is the working directory. Name a new folder in it.")
        if output.exists() and not (output.is_dir() and not any(output.iterdir())):
            raise UsageError(f"{output} already exists. Choose a new --output, or remove it.")
        with files.staged_folder(output) as draft:
            say(loading.describe(self.task, self.source))
            self._compute()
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
        read = set[str]()
        if ranking := self.arm.ranking:
            read = plugins.sets_read(
                cast(procedures.Score, ranking.procedure), ranking.workload, self.origin.counts
            )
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

    def _given(self, checkpoint: Any, initial: Any) -> list[tuple[Stage, Variables]]:
        """The stages whose results the user brings."""
        given, trained = [], None
        if checkpoint is not None:
            if initial is None and not self.model.pretrained:
                raise UsageError(weights.MISSING_INITIAL)
            trained = weights.load(checkpoint, self.model, "The checkpoint")
            given.append((self.origin.base, trained))
        if initial is not None:
            # Not the study's stream, in case the checkpoint came from it.
            key = model_key(self.settings.seed, 0, stream_number("fresh"))
            fresh = self.model.network.init(key, self.data.pool[0][:1])
            start = weights.initial(initial, self.model, self.data.pool[0], fresh)
            given.append((self.origin.initial, jax.device_get(start)))
            if str(initial) == "fresh":
                self._doubts.append(
                    "The initial weights are a fresh draw, not those that training began with."
                )
            elif trained:
                self._doubts += weights.doubts(start, trained)
        return given

    def _compute(self) -> None:
        roster, workload = _AllRecords(self.settings.seed, self.data), self.arm.model.workload
        # Noise that can be replayed from the seed hides nothing.
        secret = [self.arm.model.kind] if self.arm.guarantee else []
        fleet = Fleet(roster, workload.network, workload.data, 1, 1, secret)
        executor, goals = Executor(self._store, fleet, [0]), [self.origin.base, self.arm.model]
        for goal in goals:
            executor.complete([(self.arm.settings.name, goal)])
            if failure := executor.divergence([goal]):
                raise UsageError(f"In the stage {failure[0].kind}, {failure[0].explain_nan()}")

    def _result(self, stage: Stage) -> Model:
        return trees.take(self._store.load(stage, [0]), 0)

    def _write(self, folder: Path) -> None:
        stages = {"model": self.arm.model}
        if not self._was_trained:
            stages |= {} if self.model.pretrained else {"initial": self.origin.initial}
            stages["base"] = self.origin.base
        saved = {
            name: self.model.network.to_module(self._result(stage)["variables"])
            for name, stage in stages.items()
        }
        if mask := self._result(self.arm.model).get("mask"):
            saved["mask"] = mask
        for name, tree in saved.items():
            checkpoints.save(folder / name, tree)
        serving.write(folder, self.task, self.arm, saved["model"])
        if self.model.pretrained:
            source = pretrained.find(cast(str, self.arm.settings.model.pretrained))
            source.save(folder / "transformers", saved["model"])

    def _summary(self) -> Protected:
        sets = {"test": self.data.test} | (
            {} if self._without_members else {"train": self.data.pool}
        )
        sets = {name: records for name, records in sets.items() if trees.length(records)}
        base, defended = self._result(self.origin.base), self._result(self.arm.model)
        before, after = (
            utility_of(self.task, self.model.network, model["variables"], sets, self._people)
            for model in (base, defended)
        )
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
            cautions=self._cautions(),
            classes=self.task.class_names,
            encoding=list(self.task.dataset.encoding),
            config=self.settings.resolved(),
            versions=workdir.versions(),
            target=self.task.target_scaling,
        )

    def _cautions(self) -> list[str]:
        notes = ["This measures utility, not leakage. For that, audit the arm with `entangle run`."]
        notes += self._doubts
        if self.arm.guarantee:
            notes.append(cautions.guarantee(self.arm.guarantee))
        if self.arm.trains_on_reference:
            notes.append("This arm trains on the reference records, and so exposes those.")
        if (defense := self._recipe.defense).masks_outputs:
            name = type(defense).__name__
            notes.append(f"The checkpoint gives raw logits, without {name}'s release step.")
        return notes
