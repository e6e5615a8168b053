"""Forgetting: the attackers of the records that a model is to forget, and the method DEL.

Half of the models train on such a record and then unlearn it, and the others never see it. Every
shadow has unlearned its own records too, as in U-LiRA (Hayes et al. 2024).
"""

import dataclasses

import jax
from flax.traverse_util import flatten_dict, unflatten_dict

from entangle import rewinding
from entangle.audit.splits import Splits
from entangle.audit.weights import KernelPath, dense_layers
from entangle.components import Component, Trait
from entangle.engine.stages import Data, Loop, Model, Stage
from entangle.engine.train import Recipe
from entangle.errors import NotApplicableError
from entangle.models.network import Network
from entangle.plan.arm import Arm, Observer
from entangle.plan.base_model import BaseModel
from entangle.plan.resets import Reset, checked_granularity
from entangle.procedures import Train, Training
from entangle.settings.arms import ArmSettings
from entangle.types import Array, PyTree

#: The groups of the records to forget: one by one, and with each person's taken together.
FORGOTTEN = "forgotten"
FORGOTTEN_PEOPLE = "forgotten_people"
#: The relearning attacker trains for this share of the base model's epochs.
RELEARNING = 0.1
#: Attacks are also fitted on the forgotten records alone, if those are so many, or so many people.
_ENOUGH_TO_FIT = 40
#: Apart from the streams of the epochs, and from those of rewinding.
_RELEARNING_STREAM = 2**31 - 4


class Relearn(Training):
    """Fine-tunes all of a finished model's weights on the retained records (Siddiqui et al. 2025).

    What unlearning only hid can come back, though the attacker has none of the forgotten records.
    """

    def loop(self, key: Array, network: Network, data: Data, initial: Model, model: Model) -> Loop:
        key = jax.random.fold_in(key, _RELEARNING_STREAM)
        return Train(self.recipe).loop(key, network, data, model)


def observers(arm: Arm, splits: Splits) -> tuple[Observer, ...]:
    """Returns the attackers of an arm's forgotten records, whether or not it forgets them."""
    if not splits.forgotten:
        return ()
    plain = Observer(
        FORGOTTEN, records=splits.is_forgotten, is_two_sided=True, people_group=FORGOTTEN_PEOPLE
    )
    attackers = [plain]
    people = splits.people_of(splits.pool[splits.is_forgotten])
    if (splits.forgotten if people is None else people.max() + 1) >= _ENOUGH_TO_FIT:
        # Unlearning can leave another mark than training does, which a fit on all would miss.
        attackers.append(plain._replace(reads=slice(-splits.forgotten, None), prefix="focused_"))
    if arm.recipe:
        base_model = arm.base_model.forgetting()
        recipe = base_model.plain(arm.settings)
        recipe = recipe.replace(epochs=max(round(RELEARNING * recipe.epochs), 1))
        needs = {"initial": base_model.initial, "model": arm.model}
        relearned = Stage("defended", Relearn(recipe), needs)
        attackers.append(attackers[-1]._replace(model=relearned, prefix="relearned_"))
    return tuple(attackers)


class ResetWithHead(rewinding.OwnReset):
    """Rewinds the chosen weights, and lets only those and the layer at the path `head` train."""

    head: KernelPath = ()

    def __call__(self, given: rewinding.ResetInputs) -> tuple[PyTree, PyTree]:
        params, frozen = self.function(given)
        by_path = flatten_dict(frozen)
        is_held = {path: path[: len(self.head)] != self.head for path in by_path}
        return params, unflatten_dict({path: by_path[path] & is_held[path] for path in by_path})


class _Deletion(Component):
    requires = (Trait.FORGOTTEN, Trait.ONE_TARGET)


@dataclasses.dataclass(frozen=True)
class Localized(Reset):
    """DEL (Torkzadehmahani et al. 2025): resets whole neurons, and trains those and the head."""

    score: str | None = "forgotten"

    def procedure(
        self,
        arm: ArmSettings,
        base_model: BaseModel,
        recipe: Recipe,
        scoring: Stage,
        *,
        has_origin: bool,
    ) -> rewinding.Rewind:
        base_model.settings_of(arm, _Deletion)
        layers = dense_layers(base_model.workload)
        if not layers or layers[-1].units != base_model.task.outputs:
            raise NotApplicableError(
                f"In arm {arm.name}, DEL trains the head, but the model ends in no dense layer "
                "that trains. Use 'rewind' with score='forgotten' and train='critical'."
            )
        rate = arm.rewind.rate
        return rewinding.Rewind(
            recipe,
            base_model.count(rate, scoring),
            granularity=checked_granularity("neuron", arm, base_model),
            rate=rate,
            reset=ResetWithHead(_critical_alone, "of DEL", layers[-1].path[:-1]),
        )


def _critical_alone(given: rewinding.ResetInputs) -> tuple[PyTree, PyTree]:
    return rewinding.rewind_masked(given, train="critical")
