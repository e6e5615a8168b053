"""Builds a study's data and training recipe from its settings."""

import inspect
import os
from typing import Any

import optax

from entangle.data import arrays, sources
from entangle.data.dataset import Dataset
from entangle.data.texts import reader as texts
from entangle.data.texts import tokens
from entangle.defenses import Defense
from entangle.engine.train import Recipe
from entangle.errors import UsageError
from entangle.models import pretrained
from entangle.settings.fields import FIELDS
from entangle.settings.reading import Settings
from entangle.store.fingerprints import OwnOptimizer
from entangle.types import PyTree

#: The readers' keyword arguments, each with the field that sets it.
_READER_OPTIONS = {
    "label": "data.label",
    "id_column": "data.id",
    "header": "data.header",
    "standardize": "data.standardize",
    "image_size": "data.image_size",
    "data_dir": "data.dir",
    "text": "data.text",
    "separator": "data.separator",
}


def load_dataset(settings: Settings, given: Any = None, like: Dataset | None = None) -> Dataset:
    """Reads `(inputs, labels)`, a list of texts or a source, by default `data.source`.

    A table's columns are encoded `like` another's, if one is given.
    """
    if isinstance(given, tuple | list) and all(isinstance(text, str) for text in given):
        return _tokenize(settings, texts.Texts(list(given), list(range(len(given)))))
    if isinstance(given, tuple | list) and len(given) == 2:
        return arrays.from_arrays(*given)
    if not (given is None or isinstance(given, str | os.PathLike)):
        raise UsageError(f"The data is of type {type(given).__name__}. Pass (inputs, labels).")
    for_text = ("data.text", "data.separator", "model.pretrained")
    as_text = any(settings.values[path] is not None for path in for_text)
    as_text |= settings.values["model.name"] == "gpt2"
    reader = sources.reader_for(name_of(settings, given), as_text=as_text)
    accepted = inspect.signature(reader).parameters
    options = {name: settings[path] for name, path in _READER_OPTIONS.items() if name in accepted}
    if like and "encoding" in accepted:
        options["encoding"] = like.encoding
    unset = {name: FIELDS[path][0] for name, path in _READER_OPTIONS.items()}
    found = reader(**{name: value for name, value in options.items() if value != unset.get(name)})
    return _tokenize(settings, found) if isinstance(found, texts.Texts) else found


def _tokenize(settings: Settings, found: texts.Texts) -> Dataset:
    length, name = settings["data.length"], settings["model.pretrained"]
    if not name:
        return tokens.tokenize(found, tokens.Bytes(), length)
    checkpoint = pretrained.find(name)
    if length > (context := checkpoint.options["positions"]):
        raise UsageError(f"data.length is {length}, but {name} reads at most {context}. Lower it.")
    path = checkpoint.folder / pretrained.TOKENIZER
    tokenizer = tokens.Pretrained(path, checkpoint.vocabulary, checkpoint.start_token)
    return tokens.tokenize(found, tokenizer, length)


def name_of(settings: Settings, given: Any) -> str:
    """What to call the data that `load_dataset` reads."""
    if isinstance(given, tuple | list):
        return "arrays"
    return settings["data.source"] if given is None else str(given)


def describe(dataset: Dataset, source: str) -> str:
    """What was read, and anything that was dropped or filled."""
    shape = " × ".join(map(str, dataset.inputs.shape[1:]))
    what = f"records of {shape} features in {len(dataset.classes)} classes"
    if dataset.kind == "texts":
        what = f"texts of up to {shape} tokens"
    return "\n".join([f"Read {len(dataset.labels):,} {what} from {source}.", *dataset.notes])


def base_recipe(settings: Settings, dataset: Dataset, params: PyTree) -> Recipe:
    """How the undefended model trains."""
    return Recipe(
        defense=Defense(),
        epochs=settings["train.epochs"],
        batch_size=settings["train.batch_size"],
        augment=(dataset.kind == "images" and settings["train.augment"]) or None,
        **_optimizer(settings, params),
    )


def _optimizer(settings: Settings, params: PyTree) -> dict[str, Any]:
    given = settings["train.optimizer"]
    remedy = (
        "Name an optax optimizer, such as 'sgd' or 'adamw', or give a transformation or a "
        "function from a learning-rate schedule to one."
    )
    if isinstance(given, str):
        make = getattr(optax, given, None)
        accepted = inspect.signature(make).parameters if inspect.isfunction(make) else {}
        if next(iter(accepted), None) != "learning_rate":
            raise UsageError(f"train.optimizer is {given!r}. {remedy}")
        return {
            "optimizer": given,
            "learning_rate": settings["train.learning_rate"],
            "momentum": settings["train.momentum"] if given == "sgd" else None,
            "weight_decay": settings["train.weight_decay"],
        }
    finished = isinstance(given, optax.GradientTransformation)
    try:
        own = OwnOptimizer.of((lambda _: given) if finished else given, params)
    except Exception as error:  # The user's program.
        raise UsageError(f"train.optimizer fails: {error}. {remedy}") from error
    return {
        "optimizer": own,
        "learning_rate": None if finished else settings["train.learning_rate"],
    }
