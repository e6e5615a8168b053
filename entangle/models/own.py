"""Builds a user's own module, in linen or NNX, from whatever form it was given in."""

import functools
import inspect
from collections.abc import Callable, Mapping

import flax.linen as nn
from flax import nnx

from entangle.errors import UsageError
from entangle.models.from_nnx import Blueprint, FromNNX
from entangle.models.network import MODE_NAMES, fields, imported

#: A module, a class or function that builds one, or `package:name` of any of those.
OwnModule = nn.Module | nnx.Module | Callable[..., nn.Module | nnx.Module] | str
#: How to give an NNX model so that Entangle can draw its weights.
NNX_FORMS = "its class, or a function such as lambda rngs: Model(..., rngs=rngs)"
_REMEDY = f"Give a Flax linen module or 'package:name', or for an NNX model {NNX_FORMS}."


def own_module(given: object, classes: int) -> nn.Module:
    """From a module, a function or class that builds one, or `package.module:name` of either."""
    try:
        if isinstance(given, str):
            given = imported(given)
        if callable(given) and not isinstance(given, nn.Module | nnx.Module):
            given = _construct(given, classes)
        if isinstance(given, nnx.Module):
            given = FromNNX(Blueprint.of(given))
    except Exception as error:  # The user's program.
        raise UsageError(f"Cannot build model.module: {error}. {_REMEDY}") from error
    if not isinstance(given, nn.Module):
        raise UsageError(f"model.module is of type {type(given).__name__}. {_REMEDY}")
    return given


def class_name(module: nn.Module) -> str:
    """Names a module's class as its user knows it."""
    return module.blueprint.name if isinstance(module, FromNNX) else type(module).__name__


def _construct(make: Callable[..., object], classes: int) -> object:
    """Calls a class or function with the number of classes, and with a mode if it needs one."""
    accepted = _parameters(make)
    sizes = {name: classes for name in ("classes", "num_classes") if name in accepted}
    required = {name for name, each in accepted.items() if each.default is each.empty}
    training = {name: on for name, on in MODE_NAMES.items() if name in required}
    if "rngs" in accepted:
        # Built for training, it has all its layers, and `eval` turns them off.
        return FromNNX(Blueprint.of(functools.partial(make, **sizes, **training)))
    mode = {name: not on for name, on in training.items()}
    module = make(**sizes, **mode)
    if mode and isinstance(module, nn.Module) and not fields(module):
        raise ValueError(
            f"it takes {next(iter(mode))!r}, but the module has no such field, and so would never "
            "be in training mode. Make the mode a field, or an argument of __call__"
        )
    return module


def _parameters(make: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    """What a class or function takes. The metaclass of NNX hides that from `inspect`."""
    bound = make if isinstance(make, functools.partial) else functools.partial(make)
    if isinstance(bound.func, type) and issubclass(bound.func, nnx.Module):
        make = functools.partial(bound.func.__init__, None, *bound.args, **bound.keywords)
    return inspect.signature(make).parameters
