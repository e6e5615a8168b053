"""Recognizes a user's code in a store that another platform or another JAX filled.

Stages are keyed by the program that JAX traces, which misses no edit, but differs from one setup to
the next. So the store also records the source that each program came from. In a setup that has not
seen this source yet, the program takes the name that it has in the store.
"""

import contextlib
import contextvars
import dataclasses
import functools
import json
from collections.abc import Iterable, Iterator, Mapping
from importlib import metadata
from pathlib import Path

import jax

from entangle import files
from entangle.engine.stages import Stage, in_order
from entangle.store import buckets, source_hashes

FOLDER = "programs"
_stored_names = contextvars.ContextVar[Mapping[str, str]]("stored_names")


class Program(str):
    """The hash of a traced program, as it goes into a stage's key.

    Attributes:
        source: The hash of the code and the shapes that it was traced from.
    """

    source: str


@dataclasses.dataclass(frozen=True)
class _Sighting:
    """In this setup, this source gave this program, whose stages are keyed by this name."""

    setup: str
    source: str
    program: str
    name: str


def named(traced: str, code: object) -> str:
    """Returns what stands for a program in keys, given its hash and all that it came from."""
    program = Program(_stored_names.get({}).get(traced, traced))
    try:
        program.source = source_hashes.of_value(code)
    except Exception:  # The user's objects can be anything. Then only the same program counts.
        program.source = traced
    return program


@contextlib.contextmanager
def known_as(names: Mapping[str, str]) -> Iterator[None]:
    """Gives the programs that are traced meanwhile the names that `stored_names` found."""
    before = _stored_names.set(names)
    try:
        yield
    finally:
        _stored_names.reset(before)


def of_stages(goals: Iterable[Stage]) -> list[Program]:
    """Lists the user's programs that these stages depend on."""
    parts = jax.tree.leaves([stage.description for stage in in_order(goals)])
    return list({(each, each.source): each for each in parts if isinstance(each, Program)}.values())


def stored_names(root: Path, seed: int, programs: list[Program], *, record: bool) -> dict[str, str]:
    """Returns the names of those programs that a store knows by another hash.

    Each seed has its own record, since the seeds of a pooled study may come from several setups.
    """
    path = root / FOLDER / f"{seed}.json"
    known = _read(path)
    names: dict[str, str] = {}
    for program in programs:
        is_alone = all(each == program for each in programs if each.source == program.source)
        name = _name_of(program, known, is_alone)
        if name != program:
            names.setdefault(str(program), name)
    now = [_Sighting(_setup(), each.source, each, names.get(each, each)) for each in programs]
    new = [sighting for sighting in now if sighting not in known]
    if new and record:
        content = [dataclasses.astuple(sighting) for sighting in [*known, *new]]
        path.parent.mkdir(mode=0o700, exist_ok=True)
        files.write_texts({path: files.to_json({"sightings": content})}, private=True)
        buckets.upload(path.parent)
    return names


def _name_of(program: Program, known: list[_Sighting], is_alone: bool) -> str:
    for sighting in known:
        if sighting.program == program:
            return sighting.name
    alike = [sighting for sighting in known if sighting.source == program.source]
    names = {sighting.name for sighting in alike}
    # One source that gave two programs in one setup reads something that its hash does not cover.
    if len(names) != 1 or not is_alone or _setup() in {sighting.setup for sighting in alike}:
        return program
    return names.pop()


def _read(path: Path) -> list[_Sighting]:
    try:
        return [_Sighting(*map(str, row)) for row in json.loads(path.read_bytes())["sightings"]]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return []  # Nothing then vouches for another program.


def _setup() -> str:
    """All but the user's code that decides what is traced. Our own code is traced with theirs."""
    return f"{jax.default_backend()}, {_versions()}"


@functools.cache
def _versions() -> str:
    libraries = [f"{name} {metadata.version(name)}" for name in ("jax", "jaxlib", "flax", "optax")]
    return ", ".join([*libraries, f"entangle {source_hashes.of_package('entangle')[:12]}"])
