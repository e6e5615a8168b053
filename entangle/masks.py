"""Masks: choose some of a model's weights, reset them, and keep them fixed during training.

A mask is a pytree of booleans, shaped like the parameters, in which True marks a chosen weight.
"""

import functools
import re
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import optax

from entangle.errors import UsageError, unknown
from entangle.numerics import selection, trees
from entangle.types import Array, PyTree, Scalar

GRANULARITIES = ("weight", "neuron", "layer")
#: JAX counts in 32 bits.
_MOST = 2**31 - 1


def top_fraction(scores: PyTree, rate: Scalar, *, granularity: str = "weight") -> PyTree:
    """Picks the weights with the highest scores, such as the top 5% of a model.

    By default, exactly `round(rate * n)` of the `n` weights are picked, ranked across the whole
    pytree. Ties go to the earlier position, and NaN ranks lowest. A boolean array beside the scores
    stands for an integer parameter, and is neither picked nor counted. Sharded scores are never
    gathered, and the mask keeps their sharding.

    Args:
        scores: A pytree of arrays, such as the result of `privacy_scores`.
        rate: The share to pick, from 0 to 1. It may be a traced value under `jit` or `vmap`. It is
            then clipped to that range, and float32 rounding can move the count by 1 part in 2²³.
        granularity: `"weight"` picks single weights. `"layer"` picks the same share of each layer,
            which is an array with its `bias`. `"neuron"` picks whole neurons, by their kernel's
            mean score, until they hold `round(rate * n)` weights. A neuron is one index of the last
            axis of an array with several axes, with its bias, so a norm's weights are never picked.

    Returns:
        A mask: a boolean pytree shaped like `scores`, with True for each weight that was picked.

    Raises:
        UsageError: If `rate` is a plain number outside 0 to 1, or the granularity is unknown or
            does not fit the model.

    Example:
        >>> import entangle, jax.numpy as jnp
        >>> entangle.top_fraction({"w": jnp.array([0.1, 0.7, 0.4, 0.2])}, 0.5)["w"].tolist()
        [False, True, True, False]
        >>> kernel = jnp.array([[0.9, 0.6], [0.1, 0.5]])
        >>> entangle.top_fraction(kernel, 0.5, granularity="neuron").tolist()
        [[False, True], [False, True]]

    References:
        Fang and Kim (2026), "Learnability and Privacy Vulnerability are Entangled in a Few
        Critical Weights", <https://arxiv.org/abs/2603.13186>.
    """
    if np.ndim(rate):
        raise UsageError("The rate must be one number. For several, loop over them or use vmap.")
    if not (isinstance(rate, jax.core.Tracer) or 0 <= rate <= 1):
        raise UsageError(f"The rate is {rate}, but must be from 0 to 1. For 5%, write 0.05.")
    if granularity not in GRANULARITIES:
        raise unknown("granularity", granularity, GRANULARITIES)
    leaves = jax.tree.leaves(scores)
    groups = _layers(scores) if granularity == "layer" else [_ranked(scores)]
    counts = [_share(rate, trees.size([leaves[index] for index in group])) for group in groups]
    joins = all(map(_is_in_one_place, leaves)) and trees.size(leaves) <= _MOST
    return jax.tree.map(_placed_like, _top(scores, counts, granularity, joins), scores)


def top_count(scores: PyTree, count: Scalar) -> PyTree:
    """Like `top_fraction`, but picks a number of single weights, of a model on one device."""
    return _top(scores, [count], "weight", True)


def _is_in_one_place(leaf: Array) -> bool:
    """Where there are several devices, a traced array may turn out to be sharded."""
    if isinstance(leaf, jax.core.Tracer):
        return jax.device_count() == 1
    return not isinstance(leaf, jax.Array) or leaf.sharding.is_fully_replicated


def _share(rate: Scalar, total: int) -> Scalar:
    if isinstance(rate, jax.core.Tracer):
        return jnp.round(jnp.clip(rate, 0, 1) * float(total)).astype(int)
    return round(float(rate) * total)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _top(scores: PyTree, counts: list[Scalar], granularity: str, joins: bool) -> PyTree:
    """`counts` has one number, or by `"layer"`, one for each."""
    leaves, structure = jax.tree.flatten(scores)
    if any(leaf.size > _MOST for leaf in leaves):
        raise UsageError(f"An array has over {_MOST:,} scores, too many to count. Split it.")
    picked: dict[int, Array] = {}
    if granularity == "neuron":
        picked = _top_neurons(scores, counts[0])
    else:
        groups = _layers(scores) if granularity == "layer" else [_ranked(scores)]
        highest = selection.highest_joined if joins else selection.highest
        for group, count in zip(groups, counts, strict=True):
            marks = highest([leaves[index] for index in group], count)
            picked.update(zip(group, marks, strict=True))
    # `leaf < leaf` is all False and has the leaf's sharding, which a constant would not.
    mask = [(leaf < leaf) | picked.get(index, False) for index, leaf in enumerate(leaves)]
    return jax.tree.unflatten(structure, mask)


def _top_neurons(scores: PyTree, count: Scalar) -> dict[int, Array]:
    """Returns, by the index of each kernel and its bias, the marks along its last axis."""
    leaves = jax.tree.leaves(scores)
    names = _names(scores)
    layers = [layer for layer in _layers(scores) if leaves[layer[0]].ndim > 1]
    if not layers:
        raise UsageError(
            "granularity is 'neuron', but no array has several axes, as a kernel does. Choose "
            "'weight' or 'layer'."
        )
    means = []
    sizes = []
    for layer in layers:
        kernel = leaves[layer[0]]
        if names[layer[0]].endswith(".weight"):
            raise UsageError(
                f"granularity is 'neuron', but {names[layer[0]]} is laid out as on the hub, where "
                "a neuron is not always on the last axis. Choose 'weight' or 'layer'."
            )
        means.append(kernel.mean(tuple(range(kernel.ndim - 1)), dtype=float))
        sizes.append(trees.size([leaves[index] for index in layer]) // kernel.shape[-1])
    picked = {}
    for layer, marks in zip(layers, selection.highest(means, count, sizes), strict=True):
        for index in layer:
            picked[index] = _along_last_axis(marks, leaves[index])
    return picked


def _along_last_axis(marks: Array, leaf: Array) -> Array:
    """Shards marks as a leaf's last axis is, which can differ between a kernel and its bias."""
    sharding = jax.typeof(leaf).sharding
    if not sharding.mesh.explicit_axes:
        return marks
    return jax.sharding.reshard(marks, sharding.update(spec=jax.P(sharding.spec[-1])))


def _placed_like(mask: Array, leaf: Array) -> Array:
    """On an automatic mesh, the compiler may shard a bias's mask as it does the kernel's."""
    is_traced = isinstance(mask, jax.core.Tracer)
    if is_traced or not isinstance(getattr(leaf, "sharding", None), jax.NamedSharding):
        return mask
    return jax.device_put(mask, leaf.sharding)


def _ranked(scores: PyTree) -> list[int]:
    """The leaves' indices, without those of the boolean arrays for integer parameters."""
    leaves = jax.tree.leaves(scores)
    numbers = [index for index, leaf in enumerate(leaves) if jnp.result_type(leaf) != np.bool_]
    return numbers or list(range(len(leaves)))


def _layers(scores: PyTree) -> list[list[int]]:
    """The ranked leaves' indices, each alone or followed by that of its bias."""
    shapes = [np.shape(leaf) for leaf in jax.tree.leaves(scores)]
    names = _names(scores)
    layers = {index: [index] for index in _ranked(scores)}
    weights = {_stem(names[index], "kernel|weight|scale|w"): index for index in layers}
    for index in list(layers):
        stem = _stem(names[index], "bias|b")
        owner = None if stem is None else weights.get(stem)
        if owner is not None and shapes[owner][-1:] == shapes[index][-1:]:
            layers[owner] += layers.pop(index)
    return list(layers.values())


def has_flax_kernels(params: PyTree) -> bool:
    """Whether some arrays have several axes, and none of those is named as on the hub."""
    pairs = zip(_names(params), jax.tree.leaves(params), strict=True)
    names = [name for name, leaf in pairs if leaf.ndim > 1]
    return bool(names) and not any(name.endswith(".weight") for name in names)


def _names(tree: PyTree) -> list[str]:
    """The leaves' paths, without the box that NNX or `nn.Partitioned` puts around an array."""
    names = []
    for path, _ in jax.tree.leaves_with_path(tree):
        is_boxed = bool(path) and getattr(path[-1], "name", None) in ("value", "raw_value")
        names.append(
            jax.tree_util.keystr(path[:-1] if is_boxed else path, simple=True, separator="/")
        )
    return names


def _stem(name: str, endings: str) -> str | None:
    """The part of a path before its last name, if that is one of `endings`."""
    match = re.fullmatch(rf"(|.*[./])(?:{endings})", name)
    return match[1] if match else None


def rewind(params: PyTree, init_params: PyTree, mask: PyTree, *, distance: Scalar = 1.0) -> PyTree:
    """Resets the chosen weights to the values that they had before training.

    Initial values were set before the model saw its training set, so they hold nothing about it.

    Args:
        params: The trained weights.
        init_params: The weights that training started from, or those of an early checkpoint.
        mask: True for each weight to reset, as from `top_fraction`. A single boolean may stand for
            a whole array.
        distance: How much of the way back they go, from 0 to 1. It may be a traced value. Short of
            1 they keep a part of what they learned, and integer parameters stay as they are.

    Returns:
        New weights like `params`: the initial value where the mask is True, else the trained one.

    Raises:
        UsageError: If the pytrees do not match, the mask is not boolean, or `distance` is a plain
            number outside 0 to 1.

    Example:
        >>> import entangle, jax.numpy as jnp
        >>> trained, initial = jnp.array([5.0, 6.0]), jnp.array([1.0, 2.0])
        >>> entangle.rewind(trained, initial, jnp.array([True, False])).tolist()
        [1.0, 6.0]
        >>> entangle.rewind(trained, initial, jnp.array([True, False]), distance=0.5).tolist()
        [3.0, 6.0]

    References:
        Fang and Kim (2026), "Learnability and Privacy Vulnerability are Entangled in a Few
        Critical Weights", <https://arxiv.org/abs/2603.13186>.
    """
    trees.check_alike(params, init_params, "init_params")
    trees.check_alike(params, mask, "mask", flags=True)
    _check_boolean(mask)
    is_traced = isinstance(distance, jax.core.Tracer)
    if not (is_traced or 0 <= distance <= 1):
        raise UsageError(f"The distance is {distance}, but must be from 0 to 1.")

    def move(now: Array, then: Array, chosen: Array) -> Array:
        if is_traced or distance != 1:
            partway = now if trees.is_integer(now) else now + distance * (then - now)
            then = jnp.where(distance == 1, then, partway)  # Rounding would leave a trace of `now`.
        return jnp.where(chosen, then, now).astype(jnp.result_type(now))

    return jax.tree.map(move, params, init_params, mask)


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
    train: Literal["rest", "critical", "all"] = "rest",
    distance: Scalar = 1.0,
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
            `"critical"` trains only the rewound ones, and `"all"` freezes nothing.
        distance: How much of the way back the chosen weights go, as in `rewind`.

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
    rewound = rewind(params, init_params, mask, distance=distance)
    return rewound, freeze(inner, frozen_weights(mask, train))


def frozen_weights(mask: PyTree, train: str) -> PyTree:
    """Marks the weights to freeze, so that the `"rest"`, the `"critical"` or `"all"` train."""
    if train == "all":
        return jax.tree.map(lambda chosen: chosen & False, mask)
    if train == "rest":
        return mask
    if train == "critical":
        return jax.tree.map(lambda chosen: chosen ^ True, mask)
    raise unknown("value of train", train, ("rest", "critical", "all"))


def _check_boolean(mask: PyTree) -> None:
    for path, leaf in trees.named_leaves(mask).items():
        if jnp.result_type(leaf) != np.bool_:
            raise UsageError(
                f"The mask must be boolean, but {path or 'it'} is {jnp.result_type(leaf)}. "
                "Turn scores into a mask with top_fraction(scores, rate)."
            )
