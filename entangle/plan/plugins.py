"""Checks a user's own defense, score or reset before anything trains, and identifies its results.

Ours are known by their names and settings. A user's is known by the program that JAX traces from
it, so an edit trains anew, and a new name or comment does not.
"""

import contextlib
import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from entangle import procedures, rewinding
from entangle.defenses import Defense
from entangle.defenses.base import Ensemble, Step, Taught, TrainingRun
from entangle.engine.stages import Procedure, Workload
from entangle.errors import UsageError, running_users_code
from entangle.models.network import mismatch, split_state
from entangle.numerics import trees
from entangle.scorers import ScoringData
from entangle.settings.components import is_built_in
from entangle.store import fingerprints
from entangle.types import Array, Examples, PyTree, Variables

_HOOKS = ("loss", "gradient", "draw", "training_set", "release", "with_sinks", "without_sinks")
_TRACED = (
    "It runs under jax.jit, where arrays and float fields have no value yet. Use jax.numpy, with "
    "jnp.where in place of if, or declare the field as flax.struct.field(pytree_node=False)."
)


def identified_defense(
    defense: Defense, workload: Workload, run: TrainingRun, known: int
) -> Defense:
    """Returns the defense with its `program_hash`. `known` is the size of its reference set."""
    if is_built_in(defense):
        return defense
    what = f"The defense {type(defense).__name__}"
    network = workload.network
    if all(getattr(type(defense), name) is getattr(Defense, name) for name in _HOOKS):
        raise UsageError(f"{what} changes nothing. Override one of: {', '.join(_HOOKS)}.")
    members = _shaped(workload, run.records)
    reference = _shaped(workload, known)
    forgotten = _forgotten(workload)
    taught = None
    people = workload.data.people[: run.people].clip(max=0) if run.people else None
    teacher = defense.teacher()
    if isinstance(teacher, Ensemble):
        if teacher.with_reference and not defense.uses_reference:
            raise _reads_reference(what)
    elif teacher:
        with _naming(what, "Its teacher() must return None or an entangle.defenses.base.Teacher."):
            labeled = members if teacher.folds else reference
        taught = jax.eval_shape(network.apply, workload.shapes, labeled[0])

    def exercise(
        defense: Defense,
        key: Array,
        epoch: Array,
        variables: Variables,
        frozen: Variables | None,
        *sets: PyTree,
    ) -> PyTree:
        to_forget = sets[3] if forgotten else None
        sets = sets[:3]
        network = workload.network.holding(frozen)
        if isinstance(teacher, Ensemble):
            sets = *sets[:2], Taught(functools.partial(network.apply, variables), key)
        records = defense.training_set(*sets)
        outputs = jax.eval_shape(network.apply, variables, records[0]).shape
        params, state = split_state(defense.with_sinks(variables, outputs))
        size = min(run.batch_size, trees.length(records))
        layers = network.vector_layers(params)
        step = Step(key, epoch, size, records, sets[1], network.apply_training, layers, people)
        step = step._replace(forgotten=to_forget)
        batches = defense.draw(key, trees.length(records), size)
        gradient, updated = defense.gradient(step, params, state, batches[0])
        _require_like(params, gradient, what, "a gradient shaped like params")
        logits = network.apply(variables, sets[0][0][:size])
        released = defense.release(logits, logits[::-1])
        _require_like(logits, released, what, "released logits shaped like the logits")
        if type(defense).without_sinks is Defense.without_sinks:
            return batches, gradient, updated, released
        shipped = defense.without_sinks({**updated, "params": params})
        _require_like(variables, shipped, what, "the plain network's variables from without_sinks")
        return batches, gradient, updated, released, shipped

    def trace(reference: Examples | None) -> str:
        arguments = defense, jax.random.key(0), np.int32(0), workload.shapes, network.frozen
        remedy = "Its loss(logits, targets, epoch) must return one number for the batch."
        sets = members, reference, taught, *forgotten
        code = defense, run.batch_size, fingerprints.code_of(network)
        with _naming(what, remedy):
            return fingerprints.of_plug_in(what, exercise, *arguments, *sets, code=code)

    program = trace(reference)
    if not defense.uses_reference:
        try:
            trace(None)
        except UsageError:
            raise _reads_reference(what) from None
    with _naming(what, "It was tried on random logits."):
        _try_on_random_logits(defense, what, workload, run.batch_size)
    return defense.replace(program_hash=program)


def _reads_reference(what: str) -> UsageError:
    return UsageError(
        f"{what} reads the reference set, and so can expose those records. Set "
        "uses_reference = True on its class, so that they are audited too."
    )


def identified_score(
    score: procedures.Score, workload: Workload, counts: tuple[int, int]
) -> procedures.Score:
    """Returns the procedure, with its score's `program_hash` for so many members and others."""
    if is_built_in(score.score):
        return score
    program, _ = _trace_score(score, workload, counts)
    return score.replace(score=score.score.replace(program_hash=program))


def identified_reset(
    reset: rewinding.OwnReset, workload: Workload, counts: tuple[int, int]
) -> rewinding.OwnReset:
    """Returns the reset with its `program_hash`, for so many members and others."""
    return reset.replace(program_hash=_trace_reset(reset, workload, counts)[0])


def uses(
    reset: rewinding.OwnReset, parts: tuple[str, ...], workload: Workload, counts: tuple[int, int]
) -> bool:
    """Whether an identified reset reads any of these of its `"origin"`, `"scores"` and `"mask"`."""
    return _trace_reset(reset, workload, counts, swapped=parts)[0] != reset.program_hash


def sets_read(procedure: Procedure, workload: Workload, counts: tuple[int, int]) -> set[str]:
    """Returns which of `"members"` and `"reference"` a procedure's score or reset reads."""
    if isinstance(procedure, procedures.Score):
        return _trace_score(procedure, workload, counts)[1]
    if isinstance(procedure, rewinding.Rewind) and procedure.reset:
        return _trace_reset(procedure.reset, workload, counts)[1]
    return set()


def _trace_reset(
    reset: rewinding.OwnReset,
    workload: Workload,
    counts: tuple[int, int],
    swapped: tuple[str, ...] = (),
) -> tuple[str, set[str]]:
    """The `swapped` parts come from spare arguments, which changes a program that reads them."""
    what = f"The reset {reset.name}"
    read = set[str]()

    def exercise(
        key: Array,
        sets: list[Examples],
        frozen: Variables | None,
        parts: dict[str, PyTree],
        spare: dict[str, PyTree],
    ) -> PyTree:
        records = ScoringData(*sets)
        parts = parts | {name: spare[name] for name in swapped}
        given = rewinding.reset_inputs(key, workload.network.holding(frozen), records, **parts)
        result = reset(given)
        read.update(records.sets_read)
        return result

    def like_params(dtype: type) -> PyTree:
        params = workload.shapes["params"]
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, dtype), params)

    sets = [_shaped(workload, count) for count in counts] + _forgotten(workload)
    parts = {
        "origin": workload.shapes,
        "trained": workload.shapes,
        "scores": like_params(np.float32),
        "mask": like_params(np.bool_),
    }
    arguments = jax.random.key(0), sets, workload.network.frozen, parts, parts
    code = reset.function, fingerprints.code_of(workload.network)
    with _naming(what, "It takes one argument, `given`, and returns (params, frozen)."):
        return fingerprints.of_plug_in(what, exercise, *arguments, code=code), read


def _trace_score(
    score: procedures.Score, workload: Workload, counts: tuple[int, int]
) -> tuple[str, set[str]]:
    what = f"The score {score.name}"
    read = set[str]()

    def exercise(
        score: procedures.Score,
        key: Array,
        sets: list[Examples],
        frozen: Variables | None,
        *models: Variables,
    ) -> PyTree:
        records = ScoringData(*sets)
        scores = score.on(key, workload.network.holding(frozen), records, *models)
        _require_like(workload.shapes["params"], scores, what, "a pytree shaped like given.params")
        read.update(records.sets_read)
        return scores

    sets = [_shaped(workload, count) for count in counts] + _forgotten(workload)
    models = workload.network.frozen, workload.shapes, workload.shapes
    arguments = score, jax.random.key(0), sets, *models
    code = score.score, fingerprints.code_of(workload.network)
    with _naming(what, "It takes one argument, `given`, and returns one score for each weight."):
        return fingerprints.of_plug_in(what, exercise, *arguments, code=code), read


def _shaped(workload: Workload, count: int) -> Examples:
    """Stands in for so many records, and for at least one."""
    return jax.tree.map(
        lambda part: jax.ShapeDtypeStruct((max(count, 1), *part.shape[1:]), part.dtype),
        workload.data.pool,
    )


def _forgotten(workload: Workload) -> list[Examples]:
    """Stands in for a model's half of the withdrawn records, if there are any."""
    withdrawn = workload.data.withdrawn
    return [] if withdrawn is None else [_shaped(workload, len(withdrawn) // 2)]


def _require_like(expected: PyTree, actual: PyTree, what: str, demand: str) -> None:
    cause = mismatch(expected, actual)
    if cause:
        raise UsageError(f"{what} has the wrong shape: {cause}. Return {demand}.")


def _try_on_random_logits(defense: Defense, what: str, workload: Workload, size: int) -> None:
    """Runs `release` once, and `loss` unless the defense makes targets or a gradient of its own."""
    inputs, targets = trees.take(workload.data.pool, slice(size))
    shape = jax.eval_shape(workload.network.apply, workload.shapes, inputs).shape
    logits, others = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    kind = type(defense)

    @jax.jit
    def run(defense: Defense, logits: Array, others: Array, targets: Array) -> PyTree:
        keeps_class = defense.release(logits, others).argmax(-1) == logits.argmax(-1)
        if kind.training_set is not Defense.training_set or kind.gradient is not Defense.gradient:
            return keeps_class, ()
        return keeps_class, jax.value_and_grad(defense.loss)(logits, targets, jnp.int32(0))

    keeps_class, loss = run(defense, logits, others, targets)
    if not all(np.isfinite(part).all() for part in loss):
        raise UsageError(
            f"{what} gives NaN or infinity on ordinary logits, in its loss or its gradient. Look "
            "in it for a division by zero, or for a log or square root at zero or below."
        )
    if not keeps_class.all():
        raise UsageError(
            f"{what} changes the predicted class in its release, so the measured accuracy would "
            "not be its users'. Keep the largest logit in its place."
        )


@contextlib.contextmanager
def _naming(what: str, remedy: str) -> Iterator[None]:
    with running_users_code(what, remedy):
        try:
            yield
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise UsageError(f"{what} fails: {type(error).__name__}. {_TRACED}") from error
