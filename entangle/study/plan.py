"""A checked plan: building one raises on any mistake in the config, and trains nothing."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from entangle.attacks import suite
from entangle.attacks.shadows import Design
from entangle.audit import secrets, splits
from entangle.audit.inspection import Inspect
from entangle.data.texts.tokens import inputs_for
from entangle.engine.stages import Stage, digest
from entangle.errors import UsageError
from entangle.procedures import Data
from entangle.report.findings import CLEAN, METHOD
from entangle.settings.reading import Settings
from entangle.study import architecture, doubts, setup
from entangle.study.arms import Planner, Task
from entangle.study.readings import ClassifierReadings, Readings, TextReadings


class Plan:
    """The data in its roles, the network, and every arm's stages.

    Attributes:
        clean_data: The same records with the canaries' true labels, if utility is measured on them.
        clean_queries: By arm, the stage that measures its twin that trained on those.
    """

    def __init__(self, config: ConfigDict, data: Any = None):
        """`data`, a source or `(inputs, labels)`, takes the place of `data.source`."""
        self.settings = settings = Settings(config)
        self.source = setup.name_of(settings, data)
        self.dataset = dataset = setup.load_dataset(settings, data)
        sizes = {name: settings[f"data.{name}"] for name in ("pool", "reference", "test")}
        seed, canaries = settings["seed"], settings["audit.canaries"]
        self.splits = splits.split(seed, dataset, **sizes, canaries=canaries)
        self.assignment = splits.Assignment.of(seed, self.splits, settings["data.validation"])
        self.architecture = architecture.build(settings, dataset)
        self.data = self.splits.data(dataset)._replace(pretrained=self.architecture.pretrained)
        self.readings = self._readings()
        self.clean_data = self._clean_data()
        self.models, self.resamples = range(settings["audit.models"]), settings["audit.resamples"]
        self._recipe = setup.base_recipe(settings, dataset, self.architecture.shapes["params"])
        self.lay_out_stages()
        self.attacks, self.skipped = self.attacks_for(self.design(self.models))

    def lay_out_stages(self) -> None:
        """Builds the stages, whose keys follow from the architecture's identity."""
        self.planner, self.clean_queries = self._planner(self.data), {}
        self.arms = {arm.name: self.planner.arm(arm) for arm in self.settings.arms()}
        if self.clean_data:
            clean = self._planner(self.clean_data)
            self.clean_queries = {
                arm.name: self.readings.stages(clean.arm(arm))[0] for arm in self.settings.arms()
            }
        self.inspection = self.inspection_of(self.arms)

    def inspection_of(self, names: Iterable[str]) -> Stage:
        """The stage that finds the critical weights, as the method's own arm chooses them.

        Without that arm, the others decide if they agree, and else the shared settings do.
        """
        arms = [self.arms[name] for name in names]
        resetting = [arm for arm in arms if arm.has_mask and arm.settings.procedure != "prune"]
        deciding = [arm for arm in resetting if arm.settings.series == METHOD] or resetting
        needs = {name: self.planner.scores(name) for name in ("privacy", "learnability")}
        rate = self.settings["rewind.rate"]
        if len({(a.settings.used["rate"], a.model.needs["ranking"].key) for a in deciding}) == 1:
            arm = deciding[0]
            rate, score = arm.settings.used["rate"], arm.settings.used["score"]
            needs["privacy" if score == "privacy" else "ranking"] = arm.model.needs["ranking"]
        return Stage("inspection", Inspect(rate), {"base": self.planner.base, **needs})

    def _planner(self, data: Data) -> Planner:
        known = int(self.assignment.known(np.arange(1)).sum())
        task = Task(self.assignment.pool // 2, known, self.dataset.kind == "texts")
        identity = digest((data, np.int64(self.assignment.validation)))
        return Planner(self.settings, self.architecture, self._recipe, task, identity)

    def _clean_data(self) -> Data | None:
        mislabeled = self.splits.is_canary.any() and self.dataset.kind != "texts"
        if not (self.settings["audit.clean_utility"] and mislabeled):
            return None
        return self.data._replace(pool=(self.data.pool[0], self.dataset.labels[self.splits.pool]))

    def _readings(self) -> Readings:
        tokenizer, asker = self.dataset.tokenizer, None
        if tokenizer is None:
            # HAMP aside, the label-only attack is too weak and slow to run unasked.
            asked = self.settings["audit.attacks"] or suite.ATTACKS.keys() - {"label_only"}
            wanted = suite.signals_for(
                [*asked, *["label_only"] * self.settings["audit.label_only"]]
            )
            white_box = self.settings["audit.white_box"]
            return ClassifierReadings(self.data, self.assignment, self.dataset, wanted, white_box)
        if count := int(self.splits.is_canary.sum()):
            seed, candidates = self.assignment.seed, self.settings["audit.candidates"]
            labels, asker = secrets.plant(seed, self.data.pool[1], count, tokenizer, candidates)
            self.data = self.data._replace(pool=(inputs_for(labels, tokenizer.start), labels))
        return TextReadings(self.data, self.assignment, tokenizer, asker)

    def design(self, models: range) -> Design:
        """Which of these models train on what."""
        return Design(self.assignment.members(np.array(models)), self.settings["audit.shadows"])

    def attacks_for(self, design: Design) -> tuple[list[str], dict[str, str]]:
        """The attacks that run on at least one arm, and why the other default ones cannot."""
        extras = {name for arm in self.arms.values() for name in self.readings.extras(arm)}
        asked = self.settings["audit.attacks"]
        if asked and self.settings.values["audit.label_only"]:
            asked = tuple(dict.fromkeys([*asked, "label_only"]))
        if asked and self.readings.skipped:
            raise UsageError(" ".join(self.readings.skipped.values()))
        chosen, skipped = suite.select(asked, design, has_population=True, extras=extras)
        for name, arm in self.arms.items():
            if not suite.applicable(chosen, self.readings.extras(arm)):
                raise UsageError(f"None of audit.attacks applies to the arm {name}. Add 'lira'.")
        return chosen, skipped | self.readings.skipped

    def introduction(self) -> str:
        """What was read, in words."""
        return setup.describe(self.dataset, self.source)

    def summary(self, twins: np.ndarray) -> dict[str, Any]:
        """The `data` and `audit` entries of the results."""
        data = {
            "source": self.source,
            "kind": self.dataset.kind,
            "records": len(self.dataset.labels),
            "shape": list(self.dataset.inputs.shape[1:]),
            "classes": len(self.dataset.classes),
            "pool": len(self.splits.pool),
            "reference": len(self.splits.reference),
            "test": len(self.splits.test),
            "canaries": int(self.splits.is_canary.sum()),
            "duplicates": int(twins.sum()),
            "notes": list(self.dataset.notes),
            "warnings": doubts.quantity_as_classes(self.dataset),
        }
        audit = {
            "models": len(self.models),
            "targets": len(self.models),
            "paired": True,
            "weights": self.architecture.weights,
            "attacks": self.attacks,
            "skipped": self.skipped,
            "resamples": self.resamples,
        }
        if self.dataset.kind == "texts" and data["canaries"]:
            audit["candidates"] = self.settings["audit.candidates"]
        utility = CLEAN * bool(self.clean_data) + self.readings.utility
        return {"data": data, "audit": audit, "utility": utility}
