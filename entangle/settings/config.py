"""What a user's config file calls."""

from typing import Any

from ml_collections import ConfigDict, config_dict

from entangle.settings.fields import FIELDS


def arm(procedure: Any, **settings: Any) -> ConfigDict:
    """Describes one way of making models, for a study to compare with its other arms.

    Args:
        procedure: `"base"` trains with no defense, and `"scratch"` trains with one. `"rewind"`,
            `"remove"` and `"prune"` reset some of the base model's weights, and then fine-tune.
            `"federated"` trains across clients, and `"continual"` goes on to later tasks.
            Or pass an estimator: any object with `fit`, and `predict_proba` or `predict`.
        **settings: Where the arm departs from the config. That can be any field of `finetune`,
            `rewind`, `train` or `model` by its last name, a setting of its procedure or its
            `defense`, its `score`, `score_` plus a setting of that, or its `role`. For an
            estimator, they are its own parameters. A tuple makes one arm of each value.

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


def with_module(config: ConfigDict | None, module: Any) -> ConfigDict:
    """Returns a config, by default the default one, with `model.module` set if one is given."""
    config = default_config() if config is None else config
    if module is None or not isinstance(config, ConfigDict):
        return config
    fields = config.to_dict()
    return ConfigDict({**fields, "model": {**fields["model"], "module": module}}, type_safe=False)
