"""Results that never touch the disk, since `protect` must leave no intermediate model behind."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from entangle.engine.stages import Stage
from entangle.numerics import trees
from entangle.types import PyTree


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
        found = (self._results[stage.key, model] for model in models)
        return jax.tree.map(lambda *rows: np.stack(rows), *found)

    def one(self, stage: Stage) -> PyTree:
        """Returns the result of model 0."""
        return self._results[stage.key, 0]

    def put_one(self, stage: Stage, result: PyTree) -> None:
        """Keeps a result that came from elsewhere, as that of model 0."""
        self._results[stage.key, 0] = result

    def save(
        self, stage: Stage, models: Sequence[int], results: PyTree, *, restored: bool = False
    ) -> None:
        for row, model in enumerate(models):
            self._results[stage.key, model] = trees.take(results, row)

    def snapshot(self, stage: Stage, models: Sequence[int]) -> None:
        return None

    def save_snapshot(self, stage: Stage, models: Sequence[int], snapshot: dict[str, Any]) -> None:
        """Keeps nothing, since it would end with the process that it is meant to outlast."""
