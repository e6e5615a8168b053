"""What all methods start from: the initial weights, the base model, its scores and its recipe."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self, TypeVar, cast

import jax
import optax

from entangle import procedures
from entangle.components import Component, Trait
from entangle.defenses import DEFENSES, Defense, accounting
from entangle.defenses.base import Ensemble, TrainingRun
from entangle.defenses.dpsgd import DEFAULT_EPSILON, DPSGD
from entangle.engine.stages import Data, Stage, Workload
from entangle.engine.train import Recipe, named_optimizer
from entangle.errors import NotApplicableError, UsageError, running_users_code
from entangle.plan import plugins
from entangle.plan.architecture import Architecture
from entangle.results import Guarantee
from entangle.scorers import SCORES
from entangle.settings import components
from entangle.settings.arms import ArmSettings
from entangle.settings.config import Settings
from entangle.settings.fields import TrainFields
from entangle.store.fingerprints import OwnOptimizer
from entangle.tasks import Task
from entangle.types import PyTree

T = TypeVar("T")
_REMEDY = (
    "Name 'muon' or an optax optimizer, such as 'sgd' or 'adamw', or give a transformation or a "
    "function from a learning-rate schedule to one."
)


def plain_recipe(train: TrainFields, task: Task, params: PyTree) -> Recipe:
    """Returns training with no defense. `params` gives the shapes of the weights."""
    weights = train.class_weights
    return Recipe(
        defense=Defense(example_loss=task.example_loss),
        epochs=train.epochs,
        batch_size=train.batch_size,
        augment=(task.can_augment and train.augment) or None,
        class_weights=None if weights == "none" else task.class_weights(weights),
        **_optimizer(train, params),
    )


def _optimizer(train: TrainFields, params: PyTree) -> dict[str, Any]:
    given = train.optimizer
    if isinstance(given, str):
        try:
            named_optimizer(given)
        except LookupError:
            raise UsageError(f"train.optimizer is {given!r}. {_REMEDY}") from None
        return {
            "optimizer": given,
            "learning_rate": train.learning_rate,
            "cuts": train.learning_rate_cuts,
            "momentum": train.momentum if given in ("sgd", "muon") else None,
            "weight_decay": train.weight_decay,
        }
    finished = isinstance(given, optax.GradientTransformation)
    try:
        own = OwnOptimizer.of((lambda _: given) if finished else given, params)
    except Exception as error:  # The user's program.
        raise UsageError(f"train.optimizer fails: {error}. {_REMEDY}") from error
    if finished:
        return {"optimizer": own, "learning_rate": None}
    return {
        "optimizer": own,
        "learning_rate": train.learning_rate,
        "cuts": train.learning_rate_cuts,
    }


class NoisySizes(NamedTuple):
    """Estimates of a training set's size, and the noise multiplier of all its preprocessing."""

    records: int
    people: int
    noise: float


class Counts(NamedTuple):
    """How many members, and how many known non-members, each model gets.

    Attributes:
        noisy: For a model that is published with an ε, what its training takes for the members.
        forgotten: How many of its members are to be forgotten.
    """

    members: int
    known: int
    noisy: NoisySizes | None = None
    forgotten: int = 0


class Defended(NamedTuple):
    """An arm's own training, the stage that labels its data if it needs one, and what it proves."""

    recipe: Recipe
    teacher: dict[str, Stage]
    guarantee: Guarantee | None


class Start(NamedTuple):
    """The arm whose models take the place of the base models.

    Attributes:
        alters_reference: As in `Arm`.
    """

    alters_reference: bool


class BaseModel:
    """The stages that all arms with one model share, and the parts from which they are built.

    Attributes:
        recipe: How the base model trains.
        initial: The stage that draws θ₀.
        trained: The stage that trains it with no defense.
        start: If `trained` is another arm's last stage, that arm.
        before: If its stages leave out the records to forget, the base model that has them.
    """

    start: Start | None = None
    before: "BaseModel | None" = None

    def __init__(
        self,
        settings: Settings,
        task: Task,
        architecture: Architecture,
        data: Data,
        counts: Counts,
        data_identity: str,
    ):
        self.architecture = architecture
        self.task = task
        self.counts = counts
        self._shared = ArmSettings(settings)
        self.workload = Workload(architecture.network, architecture.shapes, data)
        self.recipe = plain_recipe(settings.train, task, architecture.shapes["params"])
        context = {"data": data_identity, "seed": settings.seed, "model": architecture.identity}
        self.initial = Stage("initial", procedures.Initialize(), {}, context, self.workload)
        self.trained = Stage("base", procedures.Train(self.recipe), {"initial": self.initial})
        self._retaining = self.initial
        if counts.forgotten:
            retained = dataclasses.replace(self.workload, data=data.without(2 * counts.forgotten))
            marked = context | {"forget": True}
            self._retaining = dataclasses.replace(self.initial, context=marked, starts=retained)

    @property
    def untreated(self) -> Stage:
        """The stage that trains with no defense, on the records that this one's stages get."""
        return Stage("base", procedures.Train(self.recipe), {"initial": self.initial})

    def forgetting(self) -> Self:
        """Returns this base model, for stages whose members leave out the records to forget.

        A stage takes its records from its first need, which is θ₀. So that stage is replaced by one
        that draws the same weights, and no procedure can overlook the change. `trained` stays.
        """
        if self.before:
            return self
        other = copy.copy(self)
        other.before = self
        other.initial = self._retaining
        other.workload = self._retaining.workload
        other.counts = self.counts._replace(members=self.counts.members - self.counts.forgotten)
        return other

    def scores(self, given: object, arm: ArmSettings | None = None) -> Stage:
        """Returns the stage that scores the base model, with an arm's settings or the config's."""
        name, score = components.score_of(arm or self._shared, given)
        self._require_traits(arm or self._shared, f"the score {name}", score, SCORES)
        procedure = plugins.identified_score(
            procedures.Score(name, score), self.workload, self.counts[:2]
        )
        return Stage("scores", procedure, {"initial": self.initial, "base": self.trained})

    def count(self, rate: float, ranking: Stage) -> int:
        """Returns a share of the weights that a score ranks, as a number."""
        score = cast(procedures.Score, ranking.procedure).score
        ranked = jax.eval_shape(score.leaving_out, self.architecture.shapes["params"])
        return round(rate * sum(w.size for w in jax.tree.leaves(ranked) if w.dtype != bool))

    def plain(self, arm: ArmSettings) -> Recipe:
        """Returns the base model's recipe, with any of the `train` fields that the arm sets."""
        if not arm.overrides("train."):
            return self.recipe
        recipe = plain_recipe(arm.train, self.task, self.architecture.shapes["params"])
        if recipe.augment and self.architecture.network.takes_features:
            raise UsageError(
                f"In arm {arm.name}, only a head trains, on features that are computed once. To "
                "augment the images, set train.augment for the whole study."
            )
        return recipe

    def with_own_pace(self, arm: ArmSettings, recipe: Recipe) -> Recipe:
        """Returns a recipe with the epochs, batch size and learning rate that the arm sets."""
        own = ["epochs", "batch_size"]
        if recipe.learning_rate is not None:  # A finished optimizer brings its own.
            own.append("learning_rate")
        return recipe.replace(**{key: arm.own_or(key, getattr(recipe, key)) for key in own})

    def with_base_defense(self, arm: ArmSettings) -> Self:
        """Returns this base model, or if the arm asks for it, one that trained with a defense."""
        given = arm.rewind.base_defense
        if given is None or given == "none":
            return self
        pace = {key: getattr(self.recipe, key) for key in ("epochs", "batch_size", "learning_rate")}
        own = {"procedure": "scratch", "defense": given} | pace
        earlier = self.before or self
        recipe, teacher, _ = earlier.defended(ArmSettings(arm.shared, arm.series, own), "members")
        needs = {"initial": earlier.initial, **teacher}
        other = copy.copy(self)
        other.trained = Stage("defended", procedures.Train(recipe), needs)
        return other

    def starting_from(self, trained: Stage, start: Start) -> Self:
        """Returns this base model, with another arm's models as the trained ones."""
        other = copy.copy(self)
        other.trained = trained
        other.start = start
        return other

    def settings_of(self, arm: ArmSettings, kind: type[components.C]) -> components.C:
        """Returns the settings of an arm's method, and refuses data that it cannot take."""
        self._require_traits(arm, f"the procedure {arm.procedure}", kind(), {})
        return components.of_method(arm, kind)

    def defended(self, arm: ArmSettings, data: str, *, calibrates: bool = False) -> Defended:
        """Returns the arm's training with its defense, on the `"members"` or the `"reference"`.

        With `calibrates`, an ε also pays for a calibration after it.
        """
        name, defense = components.defense_of(arm, self.task.default_defense)
        self._require_traits(arm, f"the defense {name}", defense, DEFENSES)
        defense = defense.replace(example_loss=self.task.example_loss)
        recipe = self.plain(arm)
        recipe = recipe.replace(
            epochs=arm.finetune.epochs,
            batch_size=arm.record("batch_size", arm.finetune.batch_size or recipe.batch_size),
            on_reference=data == "reference" or None,
        )
        if recipe.learning_rate is not None:  # A finished optimizer brings its own.
            rate = arm.finetune.learning_rate or recipe.learning_rate
            recipe = recipe.replace(learning_rate=arm.record("learning_rate", rate))
        if recipe.on_reference and (defense.teacher() or defense.uses_reference):
            raise UsageError(
                f"In arm {arm.name}, the defense {name} needs members, not data='reference'."
            )
        if self.counts.noisy:
            recipe = recipe.replace(sizes=self.counts.noisy[:2])
        run = self.run_of(recipe)
        if calibrates and isinstance(defense, DPSGD):
            noise = accounting.calibration_noise(defense.epsilon or DEFAULT_EPSILON, defense.delta)
            run = run._replace(calibration_noise=noise)
        _in_arm(arm, name, lambda: defense.check(run))
        defense = _in_arm(arm, name, lambda: defense.calibrated(run))
        guarantee = _in_arm(arm, name, lambda: defense.guarantee(run))
        if guarantee and not guarantee.unit and self.workload.data.people is not None:
            guarantee = dataclasses.replace(guarantee, unit="row")
        defense = plugins.identified_defense(defense, self.workload, run, self.counts.known)
        return Defended(recipe.replace(defense=defense), self._teacher(defense), guarantee)

    def _teacher(self, defense: Defense) -> dict[str, Stage]:
        teacher = defense.teacher()
        if not teacher:
            return {}
        recipe = self.recipe.replace(epochs=teacher.epochs or self.recipe.epochs)
        if isinstance(teacher, Ensemble):
            together = procedures.TrainEnsemble(recipe, teacher.folds, teacher.with_reference)
            return {"teacher": Stage("teacher", together, {"initial": self.initial})}
        if teacher.folds is None:
            base = self.untreated if self.before else self.trained
            return {"teacher": Stage("teacher", procedures.LabelReference(), {"base": base})}
        return {"teacher": self.labeled_by_folds(recipe, teacher.folds)}

    def labeled_by_folds(self, recipe: Recipe, folds: int) -> Stage:
        """Returns the stage that gives each member the logits of a model that never saw it."""
        people = self.workload.data.people
        most = 1 if people is None else people.shape[1]
        if most > 1 and self.counts.members * (1 - 1 / folds) < 4 * most:
            raise UsageError(
                f"One person has {most:,} rows, too many of a model's {self.counts.members:,} to "
                "keep out of a teacher's folds. Keep fewer rows of each person."
            )
        return Stage("teacher", procedures.LabelByFolds(recipe, folds), {"initial": self.initial})

    def run_of(self, recipe: Recipe) -> TrainingRun:
        """Describes a training by a recipe."""
        records = max(self.counts.known if recipe.on_reference else self.counts.members, 1)
        table = self.workload.data.people
        pool = self.workload.data.eligible
        people = None if table is None or recipe.on_reference else len(table) * records // pool
        noisy = self.counts.noisy
        if noisy:
            records = noisy.records
            people = people and noisy.people
        batch_size = min(recipe.batch_size, records)
        return TrainingRun(
            classes=self.task.outputs,
            records=records,
            batch_size=batch_size,
            steps=recipe.epochs * (records // batch_size),
            has_images=self.task.can_augment,
            has_batch_norm="batch_stats" in self.architecture.shapes,
            people=people,
            preprocessing_noise=noisy.noise if noisy else None,
            hidden_layers=self.workload.network.hidden_layers(self.architecture.shapes["params"]),
        )

    def _require_traits(
        self,
        arm: ArmSettings,
        what: str,
        component: Component,
        built_in: Mapping[str, type[Component]],
    ) -> None:
        offered = set(self.task.traits) | ({Trait.FORGOTTEN} if self.before else set())
        lacking = [trait for trait in component.requires if trait not in offered]
        if Trait.FORGOTTEN in lacking:
            raise UsageError(
                f"In arm {arm.name}, {what} needs {Trait.FORGOTTEN}. Give the arm forget=True, and "
                "set audit.forget."
            )
        if lacking:
            usable = [name for name, kind in built_in.items() if offered.issuperset(kind.requires)]
            remedy = f"Choose from: {', '.join(usable)}." if usable else "Remove the arm."
            raise NotApplicableError(
                f"In arm {arm.name}, {what} needs {lacking[0]}, and makes no sense for "
                f"{self.task.kind}. {remedy}"
            )


def _in_arm(arm: ArmSettings, defense: str, call: Callable[[], T]) -> T:
    """Calls one of a defense's methods, and names the arm in any error that it raises."""
    with running_users_code(f"In arm {arm.name}, the defense {defense}", "Check its methods."):
        try:
            return call()
        except ValueError as error:
            kind = NotApplicableError if isinstance(error, NotApplicableError) else UsageError
            raise kind(f"In arm {arm.name}, {str(error).rstrip('.')}.") from error
