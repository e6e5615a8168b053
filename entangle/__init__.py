"""Find the weights that leak training-set membership, rewind them, and audit the result."""

import importlib
from typing import TYPE_CHECKING, Any

from entangle import attacks, metrics
from entangle.entanglement import entanglement_statistics
from entangle.errors import UsageError
from entangle.masks import freeze, rewind, rewind_finetune, top_fraction
from entangle.scores import (
    gap_scores,
    learnability_scores,
    magnitude_scores,
    movement_scores,
    privacy_scores,
    random_scores,
    saliency_scores,
    synflow_scores,
)

if TYPE_CHECKING:
    from entangle.api import audit_model, audit_outputs, forget, pool, protect, run_study, ship
    from entangle.attacks.base import Attack
    from entangle.defenses import Defense
    from entangle.release.model import load
    from entangle.scorers import Score
    from entangle.settings.config import arm, default_config
    from entangle.study.stored import open_workdir

#: Loaded on first use, so that someone who wants one scorer does not import the framework.
_LAZY = {
    "Attack": "attacks.base",
    "Defense": "defenses",
    "Score": "scorers",
    "arm": "settings.config",
    "audit_model": "api",
    "audit_outputs": "api",
    "default_config": "settings.config",
    "forget": "api",
    "load": "release.model",
    "open_workdir": "study.stored",
    "pool": "api",
    "protect": "api",
    "run_study": "api",
    "ship": "api",
}

__all__ = [
    "Attack",
    "Defense",
    "Score",
    "UsageError",
    "arm",
    "attacks",
    "audit_model",
    "audit_outputs",
    "default_config",
    "entanglement_statistics",
    "forget",
    "freeze",
    "gap_scores",
    "learnability_scores",
    "load",
    "magnitude_scores",
    "metrics",
    "movement_scores",
    "open_workdir",
    "pool",
    "privacy_scores",
    "protect",
    "random_scores",
    "rewind",
    "rewind_finetune",
    "run_study",
    "saliency_scores",
    "ship",
    "synflow_scores",
    "top_fraction",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'entangle' has no attribute {name!r}")
    return getattr(importlib.import_module(f"entangle.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
