"""Reads a config, checking each value and noticing any that nothing reads."""

import itertools
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from entangle.errors import UsageError, unknown
from entangle.settings.fields import FIELDS

#: An arm's settings, each with the shared field that it overrides.
ARM_FIELDS = {
    "score": "score.name",
    **{p.replace(".", "_"): p for p in FIELDS if p.startswith("score.") and p != "score.name"},
    **{p.partition(".")[2]: p for p in FIELDS if p.startswith(("finetune.", "rewind."))},
}
_FIRST_ARMS = ("undefended", "cwrf", "no_rewind", "random_mask", "scratch", "early_stop")


class Settings:
    """A config's values by path, such as `settings["train.epochs"]`."""

    def __init__(self, config: ConfigDict):
        if not isinstance(config, ConfigDict):
            raise UsageError("A config must be a ConfigDict. Start from entangle.default_config().")
        given = config.to_dict()
        self._arms = given.pop("arms", None) or {}
        self.values = {path: default for path, (default, _) in FIELDS.items()}
        self._read: set[str] = set()
        for path, value in _flatten(given):
            if path not in FIELDS:
                raise unknown("config field", path, FIELDS)
            if value is not None:
                self.values[path] = FIELDS[path][1].check(path, value)

    def __getitem__(self, path: str) -> Any:
        self._read.add(path)
        return self.values[path]

    def arms(self) -> Iterator["ArmSettings"]:
        """The arms, the usual six first, with each tuple of values spread into a series."""
        if not isinstance(self._arms, dict) or not self._arms:
            raise UsageError('The config has no arms. Add one: config.arms.NAME = arm("rewind").')
        order = [name for name in _FIRST_ARMS if name in self._arms]
        for name in order + sorted(self._arms.keys() - set(order)):
            given = self._arms[name]
            if not isinstance(given, dict) or "procedure" not in given:
                raise UsageError(f"arms.{name} has no procedure. Build it with entangle.arm(...).")
            varied = {key: v for key, v in given.items() if isinstance(v, tuple | list)}
            if not all(varied.values()):
                raise UsageError(f"arms.{name} has an empty tuple. Give it at least one value.")
            for values in itertools.product(*varied.values()):
                point = dict(zip(varied, values, strict=True))
                yield ArmSettings(self, name, {**given, **point}, point)

    def is_unread(self, path: str) -> bool:
        """Whether nothing has used a field so far."""
        return path not in self._read

    def refuse_unused(self, ignored: tuple[str, ...] = ()) -> None:
        """Raises if a field was changed and yet plays no part, so that none is ever ignored."""
        # The form describes the data, so a config may state it whichever defense is then chosen.
        ignored = (*ignored, "finetune.form")
        for path, value in self.values.items():
            if self.is_unread(path) and not path.startswith(ignored) and value != FIELDS[path][0]:
                raise UsageError(
                    f"{path} is set to {value!r}, but the chosen data source, model, optimizer "
                    "and defenses do not use it. Leave it at its default."
                )

    def resolved(self) -> dict[str, Any]:
        """The whole config, ready for JSON."""
        tree: dict[str, Any] = {}
        for path, value in self.values.items():
            section, _, name = path.rpartition(".")
            plain = value is None or type(value) in (bool, int, float, str, tuple)
            (tree.setdefault(section, {}) if section else tree)[name] = (
                value if plain else repr(value)
            )
        return json.loads(json.dumps({**tree, "arms": self._arms}, default=np.generic.item))


class ArmSettings:
    """One arm's settings, falling back on the shared ones.

    Attributes:
        name: The arm's name, with its values if it is one of a series.
        series: The name in `config.arms`.
        point: The values that set it apart within its series.
        used: The settings that were read, with their values.
    """

    def __init__(self, shared: Settings, series: str, given: dict[str, Any], point: dict[str, Any]):
        self.shared, self.series, self.point = shared, series, point
        values = ",".join(f"{key}={value}" for key, value in point.items())
        self.name = f"{series}:{values}" if point else series
        self.procedure = given.pop("procedure")
        self.used: dict[str, Any] = {"procedure": self.procedure}
        self._own = {}
        for key, value in given.items():
            if key not in ARM_FIELDS:
                raise unknown(f"setting of arms.{series}", key, ARM_FIELDS)
            self._own[key] = FIELDS[ARM_FIELDS[key]][1].check(f"arms.{series}.{key}", value)

    def __contains__(self, key: str) -> bool:
        return key in self._own

    def get(self, key: str, default: Any = None, *, inherit: bool = True) -> Any:
        """The arm's own value, else the shared one, else the default."""
        value = self._own.get(key)
        if value is None and inherit:
            value = self.shared[ARM_FIELDS[key]]
        value = default if value is None else value
        if value is not None:
            self.used[key] = value
        return value

    def refuse_unused(self) -> None:
        """Raises if the arm has a setting that its procedure and defense do not use."""
        for key in sorted(self._own.keys() - self.used.keys()):
            raise UsageError(
                f"arms.{self.series}.{key} is set, but the arm's procedure, score and defense do "
                "not use it. Remove it."
            )


def _flatten(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
