"""Puts a Flax module in training or evaluation mode, however the module spells its mode."""

import dataclasses
import inspect
import operator
from typing import Any

import flax.linen as nn

#: The usual names of a module's mode, with the value that means "training".
MODE_NAMES = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


def arguments(module: nn.Module, *, training: bool) -> dict[str, bool]:
    """The arguments that give the mode to the module's `__call__`."""
    accepted = inspect.signature(module.__call__).parameters
    return {name: on == training for name, on in MODE_NAMES.items() if name in accepted}


def fields(module: nn.Module) -> dict[str, bool | None]:
    """The module's fields that hold a mode, with their values."""
    names = [field.name for field in dataclasses.fields(module) if field.name in MODE_NAMES]
    values = {name: getattr(module, name) for name in names}
    return {name: value for name, value in values.items() if isinstance(value, bool | None)}


def switched(module: nn.Module, *, training: bool) -> nn.Module:
    """The module with its mode fields set, or the module itself if it has none to set."""
    if not training:
        module = _with_layers_evaluating(module)
    # Beside a mode argument, a field is a setting of its own, such as frozen batch statistics.
    if arguments(module, training=training) or not (names := fields(module)):
        return module
    return _with_fields(module, {name: MODE_NAMES[name] == training for name in names})


def _with_layers_evaluating(module: nn.Module) -> nn.Module:
    """Switches the layers that were built in training mode, such as those of a `Sequential`.

    A layer that was built in evaluation mode may be frozen on purpose, so it is never switched.
    """
    copies: dict[int, nn.Module] = {}  # A layer that is used twice must go on sharing its weights.

    def held_by(parent: nn.Module) -> dict[str, Any]:
        names = (field.name for field in dataclasses.fields(parent) if field.init)
        return {name: switch(getattr(parent, name)) for name in names if name != "parent"}

    def switch(value: Any) -> Any:
        if type(value) in (list, tuple):
            items = [switch(item) for item in value]
            return value if all(map(operator.is_, items, value)) else type(value)(items)
        if not isinstance(value, nn.Module):
            return value
        if id(value) not in copies:
            off = {name: not on for name, on in fields(value).items() if on == MODE_NAMES[name]}
            copies[id(value)] = _with_fields(value, held_by(value) | off)
        return copies[id(value)]

    return _with_fields(module, held_by(module))


def _with_fields(module: nn.Module, values: dict[str, Any]) -> nn.Module:
    changed = {name: value for name, value in values.items() if value is not getattr(module, name)}
    return module.clone(**changed) if changed else module
