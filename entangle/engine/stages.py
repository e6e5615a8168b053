"""A study as a graph of stages, each known by a hash of everything that it depends on."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterable

import jax
import numpy as np

from entangle.components import Component, setting_fields
from entangle.engine.procedure import Data, Procedure
from entangle.models.network import Network
from entangle.types import Json, PyTree

#: The kinds of stage whose results are shaped like a model, and so go into an orbax checkpoint.
KINDS_WITH_WEIGHTS = ("initial", "base", "scores", "defended")


@dataclasses.dataclass(frozen=True, eq=False)
class Workload:
    """A network, the shapes of its variables, and the records that it trains on."""

    network: Network
    shapes: PyTree
    data: Data


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    """A procedure, applied to every model.

    Attributes:
        kind: Names its folder and its random stream, and says how its results are stored.
        needs: The stages whose results it takes, by argument.
        context: For a first stage, what identifies its workload and its seed in the store.
        starts: For a first stage, its workload. Later stages inherit it.
    """

    kind: str
    procedure: Procedure
    needs: dict[str, "Stage"] = dataclasses.field(default_factory=dict)
    context: Json | None = None
    starts: Workload | None = None

    @property
    def workload(self) -> Workload:
        """The network and the records that it runs on."""
        return self.starts or next(iter(self.needs.values())).workload

    @functools.cached_property
    def description(self) -> Json:
        """All that its results depend on, as JSON."""
        needs = {name: stage.key for name, stage in self.needs.items()}
        return {"procedure": describe(self.procedure), "needs": needs, "context": self.context}

    @functools.cached_property
    def key(self) -> str:
        """Its name in the store."""
        text = json.dumps(self.description, sort_keys=True)
        return f"{self.kind}-{hashlib.sha256(text.encode()).hexdigest()[:16]}"

    @property
    def holds_weights(self) -> bool:
        """Whether its results are shaped like a model."""
        return self.kind in KINDS_WITH_WEIGHTS

    def explain_nan(self, where: str = "") -> str:
        """Says that it gave NaN, in some models if `where` names them, and what to try."""
        remedy = {
            "scores": "Lower score.learning_rate.",
            "defended": "Lower finetune.learning_rate, or soften the arm's defense.",
        }.get(self.kind, "Lower train.learning_rate, or scale the inputs.")
        culprit = self.procedure.users_code()
        if not culprit:
            return f"training gave NaN{where}. {remedy}"
        return (
            f"{culprit} gave NaN or infinity{where}. Look in it for a division by zero, or for a "
            "log or square root at zero or below. If it trains, try a lower learning rate."
        )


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


def describe(value: object) -> object:
    """Turns a procedure, or any of its parts, into the JSON that a stage's key is a hash of."""
    if hasattr(value, "fingerprint") and not isinstance(value, Component):
        return value.fingerprint
    if isinstance(value, Component) and value.program_hash:
        # The program covers the static settings. The traced ones are its arguments.
        numbers = [np.asarray(leaf) for leaf in jax.tree.leaves(value)]
        return {"program": value.program_hash, "numbers": digest(numbers)}
    if not dataclasses.is_dataclass(value):
        return value
    fields = setting_fields(value) if isinstance(value, Component) else dataclasses.fields(value)
    parts = {field.name: describe(getattr(value, field.name)) for field in fields}
    # Leaving out None lets a later release add a field without changing the stored keys.
    return {"type": type(value).__name__, **{k: v for k, v in parts.items() if v is not None}}
