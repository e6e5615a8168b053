"""The unit of work that the engine runs, and the data that it runs on."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from entangle.numerics import trees
from entangle.types import Array, Examples, PyTree, Scalar, Variables

#: `{"variables": ...}`, with a `"mask"` if weights were chosen.
Model = dict[str, PyTree]
#: Indices of records, on the host or on a device.
Rows = np.ndarray | Array
#: The entry of an `OutsideProcedure`'s results that says why a model failed.
FAILURE = "failure"


class Data(NamedTuple):
    """The records of an audit, and which of them one model may use.

    Attributes:
        pretrained: Those of its variables that every model starts from. The rest are drawn afresh.
        member_rows: The rows of the pool that it trains on, by default all.
        reference_rows: The rows of the reference set that it may use, by default all.
        people: If records belong to people, `[people, most rows]`: each one's rows of the pool,
            padded with -1.
    """

    pool: Examples
    reference: Examples
    test: Examples
    pretrained: Variables | None = None
    member_rows: Any = None
    reference_rows: Any = None
    people: Any = None

    @property
    def members(self) -> Examples:
        return _chosen(self.pool, self.member_rows)

    @property
    def member_people(self) -> Rows | None:
        """Like `people`, for the members alone and with rows of `members`."""
        if self.people is None or self.member_rows is None:
            return self.people
        members = len(self.member_rows)
        pool = trees.length(self.pool)
        # The entry after the pool's last stays -1, and is where the padding leads.
        place = jnp.full(pool + 1, -1).at[self.member_rows].set(jnp.arange(members))
        rows = place[self.people]
        # A model with half of the rows has half of the people, since they are matched by size.
        return rows[jnp.flatnonzero(rows[:, 0] >= 0, size=len(rows) * members // pool)]

    @property
    def known(self) -> Examples:
        """The known non-members."""
        return _chosen(self.reference, self.reference_rows)


def _chosen(records: Examples, rows: Rows | None) -> Examples:
    return records if rows is None else trees.take(records, rows)


class Procedure(struct.PyTreeNode):
    """Something that is done to one model: a pytree of settings, and a pure function.

    It is called as `procedure(key, network, data, **earlier)`, where `earlier` holds the results of
    the procedures that it builds on. A fleet maps it over models without knowing what it does.
    """

    def __call__(self, *args: Any, **earlier: PyTree) -> PyTree:
        raise NotImplementedError

    def passes(self) -> float:
        """Its cost in epochs of plain training, roughly; for progress and for comparing arms."""
        return 0.0

    def models_kept(self) -> int:
        """How many networks' weights a result holds, if it is not itself shaped like a model."""
        return 0

    def models_at_once(self) -> int:
        """How many networks it trains side by side for each result."""
        return 1

    def memory_settings(self) -> tuple[str, ...]:
        """Its own settings that a user can lower to save memory, in an error message's words."""
        return ()

    def users_code(self) -> str | None:
        """Names the user's own code that it runs, if any, for an error message."""
        return None


class Loop(NamedTuple):
    """One model's long computation, as pure functions that can each be compiled alone.

    Attributes:
        steps: How many steps it takes. All models must take as many.
        begin: Returns the state before the first step.
        advance: `advance(state, first, last)` takes the steps from `first` up to `last`.
        end: Turns the state after the last step into the result.
    """

    steps: Scalar
    begin: Callable[[], PyTree]
    advance: Callable[[PyTree, Scalar, Scalar], PyTree]
    end: Callable[[PyTree], PyTree]


class LoopProcedure(Procedure):
    """A procedure that a fleet runs in chunks, so that it can show progress, stop and resume."""

    def loop(self, *args: Any, **earlier: PyTree) -> Loop:
        """Takes the arguments of a call."""
        raise NotImplementedError

    def __call__(self, *args: Any, **earlier: PyTree) -> PyTree:
        loop = self.loop(*args, **earlier)
        return loop.end(loop.advance(loop.begin(), 0, loop.steps))


def in_rounds(
    run: Callable[[Array, Array, Array, PyTree], PyTree],
    length: Scalar,
    first: Scalar,
    last: Scalar,
    state: PyTree,
) -> PyTree:
    """Takes the steps from `first` up to `last` of a loop whose rounds have `length` steps.

    For each round that they reach into, it calls `run(round, start, stop, state)`, with the steps
    counted from that round's beginning.
    """

    def run_part(index: Array, state: PyTree) -> PyTree:
        before = index * length
        return run(index, jnp.maximum(first - before, 0), jnp.minimum(last - before, length), state)

    return jax.lax.fori_loop(first // length, -(-last // length), run_part, state)


class HostProcedure(Procedure):
    """A procedure that runs in NumPy, and takes only the earlier results."""


class OutsideProcedure(Procedure):
    """A procedure that trains and queries a user's own estimator, outside JAX."""

    def run(self, seeds: list[int], members: np.ndarray, data: Data) -> dict[str, np.ndarray]:
        """Returns the stacked results of the models with these seeds and `[models, pool]` members.

        `FAILURE` holds a row of UTF-8 bytes for each model, all zero unless that model failed.
        """
        raise NotImplementedError

    def passes(self) -> float:
        return 20.0  # Unknown. This keeps the progress bar moving.
