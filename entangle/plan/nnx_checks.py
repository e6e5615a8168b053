"""Refuses the NNX models that would run without an error, and give wrong figures.

Linen draws every model's weights itself, and raises if evaluation is random or changes anything.
NNX leaves all of that to the user.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from entangle.errors import UsageError
from entangle.models.from_nnx import FromNNX
from entangle.models.network import MODE_NAMES, arguments, as_floats
from entangle.models.own import NNX_FORMS
from entangle.types import Array, PyTree, Variables


def require_own_start(module: FromNNX) -> None:
    """Raises if all models would start from the same weights, which may even be trained ones."""
    blueprint = module.blueprint
    if blueprint.build is None:
        raise UsageError(
            f"model.module is a {blueprint.name} that is already built, but each model must draw "
            f"its own initial weights. Give {NNX_FORMS}. Trained weights go in as the checkpoint."
        )
    draw = jax.jit(lambda key: jax.tree.leaves(blueprint.draw(key).get("params")))
    first, second = (jax.device_get(draw(jax.random.key(seed))) for seed in range(2))
    # A start of all zeros is the same too, but it has learned nothing.
    is_blank = all((weights == weights.ravel()[:1]).all() for weights in first)
    if all(map(np.array_equal, first, second)) and not is_blank:
        raise UsageError(
            f"model.module gives a {blueprint.name} the same weights whatever its rngs, but each "
            "model must draw its own. Build the layers from the rngs that it is given. Trained "
            "weights go in as the checkpoint."
        )


def require_evaluation(module: nn.Module, variables: Variables, inputs: np.ndarray) -> None:
    """Raises if dropout or BatchNorm stays in training mode when the model is evaluated."""
    mode: dict[str, PyTree] = arguments(module, training=False)

    @jax.jit
    def evaluate(variables: Variables, inputs: Array, key: Array) -> PyTree:
        logits, updated = module.apply(
            variables, as_floats(inputs), rngs={"dropout": key}, mutable="batch_stats", **mode
        )
        return logits.astype(jnp.float32), nn.unbox(updated).get("batch_stats")

    logits, statistics = evaluate(variables, inputs, jax.random.key(0))
    again, _ = evaluate(variables, inputs, jax.random.key(1))
    # Some devices do not add in a fixed order.
    rounding = 1e-3 * np.abs(np.nan_to_num(logits)).max()
    is_random = not np.allclose(logits, again, rtol=0, atol=rounding, equal_nan=True)
    is_still = jax.tree.all(jax.tree.map(np.array_equal, statistics, variables.get("batch_stats")))
    if is_random or not is_still:
        fault = "gives random outputs" if is_random else "updates its batch statistics"
        raise UsageError(
            f"model.module {fault} in evaluation mode. Let its layers follow eval(), or give "
            f"__call__ an argument for the mode, named one of: {', '.join(MODE_NAMES)}. "
            f"In place of nnx.bridge.to_linen, which sets no mode, give {NNX_FORMS}."
        )
