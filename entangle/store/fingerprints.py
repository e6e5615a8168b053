"""Identifies a user's code by what it computes, so that an edit is never missed."""

import dataclasses
import hashlib
import re
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from entangle.engine.stages import digest
from entangle.errors import UsageError
from entangle.models.network import Network, split_state
from entangle.types import PyTree


def of_function(function: Callable[..., Any], *arguments: PyTree) -> str:
    """Hashes the traced program, and the arrays that it closes over."""
    return _of_traced(jax.jit(function).trace(*arguments))


def of_plug_in(what: str, function: Callable[..., Any], *arguments: PyTree) -> str:
    """Like `of_function`, for a program that takes the settings of `what` as arguments."""
    # If unused arguments were dropped, using one setting in place of another would go unseen.
    traced = jax.jit(function, keep_unused=True).trace(*arguments)
    if re.search(r"\b(pure|io)_callback\b", str(traced.jaxpr)):
        raise UsageError(
            f"{what} calls back into Python, where an edit could not be noticed, and stale "
            "models would be reused. Write it with jax.numpy."
        )
    return _of_traced(traced)


def _of_traced(traced: Any) -> str:
    constants = [np.asarray(_plain_array(constant)) for constant in traced.jaxpr.consts]
    return hashlib.sha256((traced.lower().as_text() + digest(constants)).encode()).hexdigest()


def of_gradient(network: Network, shapes: PyTree, key: jax.Array, inputs: np.ndarray) -> str:
    """A hash of the backward pass, which `stop_gradient` or a custom rule changes by itself."""

    def gradients(variables: PyTree, key: jax.Array, inputs: jax.Array) -> PyTree:
        params, state = split_state(variables)

        def both_modes(params: PyTree) -> PyTree:
            training, _ = network.apply_training(params, state, inputs, key)
            return training, network.apply_fn(variables)(params, inputs)

        logits, backward = jax.vjp(both_modes, params)
        return backward(logits)

    try:
        return of_function(gradients, shapes, key, inputs)
    except Exception as error:  # The user's program.
        raise UsageError(
            f"The model has no gradient: {type(error).__name__}: {' '.join(str(error).split())} "
            "Build it from operations that jax.grad can differentiate."
        ) from error


def _plain_array(array: Any) -> Any:
    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(array) if is_key else array


@dataclasses.dataclass(frozen=True, eq=False)
class OwnOptimizer:
    """A user's function from a learning-rate schedule to an optax transformation."""

    make: Callable[[optax.Schedule], optax.GradientTransformation]
    fingerprint: str

    @classmethod
    def of(cls, make: Callable[..., Any], params: PyTree) -> "OwnOptimizer":
        """`params` gives the shapes to trace with."""

        def step(params: PyTree, gradient: PyTree) -> PyTree:
            optimizer = make(lambda step: 1 / (1 + step))
            return optimizer.update(gradient, optimizer.init(params), params)

        return cls(make, of_function(step, params, params))

    def __call__(self, schedule: optax.Schedule) -> optax.GradientTransformation:
        return self.make(schedule)
