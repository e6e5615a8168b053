"""A study as a graph of stages, each known by a hash of everything that it depends on."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from entangle.procedures import Procedure
from entangle.types import PyTree


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    """A procedure, applied to every model.

    Attributes:
        kind: Names its folder and its random stream, and says how its results are stored.
        needs: The stages whose results it takes, by argument.
        context: What else it depends on; a stage inherits the context of those it needs.
    """

    kind: str
    procedure: Procedure
    needs: dict[str, "Stage"] = dataclasses.field(default_factory=dict)
    context: dict[str, Any] | None = None

    @functools.cached_property
    def description(self) -> dict[str, Any]:
        """All that its results depend on, as JSON."""
        needs = {name: stage.key for name, stage in self.needs.items()}
        return {"procedure": _plain(self.procedure), "needs": needs, "context": self.context}

    @functools.cached_property
    def key(self) -> str:
        """Its name in the store."""
        text = json.dumps(self.description, sort_keys=True)
        return f"{self.kind}-{hashlib.sha256(text.encode()).hexdigest()[:16]}"

    @property
    def holds_weights(self) -> bool:
        """Whether its results are shaped like a model, and so go into an orbax checkpoint."""
        return self.kind in ("initial", "base", "scores", "defended")

    @property
    def remedy(self) -> str:
        """What to try when it gives NaN."""
        return {
            "scores": "Lower score.learning_rate.",
            "defended": "Lower finetune.learning_rate, or soften the arm's defense.",
        }.get(self.kind, "Lower train.learning_rate, or scale the inputs.")


def in_order(goals: Iterable[Stage]) -> list[Stage]:
    """The goals and all that they need, once each, with every stage after its needs."""
    ordered: dict[str, Stage] = {}

    def visit(stage: Stage) -> None:
        if stage.key not in ordered:
            for earlier in stage.needs.values():
                visit(earlier)
            ordered[stage.key] = stage

    for goal in goals:
        visit(goal)
    return list(ordered.values())


def digest(arrays: PyTree) -> str:
    """A hash of arrays' types, shapes and contents."""
    hashed = hashlib.sha256()
    for leaf in jax.tree.leaves(arrays):
        hashed.update(f"{leaf.dtype}{leaf.shape}".encode())
        hashed.update(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data)
    return hashed.hexdigest()


def _plain(value: Any) -> Any:
    if not dataclasses.is_dataclass(value) or hasattr(value, "fingerprint"):
        return getattr(value, "fingerprint", value)
    # Leaving out None lets a later release add a field without changing the stored keys.
    fields = {name: _plain(field) for name, field in vars(value).items() if field is not None}
    return {"type": type(value).__name__, **fields}
