"""What the executor needs of a place that keeps the results of stages."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

from entangle.engine.stages import Stage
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

    def save(
        self, stage: Stage, models: Sequence[int], results: PyTree, *, restored: bool = False
    ) -> None: ...

    def snapshot(self, stage: Stage, models: Sequence[int]) -> dict[str, Any] | None: ...

    def save_snapshot(
        self, stage: Stage, models: Sequence[int], snapshot: dict[str, Any]
    ) -> None: ...
