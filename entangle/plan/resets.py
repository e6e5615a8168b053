"""Plans the arms that reset some of a trained model's weights: rewinding, removal and pruning."""

import abc
import dataclasses
from typing import NamedTuple, cast

import jax

from entangle import directions, masks, procedures, rewinding
from entangle.components import Component, Trait, label
from entangle.engine.stages import Stage, in_order
from entangle.engine.train import Recipe
from entangle.errors import NotApplicableError, UsageError
from entangle.plan import plugins
from entangle.plan.architecture import Architecture
from entangle.plan.arm import Arm, Method
from entangle.plan.base_model import BaseModel
from entangle.settings.arms import ArmSettings
from entangle.tasks import Task

#: A count suits any width, where a share would leave a narrow network next to nothing.
_DIRECTIONS_A_LAYER = 24
#: About as many as that count had in the studies that chose it.
_RECORDS_A_DIRECTION = 64
#: The settings that reach a user's reset only through some of its inputs, and its names for those.
_REACHES_A_RESET = {
    "to_epoch": (("origin",), "given.init_params"),
    "rate": (("mask",), "given.mask"),
    "granularity": (("mask",), "given.mask"),
    "score": (("scores", "mask"), "given.scores or given.mask"),
}


class _Round(NamedTuple):
    """One change and fine-tuning, with the stages that it reads.

    Attributes:
        critical: Whether the weights that it resets are those that the score calls critical.
    """

    procedure: rewinding.Rewind
    scoring: Stage | None
    origin: dict[str, Stage]
    critical: bool


class _FromTrained(Method):
    """Changes a trained model and fine-tunes it with a defense, once or several times."""

    def start_of(self, arm: ArmSettings) -> str | None:
        if "base_defense" in arm:
            _refuse_both(arm, "start_from", "base_defense", "each say which model is rewound")
            return None
        is_named = arm.shared.values["rewind.start_from"] in (arm.name, arm.series)
        return None if is_named and "start_from" not in arm else arm.rewind.start_from

    def plan(self, arm: ArmSettings, base_model: BaseModel) -> Arm:
        turn = 0
        if base_model.start:
            turn = sum(stage.kind == "defended" for stage in in_order([base_model.trained]))
        else:
            base_model = base_model.with_base_defense(arm)
        recipe, teacher, guarantee = base_model.defended(arm, arm.finetune.data)
        procedure, scoring, origin, critical = self.round(arm, base_model, recipe)
        repeats = arm.rewind.repeats or 1
        if repeats > 1 and guarantee and guarantee.epsilon:
            raise NotApplicableError(
                f"In arm {arm.name}, repeats is {repeats}, but the defense's ε would hold for only "
                "one of those fine-tunings. Set repeats=1, or choose another defense."
            )
        model = base_model.trained
        for number in range(turn, turn + repeats):
            needs = {"initial": base_model.initial, "base": model}
            if scoring:
                needs["ranking"] = Stage("scores", _in_turn(scoring, number), dict(needs))
            model = Stage(
                "defended", procedure.replace(turn=number or None), needs | teacher | origin
            )
        guarantee = guarantee and dataclasses.replace(guarantee, covers="fine-tuning")
        is_altered = bool(base_model.start and base_model.start.alters_reference)
        is_exposed = recipe.on_reference or recipe.defense.uses_reference
        return Arm(
            arm,
            base_model,
            model,
            guarantee,
            # The critical weights are those of the base model, which only a first round sees.
            critical=scoring if critical and not base_model.start else None,
            alters_reference=is_altered and not is_exposed,
            granularity=procedure.granularity,
        )

    @abc.abstractmethod
    def round(self, arm: ArmSettings, base_model: BaseModel, recipe: Recipe) -> _Round:
        """Reads the settings of the change."""


class _OfVectors(Component):
    """Tokens would not face the attack that is made for a spectral rewind."""

    requires = (Trait.REAL_INPUTS,)


class Spectral(_FromTrained):
    """Rewinds the directions of each layer's inputs that matter least to the outputs."""

    def round(self, arm: ArmSettings, base_model: BaseModel, recipe: Recipe) -> _Round:
        base_model.settings_of(arm, _OfVectors)
        sizes = _kernel_inputs(base_model.architecture)
        if not sizes:
            raise NotApplicableError(
                f"In arm {arm.name}, 'spectral' needs kernels in Flax's layout, and not the hub's, "
                f"with at most {directions.MOST_INPUTS:,} inputs each. Use 'rewind'."
            )
        if arm.rewind.train == "critical":
            raise UsageError(
                f"In arm {arm.name}, train is 'critical', but 'spectral' takes 'rest' or 'all'."
            )
        kept = arm.rewind.directions
        if kept is None:
            kept = _usual_directions(sizes, base_model.task)
        count = max(sum(sizes) - arm.record("directions", kept), 0)
        procedure = rewinding.RewindDirections(recipe, count, arm.rewind.train)
        return _Round(procedure, None, _origin(arm, base_model), critical=False)


@dataclasses.dataclass(frozen=True)
class Reset(_FromTrained):
    """Resets the base model's weights at one end of a ranking.

    Attributes:
        to_zero: Whether they go to zero and stay there, and not back to θ₀.
        lowest: Whether it resets the lowest scores, and not the highest.
        score: Its score where the arm names none, if that is not the config's.
    """

    to_zero: bool = False
    lowest: bool = False
    score: str | None = None

    def round(self, arm: ArmSettings, base_model: BaseModel, recipe: Recipe) -> _Round:
        score = arm.own_or("score", self.score) if self.score else arm.score.name
        scoring = base_model.scores(score, arm)
        origin = {} if self.to_zero else _origin(arm, base_model)
        procedure = self.procedure(arm, base_model, recipe, scoring, has_origin=bool(origin))
        return _Round(procedure, scoring, origin, procedure.has_mask and not self.lowest)

    def procedure(
        self,
        arm: ArmSettings,
        base_model: BaseModel,
        recipe: Recipe,
        scoring: Stage,
        *,
        has_origin: bool,
    ) -> rewinding.Rewind:
        """A setting at its usual value stays None, so that it shares the usual arm's stages."""
        rate = arm.rewind.rate
        count = base_model.count(rate, scoring)
        procedure = rewinding.Rewind(recipe, count, "rest", self.to_zero, self.lowest)
        granularity = checked_granularity(arm.rewind.granularity, arm, base_model)
        if granularity:
            procedure = procedure.replace(granularity=granularity, rate=rate)
        reset = None if self.to_zero else _own_reset(arm, base_model, has_origin=has_origin)
        if reset:
            return procedure.replace(reset=reset)
        distance = arm.rewind.distance
        return procedure.replace(
            train="rest" if self.to_zero else arm.rewind.train,
            distance=None if distance == 1 else distance,
        )


def suitable_directions(model: Architecture, task: Task) -> int | None:
    """Returns how many to keep for one model, if it is a new MLP with twice as many or more.

    More records bear more directions. A study cannot count them so, since its recipe must stay the
    same for the larger model that it ships.
    """
    sizes = _kernel_inputs(model)
    borne = len(task.dataset.labels) // _RECORDS_A_DIRECTION * len(sizes)
    kept = max(_usual_directions(sizes, task), borne)
    is_dense = all(leaf.ndim <= 2 for leaf in jax.tree.leaves(model.shapes["params"]))
    is_mlp = is_dense and Trait.REAL_INPUTS in task.traits and not model.source
    return kept if is_mlp and sum(sizes) > 2 * kept else None


def _usual_directions(sizes: list[int], task: Task) -> int:
    return max(_DIRECTIONS_A_LAYER, task.outputs) * len(sizes)


def _kernel_inputs(model: Architecture) -> list[int]:
    """Counts each kernel's inputs, or gives nothing if they have no directions that we can find."""
    params = model.shapes["params"]
    sizes = [kernel.shape[0] for kernel in jax.eval_shape(directions.kernels_of, params)]
    # Like a neuron, a direction needs kernels with their outputs on the last axis.
    is_fit = masks.has_flax_kernels(params) and max(sizes) <= directions.MOST_INPUTS
    return sizes if is_fit else []


def _in_turn(scoring: Stage, turn: int) -> procedures.Score:
    first = cast(procedures.Score, scoring.procedure)
    if not turn:
        return first
    fields = {field.name: getattr(first, field.name) for field in dataclasses.fields(first)}
    return rewinding.ScoreAgain(**fields, turn=turn)


def _origin(arm: ArmSettings, base_model: BaseModel) -> dict[str, Stage]:
    """Returns the stage that gives the model to go back to, unless that is θ₀."""
    epoch = arm.rewind.to_epoch
    if not epoch:
        return {}
    trained = base_model.trained
    if not isinstance(trained.procedure, procedures.Train):
        raise UsageError(
            f"In arm {arm.name}, to_epoch needs a model that trained once from its initial "
            "weights, and start_from names another kind. Start from a 'base' or 'scratch' arm, "
            "or set to_epoch=0."
        )
    epochs = trained.procedure.recipe.epochs
    if epoch > epochs:
        raise UsageError(
            f"In arm {arm.name}, to_epoch is {epoch}, but the model that it rewinds trains for "
            f"only {epochs} epochs. Choose from 0 to {epochs}."
        )
    stopping = rewinding.StopEarly(trained.procedure, epoch)
    return {"origin": dataclasses.replace(trained, procedure=stopping)}


def checked_granularity(
    granularity: str | None, arm: ArmSettings, base_model: BaseModel
) -> str | None:
    """Refuses one that does not fit the model, and gives None for single weights."""
    if granularity is None or granularity == "weight":
        return None
    params = base_model.architecture.shapes["params"]
    try:
        jax.eval_shape(lambda w: masks.top_fraction(w, 0.5, granularity=granularity), params)
    except UsageError as error:
        raise NotApplicableError(f"In arm {arm.name}: {error}") from None
    return granularity


def _own_reset(
    arm: ArmSettings, base_model: BaseModel, *, has_origin: bool
) -> rewinding.OwnReset | None:
    """Returns the user's reset, rehearsed. An arm that adjusts ours does not take the config's."""
    if "reset" in arm and arm.keywords["reset"] is None:
        arm.record("reset", "none")
        return None
    for key in filter(arm.__contains__, ("train", "distance")):
        _refuse_both(arm, "reset", key, "each say what happens to the chosen weights")
        return None
    function = arm.rewind.reset
    if function is None:
        return None
    if not callable(function):
        raise UsageError(
            f"In arm {arm.name}, reset is {label(function)}, but must be a function that takes "
            "`given` and returns (params, frozen)."
        )
    sizes = base_model.workload, base_model.counts[:2]
    reset = plugins.identified_reset(rewinding.OwnReset(function, label(function)), *sizes)
    for key, (parts, names) in _REACHES_A_RESET.items():
        is_set = has_origin if key == "to_epoch" else key in arm
        if is_set and not plugins.uses(reset, parts, *sizes):
            raise UsageError(
                f"In arm {arm.name}, {key} is set, but the reset {reset.name} does not use "
                f"{names}. Use that, or remove {key}."
            )
    return reset


def _refuse_both(arm: ArmSettings, first: str, second: str, clash: str) -> None:
    if first in arm and second in arm:
        raise UsageError(f"In arm {arm.name}, {first} and {second} {clash}. Remove one of them.")
