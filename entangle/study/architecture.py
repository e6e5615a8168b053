"""Builds a study's network: a built-in model sized for the data, or the user's own module."""

import dataclasses
import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from entangle.engine.stages import digest
from entangle.errors import UsageError
from entangle.models import ALL_MODELS, modes
from entangle.models.network import FIXED, Network, split_state
from entangle.models.pretrained import Checkpoint
from entangle.numerics import trees
from entangle.settings.fields import FIELDS, ModelFields, TrainFields
from entangle.store import fingerprints
from entangle.study import pretrained_parts
from entangle.study.logits import refuse_probabilities
from entangle.tasks import Task
from entangle.tasks.base import ModelChoice
from entangle.types import PyTree, Variables

#: Equal modules get the same network, and so share compiled programs across studies.
_built_in = functools.lru_cache(maxsize=8)(Network)


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A network that is known to fit the data.

    Attributes:
        shapes: The shapes of its variables.
        identity: What identifies it in the store.
        activations: How many numbers a forward pass makes of one record.
        pretrained: The part of θ₀ that is not drawn afresh.
        source: The pretrained model, if there is one.
    """

    network: Network
    shapes: PyTree
    identity: dict[str, Any]
    activations: int
    pretrained: Variables | None = None
    source: Checkpoint | None = None

    @property
    def weights(self) -> int:
        """How many weights train."""
        return trees.size(self.shapes["params"])


def build(model: ModelFields, task: Task, *, by_name: bool = False) -> Architecture:
    """Builds `model.module`, or if there is none or `by_name` is set, the built-in `model.name`."""
    dataset, trainable = task.dataset, model.trainable
    classes, source = task.outputs, None
    identity: dict[str, Any] = {"classes": classes}
    if trainable:
        identity["trainable"] = trainable
    if (own := "" if by_name else model.module) == "":
        choice = task.model(model)
        options, source = _options(choice, model), choice.checkpoint
        module = ALL_MODELS[choice.name](classes=classes, **options)
        network = _built_in(module, pretrained_parts.trained(module, source, trainable))
        identity |= {"name": choice.name, **options}
    elif model.pretrained:
        raise UsageError("model.module and model.pretrained both name a model. Keep one.")
    else:
        network = Network(own_module(own, classes), trainable)

    def exercise(key: jax.Array, inputs: jax.Array) -> PyTree:
        variables = network.init(key, inputs)
        training = network.apply_training(*split_state(variables), inputs, key)
        return variables, network.apply(variables, inputs), training

    sample = jax.random.key(0), dataset.inputs[:2]
    try:
        shapes, logits, _ = jax.eval_shape(exercise, *sample)
    except Exception as error:  # The module is the user's program, so anything may go wrong in it.
        raise UsageError(
            f"The model fails on a batch of shape {sample[1].shape}: {type(error).__name__}: "
            f"{' '.join(str(error).split())} It must map a batch of inputs to logits."
        ) from error
    if source:
        pretrained_parts.require_targets(network, shapes)
    _check(shapes, logits.shape, (*dataset.labels[:2].shape, classes), trainable)
    if own != "":
        identity["fingerprint"] = fingerprints.of_function(exercise, *sample)
        identity["gradient"] = fingerprints.of_gradient(network, shapes, *sample)
        refuse_probabilities(network, shapes, dataset.inputs[:8])
    start, activations = None, _activations(network, shapes, sample[1])
    if source:
        is_augmented = task.can_augment and model.read(TrainFields.augment.path)
        network, shapes, start = pretrained_parts.divide(source, network, shapes, is_augmented)
        if network.frozen:
            identity |= {"frozen": digest(network.frozen), "features": network.takes_features}
    return Architecture(network, shapes, identity, activations, start, source)


def _options(choice: ModelChoice, model: ModelFields) -> dict[str, Any]:
    """Adds the config's value for each of the module's fields that the data leaves free."""
    fields = {field.name for field in dataclasses.fields(ALL_MODELS[choice.name])}
    paths = {key: model.prefix + key for key in sorted(fields - choice.options.keys() - {"name"})}
    given = {key: model.read(path) for key, path in paths.items() if path in FIELDS}
    return choice.options | {key: value for key, value in given.items() if value is not None}


def own_module(given: Any, classes: int) -> nn.Module:
    """From a module, a function or class that builds one, or `package.module:name` of either."""
    try:
        if isinstance(given, str):
            sys.path.append("")  # The working directory, which an installed command leaves out.
            try:
                given = pkgutil.resolve_name(given)
            finally:
                sys.path.pop()
        if callable(given) and not isinstance(given, nn.Module):
            given = _construct(given, classes)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise UsageError(
            f"Cannot build model.module: {error}. Give a Flax linen module, or 'package:name'."
        ) from error
    if not isinstance(given, nn.Module):
        raise UsageError(
            f"model.module is of type {type(given).__name__}. Give a Flax linen module; "
            "flax.nnx.bridge.to_linen wraps an NNX class."
        )
    return given


def _construct(make: Callable[..., Any], classes: int) -> Any:
    """Calls a class or function with the number of classes, and with a mode if it needs one."""
    accepted = inspect.signature(make).parameters
    sizes = {name: classes for name in ("classes", "num_classes") if name in accepted}
    required = {name for name, each in accepted.items() if each.default is each.empty}
    mode = {name: not on for name, on in modes.MODE_NAMES.items() if name in required}
    module = make(**sizes, **mode)
    if mode and isinstance(module, nn.Module) and not modes.fields(module):
        raise ValueError(
            f"it takes {next(iter(mode))!r}, but the module has no such field, and so would never "
            "be in training mode. Make the mode a field, or an argument of __call__"
        )
    return module


def _check(shapes: PyTree, found: tuple[int, ...], expected: tuple[int, ...], only: Any) -> None:
    if found != expected:
        raise UsageError(
            f"For two records the model gives outputs of shape {found}, not {expected}. "
            f"Make it return one logit for each of the {expected[-1]} classes, or for a "
            "regression, one column of predictions."
        )
    paths = [path for kind in ("params", FIXED) for path in trees.named_leaves(shapes.get(kind))]
    for part in only or ():
        if not any(part in path for path in paths):
            raise UsageError(
                f"model.trainable has {part!r}, which matches no weights. "
                f"They are {', '.join(paths[:8])}..."
            )
    if not trees.size(shapes.get("params")):
        raise UsageError("The model has no weights to train. Check model.trainable.")


def _activations(network: Network, shapes: PyTree, inputs: np.ndarray) -> int:
    def made_from(records: int) -> int:
        batch = jax.ShapeDtypeStruct((records, *inputs.shape[1:]), inputs.dtype)
        equations = jax.make_jaxpr(network.apply)(shapes, batch).eqns
        return trees.size([made.aval for step in equations for made in step.outvars])

    return made_from(3) - made_from(2)
