"""Training that is under way, kept so that a kill loses only minutes.

A snapshot lies in its stage's folder until its models are finished. One that cannot be used is
passed over, since training from the start gives the same result.
"""

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from flax import serialization

from entangle import files
from entangle.engine.stages import digest
from entangle.numerics import trees
from entangle.types import PyTree

FORMAT = 1
#: By model, the digests of the results that its training builds on.
Sources = Mapping[int, list[str | None]]


def write(folder: Path, snapshot: dict[str, PyTree], sources: Sources) -> None:
    """Stores the fields of a `Snapshot`, for the models that `sources` lists."""
    models = list(sources)
    lineage = {"models": models, "sources": list(sources.values())}
    content = {"format": FORMAT, "digest": digest(_stacked(snapshot)), **lineage, **snapshot}
    path = folder / f"unfinished-{models[0]:04}-{models[-1]:04}.msgpack"
    with files.staged(path, private=True) as draft:
        draft.write_bytes(serialization.msgpack_serialize(content))


def read(folder: Path, sources: Sources) -> dict[str, PyTree] | None:
    """Returns the furthest snapshot that has all of these models, from these same sources."""
    usable = []
    for path in (path for path, span in _listed(folder) if set(sources) <= set(span)):
        with contextlib.suppress(ValueError, LookupError, TypeError):
            usable.append(_part(serialization.msgpack_restore(path.read_bytes()), sources))
    return max(filter(None, usable), key=lambda snapshot: snapshot["step"], default=None)


def remove_finished(folder: Path, finished: Collection[int]) -> None:
    """Removes the snapshots whose models are all finished."""
    for path, span in _listed(folder):
        if set(span) <= set(finished):
            files.remove(path)


def _part(stored: dict[str, PyTree], sources: Sources) -> dict[str, PyTree] | None:
    if stored["format"] != FORMAT or stored["digest"] != digest(_stacked(stored)):
        return None
    rows = [stored["models"].index(model) for model in sources]
    if [stored["sources"][row] for row in rows] != list(sources.values()):
        return None
    return {"step": stored["step"], "steps": stored["steps"], **trees.take(_stacked(stored), rows)}


def _stacked(snapshot: dict[str, PyTree]) -> dict[str, PyTree]:
    """The fields that have a row for each model. Earlier releases kept no curves."""
    return {"arrays": snapshot["arrays"], "curves": snapshot.get("curves")}


def _listed(folder: Path) -> Iterator[tuple[Path, Sequence[int]]]:
    for path in list(folder.glob("unfinished-[0-9]*-[0-9]*.msgpack")):
        with contextlib.suppress(ValueError):
            first, last = map(int, path.stem.split("-")[1:])
            yield path, range(first, last + 1)
