"""Runs a procedure for many models at once."""

import copy
import functools
import time
import zlib
from collections.abc import Callable

import jax
import numpy as np

from entangle.audit.splits import Assignment
from entangle.engine import hosts
from entangle.engine.mapper import Mapper
from entangle.models.network import Network
from entangle.numerics import trees
from entangle.procedures import Data, HostProcedure, Procedure
from entangle.types import Array, PyTree, Scalar


def model_key(seed: Scalar, model: Scalar, stream: Scalar) -> Array:
    """A model's key: the same whatever the devices, the grouping and the arm."""
    return jax.random.fold_in(jax.random.fold_in(jax.random.key(seed), model), stream)


def stream_number(name: str) -> np.uint32:
    """Numbers a purpose, such as initializing or training, for `model_key`."""
    return np.uint32(zlib.crc32(name.encode()))


@functools.lru_cache(maxsize=8)  # The same function, so that a second study compiles nothing.
def _one_model(network: Network) -> Callable[[PyTree, PyTree], PyTree]:
    def run(shared: PyTree, per_model: PyTree) -> PyTree:
        (procedure, data, seed, stream), (model, rows, earlier) = shared, per_model
        return procedure(model_key(seed, model, stream), network, data._replace(**rows), **earlier)

    return run


class Fleet:
    """The models of one audit. Procedures that differ only in numbers share one compilation.

    Attributes:
        group_size: How many models to pass to `run` at once.
    """

    def __init__(
        self, assignment: Assignment, network: Network, data: Data, devices: int, per_device: int
    ):
        """Uses `devices` of each host's devices, and gives each `per_device` models a group."""
        self._assignment, self._per_device = assignment, per_device
        self._mapper = Mapper(_one_model(network), devices)
        self._data = self._mapper.place(data)
        self.group_size = hosts.count() * devices * per_device

    def on(self, data: Data) -> "Fleet":
        """The same models on other records of the same shape, with the same compiled programs."""
        other = copy.copy(self)
        other._data = self._mapper.place(data)
        return other

    @property
    def width(self) -> int:
        """How many models a device takes at once, under `vmap`."""
        return self._mapper.width

    @width.setter
    def width(self, width: int) -> None:
        self._mapper.width = width

    def run(
        self, procedure: Procedure, stream: str, models: np.ndarray, earlier: dict[str, PyTree]
    ) -> PyTree:
        """The procedure's results for the models with these indices, stacked like `earlier`."""
        ours = trees.take((models, earlier), hosts.share_of(len(models)))
        results = self._run_here(procedure, stream, *ours) if len(ours[0]) else None
        parts = [part for part in hosts.gather(results) if part is not None]
        return jax.tree.map(lambda *rows: np.concatenate(rows), *parts) if parts[1:] else parts[0]

    def tune(self, probe: Callable[[], object]) -> None:
        """Times a probe with a device's models one at a time and all at once; keeps the faster."""
        seconds = {}
        for width in sorted({1, self._per_device}):
            self.width = width
            probe()  # Compiles, and narrows the width if memory runs out.
            started = time.perf_counter()
            probe()
            seconds[self.width] = time.perf_counter() - started
        self.width = min(seconds, key=seconds.__getitem__)

    def _run_here(
        self, procedure: Procedure, stream: str, models: np.ndarray, earlier: dict[str, PyTree]
    ) -> PyTree:
        if isinstance(procedure, HostProcedure):
            each = [procedure(**trees.take(earlier, row)) for row in range(len(models))]
            return jax.tree.map(lambda *rows: np.stack(rows), *each)
        rows = {
            "member_rows": _rows(self._assignment.members(models)),
            "reference_rows": _rows(self._assignment.known(models)),
        }
        shared = procedure, self._data, np.uint32(self._assignment.seed), stream_number(stream)
        return self._mapper(shared, (models.astype(np.int32), rows, earlier))


def _rows(flags: np.ndarray) -> np.ndarray:
    return np.nonzero(flags)[1].reshape(len(flags), -1).astype(np.int32)
