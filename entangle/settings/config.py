"""Builds a config, and reads one, checking each value and noticing any that nothing uses."""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict, config_dict

from entangle.components import NAMES, is_plain, label
from entangle.errors import UsageError, unknown
from entangle.messages import Notice, note
from entangle.settings import sweeps
from entangle.settings.fields import FIELDS, Sections
from entangle.types import Json

#: The start that every field has.
EVERY_FIELD = ("",)
#: Where a study's config lists the arms that `--arms` keeps.
KEPT_ARMS = "kept_arms"


def arm(procedure: object, **settings: object) -> ConfigDict:
    """Describes one way of making models, for a study to compare with its other arms.

    Args:
        procedure: `"base"` trains with no defense, and `"scratch"` trains with one. `"rewind"`,
            `"remove"` and `"prune"` reset some of the base model's weights, and then fine-tune.
            `"spectral"` rewinds along directions of the layers' inputs instead.
            `"linear"`, `"boosting"` and `"private_boosting"` are calibrated models for tables, and
            `"calibrated"` is `"scratch"` with a calibration after it.
            `"federated"` trains across clients, and `"continual"` goes on to later tasks.
            `"del"` resets and trains the neurons that matter most to the records to forget.
            Or pass an estimator: any object with `fit`, and `predict_proba` or `predict`.
        **settings: Where the arm departs from the config. That can be any field of `finetune`,
            `rewind`, `train` or `model` by its last name, a setting of its procedure or its
            `defense`, its `score`, `score_` plus a setting of that, or its `role`. For an
            estimator, they are its own parameters. A tuple makes one arm of each value. With
            `forget=True`, any arm no longer trains on the records in `audit.forget`.

    Returns:
        An entry for `config.arms`.

    Example:
        >>> config = default_config()
        >>> config.arms.sweep = arm("rewind", rate=(0.01, 0.1), defense="relaxloss")
        >>> config.arms.decay = arm("scratch", defense="none", weight_decay=(0.0, 0.5))
    """
    return ConfigDict({"procedure": procedure, **settings}, type_safe=False)


def default_config() -> ConfigDict:
    """Returns a study of rewinding and its controls on the digits, for you to adjust.

    Example:
        >>> list(default_config().arms)
        ['cwrf', 'early_stop', 'no_rewind', 'random_mask', 'scratch', 'undefended']
    """
    config = ConfigDict(type_safe=False)
    for path, field in FIELDS.items():
        section, _, name = path.rpartition(".")
        if section and section not in config:
            config[section] = ConfigDict(type_safe=False)
        value = config_dict.placeholder(field.rule.kind) if field.default is None else field.default
        (config[section] if section else config)[name] = value
    config.arms = ConfigDict(
        {
            "undefended": arm("base"),
            "cwrf": arm("rewind"),
            "no_rewind": arm("rewind", rate=0.0, train="rest"),
            "random_mask": arm("rewind", score="random"),
            "scratch": arm("scratch"),
            "early_stop": arm("scratch", defense="none"),
        },
        type_safe=False,
    )
    return config


def with_module(config: ConfigDict | None, module: object) -> ConfigDict:
    """Returns a config, by default the default one, with `model.module` set if one is given."""
    config = default_config() if config is None else config
    if module is None or not isinstance(config, ConfigDict):
        return config
    fields = config.to_dict()
    return ConfigDict({**fields, "model": {**fields["model"], "module": module}}, type_safe=False)


def with_kept_arms(config: ConfigDict, names: Sequence[str] | None) -> ConfigDict:
    """Returns a config whose study has only the named arms. The rest stay for those to build on."""
    if names is None or not isinstance(config, ConfigDict):
        return config
    return ConfigDict({**config.to_dict(), KEPT_ARMS: names}, type_safe=False)


class Settings(Sections):
    """A config's values, such as `settings.train.epochs`.

    Attributes:
        values: By path. Looking a value up here does not count as using it.
        arms: `config.arms`, unchecked.
        swept: By path, the values of each field that has several. `values` has the first.
        kept_arms: The names in `arms` that the study is to have, unless it has all.
    """

    def __init__(self, config: ConfigDict, *, is_study: bool = False):
        """Only a study can have several seeds, or several values of what its arms read."""
        if not isinstance(config, ConfigDict):
            raise UsageError("A config must be a ConfigDict. Start from entangle.default_config().")
        super().__init__(self._use)
        given = config.to_dict()
        self.arms = given.pop("arms", None) or {}
        self.values = {path: field.default for path, field in FIELDS.items()}
        self._used: set[str] = set()
        self.swept: dict[str, tuple[Any, ...]] = {}
        self.kept_arms = _kept(given.pop(KEPT_ARMS, None) if is_study else None, self.arms)
        for path, value in _flatten(given):
            if path not in FIELDS:
                raise unknown("config field", path, FIELDS)
            if value is None:
                continue
            values = sweeps.values_of(path, value)
            self.values[path] = values[0]
            if values[1:] and not (is_study and path.startswith((sweeps.SEED, *sweeps.OF_ARMS))):
                reason = "it changes no result" if is_study else "only a study tries several"
                raise UsageError(f"{path} is {values}, but {reason}. Give it one value.")
            if values[1:]:
                self.swept[path] = values

    def overridden(self, changes: Mapping[str, object]) -> "Settings":
        """Returns these settings with some other values. Using any of the rest counts for both."""
        other = copy.copy(self)
        other.values = self.values | dict(changes)
        other.swept = {path: each for path, each in self.swept.items() if path not in changes}
        Sections.__init__(other, lambda path: changes[path] if path in changes else self.read(path))
        return other

    def is_unused(self, path: str) -> bool:
        """Whether nothing has used a field so far."""
        return path not in self._used

    def refuse_unused(
        self, passed_over: tuple[str, ...] = (), flags: Collection[str] = ()
    ) -> list[Notice]:
        """Raises if a field was set and yet plays no part.

        A study's config can serve another command, which names the starts of the fields that it
        has no use for. Unless a flag set them, those are only listed in a notice.
        """
        unused = []
        for path, value in self.values.items():
            field = FIELDS[path]
            is_changed = value != field.default and not field.rule.describes_data
            if path in self.swept or not self.is_unused(path) or not (is_changed or path in flags):
                continue
            if path in flags:
                raise UsageError(
                    f"{path} is set, but here this command does not use it. Leave it out."
                )
            if not path.startswith(passed_over):
                raise UsageError(
                    f"{path} is set to {value!r}, but the chosen data source, model, optimizer "
                    "and defenses do not use it. Leave it at its default."
                )
            unused.append(path)
        if not unused:
            return []
        text = f"These settings are for a study, and played no part: {', '.join(unused)}."
        return [note("unused_settings", text, paths=unused)]

    def resolved(self) -> Json:
        """Returns the whole config, defaults included, for `config.json`."""
        tree: Json = {}
        for path, value in (self.values | self.swept).items():
            section, _, name = path.rpartition(".")
            (tree.setdefault(section, {}) if section else tree)[name] = value
        if self.kept_arms:
            tree[KEPT_ARMS] = self.kept_arms
        return as_json({**tree, "arms": self.arms})

    def _use(self, path: str) -> Any:
        self._used.add(path)
        if FIELDS[path].takes_code:
            refuse_lost_code(path, self.values[path])
        return self.values[path]


def names_code(value: object) -> bool:
    """Whether a value, or an item of it, is what `as_json` writes in place of a user's code."""
    items = value if isinstance(value, tuple | list) else [value]
    return any(isinstance(item, str) and item[:1] + item[-1:] == "<>" for item in items)


def refuse_lost_code(name: str, value: object) -> None:
    """Raises for a value that only names a user's code."""
    if names_code(value):
        raise UsageError(
            f"{name} was your own code, {value}, which a workdir does not keep. Also pass the "
            "config that defines it, as --config=FILE."
        )


def as_json(value: Any) -> Any:
    """Returns settings as JSON, with `<NAME>` in place of a user's code."""
    if isinstance(value, dict):
        return {str(key): as_json(item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return [as_json(item) for item in value]
    if not is_plain(value):
        return f"<{label(value)}>"
    return value.item() if isinstance(value, np.generic) else value


def _kept(given: object, arms: Collection[str]) -> list[str] | None:
    if given is None:
        return None
    names = NAMES.check("--arms", given)
    if not any(names):
        raise UsageError(f"--arms names no arm. Choose from: {', '.join(arms)}.")
    for name in names:
        if name not in arms:
            raise UsageError(
                f"--arms names {name!r}, which the config lacks. Choose from: {', '.join(arms)}."
            )
    return sorted(set(names))


def _flatten(tree: dict[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, value in tree.items():
        if isinstance(value, dict) and f"{prefix}{name}" not in FIELDS:
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
