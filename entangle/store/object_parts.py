"""Takes a user's objects, functions and classes apart, for hashing."""

import dis
import functools
import importlib.machinery
import inspect
import re
import site
import sys
import sysconfig
import types
from typing import Any

import jax
import numpy as np

from entangle.engine.stages import digest


def of(value: Any) -> list[object]:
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
        return [value.co_code, value.co_names, *value.co_consts, *imported_by(value)]
    if inspect.isfunction(value):
        used = globals_of(value)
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


def imported_by(code: types.CodeType) -> list[types.ModuleType]:
    """The user's own modules that a function imports when it runs."""
    names = [step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME"]
    modules = []
    for name in filter(None, names):
        top = name.partition(".")[0]
        spec = importlib.machinery.PathFinder.find_spec(top)
        if spec and top not in sys.stdlib_module_names and not _in_site(spec.origin):
            modules.append(importlib.import_module(name))
    return modules


def globals_of(function: types.FunctionType) -> dict[str, object]:
    """The globals that a function may read."""
    found = function.__globals__
    return {name: found[name] for name in _names(function.__code__) if name in found}


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*inner)


def is_installed(module: str | None) -> bool:
    """Whether a module is a library's, and not the user's own."""
    top = (module or "").partition(".")[0]
    if top in sys.stdlib_module_names or top == "entangle":
        return True
    # A script, even an installed one, is the user's own code.
    files = (getattr(sys.modules.get(name), "__file__", None) for name in (top, module or ""))
    return top != "__main__" and any(map(_in_site, files))


def _in_site(path: str | None) -> bool:
    folders = *site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("purelib")
    return path is not None and path.startswith(folders)


def plain_array(array: jax.Array) -> jax.Array:
    """Turns random keys into their numbers."""
    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(array) if is_key else array
