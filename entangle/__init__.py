"""Find the weights that leak training-set membership, rewind them, and audit the result."""

import importlib
from typing import TYPE_CHECKING, Any

from entangle import attacks, metrics
from entangle.entanglement import entanglement_statistics
from entangle.errors import UsageError
from entangle.masks import freeze, rewind, rewind_finetune, top_fraction
from entangle.scores import (
    learnability_scores,
    magnitude_scores,
    movement_scores,
    privacy_scores,
    random_scores,
    synflow_scores,
)

if TYPE_CHECKING:
    from entangle.settings.fields import arm, default_config
    from entangle.study.api import audit_outputs, protect, run_study

#: Loaded on first use, so that someone who wants one scorer does not import the framework.
_LAZY = {
    "arm": "settings.fields",
    "default_config": "settings.fields",
    "run_study": "study.api",
    "protect": "study.api",
    "audit_outputs": "study.api",
}

__all__ = [
    "UsageError",
    "arm",
    "attacks",
    "audit_outputs",
    "default_config",
    "entanglement_statistics",
    "freeze",
    "learnability_scores",
    "magnitude_scores",
    "metrics",
    "movement_scores",
    "privacy_scores",
    "protect",
    "random_scores",
    "rewind",
    "rewind_finetune",
    "run_study",
    "synflow_scores",
    "top_fraction",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'entangle' has no attribute {name!r}")
    return getattr(importlib.import_module(f"entangle.{_LAZY[name]}"), name)
