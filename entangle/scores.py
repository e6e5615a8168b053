"""Scores for a model's weights: how much each one leaks, and how much the model needs it.

A *member* is a record that the model was trained on, and a weight *leaks* if it helps an attacker
tell members from other records. Every function here returns one non-negative number for each
weight, in a pytree shaped like the parameters.

`apply_fn(params, inputs)` must return a batch's logits in evaluation mode. BatchNorm and dropout in
training mode are refused.

The default loss is the softmax cross-entropy. A model with one output and float labels is a
regression, where half the squared error takes the place of both that and the KL divergence. Other
targets, such as multi-hot ones, are refused unless you pass `loss=`. Where `jit` or `vmap` hides
their values, their scores are NaN.

Records are a pytree of arrays with a row for each record, or an iterable of such batches, which is
read one batch at a time. A list or tuple that could be either is read in the way that the model
takes, and is refused if the model takes both. Scores are sharded as the parameters are.

An integer array among the parameters, such as a table of indices, is not a weight. In place of
scores it gets an array of False, which `top_fraction` neither picks nor counts. With `skip_biases`,
so does each array whose name is `bias` or `b`, or ends in `_bias` or `.bias`.
"""

from collections.abc import Callable
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from entangle.errors import UsageError, unknown
from entangle.numerics import batches, losses, placement, saliency, score_checks, trees
from entangle.numerics.saliency import Compare, LossFn
from entangle.types import ApplyFn, Array, PyTree, Scalar

Reduce = Literal["batch", "example"]
Direction = Literal["forward", "reverse"]
_BATCH_SIZE = 256


def saliency_scores(
    key: Array,
    loss_fn: LossFn,
    params: PyTree,
    records: PyTree,
    *,
    batch_size: int = _BATCH_SIZE,
    reduce: Reduce = "batch",
    chunk_size: int = 16,
    skip_biases: bool = False,
) -> PyTree:
    """Scores each weight by how much any loss depends on it.

    The score is `|gradient * weight|` of a batch's mean loss, summed over the batches. It
    estimates, to first order, how much the loss would change if the weight were set to zero.

    Args:
        key: A JAX random key, which shuffles one pytree of records into batches.
        loss_fn: `loss_fn(params, batch)` returns one loss for each record, with the model in
            evaluation mode. It may compare the records, as a contrastive loss does. Static under
            `jit`.
        params: The trained weights, as any pytree, such as an `nnx.State`.
        records: A pytree of arrays with a row for each record. Or an iterable of such batches,
            which are taken once, as they are given.
        batch_size: How many records of one pytree go into a batch. Static under `jit`.
        reduce: `"batch"` takes the absolute value of each batch's mean gradient. `"example"` takes
            the mean of each record's absolute gradient. If the loss compares records, that costs a
            pass through the whole batch for each. Static under `jit`.
        chunk_size: With `reduce="example"`, how many per-example gradients are in memory at once.
            Static under `jit`.
        skip_biases: Leaves the biases out, so that they are never picked. Static under `jit`.

    Returns:
        Non-negative scores, shaped and sharded like `params`.

    Raises:
        UsageError: If the loss does not give one number for each record, a Flax layer is in
            training mode, an iterator is exhausted, or a setting is out of range.

    Example:
        The gradients of the two batches are 2 and -4, and the weight is 3.

        >>> import entangle, jax, jax.numpy as jnp
        >>> loss_fn = lambda weight, batch: weight * batch["x"]
        >>> batches = iter([{"x": jnp.array([1.0, 3.0])}, {"x": jnp.array([-4.0])}])
        >>> entangle.saliency_scores(jax.random.key(0), loss_fn, jnp.array(3.0), batches).tolist()
        18.0
    """
    statistic = saliency.Saliency(_checked_chunk_size(batch_size, reduce, chunk_size))
    records = score_checks.records_for("records", loss_fn, params, records)
    _require_used(batch_size, records)
    sums, _ = saliency.total(key, loss_fn, params, records, batch_size, statistic)
    return _as_scores(params, sums, skip_biases)


def privacy_scores(
    key: Array,
    apply_fn: ApplyFn,
    params: PyTree,
    init_params: PyTree,
    members: PyTree,
    reference: PyTree,
    *,
    steps: Scalar = 30,
    unlearning: Scalar = 0.7,
    learning_rate: Scalar = 0.01,
    batch_size: int = _BATCH_SIZE,
    reduce: Reduce = "batch",
    chunk_size: int = 16,
    init_apply_fn: ApplyFn | None = None,
    loss: Compare | None = None,
    divergence: Compare | None = None,
    kl_direction: Direction = "forward",
    skip_biases: bool = False,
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
        members: The training set, as `(inputs, labels)` or an iterable of such batches. Each step
            takes the next batch of an iterable, which starts again if it is not an iterator.
        reference: Inputs of the same kind that are known not to be in the training set, or an
            iterable of batches of them.
        steps: How many SGD steps to take. With an iterable, it is static under `jit`.
        unlearning: λ, the weight of the KL term, from 0 to 1.
        learning_rate: The size of the SGD steps.
        batch_size: How many records a step draws from each set that is one pytree. A smaller set
            is used whole. Static under `jit`.
        reduce: `"batch"` takes the absolute value of the batch's mean gradient, as the paper does.
            `"example"` takes the mean of each record's absolute gradient, so that opposite
            gradients do not cancel. Static under `jit`.
        chunk_size: With `reduce="example"`, how many per-example gradients are in memory at once.
            Static under `jit`.
        init_apply_fn: The function that runs `init_params`, if it needs other state than
            `apply_fn` closes over, such as the initial batch statistics. Static under `jit`.
        loss: `loss(outputs, labels)` returns one loss for each record, in place of the
            cross-entropy. Outputs and labels may then be any pytrees. Static under `jit`.
        divergence: `divergence(initial_outputs, outputs)` returns one number for each record, in
            place of the KL divergence. It is needed wherever the default loss would not do. Static
            under `jit`.
        kl_direction: `"reverse"` takes KL(copy ‖ initial model), and swaps the arguments of your
            own `divergence`. Static under `jit`.
        skip_biases: Leaves the biases out, so that they are never picked. Static under `jit`.

    Returns:
        Non-negative scores, shaped like `params`. A higher score means that the weight leaks more.

    Raises:
        UsageError: If the pytrees or labels do not match, a set is empty, an iterator runs out,
            the model is in training mode, or a setting is out of range.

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
    chunks = _checked_chunk_size(batch_size, reduce, chunk_size)
    if not isinstance(unlearning, jax.core.Tracer) and not 0 <= unlearning <= 1:
        raise UsageError(f"unlearning is {unlearning}, but must be from 0 to 1.")
    if kl_direction not in ("forward", "reverse"):
        raise unknown("value of kl_direction", kl_direction, ("forward", "reverse"))
    keep = saliency.Supervised(apply_fn, loss)
    forget = saliency.Divergence(
        apply_fn, init_apply_fn or apply_fn, divergence, kl_direction == "reverse"
    )
    unset = [name for name, own in (("loss=", loss), ("divergence=", divergence)) if not own]
    members = score_checks.examples_for("members", keep, params, members, " and ".join(unset))
    reference = score_checks.records_for(
        "reference set",
        lambda both, inputs: forget(both[0], both[1], inputs),
        (init_params, params),
        reference,
    )
    _require_used(batch_size, members, reference)
    objective = saliency.Unlearning(keep, forget, batch_size, chunks)
    sums = saliency.unlearn(
        key, objective, params, init_params, (members, reference), steps, unlearning, learning_rate
    )
    return _as_scores(params, sums, skip_biases)


def learnability_scores(
    key: Array,
    apply_fn: ApplyFn,
    params: PyTree,
    members: PyTree,
    *,
    batch_size: int = _BATCH_SIZE,
    reduce: Reduce = "batch",
    chunk_size: int = 16,
    loss: Compare | None = None,
    skip_biases: bool = False,
) -> PyTree:
    """Scores each weight by how much the model needs it to fit its training set.

    This is `saliency_scores` of the training loss: `|gradient * weight|`, summed over the batches
    of one shuffled pass.

    Args:
        key: A JAX random key, which shuffles the records.
        apply_fn: The model, as `apply_fn(params, inputs) -> logits`, in evaluation mode. Static
            under `jit`.
        params: The trained weights.
        members: The training set, as `(inputs, labels)`. Or an iterable of such batches, which are
            taken once, as they are given.
        batch_size: How many records of one pytree go into a batch. Static under `jit`.
        reduce: `"batch"` takes the absolute value of each batch's mean gradient. `"example"` takes
            the mean of each record's absolute gradient. Static under `jit`.
        chunk_size: With `reduce="example"`, how many per-example gradients are in memory at once.
            Static under `jit`.
        loss: `loss(outputs, labels)` returns one loss for each record, in place of the
            cross-entropy. Outputs and labels may then be any pytrees. Static under `jit`.
        skip_biases: Leaves the biases out, so that they are never picked. Static under `jit`.

    Returns:
        Non-negative scores, shaped like `params`. A higher score means a more important weight.

    Raises:
        UsageError: If the labels do not match the inputs or the model, the model is in training
            mode, or a setting is out of range.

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
    statistic = saliency.Saliency(_checked_chunk_size(batch_size, reduce, chunk_size))
    loss_fn = saliency.Supervised(apply_fn, loss)
    members = score_checks.examples_for(
        "members", loss_fn, params, members, None if loss else "loss="
    )
    _require_used(batch_size, members)
    sums, _ = saliency.total(key, loss_fn, params, members, batch_size, statistic)
    return _as_scores(params, sums, skip_biases)


def gap_scores(
    apply_fn: ApplyFn,
    params: PyTree,
    init_params: PyTree,
    members: PyTree,
    reference: PyTree,
    *,
    signal: Compare | None = None,
    batch_size: int = _BATCH_SIZE,
    skip_biases: bool = False,
) -> PyTree:
    """Scores each weight by how far rewinding it makes members look like other records.

    Let g be the gradient of the gap between the mean signal φ on the members and that on the
    reference set. The score is `max(0, (params - init_params) * g)`, which is, to first order, how
    far rewinding the weight closes that gap.

    It reads the reference labels, and so can expose them. It aims at the signal that most attacks
    read, so distrust a gain that the attacks on other signals do not confirm.

    Args:
        apply_fn: The model, as `apply_fn(params, inputs) -> logits`, in evaluation mode. Static
            under `jit`.
        params: The trained weights.
        init_params: The weights that training started from.
        members: The training set, as `(inputs, labels)` or an iterable of such batches.
        reference: Records that are known not to be in it, with their labels, in either form.
        signal: `signal(outputs, labels)` returns φ for each record, higher for a better fit. By
            default it is the audit's: the log-odds of the label or of a text's likelihood per
            token, or minus the log of a regression's error. Static under `jit`.
        batch_size: How many records of one pytree are read at a time. Static under `jit`.
        skip_biases: Leaves the biases out, so that they are never picked. Static under `jit`.

    Returns:
        Non-negative scores, shaped like `params`. A weight that narrows the gap gets 0.

    Raises:
        UsageError: If the pytrees or labels do not match, a set is empty, or the model is in
            training mode.

    Example:
        Training moved both weights up. Only the first of them favors the member's label.

        >>> import entangle, jax.numpy as jnp
        >>> linear = lambda weights, inputs: inputs @ weights
        >>> members = jnp.array([[3.0]]), jnp.array([0])
        >>> reference = jnp.array([[1.0]]), jnp.array([0])
        >>> trained, initial = jnp.array([[2.0, 1.0]]), jnp.zeros((1, 2))
        >>> entangle.gap_scores(linear, trained, initial, members, reference).tolist()
        [[4.0, 0.0]]
    """
    trees.check_alike(params, init_params, "init_params")
    _checked_chunk_size(batch_size)
    signal_fn = saliency.Supervised(apply_fn, signal, losses.signal)
    unset = None if signal else "signal="
    members = score_checks.examples_for("members", signal_fn, params, members, unset)
    reference = score_checks.examples_for("reference set", signal_fn, params, reference, unset)
    _require_used(batch_size, members, reference)
    closed = saliency.gap(signal_fn, params, init_params, members, reference, batch_size)
    return _as_scores(params, closed, skip_biases)


def movement_scores(params: PyTree, init_params: PyTree, *, skip_biases: bool = False) -> PyTree:
    """Scores each weight by how far training moved it.

    It needs no data, which makes it a cheap baseline for `privacy_scores`.

    Args:
        params: The trained weights.
        init_params: The weights that training started from.
        skip_biases: Leaves the biases out, so that they are never picked. Static under `jit`.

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
    moved = _of_weights(lambda now, then: jnp.abs(now - then), params, init_params)
    return _as_scores(params, moved, skip_biases)


def magnitude_scores(params: PyTree, *, skip_biases: bool = False) -> PyTree:
    """Scores each weight by its absolute value.

    It needs no data, which makes it a cheap baseline for the other scores.

    Args:
        params: The trained weights.
        skip_biases: Leaves the biases out, so that they are never picked. Static under `jit`.

    Returns:
        `|params|`, shaped like `params`.

    Example:
        >>> import entangle, jax.numpy as jnp
        >>> entangle.magnitude_scores(jnp.array([1.0, -2.0])).tolist()
        [1.0, 2.0]
    """
    return _as_scores(params, _of_weights(jnp.abs, params), skip_biases)


def synflow_scores(
    apply_fn: ApplyFn, params: PyTree, inputs: PyTree, *, skip_biases: bool = False
) -> PyTree:
    """Scores each weight by the strength of the paths from input to output that run through it.

    This is one round of SynFlow, a pruning score that needs no data. The model runs on an input of
    ones with every weight made positive, and the score is `|gradient * weight|` of the sum of its
    outputs.

    Args:
        apply_fn: The model, as `apply_fn(params, inputs) -> logits`, in evaluation mode.
        params: The trained weights.
        inputs: A batch of inputs, as any pytree. Only its shapes are used.
        skip_biases: Leaves the biases out, so that they are never picked. Static under `jit`.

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
    ones = jax.tree.map(lambda leaf: np.ones((1, *np.shape(leaf)[1:]), np.float32), inputs)
    score_checks.traced(apply_fn, params, ones)
    return _as_scores(params, saliency.flow(apply_fn, params, ones), skip_biases)


def random_scores(key: Array, params: PyTree, *, skip_biases: bool = False) -> PyTree:
    """Gives each weight a random score.

    This is the control: a score is only useful if the weights that it picks work better than
    random ones.

    Args:
        key: A JAX random key.
        params: The weights. Only their structure, shapes and shardings are used.
        skip_biases: Leaves the biases out, so that they are never picked. Static under `jit`.

    Returns:
        Scores drawn uniformly from 0 to 1, shaped like `params`.

    Example:
        >>> import entangle, jax, jax.numpy as jnp
        >>> entangle.random_scores(jax.random.key(0), {"w": jnp.zeros((2, 3))})["w"].shape
        (2, 3)
    """

    def draw(weights: Array, key: Array) -> Array:
        drawn = jax.random.uniform(key, np.shape(weights), jnp.float32)
        if isinstance(weights, jax.core.Tracer):
            # Only a result that depends on the weights gets their sharding from the compiler.
            return jnp.where(jnp.isnan(weights), jnp.nan, drawn)
        return placement.like(drawn, weights)

    drawn = jax.tree.map(draw, params, optax.tree.split_key_like(key, params))
    return _as_scores(params, drawn, skip_biases)


def _of_weights(score: Callable[..., Array], params: PyTree, *others: PyTree) -> PyTree:
    """Maps `score` over the weights, and leaves flags, which have no arithmetic, as they are."""
    return jax.tree.map(
        lambda w, *rest: w if jnp.result_type(w) == np.bool_ else score(w, *rest), params, *others
    )


def _as_scores(params: PyTree, values: PyTree, skip_biases: bool) -> PyTree:
    """Shards the values as the weights are, with False for the arrays that are not to be picked."""
    flags = (jnp.isnan(leaf).any() for leaf in jax.tree.leaves(values))
    if any(flag for flag in flags if not isinstance(flag, jax.core.Tracer)):
        raise UsageError(
            "Some scores are NaN. Check the records and the weights for NaN or infinity, and lower "
            "any learning_rate."
        )
    if not all(map(trees.is_integer, jax.tree.leaves(params))):
        values = jax.tree.map(
            lambda w, value: jnp.zeros_like(value, bool) if trees.is_integer(w) else value,
            params,
            values,
        )
    if skip_biases:
        if not any(trees.is_bias(path) for path, _ in jax.tree.leaves_with_path(params)):
            raise UsageError(
                "skip_biases is set, but no array of params is named as a bias. Leave it out, or "
                "put an array of False in place of the scores that are never to be picked."
            )
        values = trees.without_biases(values)
    return jax.tree.map(placement.like, values, params)


def _checked_chunk_size(batch_size: int, reduce: str = "batch", chunk_size: int = 1) -> int | None:
    """Returns None for `reduce="batch"`."""
    if reduce not in ("batch", "example"):
        raise unknown("value of reduce", reduce, ("batch", "example"))
    if batch_size < 1 or chunk_size < 1:
        raise UsageError("batch_size and chunk_size must be at least 1.")
    return chunk_size if reduce == "example" else None


def _require_used(batch_size: int, *sets: PyTree) -> None:
    if not all(isinstance(records, batches.Batches) for records in sets):
        return
    sizes = [trees.length(records.first) for records in sets]
    if batch_size not in (_BATCH_SIZE, *sizes):
        raise UsageError(
            f"batch_size is {batch_size}, but batches are taken as they are given, and the first "
            f"has {sizes[0]} records. Leave it out."
        )
