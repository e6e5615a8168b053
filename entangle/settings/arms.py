"""The arms of a config: their sweeps, their roles, and each one's own settings."""

import copy
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from entangle.components import (
    FLAG,
    Component,
    Rule,
    distinct_labels,
    is_plain,
    one_of,
    recorded,
    rule_of,
    setting_fields,
)
from entangle.errors import UsageError, choose, unknown
from entangle.results import CONVENTIONS, Role, default_role
from entangle.settings.config import Settings, refuse_lost_code
from entangle.settings.fields import FIELDS, FinetuneFields, Sections
from entangle.types import Json

T = TypeVar("T")


def _by_last_name(*prefixes: str) -> dict[str, str]:
    return {path.removeprefix(p): path for p in prefixes for path in FIELDS if path.startswith(p)}


#: The keywords of `entangle.arm`, each with the field that it overrides. Where `train` and
#: `finetune` share a name, the keyword is about the arm's own training, and so goes to `finetune`.
ARM_FIELDS = {
    **_by_last_name("train.", "model.", "finetune.", "rewind."),
    **{f"score_{key}": path for key, path in _by_last_name("score.").items() if key != "name"},
    "score": "score.name",
    "model": "model.name",
}
#: Results list these fields of an arm only where the arm itself sets them.
_SHARED_BY_DEFAULT = ("train.", "model.", "seed")
#: The keywords that mean something to every arm, whatever its defense.
_RESERVED = {
    *(key for key, path in ARM_FIELDS.items() if not path.startswith(FinetuneFields.prefix)),
    *(field.path.removeprefix(FinetuneFields.prefix) for field in FinetuneFields.fields()),
    "procedure",
    "role",
    "forget",
}


def keyword(kind: str, setting: str) -> str:
    """Returns the keyword of `entangle.arm` for a setting of its defense, method or score."""
    return setting if kind != "score" and setting not in _RESERVED else f"{kind}_{setting}"


class ArmSettings(Sections):
    """The config as one arm sees it, so that `arm.train.weight_decay` is its own if it has one.

    Attributes:
        series: The name in `config.arms`.
        point: The values that set it apart within its series.
        varied: The paths of the config's own swept fields that are in `point`.
        is_main: Whether the study is about it, and so reports the weights that it resets.
        used: The settings that were read, by keyword, as they go into the results.
    """

    def __init__(
        self,
        shared: Settings,
        series: str = "",
        given: Mapping[str, Any] | None = None,
        point: Json | None = None,
        role: Role = Role.CONTROL,
        is_main: bool = False,
    ):
        super().__init__(self._use)
        self.shared = shared
        self.series = series
        self.point = point or {}
        self.role = role
        self.is_main = is_main
        self.varied: tuple[str, ...] = ()
        self._own = dict(given or {})
        self._checked: set[str] = set()
        self.procedure = self._own.pop("procedure", None)
        self.used: Json = {"procedure": recorded(self.procedure)}

    @property
    def name(self) -> str:
        """The arm's name, with its values if it is one of a series."""
        values = ",".join(f"{key}={value}" for key, value in self.point.items())
        return f"{self.series}:{values}" if values else self.series

    @property
    def alone(self) -> dict[str, Any]:
        """Its entry in the `arms` of a config whose series has no other point."""
        given = {"procedure": self.procedure, **self._own}
        return {key: (value,) if key in self.point else value for key, value in given.items()}

    def under(self, shared: Settings) -> "ArmSettings":
        """Returns the same arm, with nothing read yet, in a config with other values."""
        given = {"procedure": self.procedure, **self._own}
        other = ArmSettings(shared, self.series, given, self.point, self.role, self.is_main)
        other.varied = self.varied
        return other

    def at(self, values: Mapping[str, object]) -> "ArmSettings":
        """Returns this arm as a point of a series over some of the config's fields, by path."""
        other = copy.copy(self)
        other.point = self.point | {_point_key(path): value for path, value in values.items()}
        other.varied = tuple(values)
        return other

    def as_control(self) -> "ArmSettings":
        """Returns this arm with the role of a control."""
        other = copy.copy(self)
        other.role = Role.CONTROL
        return other

    @property
    def is_candidate(self) -> bool:
        """Whether the verdict is about this arm."""
        return self.role == Role.CANDIDATE and not self.point

    @property
    def is_optional(self) -> bool:
        """Whether a study goes on without this arm, if it does not apply."""
        convention = CONVENTIONS.get(self.name)
        return bool(convention and convention.is_optional) and self.role == Role.CONTROL

    def __contains__(self, key: str) -> bool:
        return key in self._own

    @property
    def keywords(self) -> dict[str, Any]:
        """All that the arm was given beside its procedure, role and `forget`, unchecked."""
        return {key: value for key, value in self._own.items() if key != "forget"}

    @property
    def forgets(self) -> bool:
        """Whether it no longer trains on the records in `audit.forget`."""
        return "forget" in self and self.record("forget", self.own("forget", FLAG))

    def overrides(self, prefix: str) -> bool:
        """Whether the arm sets any field whose path starts so."""
        return any(ARM_FIELDS.get(key, "").startswith(prefix) for key in self._own)

    def own(self, key: str, rule: Rule) -> Any:
        """Returns the arm's own value for a keyword, checked. It does not count as used yet."""
        self._checked.add(key)
        return rule.check(f"arms.{self.series}.{key}", self._own[key])

    def own_or(self, key: str, default: object) -> Any:
        """Uses the arm's own value for a keyword, or else a default in place of the shared one."""
        return self.read(ARM_FIELDS[key]) if key in self else default

    def record(self, key: str, value: T) -> T:
        """Notes that the arm uses a value, and returns it."""
        if value is not None:
            self.used[key] = recorded(value)
        return value

    def refuse_unused(self) -> None:
        """Raises if the arm has a setting that its procedure, score and defense do not use."""
        for key in sorted(self._own.keys() - self.used.keys()):
            if key not in ARM_FIELDS and key not in self._checked:
                known = {**self.used, **ARM_FIELDS, "role": None, "forget": None}
                raise unknown(f"setting of arms.{self.series}", key, known)
            raise UsageError(
                f"arms.{self.series}.{key} is set, but the arm's procedure, model, score and "
                "defense do not use it. Remove it."
            )

    def _use(self, path: str) -> Any:
        keys = [key for key, overridden in ARM_FIELDS.items() if overridden == path]
        for key in filter(self.__contains__, keys):
            if self._own[key] is None and FIELDS[path].default is None:
                self.used[key] = None  # It undoes the config's value.
                return None
            return self.record(key, self.own(key, FIELDS[path].rule))
        value = self.shared.read(path)
        return value if path.startswith(_SHARED_BY_DEFAULT) else self.record(keys[0], value)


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


def arm_named(settings: Settings, name: str) -> ArmSettings:
    """Finds a study's arm in the config of one of its models, where no field has several values."""
    arms = {arm.name: arm for arm in arms_of(settings)}
    stem = next((own for own in arms if name.startswith((f"{own}:", f"{own},"))), name)
    return choose("arm", name if name in arms else stem, arms)


def _point_key(path: str) -> str:
    """An arm's own `weight_decay` leaves its base model alone, so `train` fields keep a prefix."""
    keys = (key for key, overridden in ARM_FIELDS.items() if overridden == path)
    spelled_out = path.replace(".", "_")
    return spelled_out if path.startswith("train.") else next(keys, spelled_out)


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
