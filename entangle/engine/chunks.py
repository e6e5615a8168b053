"""Runs a loop for many models in chunks of about a second.

Python cannot act during a compiled call. Between chunks it shows progress, sees Ctrl-C, and now and
then saves a snapshot. The state stays on the devices, and the chunks' sizes never change a result.
A chunk pauses on the device at the end of each epoch, to read the training curves.
"""

import copy
import dataclasses
import time
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from entangle.engine import curves, hosts
from entangle.engine.devices import Waves
from entangle.engine.stages import Data, Epochs, LoopProcedure, Procedure
from entangle.models.network import Network
from entangle.types import Array, PyTree, Scalar

SECONDS_A_CHUNK = 1.0
SECONDS_BETWEEN_SNAPSHOTS = 120.0
#: Starting a chunk may take this share of its time. Chunks get longer where it would take more.
_MOST_OVERHEAD = 0.02
#: A chunk has at most so many times the steps of the one before.
_FASTEST_GROWTH = 32
#: A chunk has room for so many epochs' readings, so that no shape depends on the number of epochs.
_MOST_READINGS = 512
#: Besides those epochs' ends, a chunk stops at its start, at epoch 0 and at its end.
_STOPS = _MOST_READINGS + 3


class Snapshot(NamedTuple):
    """Some models' loops after `step` of their `steps`: the state's arrays, stacked by model.

    Attributes:
        curves: As in `Watch.keep_curves`, as far as they were read.
    """

    step: int
    steps: int
    arrays: list[np.ndarray]
    curves: np.ndarray | None = None

    def map(self, function: Callable[[PyTree], PyTree]) -> "Snapshot":
        """Applies a function to all that is stacked by model."""
        arrays, curves = function([self.arrays, self.curves])
        return self._replace(arrays=arrays, curves=curves)


class Watch(NamedTuple):
    """What a caller wants of a running loop.

    Attributes:
        tell: Gets the share that is done of the steps that were left.
        save: Gets a snapshot every few minutes.
        resume: A snapshot to go on from.
        keep_curves: If the loop has curves, gets them at its end: `[models, epochs + 1]` readings,
            of which the first is from before training.
    """

    tell: Callable[[float], None] = lambda _: None
    save: Callable[[Snapshot], None] | None = None
    resume: Snapshot | None = None
    keep_curves: Callable[[np.ndarray], None] = lambda _: None


@dataclasses.dataclass
class Pace:
    """How many steps of one compiled loop make a chunk, and how long that is meant to take."""

    steps: int = 1
    seconds: float | None = None

    def learn(self, steps: int, seconds: float) -> None:
        """Adjusts to the time that some steps took."""
        fitting = steps * (self.seconds or SECONDS_A_CHUNK) / max(seconds, 1e-9)
        self.steps = max(1, int(min(fitting, _FASTEST_GROWTH * self.steps, 2**30)))


class _Begin(Procedure):
    whole: LoopProcedure

    def __call__(self, key: Array, network: Network, data: Data, **earlier: PyTree) -> PyTree:
        loop = self.whole.loop(key, network, data, **earlier)
        return _packed(loop.begin()), (loop.steps, loop.epochs.steps if loop.epochs else None)


class _Advance(Procedure):
    whole: LoopProcedure
    first: Scalar
    last: Scalar

    def __call__(
        self, key: Array, network: Network, data: Data, state: PyTree, **earlier: PyTree
    ) -> PyTree:
        loop = self.whole.loop(key, network, data, **earlier)
        return _packed(loop.advance(_unpacked(state), self.first, self.last))


class _AdvanceAndRead(Procedure):
    """Goes from each of its `stops` to the next, and reads the model after the first few legs."""

    whole: LoopProcedure
    stops: Array | np.ndarray
    legs: Scalar
    readings: Scalar

    def __call__(
        self,
        key: Array,
        network: Network,
        data: Data,
        state: PyTree,
        rows: Array,
        **earlier: PyTree,
    ) -> PyTree:
        loop = self.whole.loop(key, network, data, **earlier)
        epochs = cast(Epochs, loop.epochs)
        records = curves.sample(data, rows, epochs)

        def take_leg(leg: Array, carried: PyTree) -> PyTree:
            state, table = carried
            state = loop.advance(state, self.stops[leg], self.stops[leg + 1])
            reading = jax.lax.cond(
                leg < self.readings,
                lambda: curves.read(network, epochs.variables(state), records, epochs.batch_size),
                lambda: jnp.zeros(curves.READING, jnp.float32),
            )
            return state, jax.lax.dynamic_update_index_in_dim(table, reading, leg, 0)

        empty = jnp.zeros((len(self.stops), *curves.READING), jnp.float32)
        state, table = jax.lax.fori_loop(0, self.legs, take_leg, (_unpacked(state), empty))
        return _packed(state), table


class _End(Procedure):
    whole: LoopProcedure

    def __call__(
        self, key: Array, network: Network, data: Data, state: PyTree, **earlier: PyTree
    ) -> PyTree:
        return self.whole.loop(key, network, data, **earlier).end(_unpacked(state))


class _Chunks:
    """Takes stretches of a loop's steps.

    Attributes:
        longest: The most steps that a stretch may have.
        curves: What it has read so far, if it reads any.
    """

    longest = 2**30
    curves: np.ndarray | None = None

    def __init__(self, procedure: LoopProcedure, apply: Callable[..., Waves]):
        self._procedure = procedure
        self._apply = apply

    def take(self, state: Waves, first: int, last: int, tell: Callable[[float], None]) -> Waves:
        part = _Advance(self._procedure, np.int32(first), np.int32(last))
        return self._apply(part, state, tell=tell)


class _ReadChunks(_Chunks):
    """Also reads the models at the `ends` of their epochs, wherever the stretches begin and end."""

    curves: np.ndarray

    def __init__(
        self, procedure: LoopProcedure, apply: Callable[..., Waves], rows: Waves, ends: np.ndarray
    ):
        super().__init__(procedure, apply)
        self._rows = rows
        self._ends = ends
        self.longest = _MOST_READINGS * int(np.diff(ends).min())
        self.curves = np.zeros((rows.models, len(ends), *curves.READING), np.float32)

    def take(self, state: Waves, first: int, last: int, tell: Callable[[float], None]) -> Waves:
        read_up_to = -1 if first == 0 < last else first
        epochs = np.flatnonzero((read_up_to < self._ends) & (self._ends <= last))
        stops = np.full(_STOPS, last, np.int32)
        stops[: len(epochs) + 1] = first, *self._ends[epochs]
        legs = len(epochs) + (stops[len(epochs)] < last)
        part = _AdvanceAndRead(self._procedure, stops, np.int32(legs), np.int32(len(epochs)))
        state, readings = _split(self._apply(part, state, self._rows, tell=tell))
        self.curves[:, epochs] = readings[:, : len(epochs)]
        return state


def run(
    procedure: LoopProcedure,
    apply: Callable[..., Waves],
    spread: Callable[[PyTree], Waves],
    pace: Pace,
    watch: Watch,
    sample_rows: np.ndarray | None = None,
) -> PyTree:
    """Returns the stacked results. Every host must call it, since they take each chunk together.

    `apply(part, *state, tell=...)` runs a part of the loop for this host's models, and `spread`
    puts their stacked values on the devices. Curves are read only if there are `sample_rows`.
    """
    state, lengths = _split(apply(_Begin(procedure)))
    steps, epoch_steps = jax.tree.map(lambda length: int(length.max()), lengths)
    chunks = _Chunks(procedure, apply)
    if sample_rows is not None and epoch_steps and steps:
        ends = np.arange(0, steps + 1, epoch_steps)
        chunks = _ReadChunks(procedure, apply, spread(sample_rows), ends)
    start = 0
    if watch.resume and _can_resume(watch.resume, steps, state):
        start = watch.resume.step
        structure = jax.tree.structure(state.parts[0])
        state = spread(jax.tree.unflatten(structure, watch.resume.arrays))
        if chunks.curves is not None and watch.resume.curves is not None:
            chunks.curves[:] = watch.resume.curves

    def advanced(state: Waves, first: int, last: int) -> tuple[Waves, float]:
        def tell(share: float) -> None:
            watch.tell((first + share * (last - first) - start) / (steps - start))

        started = time.perf_counter()
        state = chunks.take(state, first, last, tell)
        return state, (time.perf_counter() - started) / len(state.parts)

    if pace.seconds is None and start < steps:
        state, _ = advanced(state, start, start)  # It only compiles.
        pace.seconds = max(SECONDS_A_CHUNK, advanced(state, start, start)[1] / _MOST_OVERHEAD)
    step = start
    saved = time.monotonic()
    while step < steps:
        is_due_here = time.monotonic() - saved >= SECONDS_BETWEEN_SNAPSHOTS
        size, is_due = np.min(hosts.gather([pace.steps, int(is_due_here)]), axis=0).tolist()
        if is_due and watch.save:
            watch.save(
                Snapshot(step, steps, jax.tree.leaves(state.fetch()), copy.copy(chunks.curves))
            )
            saved = time.monotonic()
        last = min(step + min(size, chunks.longest), steps)
        state, seconds = advanced(state, step, last)
        pace.learn(last - step, seconds)
        step = last
    if chunks.curves is not None:
        watch.keep_curves(chunks.curves)
    return apply(_End(procedure), state).fetch()


def prepare(
    procedure: LoopProcedure, prepare_part: Callable[..., PyTree], sample_rows: np.ndarray | None
) -> PyTree:
    """Passes `prepare_part` each part that `run` would apply, and returns the results' shapes."""
    state, (_, epoch_steps) = prepare_part(_Begin(procedure))
    zero = np.int32(0)
    if sample_rows is None or epoch_steps is None:
        prepare_part(_Advance(procedure, zero, zero), state)
    else:
        stops = np.zeros(_STOPS, np.int32)
        prepare_part(_AdvanceAndRead(procedure, stops, zero, zero), state, sample_rows)
    return prepare_part(_End(procedure), state)


def _split(pairs: Waves) -> tuple[Waves, PyTree]:
    """Leaves the first of each pair on the devices, and fetches the second."""
    firsts, seconds = map(list, zip(*pairs.parts, strict=True))
    return dataclasses.replace(pairs, parts=firsts), dataclasses.replace(
        pairs, parts=seconds
    ).fetch()


def _can_resume(snapshot: Snapshot, steps: int, state: Waves) -> bool:
    """An upgrade of optax can change what an optimizer keeps."""
    expected = [(a.dtype, a.shape[len(state.shape) :]) for a in jax.tree.leaves(state.parts[0])]
    return snapshot.steps == steps and expected == [(a.dtype, a.shape[1:]) for a in snapshot.arrays]


class _Key(struct.PyTreeNode):
    """A random key as plain numbers, which NumPy can hold. Some optimizers keep one."""

    data: Array
    impl: Any = struct.field(pytree_node=False)


def _packed(state: PyTree) -> PyTree:
    def pack(leaf: Array) -> Array | _Key:
        if not jax.dtypes.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key):
            return leaf
        return _Key(jax.random.key_data(leaf), jax.random.key_impl(leaf))

    return jax.tree.map(pack, state)


def _unpacked(state: PyTree) -> PyTree:
    def unpack(leaf: Array | _Key) -> Array:
        if isinstance(leaf, _Key):
            return jax.random.wrap_key_data(leaf.data, impl=leaf.impl)
        return leaf

    return jax.tree.map(unpack, state, is_leaf=lambda node: isinstance(node, _Key))
