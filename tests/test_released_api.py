"""Checks today's public surface against a stored description of each release's.

To describe a new release: python tests/test_released_api.py > tests/samples/api-COMMIT.json
"""

import contextlib
import importlib
import inspect
import json
import pkgutil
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


def stub(name, value):
    """One line of Python with the signature alone."""
    if not inspect.isfunction(inspect.unwrap(value)):
        return f"class {name}: ..." if inspect.isclass(value) else f"{name} = ..."
    parameters = inspect.signature(value).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
    return f"def {name}{inspect.Signature(bare)}: ..."


def signatures():
    packaged = [
        f"entangle.configs.{found.name}" for found in pkgutil.iter_modules(configs.__path__)
    ]
    public = {"entangle.data.tables": ["read_table"], "entangle.cli": ["main"]}
    for name in ("entangle", "entangle.attacks", "entangle.metrics"):
        public[name] = importlib.import_module(name).__all__
    for name in packaged:
        members = inspect.getmembers(importlib.import_module(name), inspect.isfunction)
        public[name] = [key for key, value in members if value.__module__ == name]
    return {
        module: [stub(name, getattr(importlib.import_module(module), name)) for name in names]
        for module, names in public.items()
    }


def flags():
    for name in commands.NAMES:
        command = commands.named(name)
        stopping = mock.patch(f"{command.__module__}.define", side_effect=InterruptedError)
        with stopping as define, contextlib.suppress(InterruptedError):
            command([])
        for flag, kind in define.call_args.kwargs.items():
            yield f"entangle {name} --{flag}: {kind.__name__}"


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


def breakages(then, now):
    with (
        griffe.temporary_visited_module("\n".join(then)) as old,
        griffe.temporary_visited_module("\n".join(now)) as new,
    ):
        return [found.explain() for found in griffe.find_breaking_changes(old, new)]


@every_release
def test_every_released_function_takes_the_same_arguments(release):
    now = signatures()
    for module, then in json.loads(release.read_text())["signatures"].items():
        assert breakages(then, now[module]) == []


@every_release
def test_every_released_flag_field_and_name_is_still_there(release):
    assert set(json.loads(release.read_text())["facts"]) - set(facts()) == set()


@pytest.mark.parametrize("now", ["def g(a, b=1): ...", "def f(a, c=1): ...", "def f(a, b=2): ..."])
def test_the_check_notices_a_break(now):
    assert breakages(["def f(a, b=1): ..."], [now])


if __name__ == "__main__":
    print(json.dumps({"signatures": signatures(), "facts": facts()}, indent=1))
