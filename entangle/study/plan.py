"""A checked plan: building one raises on any mistake in the config, and trains nothing."""

from typing import Any

import numpy as np
from ml_collections import ConfigDict

from entangle.attacks import suite
from entangle.attacks.shadows import Design
from entangle.audit import secrets, splits
from entangle.audit.inspection import Inspect
from entangle.data.tokens import inputs_for
from entangle.errors import UsageError
from entangle.study import architecture, setup
from entangle.study.arms import Planner, Task
from entangle.study.readings import Readings, TextReadings
from entangle.study.settings import Settings
from entangle.study.stages import Stage, digest


class Plan:
    """The data in its roles, the network, and every arm's stages."""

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

        self.models = range(settings["audit.models"])
        known = int(self.assignment.known(np.arange(1)).sum())
        self.planner = Planner(
            settings,
            self.architecture,
            setup.base_recipe(settings, dataset, self.architecture.shapes["params"]),
            Task(self.assignment.pool // 2, known, dataset.kind == "texts"),
            digest((self.data, np.int64(self.assignment.validation))),
        )
        self.arms = {arm.name: self.planner.arm(arm) for arm in settings.arms()}
        scores = {name: self.planner.scores(name) for name in ("privacy", "learnability")}
        self.inspection = Stage(
            "inspection", Inspect(settings["rewind.rate"]), {"base": self.planner.base, **scores}
        )
        self.resamples = settings["audit.resamples"]
        self.attacks, self.skipped = self.attacks_for(self.design(self.models))

    def _readings(self) -> Readings:
        tokenizer, asker = self.dataset.tokenizer, None
        if tokenizer is None:
            return Readings(self.data, self.assignment, self.settings["audit.white_box"])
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
        chosen, skipped = suite.select(asked, design, has_population=True, extras=extras)
        for name, arm in self.arms.items():
            if not suite.applicable(chosen, self.readings.extras(arm)):
                raise UsageError(f"None of audit.attacks applies to the arm {name}. Add 'lira'.")
        return chosen, skipped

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
        return {"data": data, "audit": audit, "utility": self.readings.utility}
