"""Turns each arm's settings into stages."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from entangle import procedures
from entangle.defenses import DEFENSES, CrossFit, Defense, ReferenceDistillation
from entangle.defenses.base import Setting
from entangle.engine.stages import Stage
from entangle.engine.train import Recipe
from entangle.errors import UsageError, choose
from entangle.settings.reading import ArmSettings, Settings
from entangle.study.architecture import Architecture


class Task(NamedTuple):
    """What the planner must know of the data: how many records a model gets, and of what kind."""

    members: int
    known: int
    sequences: bool


@dataclasses.dataclass(frozen=True)
class Arm:
    """A named procedure.

    Attributes:
        model: The stage that makes its models.
        guarantee: Its differential privacy, if it has any.
    """

    settings: ArmSettings
    model: Stage
    guarantee: dict[str, Any] | None = None

    @property
    def recipe(self) -> Recipe:
        """How its last training goes."""
        return vars(self.model.procedure)["recipe"]

    @property
    def has_mask(self) -> bool:
        """Whether it resets any weights."""
        return (
            isinstance(self.model.procedure, procedures.Rewind) and self.model.procedure.count > 0
        )

    @property
    def trains_on_reference(self) -> bool:
        """Whether it exposes the reference set as it does members."""
        return bool(self.recipe.defense.uses_reference or self.recipe.on_reference)


class Planner:
    """Builds stages on one base model, which all arms share with its scores."""

    def __init__(
        self, settings: Settings, architecture: Architecture, recipe: Recipe, task: Task, data: str
    ):
        """`recipe` trains the base model, and `data` identifies the records and their roles."""
        self._architecture, self._recipe, self._task = architecture, recipe, task
        self.shared = ArmSettings(settings, "", {"procedure": None}, {})
        context = {"data": data, "seed": settings["seed"], "model": architecture.identity}
        self.initial = Stage("initial", procedures.Initialize(), context=context)
        self.base = Stage("base", procedures.Train(recipe), {"initial": self.initial})

    def arm(self, settings: ArmSettings) -> Arm:
        """The stages of one arm."""
        builders: dict[str, Callable[[ArmSettings], Arm]] = {
            "base": lambda arm: Arm(arm, self.base),
            "scratch": lambda arm: self._tuned(arm, procedures.Train, {}),
            "rewind": lambda arm: self._reset(arm, arm.get("score"), train=arm.get("train")),
            "remove": lambda arm: self._reset(arm, arm.get("score"), to_zero=True),
            "prune": lambda arm: self._reset(
                arm, arm.get("score", "learnability", inherit=False), to_zero=True, lowest=True
            ),
        }
        build = choose(f"procedure of arms.{settings.series}", settings.procedure, builders)
        arm = build(settings)
        settings.refuse_unused()
        return arm

    def scores(self, name: str, arm: ArmSettings | None = None) -> Stage:
        """The stage that scores the base model, with an arm's settings or the shared ones."""
        arm = arm or self.shared
        choose("score", name, procedures.SCORERS)
        if name == "synflow" and self._task.sequences:
            raise UsageError("The score synflow makes no sense for text. Try movement.")
        fields = {field.name for field in dataclasses.fields(procedures.Score)}
        wanted = sorted(procedures.arguments_of(name) & fields)
        if "reduce" in wanted and arm.get("score_reduce") == "batch":
            wanted.remove("chunk_size")
        procedure = procedures.Score(name, **{key: arm.get(f"score_{key}") for key in wanted})
        return Stage("scores", procedure, {"initial": self.initial, "base": self.base})

    def _reset(self, arm: ArmSettings, score: str, **variant: Any) -> Arm:
        count = round(arm.get("rate") * self._architecture.weights)
        needs = {"base": self.base, "ranking": self.scores(score, arm)}
        return self._tuned(arm, lambda recipe: procedures.Rewind(recipe, count, **variant), needs)

    def _tuned(
        self,
        arm: ArmSettings,
        make: Callable[[Recipe], procedures.Procedure],
        needs: dict[str, Any],
    ) -> Arm:
        recipe = self._recipe.replace(
            defense=self._defense(arm),
            epochs=arm.get("epochs"),
            batch_size=arm.get("batch_size", self._recipe.batch_size),
            # A control that never saw a member would be no control.
            on_reference=arm.get("data", inherit=bool(needs)) == "reference" or None,
        )
        if recipe.learning_rate is not None:  # A finished optimizer brings its own.
            recipe = recipe.replace(learning_rate=arm.get("learning_rate", recipe.learning_rate))
        teacher = self._teacher(recipe.defense)
        setting = self._setting(recipe)
        objection = recipe.defense.objection(setting)
        if recipe.on_reference and (teacher or recipe.defense.uses_reference):
            objection = f"the defense {arm.get('defense')} needs members, not data='reference'"
        if objection:
            raise UsageError(f"In arm {arm.name}, {objection}.")
        recipe = recipe.replace(defense=recipe.defense.calibrated(setting))
        stage = Stage("defended", make(recipe), {"initial": self.initial, **needs, **teacher})
        if guarantee := recipe.defense.guarantee(setting):
            guarantee["covers"] = "fine-tuning" if needs else "training"
        return Arm(arm, stage, guarantee)

    def _defense(self, arm: ArmSettings) -> Defense:
        name = arm.get("defense")
        kind = choose("defense", name, DEFENSES)
        if self._task.sequences and not kind.for_sequences:
            usable = ", ".join(other for other, row in DEFENSES.items() if row.for_sequences)
            raise UsageError(
                f"In arm {arm.name}, the defense {name} needs one label a record, and makes no "
                f"sense for text. Choose from: {usable}."
            )
        # The shared numbers belong to the shared defense: α means something else to each. The form
        # of a loss follows from the data, and so holds for every arm.
        inherit = "defense" not in arm
        given = {
            field.name: arm.get(field.name, field.default, inherit=inherit or field.name == "form")
            for field in dataclasses.fields(kind)
        }
        return kind(**given)

    def _teacher(self, defense: Defense) -> dict[str, Stage]:
        if isinstance(defense, CrossFit):
            by_folds = procedures.LabelByFolds(self._recipe, defense.folds)
            return {"teacher": Stage("teacher", by_folds, {"initial": self.initial})}
        if isinstance(defense, ReferenceDistillation):
            return {"teacher": Stage("teacher", procedures.LabelReference(), {"base": self.base})}
        return {}

    def _setting(self, recipe: Recipe) -> Setting:
        records = max(self._task.known if recipe.on_reference else self._task.members, 1)
        batch_size = min(recipe.batch_size, records)
        return Setting(
            classes=self._architecture.identity["classes"],
            records=records,
            batch_size=batch_size,
            steps=recipe.epochs * (records // batch_size),
            has_batch_norm="batch_stats" in self._architecture.shapes,
        )
