"""Checks today's public surface against a stored description of each release's.

To describe a release, run this with that release's code on the path:
python tests/test_released_api.py > tests/samples/api-COMMIT.json
"""

import contextlib
import dataclasses
import importlib
import inspect
import json
import pkgutil
import re
from pathlib import Path
from unittest import mock

import griffe
import pytest

import entangle
from entangle import configs
from entangle.attacks.suite import ATTACKS
from entangle.cli import commands
from entangle.defenses import DEFENSES
from entangle.models import MODELS
from entangle.scorers import SCORES
from entangle.settings.arms import ARM_FIELDS

RELEASES = sorted((Path(__file__).parent / "samples").glob("api-*.json"))
every_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)

#: What a release had and today's code has not, with the reason. The changelog has each step.
INTENDED_BREAKS = {
    "entangle protect --choice: str": "`entangle ship` trains a search's choice.",
    "entangle.protect: parameter_changed_default arm": "None stands for the config's candidate.",
    "config.frontier.public_reference: bool = True": "A reference set is private by default.",
    "config.data.length: int = 64": "A pretrained model reads whole texts by default.",
    "entangle.configs.claims.as_published: removed": "`add_claims` takes the number of classes.",
    "entangle.configs.fair_trial.get_config: parameter_changed_default model": "It is stronger.",
    "entangle.defenses.RelaxLoss: parameter_changed_default form": "It follows its authors.",
    "entangle.defenses.HAMP: parameter_changed_default reduction": "It follows its authors.",
}
#: What the guides show, beside the reference. A class has the members that they use.
IN_THE_GUIDES = {
    "entangle.cli.main": None,
    "entangle.data.dataset.Dataset": ["classes", "encoding", "notes", "rows"],
    "entangle.data.tables.read_table": None,
    "entangle.errors.choose": None,
}


def public_names():
    """By its dotted path, each public name, with its members if the docs show only some."""
    reference = Path(entangle.__file__).parents[1] / "docs/reference/api.md"
    entries = re.findall(
        r"^::: (\S+)(?:\s+options:\s+members: \[(.*)\])?", reference.read_text(), re.M
    )
    paths = set()
    for name in ("entangle", "entangle.attacks", "entangle.metrics"):
        paths |= {f"{name}.{member}" for member in importlib.import_module(name).__all__}
    for packaged in pkgutil.iter_modules(configs.__path__, "entangle.configs."):
        functions = inspect.getmembers(importlib.import_module(packaged.name), inspect.isfunction)
        paths |= {f"{packaged.name}.{n}" for n, f in functions if f.__module__ == packaged.name}
    shown = {path: members.split(", ") if members else None for path, members in entries}
    return dict.fromkeys(sorted(paths)) | shown | IN_THE_GUIDES


def function_stub(name, function):
    """One line of Python with the signature alone."""
    bare = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.default is not parameter.empty and repr(parameter.default).startswith("<"):
            parameter = parameter.replace(default=...)
        bare.append(parameter.replace(annotation=parameter.empty))
    return f"def {name}{inspect.Signature(bare)}: ..."


def attributes(kind):
    """The names of a class's attributes, of which some exist only once it is built."""
    names = set(dir(kind))
    for base in kind.__mro__:
        if base.__module__.startswith("entangle."):
            names |= inspect.get_annotations(base).keys()
            names |= set(re.findall(r"\bself\.(\w+)(?=.* = )", inspect.getsource(base)))
    foreign = {n for base in kind.__mro__ if base.__module__ == "builtins" for n in vars(base)}
    return sorted(n for n in names - foreign if n == "__call__" or not n.startswith("_"))


def resolved(path):
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(module), name)


def stubs(path):
    """By its dotted path, a line of Python for a public name and for each of its members."""
    name = path.rpartition(".")[2]
    value = resolved(path)
    if not inspect.isclass(value):
        is_function = inspect.isfunction(inspect.unwrap(value))
        return {path: function_stub(name, value) if is_function else f"{name} = ..."}
    is_built = dataclasses.is_dataclass(value) or issubclass(value, tuple)
    lines = {path: function_stub(name, value) if is_built else f"{name} = ..."}
    for member in attributes(value):
        method = getattr(value, member, None)
        is_method = inspect.isfunction(method) or inspect.ismethod(method)
        lines[f"{path}.{member}"] = (
            function_stub(member, method) if is_method else f"{member} = ..."
        )
    return lines


def is_documented(kind, name):
    """Whether the reference shows a member: a field, or one that a docstring tells of."""
    member = getattr(kind, name, None)
    if inspect.isroutine(member) or inspect.isdatadescriptor(member):
        return bool(inspect.getdoc(member))
    if name in getattr(kind, "__dataclass_fields__", ()):
        return True
    return any(re.search(rf"^ +{name}:", base.__doc__ or "", re.M) for base in kind.__mro__)


def flags():
    for name in commands.NAMES:
        command = commands.named(name)
        stopping = mock.patch(f"{command.__module__}.define", side_effect=InterruptedError)
        with stopping as define, contextlib.suppress(InterruptedError):
            command([])
        for flag, kind in define.call_args.kwargs.items():
            yield f"entangle {name} --{flag}: {kind.__name__}"
        if "--config" in commands.usage(name):
            yield f"entangle {name} --config"


def fields(section, prefix=""):
    for name, value in section.items():
        if hasattr(value, "items"):
            yield from fields(value, f"{prefix}{name}.")
        else:
            yield f"config.{prefix}{name}: {section.get_type(name).__name__} = {value!r}"


def choices():
    tables = {"attack": ATTACKS, "defense": DEFENSES, "score": SCORES, "model": MODELS}
    for kind, table in {**tables, "arm keyword": ARM_FIELDS}.items():
        yield from (f"{kind} {name}" for name in table)


def facts():
    return [*flags(), *fields(entangle.default_config()), *choices()]


def description():
    names = public_names()
    signatures = {}
    for path, shown in names.items():
        for member_path, line in stubs(path).items():
            member = member_path.removeprefix(path).lstrip(".")
            if not member:
                # The guides show what such a class holds, and not how one is built.
                signatures[path] = "..." if IN_THE_GUIDES.get(path) else line
            elif member in shown if shown else is_documented(resolved(path), member):
                signatures[member_path] = line
    return {"names": list(names), "signatures": signatures, "facts": facts()}


def breakages(then, now):
    """Names each way in which a line of Python no longer serves its callers."""
    if then == now:
        return []
    with (
        griffe.temporary_visited_module(then) as old,
        griffe.temporary_visited_module(now) as new,
    ):
        changes = list(griffe.find_breaking_changes(old, new))
    return [f"{c.kind.name.lower()} {getattr(c.old_value, 'name', '')}".strip() for c in changes]


def breaks_since(release):
    then = json.loads(release.read_text())
    now = {}
    for path in then["names"]:
        with contextlib.suppress(ImportError, AttributeError):  # It is then listed as removed.
            now |= stubs(path)
    breaks = set(then["facts"]) - set(facts())
    for path, line in then["signatures"].items():
        if path not in now:
            breaks.add(f"{path}: removed")
        elif line.startswith("def "):
            breaks |= {f"{path}: {change}" for change in breakages(line, now[path])}
    return breaks


@every_release
def test_all_that_a_release_showed_still_works(release):
    assert breaks_since(release) - INTENDED_BREAKS.keys() == set()


@pytest.mark.parametrize("now", ["def g(a, b=1): ...", "def f(a, c=1): ...", "def f(a, b=2): ..."])
def test_the_check_notices_a_break(now):
    assert breakages("def f(a, b=1): ...", now)


def test_the_check_notices_a_lost_method(monkeypatch):
    monkeypatch.delattr("entangle.release.model.LoadedModel.predict_proba")
    assert "entangle.release.model.LoadedModel.predict_proba: removed" in breaks_since(RELEASES[0])


if __name__ == "__main__":
    print(json.dumps(description(), indent=1))
