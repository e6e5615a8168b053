"""Builds a study's data, network and training recipe from its settings."""

import dataclasses
import functools
import inspect
from typing import Any

import jax
import optax

from entangle.data import sources
from entangle.data.dataset import Dataset
from entangle.defenses import Defense
from entangle.errors import UsageError, choose
from entangle.models import MODELS
from entangle.models.network import Network
from entangle.study.config import FIELDS
from entangle.study.settings import Settings
from entangle.train import Recipe
from entangle.types import PyTree

#: The readers' keyword arguments, each with the field that sets it.
_READER_OPTIONS = {
    "label": "data.label",
    "id_column": "data.id",
    "header": "data.header",
    "standardize": "data.standardize",
}


def load_dataset(settings: Settings) -> Dataset:
    """Reads `data.source` with the options that apply to it."""
    reader = sources.reader_for(settings["data.source"])
    accepted = inspect.signature(reader).parameters
    options = {name: settings[path] for name, path in _READER_OPTIONS.items() if name in accepted}
    return reader(**{name: value for name, value in options.items() if value not in (None, "")})


#: Equal modules get the same network, and so share compiled programs across studies.
_built_in = functools.lru_cache(maxsize=8)(Network)


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A network, the shapes of its variables, and what identifies it in the store."""

    network: Network
    shapes: PyTree
    identity: dict[str, Any]


def build_architecture(settings: Settings, dataset: Dataset) -> Architecture:
    """The model of `model.name`, sized for the data."""
    name = settings["model.name"] or "mlp"
    module_type = choose("model", name, MODELS)
    paths = {field.name: f"model.{field.name}" for field in dataclasses.fields(module_type)}
    options = {
        key: settings[path] for key, path in paths.items() if path in FIELDS and key != "name"
    }
    options = {key: value for key, value in options.items() if value is not None}
    network = _built_in(module_type(classes=len(dataset.classes), **options))
    shapes = jax.eval_shape(network.init, jax.random.key(0), dataset.inputs[:1])
    return Architecture(network, shapes, {"name": name, "classes": len(dataset.classes), **options})


def base_recipe(settings: Settings) -> Recipe:
    """How the undefended model trains."""
    name = settings["train.optimizer"]
    make = getattr(optax, name, None) if isinstance(name, str) else None
    accepted = inspect.signature(make).parameters if inspect.isfunction(make) else {}
    if next(iter(accepted), None) != "learning_rate":
        raise UsageError(
            f"train.optimizer is {name!r}. Name an optax optimizer, such as 'sgd' or 'adamw'."
        )
    return Recipe(
        defense=Defense(),
        epochs=settings["train.epochs"],
        learning_rate=settings["train.learning_rate"],
        batch_size=settings["train.batch_size"],
        optimizer=name,
        momentum=settings["train.momentum"] if name == "sgd" else None,
        weight_decay=settings["train.weight_decay"],
    )
