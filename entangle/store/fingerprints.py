"""Fingerprints users' modules, functions and objects, so that changed code gets new store keys."""

import dataclasses
import dis
import functools
import hashlib
import importlib.machinery
import inspect
import json
import re
import site
import sys
import sysconfig
import types
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from entangle.components import is_plain
from entangle.engine.stages import digest
from entangle.errors import UsageError, cause_of
from entangle.models.network import Network, split_state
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
        if isinstance(value, types.ModuleType) and _is_installed(value.__name__):
            return value.__name__
        if inspect.isclass(value) or inspect.isfunction(value):
            if _is_installed(value.__module__) and "<locals>" not in value.__qualname__:
                return f"{value.__module__.partition('.')[0]}.{value.__qualname__}"
            self.users_modules.add(value.__module__)
        return [self._describe(part) for part in _parts(value)]


def _parts(value: Any) -> list[object]:
    """What a value's behavior depends on."""
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, dict):
        items = sorted(value.items(), key=lambda item: repr(item[0]))
        return [part for item in items for part in item]
    if isinstance(value, types.ModuleType):
        return [{name: each for name, each in vars(value).items() if not name.startswith("__")}]
    if isinstance(value, types.CodeType):
        return [value.co_code, value.co_names, *value.co_consts, *_imported_by(value)]
    if inspect.isfunction(value):
        used = {n: value.__globals__[n] for n in _names(value.__code__) if n in value.__globals__}
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, used, cells]
    if inspect.isclass(value):
        own = vars(value).items()
        kept = {n: v for n, v in own if inspect.isfunction(v) or not re.match("__|_abc_", n)}
        return [value.__bases__, kept]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, staticmethod | classmethod | types.MethodType):
        return [value.__func__, getattr(value, "__self__", None)]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if hasattr(value, "get_params"):
        return [type(value), value.get_params(deep=False)]
    if hasattr(value, "__array__"):
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)
        return array.ravel().tolist() if array.dtype == object else [digest(array)]
    try:  # What a copy would be made from, such as a generator's state or a logger's name.
        reduced = value.__reduce_ex__(4)
    except TypeError:
        return [type(value), re.sub(r" at 0x\w+", "", repr(value))]
    if isinstance(reduced, str):
        return [reduced]
    return [*reduced[:3], *(list(items) for items in reduced[3:5] if items)]


def _imported_by(code: types.CodeType) -> list[types.ModuleType]:
    """The user's own modules that a function imports when it runs."""
    names = [step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME"]
    modules = []
    for name in filter(None, names):
        top = name.partition(".")[0]
        spec = importlib.machinery.PathFinder.find_spec(top)
        if spec and top not in sys.stdlib_module_names and not _in_site(spec.origin):
            modules.append(importlib.import_module(name))
    return modules


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*inner)


def _is_installed(module: str | None) -> bool:
    top = (module or "").partition(".")[0]
    if top in sys.stdlib_module_names or top == "entangle":
        return True
    # A script, even an installed one, is the user's own code.
    files = (getattr(sys.modules.get(name), "__file__", None) for name in (top, module or ""))
    return top != "__main__" and any(map(_in_site, files))


def _in_site(path: str | None) -> bool:
    folders = *site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("purelib")
    return path is not None and path.startswith(folders)


def of_function(function: Callable[..., PyTree], *arguments: PyTree) -> str:
    """Hashes the traced program, and the arrays that it closes over."""
    return _of_traced(jax.jit(function).trace(*arguments))


def of_plug_in(what: str, function: Callable[..., PyTree], *arguments: PyTree) -> str:
    """Like `of_function`, for a program that takes the settings of `what` as arguments."""
    # If unused arguments were dropped, using one setting in place of another would go unseen.
    traced = jax.jit(function, keep_unused=True).trace(*arguments)
    if re.search(r"\b(pure|io)_callback\b", str(traced.jaxpr)):
        raise UsageError(
            f"{what} calls back into Python, where an edit could not be noticed, and stale "
            "models would be reused. Write it with jax.numpy."
        )
    return _of_traced(traced)


def _of_traced(traced: jax.stages.Traced) -> str:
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
            f"The model has no gradient: {cause_of(error)}. "
            "Build it from operations that jax.grad can differentiate."
        ) from error


def _plain_array(array: jax.Array) -> jax.Array:
    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(array) if is_key else array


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

        return cls(make, of_function(step, params, params))

    def __call__(self, schedule: optax.Schedule) -> optax.GradientTransformation:
        return self.make(schedule)
