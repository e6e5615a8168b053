"""Choosing weights, rewinding them, and holding them still under any optimizer."""

import itertools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from entangle.errors import UsageError, unknown
from entangle.numerics import trees
from entangle.types import Array, PyTree, Scalar


def top_fraction(scores: PyTree, rate: Scalar) -> PyTree:
    """Marks the `round(rate * n)` highest of all `n` scores, ranked across the whole pytree.

    Ties go to the earlier position, and NaN ranks lowest. Nothing is sorted.

    Args:
        scores: A pytree of arrays.
        rate: The share to mark, from 0 to 1. It may be traced, and is then clipped to that
            range and multiplied in its own precision, which can move the count by 1 in 2**23.

    Returns:
        A boolean pytree like `scores`.

    >>> top_fraction({"w": jnp.array([0.1, 0.7, 0.4, 0.2])}, 0.5)["w"].tolist()
    [False, True, True, False]
    """
    total = trees.size(scores)
    if isinstance(rate, jax.core.Tracer):
        return top_count(scores, jnp.round(jnp.clip(rate, 0, 1) * float(total)).astype(int))
    if not 0 <= rate <= 1:
        raise UsageError(f"The rate is {rate}, but must be from 0 to 1. For 5%, write 0.05.")
    return top_count(scores, round(float(rate) * total))


@jax.jit
def top_count(scores: PyTree, count: Scalar) -> PyTree:
    """Marks the `count` highest scores; see `top_fraction`."""
    leaves, structure = jax.tree.flatten(scores)
    if not leaves:
        return scores
    ranks = _ordered_bits(jnp.concatenate([leaf.ravel() for leaf in leaves]))

    # The count-th highest value, found one bit at a time from the top.
    def decide_bit(state: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        cutoff, bit = state
        enough = jnp.sum(ranks >= (cutoff | bit)) >= count
        return (jnp.where(enough, cutoff | bit, cutoff), bit >> 1), None

    bits = 8 * ranks.dtype.itemsize
    start = jnp.zeros((), ranks.dtype), jnp.array(1 << (bits - 1), ranks.dtype)
    (cutoff, _), _ = jax.lax.scan(decide_bit, start, length=bits)
    above, tied = ranks > cutoff, ranks == cutoff
    chosen = above | (tied & (jnp.cumsum(tied) <= count - jnp.sum(above)))
    pieces = jnp.split(chosen, list(itertools.accumulate(leaf.size for leaf in leaves))[:-1])
    return jax.tree.map(
        lambda piece, leaf: piece.reshape(leaf.shape), jax.tree.unflatten(structure, pieces), scores
    )


def _ordered_bits(values: Array) -> Array:
    """Unsigned integers that sort as the values do."""
    values = values.astype(jnp.promote_types(values.dtype, jnp.float32))
    width = 8 * values.dtype.itemsize
    bits = jax.lax.bitcast_convert_type(values, jnp.dtype(f"uint{width}"))
    sign = jnp.array(1 << (width - 1), bits.dtype)
    ordered = jnp.where(values < 0, ~bits, bits | sign)
    return jnp.where(jnp.isnan(values), 0, ordered)


def rewind(params: PyTree, init_params: PyTree, mask: PyTree) -> PyTree:
    """Returns `params` with the masked weights back at their initial values.

    >>> rewind(jnp.array([5.0, 6.0]), jnp.array([1.0, 2.0]), jnp.array([True, False])).tolist()
    [1.0, 6.0]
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
    """Wraps an optimizer so that weights marked True keep their bits.

    The mask applies before `inner`, so that frozen gradients stay out of clipping norms and
    moments, and after it, so that weight decay and noise cannot move them either.

    Args:
        inner: Any optax transformation.
        mask: A boolean pytree like the parameters. A Python `True` in place of an array or a
            subtree freezes all of it, which then costs no optimizer state.

    >>> params = jnp.ones(2)
    >>> optimizer = freeze(optax.sgd(0.5), jnp.array([True, False]))
    >>> updates, _ = optimizer.update(jnp.ones(2), optimizer.init(params), params)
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
        return wrapped.init(params)

    def update(
        updates: PyTree, state: optax.OptState, params: PyTree = None, **extra: Any
    ) -> tuple[PyTree, optax.OptState]:
        updates, state = wrapped.update(hold(updates), state, params, **extra)
        return hold(updates), state

    return optax.GradientTransformationExtraArgs(init, update)


def rewind_finetune(
    inner: optax.GradientTransformation,
    params: PyTree,
    init_params: PyTree,
    mask: PyTree,
    *,
    train: Literal["rest", "critical"] = "rest",
) -> tuple[PyTree, optax.GradientTransformationExtraArgs]:
    """Rewinds the masked weights, and returns them with the optimizer that fine-tunes.

    To remove the weights instead, pass zeros as `init_params`.

    Args:
        inner: The optimizer for fine-tuning, with a schedule that starts afresh.
        params: The trained weights.
        init_params: The weights that training started from.
        mask: The weights to rewind, as from `top_fraction`.
        train: `"rest"` freezes the rewound weights and trains the others, as the paper does;
            `"critical"` trains only the rewound ones.

    >>> mask = jnp.array([True, False])
    >>> params, optimizer = rewind_finetune(optax.sgd(0.5), jnp.full(2, 3.0), jnp.ones(2), mask)
    >>> updates, _ = optimizer.update(jnp.ones(2), optimizer.init(params), params)
    >>> optax.apply_updates(params, updates).tolist()
    [1.0, 2.5]
    """
    return rewind(params, init_params, mask), freeze(inner, frozen_weights(mask, train))


def frozen_weights(mask: PyTree, train: str) -> PyTree:
    """Which weights stay put while `train` ("rest" or "critical") is fine-tuned."""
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
