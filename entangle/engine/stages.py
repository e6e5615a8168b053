"""The work that the engine runs: procedures, and the graph of stages that a study makes of them.

A `Procedure` is done to one model, on that model's `Data`. A `Stage` applies it to every model, and
is known by a hash of everything that it depends on.
"""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from entangle.components import Component, setting_fields
from entangle.models.network import Network
from entangle.numerics import trees
from entangle.types import Array, Examples, Json, PyTree, Scalar, Variables

#: `{"variables": ...}`, with a `"mask"` if weights were chosen.
Model = dict[str, PyTree]
#: Indices of records, on the host or on a device.
Rows = np.ndarray | Array
#: The entry of an `OutsideProcedure`'s results that says why a model failed.
FAILURE = "failure"
#: The kinds of stage whose results are shaped like a model, and so go into an orbax checkpoint.
KINDS_WITH_WEIGHTS = ("initial", "base", "scores", "defended")


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, eq=False)
class Origin:
    """The indices in their data set of the pool, the reference set and the test set.

    They stay on the host: as a pytree it is empty, so that no program or hash depends on them.
    """

    rows: tuple[np.ndarray, ...] = ()

    def tree_flatten(self) -> tuple[tuple[()], None]:
        return (), None

    @classmethod
    def tree_unflatten(cls, *_: object) -> "Origin":
        return cls()


class Data(NamedTuple):
    """The records of an audit, and which of them one model may use.

    Attributes:
        pretrained: Those of its variables that every model starts from. The rest are drawn afresh.
        member_rows: The rows of the pool that it trains on, by default all.
        reference_rows: The rows of the reference set that it may use, by default all.
        people: If records belong to people, `[people, most rows]`: each one's rows of the pool,
            padded with -1.
        origin: Leads an outside estimator to these records as their user holds them.
        withdrawn: Rows of the pool that are no model's members any more, and are not in `people`.
        forgotten_rows: Those among them that were this model's members.
    """

    pool: Examples
    reference: Examples
    test: Examples
    pretrained: Variables | None = None
    member_rows: Any = None
    reference_rows: Any = None
    people: Any = None
    origin: Origin = Origin()
    withdrawn: Rows | None = None
    forgotten_rows: Rows | None = None

    def without(self, count: int) -> "Data":
        """Withdraws the pool's last records, which must be all that their people have."""
        withdrawn = np.arange(trees.length(self.pool))[-count:]
        people = None if self.people is None else self.people[self.people[:, 0] < withdrawn[0]]
        return self._replace(people=people, withdrawn=withdrawn)

    @property
    def eligible(self) -> int:
        """How many of the pool's records can be members."""
        return trees.length(self.pool) - (0 if self.withdrawn is None else len(self.withdrawn))

    @property
    def forgotten(self) -> Examples | None:
        """The withdrawn records that were its members, if any are withdrawn."""
        return None if self.forgotten_rows is None else trees.take(self.pool, self.forgotten_rows)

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
        return rows[jnp.flatnonzero(rows[:, 0] >= 0, size=len(rows) * members // self.eligible)]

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

    def reads_mask(self) -> bool:
        """Whether it needs the mask of the `model` that it is given."""
        return False

    def memory_settings(self) -> tuple[str, ...]:
        """Its own settings that a user can lower to save memory, in an error message's words."""
        return ()

    def users_code(self) -> str | None:
        """Names the user's own code that it runs, if any, for an error message."""
        return None


class Epochs(NamedTuple):
    """How a loop that trains one network falls into epochs, for its training curves.

    Attributes:
        steps: How many of the loop's steps make an epoch.
        records: How many records an epoch trains on.
        batch_size: How many of them fit in memory at once.
        variables: Returns the network of one of the loop's states.
    """

    steps: int
    records: int
    batch_size: int
    variables: Callable[[PyTree], Variables]


class Loop(NamedTuple):
    """One model's long computation, as pure functions that can each be compiled alone.

    Attributes:
        steps: How many steps it takes. All models must take as many.
        begin: Returns the state before the first step.
        advance: `advance(state, first, last)` takes the steps from `first` up to `last`.
        end: Turns the state after the last step into the result.
        epochs: Given if it has training curves.
    """

    steps: Scalar
    begin: Callable[[], PyTree]
    advance: Callable[[PyTree, Scalar, Scalar], PyTree]
    end: Callable[[PyTree], PyTree]
    epochs: Epochs | None = None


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


class EagerProcedure(Procedure):
    """A procedure that is never traced, and so can call any library. Models run in threads."""


class OutsideProcedure(Procedure):
    """A procedure that trains and queries a user's own estimator, outside JAX."""

    def run(self, seeds: list[int], members: np.ndarray, data: Data) -> dict[str, np.ndarray]:
        """Returns the stacked results of the models with these seeds and `[models, pool]` members.

        `FAILURE` holds a row of UTF-8 bytes for each model, all zero unless that model failed.
        """
        raise NotImplementedError

    def passes(self) -> float:
        return 20.0  # Unknown. This keeps the progress bar moving.


@dataclasses.dataclass(frozen=True, eq=False)
class Workload:
    """A network, the shapes of its variables, and the records that it trains on."""

    network: Network
    shapes: PyTree
    data: Data


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    """A procedure, applied to every model.

    Attributes:
        kind: Names its folder and its random stream, and says how its results are stored.
        needs: The stages whose results it takes, by argument.
        context: For a first stage, what identifies its workload and its seed in the store.
        starts: For a first stage, its workload. Later stages inherit it.
    """

    kind: str
    procedure: Procedure
    needs: dict[str, "Stage"] = dataclasses.field(default_factory=dict)
    context: Json | None = None
    starts: Workload | None = None

    @property
    def workload(self) -> Workload:
        """The network and the records that it runs on."""
        return self.starts or next(iter(self.needs.values())).workload

    @functools.cached_property
    def description(self) -> Json:
        """All that its results depend on, as JSON."""
        needs = {name: stage.key for name, stage in self.needs.items()}
        return {"procedure": describe(self.procedure), "needs": needs, "context": self.context}

    @functools.cached_property
    def key(self) -> str:
        """Its name in the store."""
        text = json.dumps(self.description, sort_keys=True)
        return f"{self.kind}-{hashlib.sha256(text.encode()).hexdigest()[:16]}"

    @property
    def holds_weights(self) -> bool:
        """Whether its results are shaped like a model."""
        return self.kind in KINDS_WITH_WEIGHTS

    def explain_nan(self, where: str = "") -> str:
        """Says that it gave NaN, in some models if `where` names them, and what to try."""
        remedy = {
            "scores": "Lower score.learning_rate.",
            "defended": "Lower finetune.learning_rate, or soften the arm's defense.",
        }.get(self.kind, "Lower train.learning_rate, or scale the inputs.")
        culprit = self.procedure.users_code()
        if not culprit:
            return f"training gave NaN{where}. {remedy}"
        return (
            f"{culprit} gave NaN or infinity{where}. Look in it for a division by zero, or for a "
            "log or square root at zero or below. If it trains, try a lower learning rate."
        )


def in_order(goals: Iterable[Stage]) -> list[Stage]:
    """The goals and all that they need, once each, with every stage after its needs."""
    ordered: dict[str, Stage] = {}

    def visit(stage: Stage) -> None:
        if stage.key not in ordered:
            for earlier in stage.needs.values():
                visit(earlier)
            ordered[stage.key] = stage

    for goal in goals:
        visit(goal)
    return list(ordered.values())


def digest(arrays: PyTree) -> str:
    """A hash of arrays' types, shapes and contents."""
    hashed = hashlib.sha256()
    for leaf in jax.tree.leaves(arrays):
        hashed.update(f"{leaf.dtype}{leaf.shape}".encode())
        hashed.update(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data)
    return hashed.hexdigest()


def describe(value: object) -> object:
    """Turns a procedure, or any of its parts, into the JSON that a stage's key is a hash of."""
    if hasattr(value, "fingerprint") and not isinstance(value, Component):
        return value.fingerprint
    if isinstance(value, Component) and value.program_hash:
        # The program covers the static settings. The traced ones are its arguments.
        numbers = [np.asarray(leaf) for leaf in jax.tree.leaves(value)]
        return {"program": value.program_hash, "numbers": digest(numbers)}
    if not dataclasses.is_dataclass(value):
        return value
    fields = setting_fields(value) if isinstance(value, Component) else dataclasses.fields(value)
    parts = {field.name: describe(getattr(value, field.name)) for field in fields}
    # Leaving out None lets a later release add a field without changing the stored keys.
    return {"type": type(value).__name__, **{k: v for k, v in parts.items() if v is not None}}
