"""Turns each arm's settings into stages."""

import dataclasses
from collections.abc import Callable
from typing import Any

from entangle import procedures, trees
from entangle.audit.inspection import Inspect
from entangle.audit.queries import Query
from entangle.defenses import DEFENSES, Defense
from entangle.errors import UsageError, choose
from entangle.study.settings import ArmSettings, Settings
from entangle.study.setup import Architecture, base_recipe
from entangle.study.stages import Stage
from entangle.train import Recipe


@dataclasses.dataclass(frozen=True)
class Arm:
    """A named procedure: the stage that makes its models, and the one that queries them."""

    settings: ArmSettings
    model: Stage
    signals: Stage


class Planner:
    """Builds stages on one base model, which all arms share with its scores."""

    def __init__(self, settings: Settings, architecture: Architecture, context: dict[str, Any]):
        self._settings, self._classes = settings, architecture.identity["classes"]
        self._weights = trees.size(architecture.shapes["params"])
        self._recipe = base_recipe(settings)
        context = {**context, "seed": settings["seed"], "model": architecture.identity}
        self.initial = Stage("initial", procedures.Initialize(), context=context)
        self.base = Stage("base", procedures.Train(self._recipe), {"initial": self.initial})

    def arm(self, settings: ArmSettings) -> Arm:
        """The stages of one arm."""
        builders: dict[str, Callable[[ArmSettings], Stage]] = {
            "base": lambda _: self.base,
            "scratch": self._scratch,
            "rewind": lambda arm: self._reset(arm, arm.get("score"), train=arm.get("train")),
            "remove": lambda arm: self._reset(arm, arm.get("score"), to_zero=True),
            "prune": lambda arm: self._reset(
                arm, arm.get("score", "learnability", inherit=False), to_zero=True, lowest=True
            ),
        }
        model = choose(f"procedure of arms.{settings.series}", settings.procedure, builders)(
            settings
        )
        settings.refuse_unused()
        return Arm(settings, model, Stage("signals", Query(), {"model": model}))

    def inspection(self) -> Stage:
        """The stage that compares the two scores on the base model."""
        shared = ArmSettings(self._settings, "", {"procedure": None}, {})
        needs = {name: self._scores(shared, name) for name in ("privacy", "learnability")}
        return Stage("inspection", Inspect(shared.get("rate")), {"base": self.base, **needs})

    def _scratch(self, arm: ArmSettings) -> Stage:
        return Stage("defended", procedures.Train(self._tuning(arm)), {"initial": self.initial})

    def _reset(self, arm: ArmSettings, score: str, **variant: Any) -> Stage:
        count = round(arm.get("rate") * self._weights)
        needs = {"initial": self.initial, "base": self.base, "ranking": self._scores(arm, score)}
        return Stage("defended", procedures.Rewind(self._tuning(arm), count, **variant), needs)

    def _scores(self, arm: ArmSettings, name: str) -> Stage:
        choose("score", name, procedures.SCORERS)
        fields = {field.name for field in dataclasses.fields(procedures.Score)}
        wanted = sorted(procedures.arguments_of(name) & fields)
        if "reduce" in wanted and arm.get("score_reduce") == "batch":
            wanted.remove("chunk_size")
        procedure = procedures.Score(name, **{key: arm.get(f"score_{key}") for key in wanted})
        return Stage("scores", procedure, {"initial": self.initial, "base": self.base})

    def _tuning(self, arm: ArmSettings) -> Recipe:
        return self._recipe.replace(
            defense=_defense(arm, self._classes),
            epochs=arm.get("epochs"),
            learning_rate=arm.get("learning_rate", self._recipe.learning_rate),
            batch_size=arm.get("batch_size", self._recipe.batch_size),
        )


def _defense(arm: ArmSettings, classes: int) -> Defense:
    kind = choose("defense", arm.get("defense"), DEFENSES)
    # The shared numbers belong to the shared defense: α means something else to each.
    inherit = "defense" not in arm
    defense = kind(
        **{f.name: arm.get(f.name, f.default, inherit=inherit) for f in dataclasses.fields(kind)}
    )
    if objection := defense.objection(classes):
        raise UsageError(f"In arm {arm.name}, {objection}.")
    return defense
