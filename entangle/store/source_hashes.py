"""Hashes a user's code by its source, which is the same on every platform, JAX and Python."""

import ast
import dataclasses
import functools
import hashlib
import inspect
import json
import linecache
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax

from entangle import files
from entangle.components import is_plain
from entangle.models.from_nnx import Blueprint
from entangle.store import object_parts

#: These count by name alone, since an upgrade of theirs leaves a study the same.
_LIBRARIES = {"entangle", "jax", "jaxlib", "flax", "optax", "numpy", "scipy", "ml_dtypes"}
#: What a function with a custom derivative is made of.
_RULES = ("fun", "fwd", "bwd", "jvp", "nondiff_argnums")


def of_value(value: object) -> str:
    """A hash of an object, of all that it holds, and of the user's code that these can reach."""
    return _Walk().hash(value)


@functools.cache
def of_package(name: str) -> str:
    """A hash of the Python files of an imported package."""
    module = sys.modules[name]
    places = getattr(module, "__path__", None) or [str(module.__file__)]
    paths = (path for place in places for path in files.files_in(Path(place)))
    return _hashed([files.checksum(path) for path in paths if path.suffix == ".py"])


class _Walk:
    def __init__(self) -> None:
        #: By its `id`, each value and its hash. Keeping the value keeps another from taking its id.
        self._seen: dict[int, tuple[object, str]] = {}

    def hash(self, value: object) -> str:
        if is_plain(value) or isinstance(value, bytes | complex):
            return repr(value)
        if id(value) not in self._seen:
            # This stands for the value wherever its own parts lead back to it.
            self._seen[id(value)] = value, getattr(value, "__qualname__", type(value).__name__)
            self._seen[id(value)] = value, _hashed([self.hash(part) for part in _parts(value)])
        return self._seen[id(value)][1]


def _parts(value: Any) -> list[object]:
    """What a value's behavior depends on, without all that libraries and versions add to it."""
    if isinstance(value, types.ModuleType):
        return _origin(value.__name__) or object_parts.of(value)
    if inspect.isclass(value):
        origin = _origin(value.__module__)
        if origin and "<locals>" not in value.__qualname__ and not _wraps_users_class(value):
            return [*origin, value.__name__]
        return [value.__bases__, _members(value)]
    if _is_a_librarys_own(value):
        return [*_origin(value.__module__), value.__name__]
    if inspect.isfunction(value):
        return _of_function(value)
    if isinstance(value, Blueprint):
        return [value.build or value.graph]
    if dataclasses.is_dataclass(value):
        return [type(value), _settings(value)]
    if isinstance(value, jax.custom_vjp | jax.custom_jvp):
        return [{name: vars(value).get(name) for name in _RULES}]
    if isinstance(value, jax.stages.Wrapped) and hasattr(value, "__wrapped__"):
        return [value.__wrapped__]
    if isinstance(value, functools.cached_property):
        return [value.func]
    if isinstance(value, jax.Array):
        return object_parts.of(object_parts.plain_array(value))
    return object_parts.of(value)


def _origin(module: str | None) -> list[object]:
    """What stands for an installed module. A user's own has nothing."""
    top = (module or "").partition(".")[0]
    if top in _LIBRARIES or top in sys.stdlib_module_names:
        return [top]
    # An installed package may hold the user's model.
    return [top, of_package(top)] if object_parts.is_installed(module) else []


def _wraps_users_class(kind: type) -> bool:
    """Flax's lifted transformations, such as `nn.remat`, make such subclasses."""
    return not all(_origin(base.__module__) for base in kind.__mro__)


def _is_a_librarys_own(value: Any) -> bool:
    """Whether it is a function that an installed module offers under its own name."""
    module = getattr(value, "__module__", None) if callable(value) else None
    name = str(getattr(value, "__name__", ""))
    return getattr(sys.modules.get(module or ""), name, None) is value and bool(_origin(module))


def _of_function(function: types.FunctionType) -> list[object]:
    code = function.__code__
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    held = {name: cell.cell_contents for name, cell in cells}
    origin = _origin(function.__globals__.get("__name__"))
    if origin:  # One that a library made, such as an initializer or a decorator's wrapper.
        return [*origin, code.co_name, held, function.__defaults__]
    used = object_parts.globals_of(function)
    imported = [module for each in _nested(code) for module in object_parts.imported_by(each)]
    return [
        _syntax(code) or code,
        function.__defaults__,
        function.__kwdefaults__,
        vars(function),
        used,
        held,
        imported,
    ]


def _members(kind: type) -> dict[str, object]:
    """A class's attributes, without those that Python, `dataclasses` or Flax added."""
    libraries = [base for base in kind.__mro__ if base is not kind and _origin(base.__module__)]

    def is_own(name: str, member: object) -> bool:
        if inspect.isfunction(member):
            inner = inspect.unwrap(member)
            is_generated = inner.__code__.co_filename == "<string>"
            is_added = is_generated or _origin(inner.__globals__.get("__name__"))
            return not (name.startswith("__") and is_added) and name != "__annotate_func__"
        is_inherited = any(hasattr(base, name) for base in libraries)
        return not (name.startswith(("__", "_abc_")) or (name.startswith("_") and is_inherited))

    return {name: member for name, member in vars(kind).items() if is_own(name, member)}


def _settings(instance: Any) -> dict[str, object]:
    """Leaves out defaults, so that a library can add a field."""
    defaults = {field.name: field.default for field in dataclasses.fields(instance)}
    values = {name: getattr(instance, name, None) for name in defaults}
    if isinstance(instance, nn.Module):
        del values["parent"]
    else:
        values |= getattr(instance, "__dict__", {})

    def is_default(name: str, value: object) -> bool:
        default = defaults.get(name, dataclasses.MISSING)
        return value is default or (is_plain(value) and repr(value) == repr(default))

    return {name: value for name, value in values.items() if not is_default(name, value)}


def _syntax(code: types.CodeType) -> str | None:
    """Returns a function's syntax tree, unless its file is gone or is no longer what runs."""
    tree, compiled = _parsed("".join(linecache.getlines(code.co_filename)))
    if code not in compiled:
        return None
    # Two lambdas can share a line, so a function is found by where its instructions came from.
    places = {(line, end, column, last) for line, end, column, last in code.co_positions()}
    found = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.FunctionDef | ast.Lambda)
        and _first_line(node) == code.co_firstlineno
        and (isinstance(node, ast.FunctionDef) or not places.isdisjoint(_places(node.body)))
    ]
    return json.dumps(_spelled(found)) if found else None


@functools.lru_cache(maxsize=16)
def _parsed(text: str) -> tuple[ast.Module, list[types.CodeType]]:
    try:
        return ast.parse(text), list(_nested(compile(text, "", "exec", dont_inherit=True)))
    except SyntaxError:
        return ast.Module([], []), []


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _first_line(node: ast.FunctionDef | ast.Lambda) -> int:
    return min(each.lineno for each in [node, *getattr(node, "decorator_list", [])])


def _places(node: ast.expr) -> list[tuple[int | None, ...]]:
    inner = (each for each in ast.walk(node) if isinstance(each, ast.expr))
    return [(each.lineno, each.end_lineno, each.col_offset, each.end_col_offset) for each in inner]


def _spelled(node: object) -> object:
    """Unlike `ast.dump`, it leaves out empty fields on every Python, since new ones add some."""
    if isinstance(node, list):
        return [_spelled(each) for each in node]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = {
        name: _spelled(each) for name, each in ast.iter_fields(node) if each not in (None, [])
    }
    return [type(node).__name__, fields]


def _hashed(parts: list[str]) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()
