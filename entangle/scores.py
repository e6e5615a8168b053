"""Scores for a model's weights: how much each one leaks, and how much the model needs it.

A *member* is a record that the model was trained on, and a weight *leaks* if it helps an attacker
tell members from other records. Every function here returns one non-negative number for each
weight, in a pytree shaped like the parameters.

`apply_fn(params, inputs)` must return a batch's logits in evaluation mode. In training mode,
BatchNorm mixes the examples of a batch, and per-example gradients come out wrong.

A model with one output and float labels is a regression. Half the squared error then takes the
place of both the cross-entropy and the KL divergence.

An integer array among the parameters, such as a table of indices, is not a weight. In place of
scores it gets an array of False, which `top_fraction` neither picks nor counts.
"""

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from entangle.errors import UsageError, unknown
from entangle.numerics import losses, trees
from entangle.numerics.convolutions import fast_in_loops
from entangle.types import ApplyFn, Array, Examples, PyTree, Scalar

Reduce = Literal["batch", "example"]


def privacy_scores(
    key: Array,
    apply_fn: ApplyFn,
    params: PyTree,
    init_params: PyTree,
    members: Examples,
    reference: PyTree,
    *,
    steps: Scalar = 30,
    unlearning: Scalar = 0.7,
    learning_rate: Scalar = 0.01,
    batch_size: int = 256,
    reduce: Reduce = "batch",
    chunk_size: int = 16,
    init_apply_fn: ApplyFn | None = None,
) -> PyTree:
    """Scores each weight by how much it reveals about which records the model was trained on.

    A copy of the model takes SGD steps toward fitting its training records (the *members*) while
    treating other records as the untrained model did. The weights that matter most to those steps
    are the ones that tell the two groups apart. The loss is

        (1 - λ) * cross-entropy on members + λ * KL(initial model ‖ copy) on the reference set

    and the score is `|gradient * weight|`, summed over the steps.

    Args:
        key: A JAX random key, which draws the batches.
        apply_fn: The model, as `apply_fn(params, inputs) -> logits`, in evaluation mode. Static
            under `jit`.
        params: The trained weights.
        init_params: The weights that training started from.
        members: The training set, as `(inputs, labels)`.
        reference: Inputs of the same kind that are known not to be in the training set.
        steps: How many SGD steps to take.
        unlearning: λ, the weight of the KL term, from 0 to 1.
        learning_rate: The size of the SGD steps.
        batch_size: How many records a step draws from each set. A smaller set is used whole.
            Static under `jit`.
        reduce: `"batch"` takes the absolute value of the batch's mean gradient, as the paper does.
            `"example"` takes the mean of each record's absolute gradient, so that opposite
            gradients do not cancel. Static under `jit`.
        chunk_size: With `reduce="example"`, how many per-example gradients are in memory at once.
            Static under `jit`.
        init_apply_fn: The function that runs `init_params`, if it needs other state than
            `apply_fn` closes over, such as the initial batch statistics. Static under `jit`.

    Returns:
        Non-negative scores, shaped like `params`. A higher score means that the weight leaks more.

    Raises:
        UsageError: If the pytrees or labels do not match, a set is empty, or a setting is out of
            range.

    Example:
        No record has the third feature, so the weights that read it reveal nothing.

        >>> import entangle, jax, jax.numpy as jnp
        >>> linear = lambda weights, inputs: inputs @ weights
        >>> members = jnp.array([[1.0, 0.0, 0.0], [0.0, 1.0, 0.0]]), jnp.array([0, 1])
        >>> reference = jnp.array([[2.0, 1.0, 0.0]])
        >>> trained, initial = jnp.array([[2.0, -2.0], [-2.0, 2.0], [1.0, 1.0]]), jnp.zeros((3, 2))
        >>> key = jax.random.key(0)
        >>> scores = entangle.privacy_scores(key, linear, trained, initial, members, reference)
        >>> (scores > 0).tolist()
        [[True, True], [True, True], [False, False]]

    References:
        Fang and Kim (2026), "Learnability and Privacy Vulnerability are Entangled in a Few
        Critical Weights", <https://arxiv.org/abs/2603.13186>. The direction of the KL term,
        plain SGD and the default settings are Entangle's own choices.
    """
    trees.check_alike(params, init_params, "init_params")
    reduction = _checked_reduction(batch_size, reduce, chunk_size)
    _check_members(apply_fn, params, members)
    if trees.length(reference) == 0:
        raise UsageError("The reference set is empty. Pass inputs that the model never trained on.")
    if not isinstance(unlearning, jax.core.Tracer) and not 0 <= unlearning <= 1:
        raise UsageError(f"unlearning is {unlearning}, but must be from 0 to 1.")
    numbers = steps, unlearning, learning_rate
    models = apply_fn, init_apply_fn or apply_fn
    sums = _privacy(models, reduction, key, params, init_params, members, reference, *numbers)
    return _score_weights(lambda _, total: total, params, sums)


def learnability_scores(
    key: Array,
    apply_fn: ApplyFn,
    params: PyTree,
    members: Examples,
    *,
    batch_size: int = 256,
    reduce: Reduce = "batch",
    chunk_size: int = 16,
) -> PyTree:
    """Scores each weight by how much the model needs it to fit its training set.

    The score is `|gradient * weight|` of the cross-entropy, summed over the batches of one
    shuffled pass. It estimates, to first order, how much the loss would change if the weight were
    set to zero.

    Args:
        key: A JAX random key, which shuffles the records.
        apply_fn: The model, as `apply_fn(params, inputs) -> logits`, in evaluation mode. Static
            under `jit`.
        params: The trained weights.
        members: The training set, as `(inputs, labels)`.
        batch_size: How many records are in a batch. Static under `jit`.
        reduce: `"batch"` takes the absolute value of each batch's mean gradient. `"example"` takes
            the mean of each record's absolute gradient. Static under `jit`.
        chunk_size: With `reduce="example"`, how many per-example gradients are in memory at once.
            Static under `jit`.

    Returns:
        Non-negative scores, shaped like `params`. A higher score means a more important weight.

    Raises:
        UsageError: If the labels do not match the inputs or the model, or a setting is out of
            range.

    Example:
        >>> import entangle, jax, jax.numpy as jnp
        >>> linear = lambda weights, inputs: inputs @ weights
        >>> weights, members = jnp.full((1, 2), 3.0), (jnp.array([[2.0]]), jnp.array([0]))
        >>> entangle.learnability_scores(jax.random.key(0), linear, weights, members).tolist()
        [[3.0, 3.0]]

    References:
        Fang and Kim (2026), "Learnability and Privacy Vulnerability are Entangled in a Few
        Critical Weights", <https://arxiv.org/abs/2603.13186>.
    """
    reduction = _checked_reduction(batch_size, reduce, chunk_size)
    _check_members(apply_fn, params, members)
    sums = _learnability(apply_fn, reduction, key, params, members)
    return _score_weights(lambda _, total: total, params, sums)


def movement_scores(params: PyTree, init_params: PyTree) -> PyTree:
    """Scores each weight by how far training moved it.

    It needs no data, which makes it a cheap baseline for `privacy_scores`.

    Args:
        params: The trained weights.
        init_params: The weights that training started from.

    Returns:
        `|params - init_params|`, shaped like `params`.

    Raises:
        UsageError: If the two pytrees differ in structure or shapes.

    Example:
        >>> import entangle, jax.numpy as jnp
        >>> entangle.movement_scores(jnp.array([1.0, -2.0]), jnp.array([1.0, 1.0])).tolist()
        [0.0, 3.0]
    """
    trees.check_alike(params, init_params, "init_params")
    return _score_weights(lambda now, then: jnp.abs(now - then), params, init_params)


def magnitude_scores(params: PyTree) -> PyTree:
    """Scores each weight by its absolute value.

    It needs no data, which makes it a cheap baseline for the other scores.

    Args:
        params: The trained weights.

    Returns:
        `|params|`, shaped like `params`.

    Example:
        >>> import entangle, jax.numpy as jnp
        >>> entangle.magnitude_scores(jnp.array([1.0, -2.0])).tolist()
        [1.0, 2.0]
    """
    return _score_weights(jnp.abs, params)


def synflow_scores(apply_fn: ApplyFn, params: PyTree, inputs: Array) -> PyTree:
    """Scores each weight by the strength of the paths from input to output that run through it.

    This is one round of SynFlow, a pruning score that needs no data. The model runs on an input of
    ones with every weight made positive, and the score is `|gradient * weight|` of the sum of its
    outputs.

    Args:
        apply_fn: The model, as `apply_fn(params, inputs) -> logits`, in evaluation mode.
        params: The trained weights.
        inputs: PyTree batch of inputs. Only its shape is used.

    Returns:
        Non-negative scores, shaped like `params`.

    Example:
        The two paths of this network have the strengths 2 × 1 and 3 × 4.

        >>> import entangle, jax.numpy as jnp
        >>> two_layers = lambda weights, inputs: inputs @ weights[0] @ weights[1]
        >>> weights = jnp.array([[2.0, -3.0]]), jnp.array([[1.0], [4.0]])
        >>> entangle.synflow_scores(two_layers, weights, jnp.zeros((1, 1)))[0].tolist()
        [[2.0, 12.0]]

    References:
        Tanaka et al. (2020), "Pruning neural networks without any data by iteratively conserving
        synaptic flow", <https://arxiv.org/abs/2006.05467>.
    """
    sizes = jax.tree.map(lambda w: w if trees.is_integer(w) else jnp.abs(w), params)
    ones = jnp.ones((1, *inputs.shape[1:]))
    flow = _gradient(lambda weights: apply_fn(weights, ones).sum(), sizes)
    return _score_weights(lambda w, g: jnp.abs(g) * w, sizes, flow)


def random_scores(key: Array, params: PyTree) -> PyTree:
    """Gives each weight a random score.

    This is the control: a score is only useful if the weights that it picks work better than
    random ones.

    Args:
        key: A JAX random key.
        params: The weights. Only their structure and shapes are used.

    Returns:
        Scores drawn uniformly from 0 to 1, shaped like `params`.

    Example:
        >>> import entangle, jax, jax.numpy as jnp
        >>> entangle.random_scores(jax.random.key(0), {"w": jnp.zeros((2, 3))})["w"].shape
        (2, 3)
    """
    drawn = optax.tree.random_like(key, params, jax.random.uniform, jnp.float32)
    return _score_weights(lambda _, score: score, params, drawn)


def _score_weights(score: Callable[..., Array], params: PyTree, *others: PyTree) -> PyTree:
    """Maps `score` over the weights, and gives False for the integer arrays beside them."""
    if all(map(trees.is_integer, jax.tree.leaves(params))):
        return jax.tree.map(score, params, *others)
    return jax.tree.map(
        lambda w, *rest: jnp.zeros(np.shape(w), bool) if trees.is_integer(w) else score(w, *rest),
        params,
        *others,
    )


def _gradient(loss: Callable[..., Array | int], params: PyTree, *arguments: Array) -> PyTree:
    """The gradient of `loss(params, *arguments)`, with zeros for integer arrays."""
    return trees.zero_integers(jax.grad(loss, allow_int=True)(params, *arguments))


class _Reduction(NamedTuple):
    batch_size: int
    chunk_size: int | None  # None stands for reduce="batch".


class _Term(NamedTuple):
    """One part of an objective: `sum(weights * losses(params, batch))`."""

    losses: Callable[[PyTree, PyTree], Array]
    batch: PyTree
    weights: Array


@functools.partial(jax.jit, static_argnums=(0, 1))
def _privacy(
    models: tuple[ApplyFn, ApplyFn],
    reduction: _Reduction,
    key: Array,
    params: PyTree,
    init_params: PyTree,
    members: Examples,
    reference: PyTree,
    steps: Scalar,
    unlearning: Scalar,
    learning_rate: Scalar,
) -> PyTree:
    apply_fn, init_apply_fn = map(fast_in_loops, models)

    def divergences(params: PyTree, inputs: PyTree) -> Array:
        logits = apply_fn(params, inputs)
        counted = jnp.ones(logits.shape[:-1], bool)
        if logits.ndim == 3 and getattr(inputs, "shape", None) == counted.shape:
            counted = inputs >= 0
        return jax.vmap(losses.divergence)(logits, init_apply_fn(init_params, inputs), counted)

    def draw(key: Array, records: PyTree, share: Scalar) -> tuple[PyTree, Array]:
        size = min(reduction.batch_size, trees.length(records))
        chosen = jax.random.choice(key, trees.length(records), (size,), replace=False)
        return trees.take(records, chosen), jnp.full(size, share / size)

    def step(index: Array, state: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
        params, total = state
        keep_key, forget_key = jax.random.split(jax.random.fold_in(key, index))
        keep = _Term(_example_losses(apply_fn), *draw(keep_key, members, 1 - unlearning))
        forget = _Term(divergences, *draw(forget_key, reference, unlearning))
        gradient, saliency = _saliency(params, [keep, forget], reduction.chunk_size)
        moved = optax.apply_updates(params, optax.tree.scale(-learning_rate, gradient))
        # Even a step of zero would round a large integer, by way of float32.
        params = jax.tree.map(lambda w, new: w if trees.is_integer(w) else new, params, moved)
        return params, optax.tree.add(total, saliency)

    return jax.lax.fori_loop(0, steps, step, (params, _zeros(params)))[1]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _learnability(
    apply_fn: ApplyFn, reduction: _Reduction, key: Array, params: PyTree, members: Examples
) -> PyTree:
    example_losses = _example_losses(fast_in_loops(apply_fn))

    def add_batch(total: PyTree, drawn: tuple[Array, Array]) -> tuple[PyTree, None]:
        rows, weights = drawn
        term = _Term(example_losses, trees.take(members, rows), weights / weights.sum())
        return optax.tree.add(total, _saliency(params, [term], reduction.chunk_size)[1]), None

    order = jax.random.permutation(key, trees.length(members))
    batches = _in_chunks(order, jnp.ones(len(order)), reduction.batch_size)
    return jax.lax.scan(add_batch, _zeros(params), batches)[0]


def _example_losses(apply_fn: ApplyFn) -> Callable[[PyTree, Examples], Array]:
    return lambda params, batch: jax.vmap(losses.ordinary)(apply_fn(params, batch[0]), batch[1])


def _saliency(params: PyTree, terms: list[_Term], chunk_size: int | None) -> tuple[PyTree, PyTree]:
    """The objective's gradient, and |gradient * weight| under the chosen reduction."""
    if chunk_size is None:
        gradient = _gradient(lambda p: sum(t.weights @ t.losses(p, t.batch) for t in terms), params)
        size = jax.tree.map(jnp.abs, gradient)
    else:
        sums = [_example_gradient_sums(params, term, chunk_size) for term in terms]
        gradient, size = functools.reduce(optax.tree.add, sums)
    return gradient, jax.tree.map(lambda g, w: g * jnp.abs(w), size, params)


def _example_gradient_sums(params: PyTree, term: _Term, chunk_size: int) -> tuple[PyTree, PyTree]:
    """The weighted sums of the examples' gradients, and of their absolute values."""

    def example_loss(params: PyTree, row: Array, weight: Array) -> Array:
        return weight * term.losses(params, trees.take(term.batch, row[None]))[0]

    def add_chunk(sums: PyTree, chunk: tuple[Array, Array]) -> tuple[PyTree, None]:
        gradients = jax.vmap(functools.partial(_gradient, example_loss, params))(*chunk)
        both = gradients, jax.tree.map(jnp.abs, gradients)
        return jax.tree.map(lambda total, part: total + part.sum(0), sums, both), None

    chunks = _in_chunks(jnp.arange(len(term.weights)), term.weights, chunk_size)
    return jax.lax.scan(add_chunk, (_zeros(params), _zeros(params)), chunks)[0]


def _in_chunks(rows: Array, weights: Array, size: int) -> tuple[Array, Array]:
    """Cuts rows and their weights into equal chunks, padding the last with rows of weight 0."""
    size = min(size, len(rows))
    filler = (0, -len(rows) % size)
    return jnp.pad(rows, filler).reshape(-1, size), jnp.pad(weights, filler).reshape(-1, size)


def _zeros(params: PyTree) -> PyTree:
    """Zeros to add scores to, in at least float32 even for half-precision weights."""
    return jax.tree.map(
        lambda leaf: jnp.zeros_like(leaf, jnp.promote_types(leaf.dtype, jnp.float32)), params
    )


def _checked_reduction(batch_size: int, reduce: str, chunk_size: int) -> _Reduction:
    if reduce not in ("batch", "example"):
        raise unknown("value of reduce", reduce, ("batch", "example"))
    if batch_size < 1 or chunk_size < 1:
        raise UsageError("batch_size and chunk_size must be at least 1.")
    return _Reduction(batch_size, chunk_size if reduce == "example" else None)


def _check_members(apply_fn: ApplyFn, params: PyTree, members: Examples) -> None:
    if not isinstance(members, tuple | list) or len(members) != 2:
        raise UsageError("members must be a pair, (inputs, labels).")
    inputs, labels = members
    if not trees.length(inputs) == len(labels) > 0:
        raise UsageError(
            f"members has {trees.length(inputs)} inputs and {len(labels)} labels. "
            "Pass one label for each input, and at least one of each."
        )
    shape = jax.eval_shape(lambda p, x: apply_fn(p, x), params, inputs).shape
    is_regression = shape == (*labels.shape, 1) and jnp.issubdtype(labels.dtype, jnp.floating)
    if labels.shape == shape or is_regression:
        return
    if labels.shape != shape[:-1] or not jnp.issubdtype(labels.dtype, jnp.integer):
        raise UsageError(
            f"The labels are {labels.dtype}{list(labels.shape)} and the logits {list(shape)}. "
            f"Pass integer labels of shape {list(shape[:-1])}."
        )
    if not isinstance(labels, jax.core.Tracer):
        low = np.min(np.asarray(labels))
        high = np.max(np.asarray(labels))
        if high >= shape[-1] or (low < 0 and labels.ndim == 1):
            raise UsageError(
                f"The labels run from {low} to {high}, but the model has {shape[-1]} outputs. "
                "Number the classes from 0."
            )
