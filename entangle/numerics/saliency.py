"""Sums of a per-record loss's gradients, from which the scores are made. Nothing is checked."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from entangle.numerics import losses, placement, trees
from entangle.numerics.batches import Batches
from entangle.numerics.convolutions import fast_in_loops
from entangle.types import ApplyFn, Array, Examples, PyTree, Scalar

#: `loss_fn(params, batch) -> [batch]`.
LossFn = Callable[[PyTree, PyTree], Array]
#: `compare(outputs, labels) -> [batch]`, or `compare(initial_outputs, outputs) -> [batch]`.
Compare = Callable[[PyTree, PyTree], Array]


@dataclasses.dataclass(frozen=True)
class Supervised:
    """The `LossFn` of a model on `(inputs, labels)`. Equal ones share their compiled programs.

    Attributes:
        own: The user's loss of a batch.
        default: Stands in for it, one record at a time.
    """

    apply_fn: ApplyFn
    own: Compare | None = None
    default: Callable[[Array, Array], Array] = losses.ordinary

    def __call__(self, params: PyTree, batch: Examples) -> Array:
        outputs = self.apply_fn(params, batch[0])
        if self.own:
            return self.own(outputs, batch[1])
        return placement.replicated(jax.vmap(self.default), outputs, batch[1])


@dataclasses.dataclass(frozen=True)
class Divergence:
    """How far a model's outputs on some inputs are from the initial model's."""

    apply_fn: ApplyFn
    init_apply_fn: ApplyFn
    own: Compare | None = None
    is_reversed: bool = False

    def __call__(self, init_params: PyTree, params: PyTree, inputs: PyTree) -> Array:
        outputs = [self.init_apply_fn(init_params, inputs), self.apply_fn(params, inputs)]
        if self.is_reversed:
            outputs.reverse()
        if self.own:
            return self.own(*outputs)
        return placement.replicated(_kl, *outputs, inputs)


def _kl(target: Array, logits: Array, inputs: PyTree) -> Array:
    counted = jnp.ones(logits.shape[:-1], bool)
    if logits.ndim == 3 and getattr(inputs, "shape", None) == counted.shape:
        counted = inputs >= 0
    return jax.vmap(losses.divergence)(logits, target, counted)


class _Term(NamedTuple):
    """One part of an objective: `sum(weights * loss_fn(params, batch))`.

    Attributes:
        is_separate: Whether each record's loss is known to depend on no other record.
    """

    loss_fn: LossFn
    batch: PyTree
    weights: Array
    is_separate: bool


@dataclasses.dataclass(frozen=True)
class Saliency:
    """A batch's |gradient * weight|. With a `chunk_size`, it is the mean of each record's own."""

    chunk_size: int | None

    def __call__(self, params: PyTree, term: _Term) -> PyTree:
        mean = term._replace(weights=term.weights / term.weights.sum())
        return _saliency(params, [mean], self.chunk_size)[1]


def gradient_sum(params: PyTree, term: _Term) -> PyTree:
    """The sum of a batch's gradients, with their signs."""
    return gradient(lambda weights: _objective(weights, term), params)


def _square_sum(params: PyTree, term: _Term) -> PyTree:
    return _record_sums(params, term, 1, jnp.square)[1]


def total(
    key: Array | None,
    loss_fn: LossFn,
    params: PyTree,
    records: PyTree | Batches,
    batch_size: int,
    statistic: Callable[[PyTree, _Term], PyTree],
) -> tuple[PyTree, int]:
    """Sums a statistic over the batches of one pass, and counts the records.

    One pytree is cut into batches, after a shuffle if there is a key.
    """
    if not isinstance(records, Batches):
        sums = _add_pass(loss_fn, statistic, batch_size, key, params, records, None)
        return sums, trees.length(records)
    sums = _zeros(params)
    count = 0
    for batch in records:
        # Waiting keeps batches from piling up in the device's queue.
        sums = jax.block_until_ready(_add_pass(loss_fn, statistic, None, None, params, batch, sums))
        count += trees.length(batch)
    return sums, count


def fisher(loss_fn: LossFn, params: PyTree, records: PyTree) -> PyTree:
    """The mean square of the records' gradients."""
    sums, count = total(None, loss_fn, params, records, trees.length(records), _square_sum)
    return optax.tree.scale(1 / count, sums)


def gap(
    signal_fn: LossFn,
    params: PyTree,
    init_params: PyTree,
    members: PyTree | Batches,
    reference: PyTree | Batches,
    batch_size: int,
) -> PyTree:
    """To first order, how far rewinding each weight closes the gap between the mean signals."""
    inside, inside_count = total(None, signal_fn, params, members, batch_size, gradient_sum)
    outside, outside_count = total(None, signal_fn, params, reference, batch_size, gradient_sum)

    def closing(now: Array, then: Array, inside: Array, outside: Array) -> Array:
        moved = jnp.asarray(now, inside.dtype) - jnp.asarray(then, inside.dtype)
        return jnp.maximum(moved * (inside / inside_count - outside / outside_count), 0)

    return jax.tree.map(closing, params, init_params, inside, outside)


@functools.partial(jax.jit, static_argnums=0, keep_unused=True)
def flow(apply_fn: ApplyFn, params: PyTree, ones: PyTree) -> PyTree:
    """|gradient * weight| of the sum of the outputs, with every weight made positive."""
    with placement.on_mesh_of(params):
        sizes = jax.tree.map(lambda w: w if trees.is_integer(w) else jnp.abs(w), params)
        slope = gradient(lambda weights: optax.tree.sum(apply_fn(weights, ones)), sizes)
        return jax.tree.map(lambda w, g: jnp.abs(g) * w, sizes, slope)


class Unlearning(NamedTuple):
    """The objective of the privacy score, and how its batches are taken."""

    keep: Supervised
    forget: Divergence
    batch_size: int
    chunk_size: int | None


def unlearn(
    key: Array,
    objective: Unlearning,
    params: PyTree,
    init_params: PyTree,
    sets: tuple[PyTree | Batches, PyTree | Batches],
    steps: Scalar,
    unlearning: Scalar,
    learning_rate: Scalar,
) -> PyTree:
    """Sums the saliency over steps of SGD on the members and the reference set."""
    are_drawn = tuple(not isinstance(records, Batches) for records in sets)
    advance = functools.partial(
        _unlearning_steps, objective, are_drawn, key, init_params, unlearning, learning_rate
    )
    if all(are_drawn):
        return advance(sets, 0, steps, params, None)[1]
    feeds = [
        itertools.repeat(jax.tree.map(jnp.asarray, records), steps)
        if is_drawn
        else records.for_steps(steps)
        for records, is_drawn in zip(sets, are_drawn, strict=True)
    ]
    sums = _zeros(params)
    for step, batches in enumerate(zip(*feeds, strict=True)):
        params, sums = jax.block_until_ready(advance(batches, step, step + 1, params, sums))
    return sums


def gradient(loss: Callable[..., Array | int], params: PyTree, *arguments: Array) -> PyTree:
    """The gradient of `loss(params, *arguments)`, with zeros for integer arrays."""
    return trees.zero_integers(jax.grad(loss, allow_int=True)(params, *arguments))


# An unused argument can be the only one that says which devices the mesh has.
@functools.partial(jax.jit, static_argnums=(0, 1, 2), keep_unused=True)
def _add_pass(
    loss_fn: LossFn,
    statistic: Callable[[PyTree, _Term], PyTree],
    batch_size: int | None,
    key: Array | None,
    params: PyTree,
    records: PyTree,
    sums: PyTree | None,
) -> PyTree:
    """With no `batch_size`, the records are one batch."""
    is_separate = isinstance(loss_fn, Supervised) and not loss_fn.own

    def add(sums: PyTree, batch: PyTree, weights: Array) -> PyTree:
        term = _Term(fast_in_loops(loss_fn), batch, weights, is_separate)
        return optax.tree.add(sums, statistic(params, term))

    def add_rows(sums: PyTree, drawn: tuple[Array, Array]) -> tuple[PyTree, None]:
        return add(sums, _take(records, drawn[0]), drawn[1]), None

    count = trees.length(records)
    with placement.on_mesh_of(params, records):
        sums = _zeros(params) if sums is None else sums
        if batch_size is None or count <= batch_size:
            return add(sums, records, jnp.ones(count))
        order = jnp.arange(count) if key is None else jax.random.permutation(key, count)
        # Padding saves compiling the last batch, but a contrastive loss would see it as records.
        scanned = count if is_separate else count - count % batch_size
        batches = _in_chunks(order[:scanned], jnp.ones(scanned), batch_size)
        sums, _ = jax.lax.scan(add_rows, sums, batches)
        if scanned < count:
            sums, _ = add_rows(sums, (order[scanned:], jnp.ones(count - scanned)))
        return sums


@functools.partial(jax.jit, static_argnums=(0, 1), keep_unused=True)
def _unlearning_steps(
    objective: Unlearning,
    are_drawn: tuple[bool, bool],
    key: Array,
    init_params: PyTree,
    unlearning: Scalar,
    learning_rate: Scalar,
    sets: tuple[PyTree, PyTree],
    first: Scalar,
    last: Scalar,
    params: PyTree,
    sums: PyTree | None,
) -> tuple[PyTree, PyTree]:
    def term(side: int, key: Array, loss_fn: LossFn, share: Scalar, own: Compare | None) -> _Term:
        batch = sets[side]
        size = trees.length(batch)
        if are_drawn[side]:
            size = min(objective.batch_size, size)
            batch = _take(batch, jax.random.choice(key, trees.length(batch), (size,), False))
        return _Term(fast_in_loops(loss_fn), batch, jnp.full(size, share / size), not own)

    def step(index: Array, state: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        params, sums = state
        keep_key, forget_key = jax.random.split(jax.random.fold_in(key, index))
        divergence = functools.partial(objective.forget, init_params)
        keep = term(0, keep_key, objective.keep, 1 - unlearning, objective.keep.own)
        forget = term(1, forget_key, divergence, unlearning, objective.forget.own)
        slope, saliency = _saliency(params, [keep, forget], objective.chunk_size)
        moved = optax.apply_updates(params, optax.tree.scale(-learning_rate, slope))
        # Even a step of zero would round a large integer, by way of float32.
        params = jax.tree.map(lambda w, new: w if trees.is_integer(w) else new, params, moved)
        return params, optax.tree.add(sums, saliency)

    with placement.on_mesh_of(params, sets):
        sums = _zeros(params) if sums is None else sums
        return jax.lax.fori_loop(first, last, step, (params, sums))


def _objective(params: PyTree, term: _Term) -> Array:
    return jnp.sum(term.weights * term.loss_fn(params, term.batch))


def _saliency(params: PyTree, terms: list[_Term], chunk_size: int | None) -> tuple[PyTree, PyTree]:
    """The objective's gradient, and |gradient * weight| under the chosen reduction."""
    if chunk_size is None:
        slope = gradient(lambda weights: sum(_objective(weights, t) for t in terms), params)
        size = jax.tree.map(jnp.abs, slope)
    else:
        sums = [_record_sums(params, term, chunk_size, jnp.abs) for term in terms]
        slope, size = functools.reduce(optax.tree.add, sums)
    return slope, jax.tree.map(lambda g, w: g * jnp.abs(w), size, params)


def _record_sums(
    params: PyTree, term: _Term, chunk_size: int, measure: Callable[[Array], Array]
) -> tuple[PyTree, PyTree]:
    """The sums of the records' weighted gradients, and of a measure of those."""
    rows = jnp.arange(len(term.weights))

    def alone(params: PyTree, row: Array, weight: Array) -> Array:
        return weight * term.loss_fn(params, _take(term.batch, row[None])).sum()

    def in_batch(params: PyTree, row: Array, weight: Array) -> Array:
        return _objective(params, term._replace(weights=weight * (rows == row)))

    def sums_of(record_loss: Callable[..., Array]) -> tuple[PyTree, PyTree]:
        def add_chunk(sums: PyTree, chunk: tuple[Array, Array]) -> tuple[PyTree, None]:
            gradients = jax.vmap(functools.partial(gradient, record_loss, params))(*chunk)
            both = gradients, jax.tree.map(measure, gradients)
            return jax.tree.map(lambda before, part: before + part.sum(0), sums, both), None

        chunks = _in_chunks(rows, term.weights, chunk_size)
        return jax.lax.scan(add_chunk, (_zeros(params), _zeros(params)), chunks)[0]

    if term.is_separate and not placement.is_explicit():
        return sums_of(alone)
    # A backward pass through the whole batch for each record is always right, but slow. So the
    # records go one by one where that gives the same losses, which a contrastive loss does not.
    try:
        apart = jax.vmap(functools.partial(alone, params))(rows, term.weights)
    except Exception:  # The user's program takes no single record, as when it shards the batch.
        return sums_of(in_batch)
    together = term.weights * term.loss_fn(params, term.batch)
    is_separate = jnp.abs(apart - together).max() <= 1e-5 * jnp.abs(together).max()
    return jax.lax.cond(is_separate, lambda: sums_of(alone), lambda: sums_of(in_batch))


def _take(records: PyTree, rows: Array) -> PyTree:
    return placement.replicated(trees.take, records, rows)


def _in_chunks(rows: Array, weights: Array, size: int) -> tuple[Array, Array]:
    """Cuts rows and their weights into equal chunks, padding the last with rows of weight 0."""
    size = min(size, len(rows))
    filler = (0, -len(rows) % size)
    return jnp.pad(rows, filler).reshape(-1, size), jnp.pad(weights, filler).reshape(-1, size)


def _zeros(params: PyTree) -> PyTree:
    """Zeros to add scores to, in at least float32 even for half-precision weights."""
    return jax.tree.map(
        lambda w: jnp.zeros_like(w, jnp.promote_types(jnp.result_type(w), jnp.float32)), params
    )
