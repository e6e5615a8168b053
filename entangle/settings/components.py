"""Builds an arm's defense or score from a name, a class or a value, with the arm's settings."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from entangle.components import Component, class_of, label, rule_of, setting_fields
from entangle.defenses import DEFENSES, Defense
from entangle.errors import UsageError, choose, running_users_code
from entangle.scorers import SCORES, FunctionScore, Score
from entangle.settings.arms import ARM_FIELDS, ArmSettings, keyword
from entangle.settings.fields import FinetuneFields

C = TypeVar("C", bound=Component)


def defense_of(arm: ArmSettings, default: str | None = None) -> tuple[str, Defense]:
    """Returns the arm's defense, and what the results call it. `default` replaces the config's."""
    given = arm.finetune.defense
    if default and "defense" not in arm and given == FinetuneFields.defense.default:
        given = default
    chosen = choose("defense", given, DEFENSES) if isinstance(given, str) else given
    if not issubclass(class_of(chosen), Defense):
        raise UsageError(
            f"In arm {arm.name}, {label(given)} is no defense. Name one of {', '.join(DEFENSES)}, "
            "or subclass entangle.Defense."
        )

    def inherits(field: dataclasses.Field[object]) -> bool:
        # The shared numbers belong to the shared defense: α means something else to each.
        return isinstance(given, str) and ("defense" not in arm or rule_of(field).describes_data)

    name = arm.record("defense", _name(chosen, DEFENSES))
    return name, _configured(arm, "defense", chosen, inherits)


def score_of(arm: ArmSettings, given: Any) -> tuple[str, Score]:
    """Returns a score with the arm's settings, and what the results call it."""
    chosen = choose("score", given, SCORES) if isinstance(given, str) else given
    if issubclass(class_of(chosen), Score):
        score = _configured(arm, "score", chosen, lambda _: isinstance(given, str))
        return arm.record("score", _name(chosen, SCORES)), score
    if not callable(given):
        raise UsageError(
            f"In arm {arm.name}, {label(given)} is no score. Name one of {', '.join(SCORES)}, or "
            "give a function or an entangle.Score."
        )
    return arm.record("score", _apart(label(given), SCORES)), FunctionScore(given)


def of_method(arm: ArmSettings, kind: type[C]) -> C:
    """Returns a method's settings. They are the arm's alone, and no field of the config."""
    return _configured(arm, "method", kind, lambda _: False)


def is_built_in(component: Component) -> bool:
    """Whether it is one of ours, and not a subclass or a class that a user added to our tables."""
    kind = type(component)
    is_listed = kind in (*DEFENSES.values(), *SCORES.values())
    return is_listed and kind.__module__.startswith("entangle.")


def _name(given: object, built_in: Mapping[str, type]) -> str:
    names = {kind: name for name, kind in built_in.items()}
    return names.get(class_of(given)) or _apart(class_of(given).__name__, built_in)


def _apart(name: str, built_in: Mapping[str, type]) -> str:
    """Keeps a user's function named `random` from passing as our control."""
    return f"your {name}" if name in built_in else name


def _configured(
    arm: ArmSettings,
    kind: str,
    given: C | type[C],
    inherits: Callable[[dataclasses.Field[object]], bool],
) -> C:
    """Takes each setting from the arm, else from the config if it inherits, else from `given`."""
    what = f"{kind} {class_of(given).__name__}"
    values = {}
    fields = {keyword(kind, field.name): field for field in setting_fields(given)}
    inherited = (key for key, field in fields.items() if key not in arm and inherits(field))
    shared = {key: ARM_FIELDS[key] for key in inherited if key in ARM_FIELDS}
    for key, field in fields.items():
        if key in arm:
            values[field.name] = arm.own(key, rule_of(field))
        elif key in shared and arm.shared.values[shared[key]] is not None:
            values[field.name] = arm.shared.values[shared[key]]
        elif getattr(given, field.name, None) is not None:
            value = getattr(given, field.name)
            values[field.name] = rule_of(field).check(f"The {field.name} of the {what}", value)
    with running_users_code(f"The {what}", "Give each of its fields a value or a default."):
        component = given(**values) if isinstance(given, type) else given.replace(**values)
    for key, field in fields.items():
        if field.name not in component.ignored_settings():
            arm.record(key, getattr(component, field.name))
            if key in shared:
                arm.shared.read(shared[key])
    return component
