"""One model in, a defended model out."""

import functools
import secrets
from collections.abc import Collection
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from entangle import files, procedures
from entangle.engine.fleet import model_key, stream_number
from entangle.engine.stages import in_order
from entangle.errors import UsageError, choose
from entangle.models import pretrained
from entangle.numerics import trees
from entangle.release import records as roles
from entangle.release import weights
from entangle.report import cautions
from entangle.report.findings import METHOD
from entangle.report.progress import Progress, say
from entangle.settings.reading import Settings
from entangle.stats.intervals import Estimate, Resamples
from entangle.store import checkpoints, workdir
from entangle.study import architecture, readings, setup
from entangle.study.arms import Planner, Task
from entangle.study.executor import work
from entangle.types import Examples, PyTree, Variables

#: The version of `protect.json` and of the folder that it is in.
FORMAT = 1
#: A study's config serves as it is, so the fields that only size an audit are passed over.
_AUDIT_FIELDS = (
    "audit.",
    "run.",
    "frontier.",
    "data.pool",
    "data.reference",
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
        self.source = setup.name_of(settings, data)
        self.dataset = dataset = setup.load_dataset(settings, data)
        self.model = model = architecture.build(settings, dataset)
        self._without_members, self._fresh = without_members, str(initial) == "fresh"
        if without_members:
            if checkpoint is None or held_out is not None:
                raise UsageError(
                    "Without members, pass a checkpoint, and the non-members as the data, not as "
                    "held-out records."
                )
            settings.values["finetune.data"] = "reference"
            if settings["score.name"] == "privacy":
                settings.values["score.name"] = "movement"
            records = roles.without_members(settings, dataset)
            self._doubts = list[str]()
        else:
            records = roles.with_members(settings, dataset, held_out, checkpoint is not None)
            self._doubts = roles.doubts(records)
        self.data = records._replace(pretrained=model.pretrained)
        task = Task(
            trees.length(records.pool), trees.length(records.reference), dataset.kind == "texts"
        )
        recipe = setup.base_recipe(settings, dataset, model.shapes["params"])
        self.planner = Planner(settings, model, recipe, task, data="")
        self.arm = self.planner.arm(choose("arm", arm, {a.name: a for a in settings.arms()}))
        self._check_records()
        self._refuse_unused(arm, overrides)
        self._results = self._given(checkpoint, initial)

    def run(self, output: Path) -> dict[str, Any]:
        """Writes the folder, whole or not at all, and returns its summary."""
        output = output.resolve()
        checkpoints.require_plain_path(output)
        files.sweep(output.parent)  # A killed run's draft can hold the undefended model.
        if output == Path.cwd():
            raise UsageError("The output is the working directory. Name a new folder in it.")
        if output.exists() and not (output.is_dir() and not any(output.iterdir())):
            raise UsageError(f"{output} already exists. Choose a new --output, or remove it.")
        with files.staged_folder(output) as draft:
            say(setup.describe(self.dataset, self.source))
            was_trained = self.planner.base.key in self._results
            self._compute()
            defended = self._results[self.arm.model.key]
            folders = {"model": defended["variables"]}
            if not was_trained:
                if not self.model.pretrained:
                    folders["initial"] = self._results[self.planner.initial.key]["variables"]
                folders["base"] = self._results[self.planner.base.key]["variables"]
            for name, variables in folders.items():
                checkpoints.save(draft / name, self.model.network.to_module(variables))
            if "mask" in defended:
                checkpoints.save(draft / "mask", defended["mask"])
            if self.model.pretrained:
                merged = self.model.network.to_module(defended["variables"])
                pretrained.find(self.settings["model.pretrained"]).save(
                    draft / "transformers", merged
                )
            summary = self._summary(defended)
            (draft / "protect.json").write_text(files.to_json(summary), encoding="utf-8")
        return summary

    def _refuse_unused(self, arm: str, overrides: Collection[str]) -> None:
        for path in filter(self.settings.is_unread, overrides):
            if path.startswith(("score.", "rewind.", "finetune.")):
                raise UsageError(
                    f"{path} is set, but the arm {arm} does not use it. Leave it out, or choose "
                    "another --arm."
                )
        if arm != METHOD:  # A study's shared settings may be there for its other arms.
            for other in self.settings.arms():
                self.planner.arm(other)
        self.settings.refuse_unused(_AUDIT_FIELDS + ("score.", "rewind.") * (arm != METHOD))

    def _check_records(self) -> None:
        scorer = self.arm.settings.used.get("score")
        wanted = procedures.arguments_of(scorer) if scorer else set()
        if self._without_members and ("members" in wanted or not self.arm.recipe.on_reference):
            raise UsageError(
                f"The arm {self.arm.settings.name} needs the training data. Without it, choose a "
                "rewinding arm with the score movement, synflow or magnitude."
            )
        needs_others = "reference" in wanted or self.arm.trains_on_reference
        if needs_others and not trees.length(self.data.reference):
            raise UsageError(
                f"The arm {self.arm.settings.name} needs records that the model never trained on. "
                "Pass some as --held_out=SOURCE, or rewind by --config.score.name=learnability."
            )

    def _given(self, checkpoint: Any, initial: Any) -> dict[str, PyTree]:
        given = {}
        if checkpoint is not None:
            if initial is None and not self.model.pretrained:
                raise UsageError(weights.MISSING_INITIAL)
            given[self.planner.base.key] = weights.load(checkpoint, self.model, "The checkpoint")
        if initial is not None:
            # Not the study's stream, in case the checkpoint came from it.
            fresh = self.model.network.init(self._key("fresh"), self.data.pool[0][:1])
            start = weights.initial(initial, self.model, self.data.pool[0], fresh)
            given[self.planner.initial.key] = start
            if self._fresh:
                self._doubts.append(
                    "The initial weights are a fresh draw, not those that training began with."
                )
            elif checkpoint is not None:
                self._doubts += weights.doubts(start, given[self.planner.base.key])
        return {key: {"variables": variables} for key, variables in given.items()}

    def _key(self, stream: str) -> jax.Array:
        if stream == "defended" and self.arm.guarantee:  # Noise that can be replayed hides nothing.
            return jax.random.fold_in(jax.random.key(secrets.randbits(31)), secrets.randbits(31))
        return model_key(self.settings["seed"], 0, stream_number(stream))

    def _compute(self) -> None:
        stages = in_order([self.planner.base, self.arm.model])
        stages = [stage for stage in stages if stage.key not in self._results]
        with Progress(sum(map(work, stages))) as progress:
            for stage in stages:
                earlier = {name: self._results[needed.key] for name, needed in stage.needs.items()}
                with progress.step(stage.kind, work(stage)):
                    arguments = stage.procedure, self._key(stage.kind), self.data, earlier
                    result = jax.device_get(_call(self.model.network, *arguments))
                if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(result)):
                    raise UsageError(f"The stage {stage.kind} gave NaN. {stage.remedy}")
                self._results[stage.key] = result

    def _summary(self, defended: dict[str, PyTree]) -> dict[str, Any]:
        sets = {"test": self.data.test} | (
            {} if self._without_members else {"train": self.data.pool}
        )
        sets = {name: records for name, records in sets.items() if trees.length(records)}
        base = self._results[self.planner.base.key]
        before, after = (
            {
                f"{name}_{measure}": estimate
                for name, records in sets.items()
                for measure, estimate in self._utility(model["variables"], records).items()
            }
            for model in (base, defended)
        )
        return {
            "format": FORMAT,
            "arm": self.arm.settings.name,
            "settings": self.arm.settings.used,
            "privacy": self.arm.guarantee,
            "records": {"reference": trees.length(self.data.reference)}
            | {name: trees.length(records) for name, records in sets.items()},
            "weights": self.model.weights,
            "masked": int(sum(map(np.sum, jax.tree.leaves(defended.get("mask"))))),
            "before": {name: estimate.figure() for name, estimate in before.items()},
            "after": {name: estimate.figure() for name, estimate in after.items()},
            "change": {name: (after[name] - before[name]).figure() for name in before},
            "cautions": self._cautions(),
            "classes": None if self.dataset.kind == "texts" else list(self.dataset.classes),
            "encoding": list(self.dataset.encoding),
            "config": self.settings.resolved(),
            "versions": workdir.versions(),
        }

    def _utility(self, variables: Variables, records: Examples) -> dict[str, Estimate]:
        query = readings.plain_query(self.dataset)
        read = jax.device_get(_read(self.model.network, query, variables, records))
        resamples = Resamples.draw(0, np.zeros(1), trees.length(records), 500)
        return query.utility(lambda suffix: resamples.mean(read[suffix][None]))

    def _cautions(self) -> list[str]:
        notes = ["This measures utility, not leakage. For that, audit the arm with `entangle run`."]
        notes += self._doubts
        if self.arm.guarantee:
            notes.append(cautions.guarantee(self.arm.guarantee))
        if self.arm.trains_on_reference:
            notes.append("This arm trains on the reference records, and so exposes those.")
        if self.arm.recipe.defense.masks_outputs:
            notes.append("The checkpoint gives raw logits, without HAMP's release step.")
        return notes


@functools.partial(jax.jit, static_argnums=0)
def _call(network: Any, procedure: Any, key: Any, data: Any, earlier: Any) -> PyTree:
    return procedure(key, network, data, **earlier)


@functools.partial(jax.jit, static_argnums=0)
def _read(network: Any, query: Any, variables: Variables, records: Examples) -> PyTree:
    return query.read(network, variables, records)
