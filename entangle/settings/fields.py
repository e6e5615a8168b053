"""Every config field, with its default and the values that it takes."""

import itertools
import math
import numbers
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from ml_collections import ConfigDict, config_dict

from entangle.errors import UsageError


class Rule(NamedTuple):
    """The type that a flag is parsed as, and the test that a value must pass."""

    kind: type
    demand: str
    accepts: Callable[[Any], bool] = lambda _: True

    def check(self, name: str, value: Any) -> Any:
        """The value as its plain type, so that 1 and 1.0 are the same setting."""
        if self.kind is tuple:
            items = value if isinstance(value, tuple | list) else [value]
            # `--flag=a,b` arrives as one string.
            parts = (re.split(r"\s*,\s*", i) if isinstance(i, str) else [i] for i in items)
            value = tuple(itertools.chain(*parts))
        broad = {int: numbers.Integral, float: numbers.Real}.get(self.kind, self.kind)
        fits = isinstance(value, broad) and (self.kind is bool or not isinstance(value, bool))
        if not (fits and self.accepts(value)):
            raise UsageError(f"{name} is {value!r}, but must be {self.demand}.")
        return value if self.kind is object else self.kind(value)


TEXT = Rule(str, "text")
FLAG = Rule(bool, "True or False")
ANYTHING = Rule(object, "anything")
WHOLE = Rule(int, "a whole number, 0 or more", lambda n: 0 <= n < 2**31)
COUNT = Rule(int, "a whole number, 1 or more", lambda n: 1 <= n < 2**31)
POSITIVE = Rule(float, "a positive number", lambda x: 0 < x < math.inf)
AMOUNT = Rule(float, "a number, 0 or more", lambda x: 0 <= x < math.inf)
FRACTION = Rule(float, "from 0 to 1 (for 5%, write 0.05)", lambda x: 0 <= x <= 1)
SIZE = Rule(float, "a share below 1, or a whole count", lambda x: 0 <= x < 1 or x % 1 == 0 < x)
COLUMN = Rule(object, "a column's name or index", lambda x: isinstance(x, str | int))
NAMES = Rule(tuple, "a tuple of names", lambda xs: all(isinstance(x, str) for x in xs))
WIDTHS = Rule(
    tuple, "a tuple of positive whole numbers", lambda xs: all(type(x) is int and x > 0 for x in xs)
)
MODEL_COUNT = Rule(
    int,
    "an even number of at least 4: models come in pairs, and with one pair, LiRA and RMIA have "
    "0 shadow models where they need 2",
    lambda n: n >= 4 and n % 2 == 0,
)


def one_of(*names: str) -> Rule:
    """The rule for a choice among a few names."""
    return Rule(str, " or ".join(map(repr, names)), lambda name: name in names)


#: A default of None leaves the choice to whatever uses the field; `docs/config.md` has them all.
FIELDS: dict[str, tuple[Any, Rule]] = {
    "seed": (0, WHOLE),
    "data.source": ("digits", TEXT),
    "data.label": ("", COLUMN),
    "data.id": ("", COLUMN),
    "data.header": (None, FLAG),
    "data.standardize": (None, FLAG),
    "data.image_size": (None, COUNT),
    "data.dir": (None, TEXT),
    "data.text": (None, TEXT),
    "data.separator": (None, TEXT),
    "data.length": (64, COUNT),
    "data.pool": (0.6, SIZE),
    "data.reference": (0.2, SIZE),
    "data.test": (None, SIZE),
    "data.validation": (0.2, SIZE),
    "model.name": (None, TEXT),
    "model.module": ("", ANYTHING),
    "model.pretrained": (None, TEXT),
    "model.trainable": (None, NAMES),
    "model.norm": (None, one_of("batch", "group")),
    "model.width": (None, COUNT),
    "model.depth": (None, COUNT),
    "model.heads": (None, COUNT),
    "model.patch": (None, COUNT),
    "model.widths": (None, WIDTHS),
    "model.dtype": (None, one_of("float32", "bfloat16")),
    "train.epochs": (30, WHOLE),
    "train.batch_size": (100, COUNT),
    "train.learning_rate": (0.05, POSITIVE),
    "train.optimizer": ("sgd", ANYTHING),
    "train.momentum": (0.9, FRACTION),
    "train.weight_decay": (5e-4, AMOUNT),
    "train.augment": (False, FLAG),
    "score.name": ("privacy", TEXT),
    "score.steps": (30, COUNT),
    "score.unlearning": (0.7, FRACTION),
    "score.learning_rate": (0.01, AMOUNT),
    "score.batch_size": (256, COUNT),
    "score.reduce": ("batch", one_of("batch", "example")),
    "score.chunk_size": (16, COUNT),
    "rewind.rate": (0.05, FRACTION),
    "rewind.train": ("rest", one_of("rest", "critical")),
    "finetune.epochs": (10, WHOLE),
    "finetune.batch_size": (None, COUNT),
    "finetune.learning_rate": (None, POSITIVE),
    "finetune.data": ("members", one_of("members", "reference")),
    "finetune.defense": ("ccl", TEXT),
    "finetune.alpha": (None, AMOUNT),
    "finetune.beta": (None, POSITIVE),
    "finetune.upper": (None, FRACTION),
    "finetune.form": (None, one_of("tables", "images")),
    "finetune.reduction": (None, one_of("sum", "mean")),
    "finetune.gamma": (None, FRACTION),
    "finetune.clip": (None, POSITIVE),
    "finetune.noise": (None, AMOUNT),
    "finetune.epsilon": (None, POSITIVE),
    "finetune.delta": (None, Rule(float, "between 0 and 1", lambda x: 0 < x < 1)),
    "finetune.microbatch": (None, COUNT),
    "finetune.strength": (None, AMOUNT),
    "finetune.folds": (None, COUNT),
    "finetune.share": (None, FRACTION),
    "finetune.temperature": (None, POSITIVE),
    "audit.models": (16, MODEL_COUNT),
    "audit.canaries": (0.0, SIZE),
    "audit.candidates": (255, COUNT),
    "audit.attacks": (None, NAMES),
    "audit.shadows": (None, COUNT),
    "audit.resamples": (500, Rule(int, "at least 100", lambda n: n >= 100)),
    "audit.white_box": (False, FLAG),
    "audit.label_only": (False, FLAG),
    "audit.clean_utility": (False, FLAG),
    "audit.claims": (False, FLAG),
    "frontier.budget": (None, Rule(float, "from 0 to 100 points", lambda x: 0 <= x <= 100)),
    "run.devices": (None, COUNT),
    "run.models_per_device": (None, COUNT),
}


def arm(procedure: str, **settings: Any) -> ConfigDict:
    """One arm of a study, for `config.arms`.

    Args:
        procedure: `"base"`, `"scratch"`, `"rewind"`, `"remove"` or `"prune"`.
        **settings: Where the arm departs from the config: any field of `finetune` or `rewind`,
            `score`, or `score_` plus a field of `score`. A tuple makes one arm of each value.

    >>> config = default_config()
    >>> config.arms.sweep = arm("rewind", rate=(0.01, 0.1), defense="relaxloss")
    """
    return ConfigDict({"procedure": procedure, **settings}, type_safe=False)


def default_config() -> ConfigDict:
    """A study of rewinding and its controls on the digits, for a config file to adjust.

    >>> list(default_config().arms)
    ['cwrf', 'early_stop', 'no_rewind', 'random_mask', 'scratch', 'undefended']
    """
    config = ConfigDict(type_safe=False)
    for path, (default, rule) in FIELDS.items():
        section, _, name = path.rpartition(".")
        if section and section not in config:
            config[section] = ConfigDict(type_safe=False)
        value = config_dict.placeholder(rule.kind) if default is None else default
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
