"""Masks: choose some of a model's weights, reset them, and keep them fixed during training.

A mask is a pytree of booleans, shaped like the parameters, in which True marks a chosen weight.
"""

import itertools
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from entangle.errors import UsageError, unknown
from entangle.numerics import trees
from entangle.types import Array, PyTree, Scalar


def top_fraction(scores: PyTree, rate: Scalar) -> PyTree:
    """Picks the weights with the highest scores, such as the top 5% of a model.

    Exactly `round(rate * n)` of the `n` weights are picked, ranked across the whole pytree and not
    layer by layer. Ties go to the earlier position, and NaN ranks lowest. A boolean array
    beside the scores stands for an integer parameter, and is neither picked nor counted.

    Args:
        scores: A pytree of arrays, such as the result of `privacy_scores`.
        rate: The share to pick, from 0 to 1. It may be a traced value under `jit` or `vmap`. It is
            then clipped to that range, and float32 rounding can move the count by 1 part in 2²³.

    Returns:
        A mask: a boolean pytree shaped like `scores`, with True for each weight that was picked.

    Raises:
        UsageError: If `rate` is a plain number outside 0 to 1.

    Example:
        >>> import entangle, jax.numpy as jnp
        >>> entangle.top_fraction({"w": jnp.array([0.1, 0.7, 0.4, 0.2])}, 0.5)["w"].tolist()
        [False, True, True, False]

    References:
        Fang and Kim (2026), "Learnability and Privacy Vulnerability are Entangled in a Few
        Critical Weights", <https://arxiv.org/abs/2603.13186>.
    """
    total = trees.size(_ranked(scores))
    if isinstance(rate, jax.core.Tracer):
        return top_count(scores, jnp.round(jnp.clip(rate, 0, 1) * float(total)).astype(int))
    if not 0 <= rate <= 1:
        raise UsageError(f"The rate is {rate}, but must be from 0 to 1. For 5%, write 0.05.")
    return top_count(scores, round(float(rate) * total))


@jax.jit
def top_count(scores: PyTree, count: Scalar) -> PyTree:
    """Like `top_fraction`, but picks a number of weights in place of a share."""
    picked = _pick(_ranked(scores), count)
    return jax.tree.map(
        lambda leaf, chosen: jnp.zeros_like(leaf) if chosen is None else chosen, scores, picked
    )


def _ranked(scores: PyTree) -> PyTree:
    """The scores, with None for the boolean arrays that stand for integer parameters."""
    numbers = jax.tree.map(lambda leaf: None if jnp.result_type(leaf) == np.bool_ else leaf, scores)
    return numbers if jax.tree.leaves(numbers) else scores


def _pick(scores: PyTree, count: Scalar) -> PyTree:
    leaves, structure = jax.tree.flatten(scores)
    if not leaves:
        return scores
    ranks = _ordered_bits(jnp.concatenate([leaf.ravel() for leaf in leaves]))

    # Finding the count-th highest value one bit at a time, from the top, avoids a sort.
    def decide_bit(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        cutoff, bit = state
        enough = jnp.sum(ranks >= (cutoff | bit)) >= count
        return (jnp.where(enough, cutoff | bit, cutoff), bit >> 1), None

    bits = 8 * ranks.dtype.itemsize
    start = jnp.zeros((), ranks.dtype), jnp.array(1 << (bits - 1), ranks.dtype)
    (cutoff, _), _ = jax.lax.scan(decide_bit, start, length=bits)
    above = ranks > cutoff
    tied = ranks == cutoff
    chosen = above | (tied & (jnp.cumsum(tied) <= count - jnp.sum(above)))
    pieces = jnp.split(chosen, list(itertools.accumulate(leaf.size for leaf in leaves))[:-1])
    shaped = [piece.reshape(leaf.shape) for piece, leaf in zip(pieces, leaves, strict=True)]
    return jax.tree.unflatten(structure, shaped)


def _ordered_bits(values: Array) -> Array:
    """Maps numbers to unsigned integers that have the same order, with NaN lowest."""
    values = values.astype(jnp.promote_types(values.dtype, jnp.float32))
    width = 8 * values.dtype.itemsize
    bits = jax.lax.bitcast_convert_type(values, jnp.dtype(f"uint{width}"))
    sign = jnp.array(1 << (width - 1), bits.dtype)
    ordered = jnp.where(values < 0, ~bits, bits | sign)
    return jnp.where(jnp.isnan(values), 0, ordered)


def rewind(params: PyTree, init_params: PyTree, mask: PyTree) -> PyTree:
    """Resets the chosen weights to the values that they had before training.

    Initial values were set before the model saw its training set, so they hold nothing about it.

    Args:
        params: The trained weights.
        init_params: The weights that training started from.
        mask: True for each weight to reset, as from `top_fraction`. A single boolean may stand for
            a whole array.

    Returns:
        New weights like `params`: the initial value where the mask is True, else the trained one.

    Raises:
        UsageError: If the pytrees do not match, or the mask is not boolean.

    Example:
        >>> import entangle, jax.numpy as jnp
        >>> trained, initial = jnp.array([5.0, 6.0]), jnp.array([1.0, 2.0])
        >>> entangle.rewind(trained, initial, jnp.array([True, False])).tolist()
        [1.0, 6.0]

    References:
        Fang and Kim (2026), "Learnability and Privacy Vulnerability are Entangled in a Few
        Critical Weights", <https://arxiv.org/abs/2603.13186>.
    """
    trees.check_alike(params, init_params, "init_params")
    trees.check_alike(params, mask, "mask", flags=True)
    _check_boolean(mask)
    return jax.tree.map(
        lambda now, then, chosen: jnp.where(chosen, then, now).astype(jnp.result_type(now)),
        params,
        init_params,
        mask,
    )


def freeze(
    inner: optax.GradientTransformation, mask: PyTree
) -> optax.GradientTransformationExtraArgs:
    """Wraps an optax optimizer so that it never changes the chosen weights.

    Frozen weights stay the same bit for bit. Their gradients are zeroed before `inner` runs, which
    keeps them out of clipping norms and momentum. Their updates are zeroed afterward, so that
    weight decay and noise cannot move them either. Make this the outermost transformation, since
    anything chained after it can move frozen weights.

    Integer parameters are always frozen. Take their gradient with `jax.grad(..., allow_int=True)`.

    Args:
        inner: Any optax optimizer or gradient transformation.
        mask: A boolean pytree like the parameters, with True for each weight to freeze. A Python
            `True` in place of an array or a subtree freezes all of it, and `inner` then keeps no
            state for that part.

    Returns:
        An optax optimizer to use in place of `inner`.

    Raises:
        UsageError: If the mask is not boolean. The optimizer's `init` raises it if the mask does
            not match the parameters.

    Example:
        >>> import entangle, jax.numpy as jnp, optax
        >>> params, gradient = jnp.ones(2), jnp.ones(2)
        >>> optimizer = entangle.freeze(optax.sgd(0.5), jnp.array([True, False]))
        >>> updates, _ = optimizer.update(gradient, optimizer.init(params), params)
        >>> optax.apply_updates(params, updates).tolist()
        [1.0, 0.5]
    """
    _check_boolean(mask)
    trains = jax.tree.map(lambda flag: not (isinstance(flag, bool | np.bool_) and flag), mask)
    if not all(jax.tree.leaves(trains)):
        inner = optax.masked(inner, lambda params: jax.tree.broadcast(trains, params))
    wrapped = optax.with_extra_args_support(inner)

    def spread(params: PyTree) -> PyTree:
        try:
            return jax.tree.broadcast(mask, params)
        except ValueError:
            return mask  # Left for check_alike, which names the difference.

    def hold(updates: PyTree) -> PyTree:
        # Negative zero is the true identity: -0.0 + 0.0 would flip a weight's sign bit.
        return jax.tree.map(lambda u, frozen: jnp.where(frozen, -0.0, u), updates, spread(updates))

    def init(params: PyTree) -> optax.OptState:
        trees.check_alike(params, spread(params), "mask", flags=True)
        return wrapped.init(trees.zero_integers(params))

    def update(
        updates: PyTree, state: optax.OptState, params: PyTree = None, **extra: PyTree
    ) -> tuple[PyTree, optax.OptState]:
        gradient = jax.tree.map(_with_float_type, updates)
        steps, state = wrapped.update(hold(gradient), state, trees.zero_integers(params), **extra)
        return jax.tree.map(_no_step_for_integers, hold(steps), updates), state

    return optax.GradientTransformationExtraArgs(init, update)


def _with_float_type(gradient: Array) -> Array:
    """An integer parameter's gradient has the type float0, which allows no arithmetic."""
    return jnp.zeros(gradient.shape) if _is_float0(gradient) else gradient


def _no_step_for_integers(step: Array, gradient: Array) -> Array:
    # Adding False changes no value and no type, where adding 0.0 would round a large integer.
    return jnp.zeros(step.shape, bool) if _is_float0(gradient) else step


def _is_float0(gradient: Array) -> bool:
    return getattr(gradient, "dtype", None) == jax.dtypes.float0


def rewind_finetune(
    inner: optax.GradientTransformation,
    params: PyTree,
    init_params: PyTree,
    mask: PyTree,
    *,
    train: Literal["rest", "critical"] = "rest",
) -> tuple[PyTree, optax.GradientTransformationExtraArgs]:
    """Resets the chosen weights to their initial values, and sets up the training that follows.

    This is the paper's defense, CWRF, for your own training loop: `rewind` the weights that leak,
    `freeze` them, and fine-tune the others to win back accuracy. It does no training itself.

    Args:
        inner: The optax optimizer for fine-tuning. Its learning-rate schedule starts from step 0.
        params: The trained weights.
        init_params: The weights that training started from. Pass zeros to remove the chosen
            weights instead of rewinding them.
        mask: True for each weight to reset, as from `top_fraction`.
        train: `"rest"` freezes the rewound weights and trains the others, as the paper does.
            `"critical"` trains only the rewound ones.

    Returns:
        The rewound weights, and the optimizer to fine-tune them with.

    Raises:
        UsageError: If the pytrees do not match, the mask is not boolean, or `train` is unknown.

    Example:
        The first weight goes back to 1 and stays there, while the second takes a step.

        >>> import entangle, jax.numpy as jnp, optax
        >>> trained, initial, mask = jnp.full(2, 3.0), jnp.ones(2), jnp.array([True, False])
        >>> params, optimizer = entangle.rewind_finetune(optax.sgd(0.5), trained, initial, mask)
        >>> updates, _ = optimizer.update(jnp.ones(2), optimizer.init(params), params)
        >>> optax.apply_updates(params, updates).tolist()
        [1.0, 2.5]

    References:
        Fang and Kim (2026), "Learnability and Privacy Vulnerability are Entangled in a Few
        Critical Weights", <https://arxiv.org/abs/2603.13186>.
    """
    return rewind(params, init_params, mask), freeze(inner, frozen_weights(mask, train))


def frozen_weights(mask: PyTree, train: str) -> PyTree:
    """Marks the weights to freeze: the masked ones for `"rest"`, the others for `"critical"`."""
    if train == "rest":
        return mask
    if train == "critical":
        return jax.tree.map(lambda chosen: chosen ^ True, mask)
    raise unknown("value of train", train, ("rest", "critical"))


def _check_boolean(mask: PyTree) -> None:
    for path, leaf in trees.named_leaves(mask).items():
        if jnp.result_type(leaf) != np.bool_:
            raise UsageError(
                f"The mask must be boolean, but {path or 'it'} is {jnp.result_type(leaf)}. "
                "Turn scores into a mask with top_fraction(scores, rate)."
            )
