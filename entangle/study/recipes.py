"""Turns the `train` fields, of the config or of one arm, into a training recipe."""

import inspect
from typing import Any

import optax

from entangle.defenses import Defense
from entangle.engine.train import Recipe
from entangle.errors import UsageError
from entangle.settings.fields import TrainFields
from entangle.store.fingerprints import OwnOptimizer
from entangle.tasks import Task
from entangle.types import PyTree

_REMEDY = (
    "Name an optax optimizer, such as 'sgd' or 'adamw', or give a transformation or a function "
    "from a learning-rate schedule to one."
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
        make = getattr(optax, given, None)
        accepted = inspect.signature(make).parameters if inspect.isfunction(make) else {}
        if next(iter(accepted), None) != "learning_rate":
            raise UsageError(f"train.optimizer is {given!r}. {_REMEDY}")
        return {
            "optimizer": given,
            "learning_rate": train.learning_rate,
            "cuts": train.learning_rate_cuts,
            "momentum": train.momentum if given == "sgd" else None,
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
