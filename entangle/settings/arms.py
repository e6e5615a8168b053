"""One arm's settings: its own where it has them, and else the config's."""

from collections.abc import Mapping
from typing import Any, TypeVar

from entangle.components import Rule, recorded
from entangle.errors import UsageError, unknown
from entangle.results import Role
from entangle.settings.config import Settings
from entangle.settings.fields import FIELDS, Sections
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


class ArmSettings(Sections):
    """The config as one arm sees it, so that `arm.train.weight_decay` is its own if it has one.

    Attributes:
        name: The arm's name, with its values if it is one of a series.
        series: The name in `config.arms`.
        point: The values that set it apart within its series.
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
        values = ",".join(f"{key}={value}" for key, value in self.point.items())
        self.name = f"{series}:{values}" if point else series
        self._own = dict(given or {})
        self._checked: set[str] = set()
        self.procedure = self._own.pop("procedure", None)
        self.used: Json = {"procedure": recorded(self.procedure)}

    @property
    def is_candidate(self) -> bool:
        """Whether the verdict is about this arm."""
        return self.role == Role.CANDIDATE and not self.point

    def __contains__(self, key: str) -> bool:
        return key in self._own

    @property
    def keywords(self) -> dict[str, Any]:
        """All that the arm was given beside its procedure and role, unchecked."""
        return dict(self._own)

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
                known = {**self.used, **ARM_FIELDS, "role": None}
                raise unknown(f"setting of arms.{self.series}", key, known)
            raise UsageError(
                f"arms.{self.series}.{key} is set, but the arm's procedure, model, score and "
                "defense do not use it. Remove it."
            )

    def _use(self, path: str) -> Any:
        keys = [key for key, overridden in ARM_FIELDS.items() if overridden == path]
        for key in filter(self.__contains__, keys):
            return self.record(key, self.own(key, FIELDS[path].rule))
        value = self.shared.read(path)
        return value if path.startswith(_SHARED_BY_DEFAULT) else self.record(keys[0], value)
