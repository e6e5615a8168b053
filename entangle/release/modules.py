"""Describes a model's Flax module as data."""

import dataclasses
from typing import Any, Self

from entangle.components.labels import is_plain, recorded
from entangle.models import MODELS
from entangle.models.network import Network
from entangle.settings.arms import ArmSettings
from entangle.settings.fields import ModelFields


@dataclasses.dataclass(frozen=True)
class ModuleDescription:
    """One of our models with its fields, or the name of a user's own.

    Attributes:
        name: A key of `MODELS`, or for a user's module, its class or its `package:name`.
        options: The fields of a built-in model. A user's module has None.
        trainable: As in `Network`.
    """

    name: str
    options: dict[str, Any] | None = None
    trainable: tuple[str, ...] | None = None

    @classmethod
    def of(cls, network: Network, settings: ArmSettings) -> Self:
        """Describes the network that an arm with these settings trained."""
        module, names = network.module, {kind: name for name, kind in MODELS.items()}
        fields = (f.name for f in dataclasses.fields(module) if f.name not in ("parent", "name"))
        options = {name: getattr(module, name) for name in fields}
        if type(module) in names and all(map(is_plain, options.values())):
            return cls(names[type(module)], recorded(options), network.trainable)
        given = settings.keywords.get("module", settings.shared.values[ModelFields.module.path])
        name = given if isinstance(given, str) and given else type(module).__name__
        return cls(name, None, network.trainable)
