"""Runs a procedure for many models at once."""

import copy
import functools
import time
import zlib
from collections.abc import Callable
from typing import Any, Protocol

import jax
import numpy as np

from entangle.engine import chunks, hosts
from entangle.engine.mapper import Mapper, PerModel, Waves
from entangle.engine.procedure import (
    Data,
    HostProcedure,
    LoopProcedure,
    OutsideProcedure,
    Procedure,
)
from entangle.engine.resident import Resident
from entangle.models.network import Network
from entangle.numerics import secret_keys, trees
from entangle.types import Array, PyTree, Scalar

#: A number, or the words of a `secret_seed`.
Seed = Scalar | np.ndarray


class Roster(Protocol):
    """Which records each model may use."""

    @property
    def seed(self) -> int | np.ndarray:
        """Decides, with a model's index, all that is random about it."""

    def members(self, models: np.ndarray) -> np.ndarray:
        """`[models, pool]`: which records each model trains on."""

    def known(self, models: np.ndarray) -> np.ndarray:
        """`[models, reference]`: the non-members that each model's score and defense get."""


def model_key(seed: Seed, model: Scalar, stream: Scalar) -> Array:
    """A model's key: the same whatever the devices, the grouping and the arm."""
    root = secret_keys.key_of(seed) if np.ndim(seed) else jax.random.key(seed)
    return jax.random.fold_in(jax.random.fold_in(root, model), stream)


def stream_number(name: str) -> np.uint32:
    """Numbers a purpose, such as initializing or training, for `model_key`."""
    return np.uint32(zlib.crc32(name.encode()))


@functools.lru_cache(maxsize=8)  # The same function, so that a second study compiles nothing.
def _one_model(network: Network) -> PerModel:
    def run(shared: PyTree, per_model: PyTree, *state: PyTree) -> PyTree:
        (procedure, data, frozen, seed, stream), (model, rows, earlier) = shared, per_model
        key = model_key(seed, model, stream)
        return procedure(key, network.holding(frozen), data._replace(**rows), *state, **earlier)

    return run


class Fleet:
    """The models of one audit. Procedures that differ only in numbers share one compilation.

    Attributes:
        group_size: How many models to pass to `run` at once.
    """

    def __init__(self, roster: Roster, network: Network, data: Data, devices: int, per_device: int):
        """Uses `devices` of each host's devices, and gives each `per_device` models a group."""
        self._roster = roster
        self._devices, self._per_device = devices, per_device
        self._mapper = Mapper(_one_model(network), devices)
        self._network, self._data = network, data
        self._resident = Resident(self._mapper, devices)  # The fleets from `on` share it.
        self._paces: dict[Any, chunks.Pace] = {}
        self._siblings = {(network, id(data)): self}
        self.group_size = hosts.count() * devices * per_device

    def on(self, network: Network, data: Data) -> "Fleet":
        """Returns the fleet with the same members and devices, for another network or data."""
        if (network, id(data)) not in self._siblings:
            other = self._siblings[network, id(data)] = copy.copy(self)
            other._mapper = Mapper(_one_model(network), self._devices, self.width)
            other._network, other._data = network, data
        return self._siblings[network, id(data)]

    @property
    def width(self) -> int:
        """How many models a device takes at once, under `vmap`."""
        return self._mapper.width

    @width.setter
    def width(self, width: int) -> None:
        self._mapper.width = width

    def run(
        self,
        procedure: Procedure,
        stream: str,
        models: np.ndarray,
        earlier: dict[str, PyTree],
        watch: chunks.Watch | None = None,
    ) -> PyTree:
        """The procedure's results for the models with these indices, stacked like `earlier`."""
        share, watch = hosts.share_of(len(models)), watch or chunks.Watch()

        def ours(stacked: PyTree) -> PyTree:
            return trees.take(stacked, share)

        def everyones(stacked: PyTree) -> PyTree:
            first, *others = hosts.gather(stacked)
            if not others:
                return first
            return jax.tree.map(lambda *rows: np.concatenate(rows)[: len(models)], first, *others)

        if resume := watch.resume:
            watch = watch._replace(resume=resume._replace(arrays=ours(resume.arrays)))
        if save := watch.save:
            watch = watch._replace(save=lambda s: save(s._replace(arrays=everyones(s.arrays))))
        return everyones(self._run_here(procedure, stream, ours(models), ours(earlier), watch))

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
        self,
        procedure: Procedure,
        stream: str,
        models: np.ndarray,
        earlier: dict[str, PyTree],
        watch: chunks.Watch,
    ) -> PyTree:
        if isinstance(procedure, HostProcedure):
            each = [procedure(**trees.take(earlier, row)) for row in range(len(models))]
            return jax.tree.map(lambda *rows: np.stack(rows), *each)
        if isinstance(procedure, OutsideProcedure):
            draws = (np.random.RandomState(np.append(self._roster.seed, model)) for model in models)
            seeds = [rng.randint(2**31) for rng in draws]
            return procedure.run(seeds, self._roster.members(models), self._data)
        rows = {
            "member_rows": _rows(self._roster.members(models)),
            "reference_rows": _rows(self._roster.known(models)),
        }
        placed = self._resident.of(self._network, self._data, watch.tell)
        common = *placed, np.asarray(self._roster.seed, np.uint32), stream_number(stream)
        inputs = self._mapper.spread((models.astype(np.int32), rows, earlier))

        def apply(part: Procedure, *state: Waves, **options: Any) -> Waves:
            return self._mapper.apply((part, *common), inputs, *state, **options)

        if not isinstance(procedure, LoopProcedure):
            return apply(procedure, tell=watch.tell).fetch()
        program = self._mapper, self.width, jax.tree.structure(procedure)
        pace = self._paces.setdefault(program, chunks.Pace())
        return chunks.run(procedure, apply, self._mapper.spread, pace, watch)


def _rows(flags: np.ndarray) -> np.ndarray:
    return np.stack([np.flatnonzero(row) for row in flags]).astype(np.int32)
