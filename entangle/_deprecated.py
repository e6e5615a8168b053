"""Keeps old import paths working. Each use gives a warning that names the new place."""

import importlib
import importlib.abc
import importlib.machinery
import sys
import types
import warnings
from typing import Any

#: Each module that is gone, and where its contents are now. All are below `entangle`.
MOVED_MODULES = {
    "attacks.likelihood": "attacks.likelihood_ratio",
    "attacks.population": "attacks.robust_mia",
    "audit.fleet": "engine.fleet",
    "audit.tradeoff": "stats.tradeoff",
    "augment": "engine.augment",
    "convolutions": "numerics.convolutions",
    "data.cells": "data.tables.cells",
    "data.class_folders": "data.images.class_folders",
    "data.columns": "data.tables.columns",
    "data.delimited": "data.tables.delimited",
    "data.idx": "data.images.idx",
    "data.layout": "data.tables.header",
    "data.numerals": "data.tables.numerals",
    "data.parquet": "data.tables.parquet",
    "data.pixels": "data.images.pixels",
    "data.tokens": "data.texts.tokens",
    "defenses.objectives": "defenses",
    "defenses.private": "defenses.dpsgd",
    "devices": "engine.devices",
    "devices.hosts": "engine.hosts",
    "devices.mapper": "engine.mapper",
    "example_gradients": "numerics.example_gradients",
    "intervals": "stats.intervals",
    "losses": "numerics.losses",
    "ranking": "stats.ranking",
    "study.checkpoints": "store.checkpoints",
    "study.config": "settings.config",
    "study.fingerprints": "store.fingerprints",
    "study.frontier": "study.search",
    "study.progress": "report.progress",
    "study.protection": "release.protect",
    "study.roles": "release.records",
    "study.settings": "settings.reading",
    "study.stages": "engine.stages",
    "study.store": "store.blocks",
    "study.weights": "release.weights",
    "study.workdir": "store.workdir",
    "train": "engine.train",
    "trees": "numerics.trees",
}
#: Each name that has left its module, and where it is now.
MOVED_NAMES = {
    "defenses.base.Setting": "defenses.base.TrainingRun",
    "study.api.protect": "release.api.protect",
    "study.config.FIELDS": "settings.fields.FIELDS",
}


def forward(module: str, name: str) -> Any:
    """Looks up a name that a module lacks. A module's `__getattr__` calls it."""
    old = module.removeprefix("entangle.")
    new = MOVED_NAMES.get(f"{old}.{name}")
    if new is None and old in MOVED_MODULES and not name.startswith("__"):
        new = f"{MOVED_MODULES[old]}.{name}"
    home, _, new_name = f"entangle.{new}".rpartition(".")
    if new is None or not hasattr(importlib.import_module(home), new_name):
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    warnings.warn(f"{module}.{name} is now {home}.{new_name}.", DeprecationWarning, stacklevel=3)
    return getattr(sys.modules[home], new_name)


def score_functions() -> dict[str, Any]:
    """Returns what `procedures.SCORERS` was: the function behind each built-in score."""
    advice = "Pass your own score to entangle.arm, or see entangle.scorers.SCORES for ours."
    warnings.warn(
        f"procedures.SCORERS is no longer used. {advice}", DeprecationWarning, stacklevel=3
    )
    scores = vars(importlib.import_module("entangle.scores"))
    names = "privacy", "learnability", "movement", "magnitude", "synflow", "random"
    return {name: scores[f"{name}_scores"] for name in names}


def adapt_defense(cls: Any, needs_labels: Any) -> None:
    """Gives a defense's `objection` and `for_sequences` the effect that they used to have."""
    if not (old := sorted(vars(cls).keys() & {"objection", "for_sequences"})):
        return
    advice = "Raise a ValueError in `check`, and list what the data must offer in `requires`."
    warnings.warn(f"Defense.{old[0]} is deprecated. {advice}", DeprecationWarning, stacklevel=3)

    def check(self: Any, run: Any) -> None:
        if objection := self.objection(run):
            raise ValueError(objection)

    if "objection" in old:
        cls.check = check
    if "for_sequences" in old:
        cls.requires = () if cls.for_sequences else (needs_labels,)


class _Forwarder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        package, _, rest = name.partition(".")
        is_ours = package == "entangle" and rest in MOVED_MODULES
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if is_ours else None

    def exec_module(self, module: types.ModuleType) -> None:
        vars(module)["__getattr__"] = lambda name: forward(module.__name__, name)


def install() -> None:
    """Lets Python import the modules that are gone."""
    sys.meta_path.append(_Forwarder())
