"""Refuses models, losses and targets whose scores would be wrong and yet look right."""

import dataclasses
import functools
import math
import types
from collections.abc import Iterator
from pathlib import Path

import flax
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from entangle.errors import UsageError
from entangle.numerics import batches, placement, trees
from entangle.numerics.batches import Batches
from entangle.numerics.saliency import LossFn, Supervised
from entangle.types import ApplyFn, Array, Examples, PyTree

_EVALUATE = (
    "Scores need evaluation mode. With NNX, call model.eval() before nnx.split. With linen, pass "
    "train=False, or use_running_average=True and deterministic=True."
)
#: What Flax raises when a layer updates its statistics or asks for a random key.
_TRAINING_ERRORS = (
    flax.errors.TraceContextError,
    flax.errors.ModifyScopeVariableError,
    flax.errors.InvalidRngError,
)
_JAX = str(Path(jax.__file__).parent / "_src")
_FLAX = str(Path(flax.__file__).parent)
#: How many records a model is tried on, to see whether it mixes them.
_TRIED = 8


def traced(function: LossFn, params: PyTree, batch: PyTree) -> PyTree:
    """Returns the shapes of a function's result, and refuses Flax layers in training mode.

    It looks for the layers themselves, since a loss may well mix records or draw noise.
    """
    try:
        with placement.on_mesh_of(params, batch):
            # A new function misses JAX's cache, so that a call of `model.eval()` is seen.
            trace = jax.make_jaxpr(lambda *arguments: function(*arguments), return_shape=True)
            program, shapes = trace(params, batch)
    except _TRAINING_ERRORS as error:
        raise UsageError(
            f"The model changes its state or draws random numbers ({type(error).__name__}), as "
            f"BatchNorm and dropout do in training mode. {_EVALUATE}"
        ) from error
    for layer in _training_layers(program.jaxpr):
        raise UsageError(f"The model's {layer} is in training mode. {_EVALUATE}")
    return shapes


def _training_layers(program: core.Jaxpr) -> Iterator[str]:
    for equation in program.eqns:
        # Flax calls both of these directly, so no cached program can hold a stale caller of them.
        if equation.params.get("name") == "_bernoulli" and _flax_callers(equation):
            yield "dropout"
        if equation.primitive is jax.lax.square_p:
            callers = _flax_callers(equation)
            if "_compute_stats" in callers and "BatchNorm.__call__" in callers:
                yield "BatchNorm"
        for value in jax.tree.leaves(list(equation.params.values())):
            if isinstance(value, core.ClosedJaxpr | core.Jaxpr):
                yield from _training_layers(getattr(value, "jaxpr", value))


def _flax_callers(equation: core.JaxprEqn) -> list[str]:
    """The functions of Flax that led to an operation, with no code of the user's in between."""
    traceback = equation.source_info.traceback
    callers: list[str] = []
    codes: list[types.CodeType] = traceback.raw_frames()[0] if traceback else []
    for code in codes:
        if code.co_filename.startswith(_FLAX):
            callers.append(code.co_qualname)
        elif not code.co_filename.startswith(_JAX):
            break
    return callers


def records_for(name: str, loss_fn: LossFn, params: PyTree, records: PyTree) -> PyTree | Batches:
    """Reads records, and checks that the loss gives one number for each."""

    def use(batch: PyTree) -> None:
        count = trees.length(batch)
        shapes = traced(loss_fn, params, batch)
        if getattr(shapes, "shape", None) != (count,):
            raise UsageError(
                f"On a batch of {count} of the {name}, your function returns "
                f"{jax.tree.map(lambda leaf: list(leaf.shape), shapes)}. Return one number for "
                f"each record, with the shape [{count}], and take no mean over the batch."
            )

    records = batches.read(name, records, use)
    use(batches.sample(records))
    return records


def examples_for(
    name: str, loss_fn: Supervised, params: PyTree, records: PyTree, defaults: str | None
) -> Examples | Batches:
    """Reads `(inputs, labels)`. `defaults` names the keywords whose defaults are in use, if any."""

    def checked(batch: PyTree, *, is_first: bool = False) -> Examples:
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise UsageError(
                f"The {name} must be a pair, (inputs, labels), or an iterable of such pairs. For "
                "records of any other form, use saliency_scores."
            )
        if not defaults:
            return batch[0], batch[1]
        if is_first:
            logits = traced(loss_fn.apply_fn, params, batch[0])
        else:
            with placement.on_mesh_of(params, batch):
                logits = cached.eval_shape(params, batch[0])
        return batch[0], _targets(logits, batch[1], defaults, is_first=is_first)

    cached = jax.jit(lambda params, inputs: loss_fn.apply_fn(params, inputs))
    first = functools.partial(checked, is_first=True)
    records = batches.read(name, records, lambda batch: traced(loss_fn, params, first(batch)))
    batch = first(batches.sample(records))
    if loss_fn.own:
        records_for(name, loss_fn, params, iter([batch]))
    else:
        require_separate(loss_fn.apply_fn, params, batch[0])
    if isinstance(records, Batches):
        return dataclasses.replace(records, first=batch, check=checked)
    return batch


def require_separate(apply_fn: ApplyFn, params: PyTree, inputs: PyTree) -> None:
    """Refuses a model whose output for a record depends on its batch. Under `jit` it cannot."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((params, inputs))):
        return
    is_mixed = _mixes(apply_fn, params, inputs)
    if not isinstance(is_mixed, jax.core.Tracer) and is_mixed:
        raise UsageError(
            "The model's output for a record depends on the rest of its batch, or on its place in "
            f"it, as with BatchNorm and dropout in training mode. {_EVALUATE}"
        )


@functools.partial(jax.jit, static_argnums=0, keep_unused=True)
def _mixes(apply_fn: ApplyFn, params: PyTree, inputs: PyTree) -> Array:
    def differ(among_others: Array, among_copies: Array) -> Array:
        tolerance = max(1e-3, 4 * float(jnp.finfo(among_others.dtype).eps))
        finite = jnp.nan_to_num(among_others, posinf=0, neginf=0)
        return jnp.abs(among_copies - among_others[0]).max() > tolerance * jnp.abs(finite).max()

    with placement.on_mesh_of(params, inputs):
        # A model that shards its batch needs a size that the devices divide.
        size = math.lcm(_TRIED, jax.sharding.get_abstract_mesh().size or 1)
        rows = jnp.linspace(0, trees.length(inputs) - 1, size).astype(int)
        tried = (placement.replicated(trees.take, inputs, each) for each in (rows, 0 * rows))
        return placement.replicated(differ, *(apply_fn(params, batch) for batch in tried))


def _targets(logits: PyTree, labels: PyTree, keywords: str, *, is_first: bool) -> Array:
    """Returns targets that suit softmax or a regression. Traced ones that do not become NaN."""
    own = f"For any other kind of target, pass your own {keywords}."
    if not hasattr(logits, "shape") or not hasattr(labels, "shape"):
        raise UsageError(f"The defaults take one array of logits and one of labels. {own}")
    shape = logits.shape
    shapes = f"The labels are {labels.dtype}{list(labels.shape)} and the logits {list(shape)}."
    is_traced = isinstance(labels, jax.core.Tracer)
    is_float = jnp.issubdtype(labels.dtype, jnp.floating)
    is_here = not is_traced and getattr(labels, "is_fully_addressable", True)
    values = np.asarray(labels) if is_here else labels
    if len(shape) < 2 or shape[-1] == 1:
        is_regression = shape == (len(labels), 1) and (
            labels.shape == shape or (labels.shape == shape[:1] and is_float)
        )
        # One later batch of a regression can hold only zeros and ones by chance.
        is_wrong = ((values == 0) | (values == 1)).all() & is_first
        cause = (
            "With one output, the default is a regression, on float targets that are not all 0 "
            "or 1. A single logit needs the sigmoid cross-entropy."
        )
        if not is_regression:
            raise UsageError(f"{shapes} {cause} {own}")
    elif labels.shape == shape:
        sums = values.astype(np.float32).sum(-1)
        is_padding = (sums == 0) & (len(shape) > 2)
        is_wrong = (values < 0).any() | ((abs(sums - 1) > 0.01) & ~is_padding).any()
        cause = (
            "The default is the softmax cross-entropy, whose targets sum to 1. Multi-hot targets "
            "need the sigmoid cross-entropy, and several quantities the squared error."
        )
    elif labels.shape != shape[:-1] or not jnp.issubdtype(labels.dtype, jnp.integer):
        raise UsageError(f"{shapes} Pass integer labels of shape {list(shape[:-1])}. {own}")
    else:
        if is_here and (values.max() >= shape[-1] or (values.min() < 0 and values.ndim == 1)):
            raise UsageError(
                f"The labels run from {values.min()} to {values.max()}, but the model has "
                f"{shape[-1]} outputs. Number the classes from 0."
            )
        return labels
    if isinstance(is_wrong, jax.core.Tracer):
        return jnp.where(is_wrong, jnp.nan, labels)
    if is_wrong:
        raise UsageError(f"{shapes} {cause} {own}")
    return labels
