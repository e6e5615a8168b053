"""Spreads `config.arms` into single arms, and gives each its role."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from entangle.components import (
    Component,
    distinct_labels,
    is_plain,
    one_of,
    recorded,
    rule_of,
    setting_fields,
)
from entangle.errors import UsageError
from entangle.results import CONVENTIONS, Role, default_role
from entangle.settings.arms import ARM_FIELDS, ArmSettings
from entangle.settings.components import keyword
from entangle.settings.config import Settings, refuse_lost_code
from entangle.settings.fields import FIELDS

_ROLE = one_of(*(role.value for role in Role))


def arms_of(settings: Settings) -> Iterator[ArmSettings]:
    """Yields the arms, the customary ones first, with each tuple of values made into a series."""
    if not isinstance(settings.arms, dict) or not settings.arms:
        raise UsageError('The config has no arms. Add one: config.arms.NAME = arm("rewind").')
    order = [name for name in CONVENTIONS if name in settings.arms]
    order += sorted(settings.arms.keys() - set(order))
    arms = {name: _keywords(name, settings.arms[name]) for name in order}
    roles = _roles(arms)
    candidate = next((n for n in arms if roles[n] == Role.CANDIDATE and not _swept(arms[n])), None)
    for name, given in arms.items():
        # A series under the candidate's customary name is the main one, but gets no verdict.
        customary = default_role(name, is_series=False) if "role" not in given else None
        is_main = name == candidate if candidate else customary == Role.CANDIDATE
        given = {key: value for key, value in given.items() if key != "role"}
        swept = _swept(given)
        if not all(swept.values()):
            raise UsageError(f"arms.{name} has an empty tuple. Give it at least one value.")
        labeled = (zip(values, distinct_labels(values), strict=True) for values in swept.values())
        for choice in itertools.product(*labeled):
            chosen = dict(zip(swept, choice, strict=True))
            values = {key: value for key, (value, _) in chosen.items()}
            point = {key: recorded(v) if is_plain(v) else text for key, (v, text) in chosen.items()}
            yield ArmSettings(settings, name, given | values, point, roles[name], is_main)


def _keywords(name: str, given: object) -> dict[str, object]:
    """An arm's keywords, with any sweep that is written inside a component brought out."""
    if not isinstance(given, dict) or "procedure" not in given:
        raise UsageError(f"arms.{name} has no procedure. Build it with entangle.arm(...).")
    for key, value in given.items():
        refuse_lost_code(f"arms.{name}.{key}", value)
    inner = {}
    for kind in ("defense", "score"):
        component = given.get(kind)
        if isinstance(component, Component):
            for field in setting_fields(component):
                value = getattr(component, field.name)
                if type(value) in (tuple, list) and rule_of(field).kind in (int, float):
                    inner[keyword(kind, field.name)] = value
    return given | {key: value for key, value in inner.items() if key not in given}


def _swept(given: Mapping[str, object]) -> dict[str, Sequence[object]]:
    """The keywords whose values are to be tried one by one."""
    procedure = given["procedure"]
    swept: dict[str, Sequence[object]] = {}
    for key, value in given.items():
        # An optax transformation is a named tuple, and so the type must be exact.
        if not (type(value) is tuple or type(value) is list):
            continue
        # `widths=(64, 32)` is one model, so a sweep of widths is a tuple of tuples.
        takes_tuple = key in ARM_FIELDS and FIELDS[ARM_FIELDS[key]].rule.kind is tuple
        is_estimator = not isinstance(procedure, type) and key != "procedure"
        if is_estimator and hasattr(procedure, "get_params"):  # Such as hidden_layer_sizes.
            takes_tuple = type(procedure.get_params().get(key)) in (tuple, list)
        if not takes_tuple or any(isinstance(item, tuple | list) for item in value):
            swept[key] = value
    return swept


def _roles(arms: dict[str, dict[str, object]]) -> dict[str, Role]:
    """A role that one arm states is taken from the arm that would have it by its name."""
    is_series = {name: bool(_swept(given)) for name, given in arms.items()}
    stated = {
        name: Role(_ROLE.check(f"arms.{name}.role", given["role"]))
        for name, given in arms.items()
        if "role" in given
    }
    holders: dict[tuple[Role, bool], str] = {}
    for name, role in stated.items():
        if role == Role.BASELINE and is_series[name]:
            raise UsageError(f"arms.{name} is a sweep, and the baseline must be a single arm.")
        first = holders.setdefault((role, is_series[name]), name)
        if first != name and role != Role.CONTROL:
            raise UsageError(f"Both {first} and {name} have role='{role}'. Give it to only one.")
    defaults = {name: default_role(name, is_series=is_series[name]) for name in arms}
    free = {name: role for name, role in defaults.items() if (role, is_series[name]) not in holders}
    return dict.fromkeys(arms, Role.CONTROL) | free | stated
