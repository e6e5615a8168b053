"""Fingerprints users' modules, functions and objects, so that changed code gets new store keys."""

import dataclasses
import hashlib
import inspect
import json
import re
import types
from collections.abc import Callable

import jax
import numpy as np
import optax

from entangle.components import is_plain
from entangle.engine.stages import digest
from entangle.errors import UsageError, cause_of
from entangle.models.network import Network, split_state
from entangle.numerics import legacy
from entangle.store import object_parts, programs
from entangle.types import PyTree


class CodeFingerprint:
    """A hash of an object, of all that it holds, and of the user's code that these can reach.

    Installed libraries count by name alone, so an upgrade trains nothing anew. The user's own
    functions count by their bytecode, so a new comment changes nothing.

    Attributes:
        users_modules: The modules of the user's code that it reaches.
    """

    def __init__(self, value: object):
        self.users_modules: set[str] = set()
        self._seen: dict[int, object] = {}
        text = json.dumps(self._describe(value))
        self.hash = hashlib.sha256(text.encode()).hexdigest()

    def _describe(self, value: object) -> object:
        if is_plain(value) or isinstance(value, bytes | complex):
            return repr(value)
        if id(value) in self._seen:
            return list(self._seen).index(id(value))
        self._seen[id(value)] = value
        if isinstance(value, types.ModuleType) and object_parts.is_installed(value.__name__):
            return value.__name__
        if inspect.isclass(value) or inspect.isfunction(value):
            if object_parts.is_installed(value.__module__) and "<locals>" not in value.__qualname__:
                return f"{value.__module__.partition('.')[0]}.{value.__qualname__}"
            self.users_modules.add(value.__module__)
        return [self._describe(part) for part in object_parts.of(value)]


def of_function(function: Callable[..., PyTree], *arguments: PyTree, code: object) -> str:
    """Hashes the traced program, and the arrays that it closes over.

    `code` holds the user's code in it, and all but the arguments that tells two programs apart.
    """
    with legacy.for_hash(True):
        return _of_traced(jax.jit(function).trace(*arguments), code)


def of_plug_in(what: str, function: Callable[..., PyTree], *arguments: PyTree, code: object) -> str:
    """Like `of_function`, for a program that takes the settings of `what` as arguments."""
    with legacy.for_hash(True):
        # If unused arguments were dropped, using one setting in place of another would go unseen.
        traced = jax.jit(function, keep_unused=True).trace(*arguments)
    if re.search(r"\b(pure|io)_callback\b", str(traced.jaxpr)):
        raise UsageError(
            f"{what} calls back into Python, where an edit could not be noticed, and stale "
            "models would be reused. Write it with jax.numpy."
        )
    return _of_traced(traced, code)


def _of_traced(traced: jax.stages.Traced, code: object) -> str:
    constants = [np.asarray(object_parts.plain_array(each)) for each in traced.jaxpr.consts]
    hashed = hashlib.sha256((traced.lower().as_text() + digest(constants)).encode()).hexdigest()
    shapes = [aval.shape for aval in (*traced.jaxpr.in_avals, *traced.jaxpr.out_avals)]
    return programs.named(hashed, (code, shapes))


def code_of(network: Network) -> object:
    """Returns the part of `code` that a network makes up."""
    return network.module, network.trainable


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
        return of_function(gradients, shapes, key, inputs, code=("gradient", code_of(network)))
    except Exception as error:  # The user's program.
        raise UsageError(
            f"The model has no gradient: {cause_of(error)}. "
            "Build it from operations that jax.grad can differentiate."
        ) from error


@dataclasses.dataclass(frozen=True, eq=False)
class OwnOptimizer:
    """A user's function from a learning-rate schedule to an optax transformation."""

    make: Callable[[optax.Schedule], optax.GradientTransformation]
    fingerprint: str

    @classmethod
    def of(
        cls, make: Callable[..., optax.GradientTransformation], params: PyTree
    ) -> "OwnOptimizer":
        """`params` gives the shapes to trace with."""

        def step(params: PyTree, gradient: PyTree) -> PyTree:
            optimizer = make(lambda step: 1 / (1 + step))
            return optimizer.update(gradient, optimizer.init(params), params)

        return cls(make, of_function(step, params, params, code=make))

    def __call__(self, schedule: optax.Schedule) -> optax.GradientTransformation:
        return self.make(schedule)
