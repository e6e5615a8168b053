"""Runs a procedure for many models at once."""

import functools
import zlib
from collections.abc import Callable

import jax
import numpy as np

from entangle import devices, trees
from entangle.audit import splits
from entangle.models.network import Network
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
        key = model_key(seed, model, stream)
        return procedure(key, network, data._replace(member_rows=rows), **earlier)

    return run


class Fleet:
    """The models of one audit. Procedures that differ only in numbers share one compilation."""

    def __init__(self, seed: int, network: Network, data: Data, models: int, per_device: int):
        self._seed, self._records = seed, len(data.pool[1])
        self._mapper = devices.Mapper(_one_model(network), models, per_device)
        self._data = self._mapper.place(data)

    @property
    def group_size(self) -> int:
        """How many models `run` takes at most."""
        return self._mapper.group_size

    def run(
        self, procedure: Procedure, stream: str, models: np.ndarray, earlier: dict[str, PyTree]
    ) -> PyTree:
        """The procedure's results for the models with these indices, stacked like `earlier`."""
        if isinstance(procedure, HostProcedure):
            each = [procedure(**trees.take(earlier, row)) for row in range(len(models))]
            return jax.tree.map(lambda *rows: np.stack(rows), *each)
        is_member = splits.membership(self._seed, models, self._records)
        rows = np.nonzero(is_member)[1].reshape(len(models), -1).astype(np.int32)
        shared = procedure, self._data, np.uint32(self._seed), stream_number(stream)
        return self._mapper(shared, (models.astype(np.int32), rows, earlier))
