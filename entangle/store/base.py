"""What a store of results must do, and one that keeps them in memory."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import jax
import numpy as np

from entangle.engine.stages import Stage
from entangle.numerics import trees
from entangle.types import PyTree


class DamagedError(Exception):
    """A block failed its checksum and was discarded; its models need computing again."""


class Address(Protocol):
    """Enough of a stage to find and read its results."""

    @property
    def key(self) -> str: ...
    @property
    def holds_weights(self) -> bool: ...
    @property
    def needs(self) -> Mapping[str, "Address"]: ...


class Storage(Protocol):
    """`blocks.Store` keeps results on disk, and documents these methods."""

    def missing(self, stage: Stage, models: Sequence[int]) -> list[int]: ...

    def not_finite(self, stage: Stage, models: Sequence[int]) -> list[int]: ...

    def rests_on_undigested(self, stage: Stage, models: Sequence[int]) -> bool: ...

    def load(self, stage: Stage, models: Sequence[int]) -> PyTree: ...

    def curves(self, stage: Stage, models: Sequence[int]) -> list[np.ndarray | None]: ...

    def save(
        self,
        stage: Stage,
        models: Sequence[int],
        results: PyTree,
        *,
        restored: bool = False,
        curves: np.ndarray | None = None,
    ) -> None: ...

    def snapshot(self, stage: Stage, models: Sequence[int]) -> dict[str, PyTree] | None: ...

    def save_snapshot(
        self, stage: Stage, models: Sequence[int], snapshot: dict[str, PyTree]
    ) -> None: ...


class MemoryStore:
    """A `Storage` that lasts as long as the process."""

    def __init__(self) -> None:
        self._results: dict[tuple[str, int], PyTree] = {}

    def missing(self, stage: Stage, models: Sequence[int]) -> list[int]:
        return [model for model in models if (stage.key, model) not in self._results]

    def not_finite(self, stage: Stage, models: Sequence[int]) -> list[int]:
        leaves = {model: jax.tree.leaves(self._results.get((stage.key, model))) for model in models}
        return [m for m in models if not all(np.isfinite(leaf).all() for leaf in leaves[m])]

    def rests_on_undigested(self, stage: Stage, models: Sequence[int]) -> bool:
        return False

    def load(self, stage: Stage, models: Sequence[int]) -> PyTree:
        results = (self._results[stage.key, model] for model in models)
        return jax.tree.map(lambda *rows: np.stack(rows), *results)

    def one(self, stage: Stage) -> PyTree:
        """Returns the result of model 0."""
        return self._results[stage.key, 0]

    def put_one(self, stage: Stage, result: PyTree) -> None:
        """Keeps a result that came from elsewhere, as that of model 0."""
        self._results[stage.key, 0] = result

    def curves(self, stage: Stage, models: Sequence[int]) -> list[np.ndarray | None]:
        """It keeps none, since the models that it holds are for publishing."""
        return [None] * len(models)

    def save(
        self,
        stage: Stage,
        models: Sequence[int],
        results: PyTree,
        *,
        restored: bool = False,
        curves: np.ndarray | None = None,
    ) -> None:
        for row, model in enumerate(models):
            self._results[stage.key, model] = trees.take(results, row)

    def snapshot(self, stage: Stage, models: Sequence[int]) -> None:
        return None

    def save_snapshot(
        self, stage: Stage, models: Sequence[int], snapshot: dict[str, PyTree]
    ) -> None:
        """Keeps nothing, since it would end with the process that it is meant to outlast."""
