"""Maps a procedure over many models, on all devices and hosts.

A `Fleet` gives each model its key and its rows of the records, as a `Roster` says. What the models
share, the records and any frozen weights, is placed on the devices once.
"""

import copy
import functools
import time
import zlib
from collections.abc import Callable, Hashable, Sequence
from typing import Protocol

import jax
import numpy as np

from entangle.engine import chunks, curves, hosts
from entangle.engine.devices import Compiler, Mapper, PerModel, Waves, filled_rows
from entangle.engine.stages import (
    Data,
    EagerProcedure,
    HostProcedure,
    LoopProcedure,
    OutsideProcedure,
    Procedure,
)
from entangle.models.network import Network
from entangle.numerics import randomness, trees
from entangle.numerics.threads import side_by_side
from entangle.types import Array, PyTree, Scalar, Variables

#: How many records a frozen backbone takes at once.
_BATCH_SIZE = 16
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
    root = randomness.key_of(seed) if np.ndim(seed) else jax.random.key(seed)
    return jax.random.fold_in(jax.random.fold_in(root, model), stream)


def stream_number(name: str) -> np.uint32:
    """Numbers a purpose, such as initializing or training, for `model_key`."""
    return np.uint32(zlib.crc32(name.encode()))


@functools.lru_cache(maxsize=8)  # The same function, so that a second study compiles nothing.
def _one_model(network: Network) -> PerModel:
    def run(shared: PyTree, per_model: PyTree, *state: PyTree) -> PyTree:
        procedure, data, frozen, seed, stream = shared
        model, rows, earlier = per_model
        key = model_key(seed, model, stream)
        return procedure(key, network.holding(frozen), data._replace(**rows), *state, **earlier)

    return run


class Fleet:
    """The models of one audit. Procedures that differ only in numbers share one compilation.

    Attributes:
        group_size: How many models to pass to `run` at once.
    """

    def __init__(
        self,
        roster: Roster,
        network: Network,
        data: Data,
        devices: int,
        per_device: int,
        curves_without: np.ndarray | None = None,
    ):
        """Uses `devices` of each host's devices, and gives each `per_device` models a group.

        Given `curves_without`, which marks the pool's canaries, it reads training curves.
        """
        self._roster = roster
        self._curves_without = curves_without
        self._devices = devices
        self._per_device = per_device
        self._mapper = Mapper(_one_model(network), devices)
        self._network = network
        self._data = data
        self._resident = _SharedArrays(self._mapper, devices)  # The fleets from `on` share it.
        self._paces: dict[Hashable, chunks.Pace] = {}
        self._siblings = {(network, id(data)): self}
        self.group_size = hosts.count() * devices * per_device

    def on(self, network: Network, data: Data) -> "Fleet":
        """Returns the fleet with the same members and devices, for another network or data."""
        if (network, id(data)) not in self._siblings:
            other = self._siblings[network, id(data)] = copy.copy(self)
            other._mapper = Mapper(_one_model(network), self._devices, self.width)
            other._network = network
            other._data = data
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
        share = hosts.share_of(len(models))
        watch = watch or chunks.Watch()

        def local(stacked: PyTree) -> PyTree:
            return trees.take(stacked, share)

        def gathered(stacked: PyTree) -> PyTree:
            first, *others = hosts.gather(stacked)
            if not others:
                return first
            return jax.tree.map(lambda *rows: np.concatenate(rows)[: len(models)], first, *others)

        save = watch.save
        keep_curves = watch.keep_curves
        watch = watch._replace(keep_curves=lambda read: keep_curves(gathered(read)))
        if watch.resume:
            watch = watch._replace(resume=watch.resume.map(local))
        if save:
            watch = watch._replace(save=lambda snapshot: save(snapshot.map(gathered)))
        return gathered(self._run_here(procedure, stream, local(models), local(earlier), watch))

    def prepare(
        self, procedure: Procedure, earlier: dict[str, PyTree], compiler: Compiler
    ) -> PyTree | None:
        """Starts to compile what `run` needs, going by the shapes of `earlier` alone.

        It returns the shapes of the results, or None if it leaves all to `run`.
        """
        # On an accelerator, compiling times its kernels, and so needs the device to itself.
        is_compiled = not isinstance(procedure, HostProcedure | EagerProcedure | OutsideProcedure)
        if not is_compiled or self._network.takes_features or jax.default_backend() != "cpu":
            return None
        models = np.zeros(1, np.int32)
        rows = self._rows(models)
        common = self._common("", lambda _: None)
        inputs = models, rows, _as_read_by(procedure, earlier)

        def prepare_part(part: Procedure, *state: PyTree) -> PyTree:
            return self._mapper.prepare(compiler, (part, *common), inputs, *state)

        if not isinstance(procedure, LoopProcedure):
            return prepare_part(procedure)
        return chunks.prepare(procedure, prepare_part, self._sample_rows(models, rows))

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
            results = [procedure(**trees.take(earlier, row)) for row in range(len(models))]
            return jax.tree.map(lambda *rows: np.stack(rows), *results)
        if isinstance(procedure, OutsideProcedure):
            draws = (np.random.RandomState(np.append(self._roster.seed, model)) for model in models)
            seeds = [rng.randint(2**31) for rng in draws]
            return procedure.run(seeds, self._members(models), self._data)
        rows = self._rows(models)
        if isinstance(procedure, EagerProcedure):
            shared = procedure, self._data, None, self._roster.seed, stream_number(stream)
            each = (trees.take((models, rows, earlier), row) for row in range(len(models)))
            with side_by_side(len(models)) as threads:
                results = list(
                    threads.map(functools.partial(_one_model(self._network), shared), each)
                )
            return jax.tree.map(lambda *rows: np.stack(rows), *results)
        common = self._common(stream, watch.tell)
        inputs = self._mapper.spread(
            (models.astype(np.int32), rows, _as_read_by(procedure, earlier))
        )

        def apply(part: Procedure, *state: Waves, **options: Callable[[float], None]) -> Waves:
            return self._mapper.apply((part, *common), inputs, *state, **options)

        if not isinstance(procedure, LoopProcedure):
            return apply(procedure, tell=watch.tell).fetch()
        program = self._mapper, self.width, jax.tree.structure(procedure)
        pace = self._paces.setdefault(program, chunks.Pace())
        sample = self._sample_rows(models, rows)
        return chunks.run(procedure, apply, self._mapper.spread, pace, watch, sample)

    def _members(self, models: np.ndarray) -> np.ndarray:
        flags = self._roster.members(models)
        if self._data.withdrawn is None:
            return flags
        return flags & ~np.isin(np.arange(flags.shape[1]), self._data.withdrawn)

    def _rows(self, models: np.ndarray) -> dict[str, np.ndarray]:
        members = self._members(models)
        flags = {"member_rows": members, "reference_rows": self._roster.known(models)}
        if self._data.withdrawn is not None:
            flags["forgotten_rows"] = self._roster.members(models) & ~members
        return {name: _marked_rows(marks) for name, marks in flags.items()}

    def _common(self, stream: str, tell: Callable[[float], None]) -> tuple[PyTree, ...]:
        placed = self._resident.of(self._network, self._data, tell)
        return *placed, np.asarray(self._roster.seed, np.uint32), stream_number(stream)

    def _sample_rows(self, models: np.ndarray, rows: dict[str, np.ndarray]) -> np.ndarray | None:
        if self._curves_without is None:
            return None
        tests = trees.length(self._data.test)
        return curves.sample_rows(models, rows["member_rows"], self._curves_without, tests)


class _SharedArrays:
    """Places each array once, whichever networks and sets of records it is part of."""

    def __init__(self, mapper: Mapper, devices: int):
        self._mapper = mapper
        self._devices = devices
        #: By its `id`, each array and its copy. Keeping the array keeps another from taking its id.
        self._placed: dict[int, tuple[np.ndarray, Array]] = {}
        self._features: dict[tuple[Network, int], np.ndarray] = {}
        self._backbones = functools.cache(self._backbone)

    def of(
        self, network: Network, data: Data, tell: Callable[[float], None]
    ) -> tuple[Data, Variables | None]:
        """Returns the records and the frozen variables.

        If only a head trains, the records' features take their place. `tell` gets the share of
        those that has been computed.
        """
        if network.takes_features:
            inputs, targets = zip(data.pool, data.reference, data.test, strict=True)
            features = self._features_of(network, inputs, tell)
            pool, reference, test = zip(features, targets, strict=True)
            data = data._replace(pool=pool, reference=reference, test=test)
        return jax.tree.map(self._place, (data, network.frozen))

    def _place(self, array: np.ndarray) -> Array:
        if id(array) not in self._placed:
            self._placed[id(array)] = array, self._mapper.place(array)
        return self._placed[id(array)][1]

    def _features_of(
        self, network: Network, sets: Sequence[np.ndarray], tell: Callable[[float], None]
    ) -> list[np.ndarray]:
        keys = [(network, id(inputs)) for inputs in sets]
        if not self._features.keys() >= set(keys):
            inputs = np.concatenate(sets)
            mapper = self._backbones(network)
            batches = mapper.spread(inputs[filled_rows(len(inputs), (_BATCH_SIZE,))])
            frozen = jax.tree.map(self._place, network.frozen)
            features = np.concatenate(mapper.apply(frozen, batches, tell=tell).fetch())
            parts = np.split(features, np.cumsum(list(map(len, sets))))
            self._features |= zip(keys, parts, strict=False)  # The last part only fills a batch.
        return [self._features[key] for key in keys]

    def _backbone(self, network: Network) -> Mapper:
        return Mapper(lambda frozen, batch: network.holding(frozen).features(batch), self._devices)


def _as_read_by(procedure: Procedure, earlier: dict[str, PyTree]) -> dict[str, PyTree]:
    """Leaves out a mask that is not read, so that models with and without one share a program."""
    if "model" not in earlier or procedure.reads_mask():
        return earlier
    return {**earlier, "model": {k: v for k, v in earlier["model"].items() if k != "mask"}}


def _marked_rows(flags: np.ndarray) -> np.ndarray:
    return np.stack([np.flatnonzero(row) for row in flags]).astype(np.int32)
