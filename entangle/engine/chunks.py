"""Runs a loop for many models in chunks of about a second.

Python cannot act during a compiled call. Between chunks it shows progress, sees Ctrl-C, and now and
then saves a snapshot. The state stays on the devices, and the chunks' sizes never change a result.
"""

import dataclasses
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import struct

from entangle.engine import hosts
from entangle.engine.devices import Waves
from entangle.engine.stages import Data, LoopProcedure, Procedure
from entangle.models.network import Network
from entangle.types import Array, PyTree, Scalar

SECONDS_A_CHUNK = 1.0
SECONDS_BETWEEN_SNAPSHOTS = 120.0
#: Starting a chunk may take this share of its time. Chunks get longer where it would take more.
_MOST_OVERHEAD = 0.02
#: A chunk has at most so many times the steps of the one before.
_FASTEST_GROWTH = 32


class Snapshot(NamedTuple):
    """Some models' loops after `step` of their `steps`: the state's arrays, stacked by model."""

    step: int
    steps: int
    arrays: list[np.ndarray]


class Watch(NamedTuple):
    """What a caller wants of a running loop.

    Attributes:
        tell: Gets the share that is done of the steps that were left.
        save: Gets a snapshot every few minutes.
        resume: A snapshot to go on from.
    """

    tell: Callable[[float], None] = lambda _: None
    save: Callable[[Snapshot], None] | None = None
    resume: Snapshot | None = None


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
        return _packed(loop.begin()), loop.steps


class _Advance(Procedure):
    whole: LoopProcedure
    first: Scalar
    last: Scalar

    def __call__(
        self, key: Array, network: Network, data: Data, state: PyTree, **earlier: PyTree
    ) -> PyTree:
        loop = self.whole.loop(key, network, data, **earlier)
        return _packed(loop.advance(_unpacked(state), self.first, self.last))


class _End(Procedure):
    whole: LoopProcedure

    def __call__(
        self, key: Array, network: Network, data: Data, state: PyTree, **earlier: PyTree
    ) -> PyTree:
        return self.whole.loop(key, network, data, **earlier).end(_unpacked(state))


def run(
    procedure: LoopProcedure,
    apply: Callable[..., Waves],
    spread: Callable[[PyTree], Waves],
    pace: Pace,
    watch: Watch,
) -> PyTree:
    """Returns the stacked results. Every host must call it, since they take each chunk together.

    `apply(part, *state, tell=...)` runs a part of the loop for this host's models, and `spread`
    puts their stacked values on the devices.
    """
    state = apply(_Begin(procedure))
    steps = int(np.max(jax.device_get(state.parts[0][1])))
    state.parts = [part for part, _ in state.parts]
    start = 0
    if watch.resume and _can_resume(watch.resume, steps, state):
        start = watch.resume.step
        structure = jax.tree.structure(state.parts[0])
        state = spread(jax.tree.unflatten(structure, watch.resume.arrays))

    def advanced(state: Waves, first: int, last: int) -> tuple[Waves, float]:
        def tell(share: float) -> None:
            watch.tell((first + share * (last - first) - start) / (steps - start))

        started = time.perf_counter()
        state = apply(_Advance(procedure, np.int32(first), np.int32(last)), state, tell=tell)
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
            watch.save(Snapshot(step, steps, jax.tree.leaves(state.fetch())))
            saved = time.monotonic()
        last = min(step + size, steps)
        state, seconds = advanced(state, step, last)
        pace.learn(last - step, seconds)
        step = last
    return apply(_End(procedure), state).fetch()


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
