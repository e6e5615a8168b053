"""Finished work on disk.

A stage's folder holds blocks, each with the stacked results of some models. A block appears by
one rename, so it is whole or absent, and its manifest has checksums that catch later damage. The
manifest also names the results that the block was computed from, so that it goes when they change.

Weights that never train are stored once, however many models and stages have them. Each set is a
file that is named by its hash, and a block's checkpoint keeps only their places in the model.
"""

import dataclasses
import functools
import hashlib
import itertools
import json
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import ParamSpec, TypeVar

import jax
import numpy as np
from flax import serialization

from entangle import files
from entangle.engine import hosts
from entangle.engine.stages import Stage, digest
from entangle.errors import UsageError
from entangle.models.network import FIXED
from entangle.numerics import trees
from entangle.store import buckets, checkpoints, programs, snapshots, widths
from entangle.store.base import Address, DamagedError
from entangle.types import Json, PyTree

FORMAT = 1
#: The format of a block whose frozen weights are stored apart.
WITH_FROZEN = 2
MANIFEST = "manifest.json"
FROZEN = "frozen"
CURVES = "curves.npy"
GRADIENTS = "gradients.json"
_NO_GRADIENTS: Json = {"format": FORMAT, "gradients": {}}
P = ParamSpec("P")
T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Block:
    """One folder of results.

    Attributes:
        digests: A hash of each model's results. None stands for results that predate digests.
        sources: By needed stage, the digest of each model's results there when it was computed.
        frozen: The file of each model's frozen weights, if they are stored apart.
    """

    path: Path
    models: list[int]
    not_finite: list[int]
    checksums: dict[str, str]
    digests: list[str | None]
    sources: dict[str, list[str | None]]
    frozen: list[str]


def _on_leader(method: Callable[P, T]) -> Callable[P, T]:
    """Only the leading host has the workdir; the others get its answers."""
    return functools.wraps(method)(
        lambda *args, **kwargs: hosts.by_leader(lambda: method(*args, **kwargs), DamagedError)
    )


class Store:
    """The `store` folder of a workdir. To write, the caller must hold the workdir's lock."""

    def __init__(self, root: Path, *, read_only: bool = False):
        self._root = root.absolute()
        self._read_only = read_only
        self._blocks: dict[str, list[Block]] = {}
        self._dropped = 0
        if hosts.is_leader() and not read_only:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            for folder in (root, *root.iterdir()):
                files.sweep(folder)

    @_on_leader
    def missing(self, stage: Address, models: Sequence[int]) -> list[int]:
        """Which of these models have no stored result. Outdated blocks are discarded first."""
        for block in list(self._find(stage)):
            if self._is_outdated(stage, block):
                self._drop(stage, block)
        stored = self._digests(stage)
        return [model for model in models if model not in stored]

    @_on_leader
    def adopt(self, first: Stage, forward: str, gradient: str) -> bool:
        """Whether to use stages that are keyed by a module's forward pass alone.

        They have no record of its gradient. The first one that is offered is trusted and recorded,
        and no other is accepted after it. `first` is the stage that the others build on.
        """
        if not (self._root / first.key).exists():
            return False
        path = self._root / GRADIENTS
        try:
            stored = json.loads(path.read_bytes()) if path.exists() else _NO_GRADIENTS
            newer = stored["format"] > FORMAT
            recorded = dict(stored["gradients"])
        except (ValueError, KeyError, TypeError):
            return False  # The record is lost, so nothing vouches for them.
        if newer:
            raise UsageError(f"{path} was written by a newer Entangle. Upgrade to open it.")
        if forward not in recorded and not self._read_only:
            content = {"format": FORMAT, "gradients": {**recorded, forward: gradient}}
            files.write_texts({path: files.to_json(content)}, private=True)
            buckets.upload(self._root)
        return recorded.get(forward, gradient) == gradient

    @_on_leader
    def names_of(self, seed: int, own: list[programs.Program]) -> dict[str, str]:
        """The names of those of the user's programs that were traced differently elsewhere."""
        return programs.stored_names(self._root, seed, own, record=not self._read_only)

    @_on_leader
    def width(self, layout: str) -> int | None:
        """The `Fleet.width` that an earlier run chose for a layout, if any."""
        return widths.read(self._root).get(layout)

    @_on_leader
    def keep_width(self, layout: str, width: int) -> None:
        """Records it for later runs."""
        widths.add(self._root, layout, width)

    @_on_leader
    def rests_on_undigested(self, stage: Stage, models: Sequence[int]) -> bool:
        """Whether these models' results are all stored, and came from ones that had no digest."""
        blocks = [b for b in self._find(stage) if not any(map(any, b.sources.values()))]
        return set(models) <= {model for block in blocks for model in block.models}

    @_on_leader
    def dropped(self) -> int:
        """How many blocks have turned out damaged or outdated since the store was opened."""
        return self._dropped

    @_on_leader
    def not_finite(self, stage: Stage, models: Sequence[int]) -> list[int]:
        """Which of these models' results hold a NaN or an infinity."""
        return sorted({m for block in self._find(stage) for m in block.not_finite} & set(models))

    @_on_leader
    def save(
        self,
        stage: Stage,
        models: Sequence[int],
        results: PyTree,
        *,
        restored: bool = False,
        curves: np.ndarray | None = None,
    ) -> None:
        """Stores the stacked results of these models.

        `restored` says that they equal lost results that had no digest, so they get none either.
        Their training `curves` lie beside them, and no digest covers those.
        """
        blocks = self._find(stage)
        folder = self._root / stage.key
        sources = {name: self._digests(needed) for name, needed in stage.needs.items()}
        if not (folder / "stage.json").exists():
            described = files.to_json(stage.description)
            files.write_texts({folder / "stage.json": described}, private=True)
        leaves = jax.tree.leaves(results)
        finite = np.all([np.isfinite(leaf).reshape(len(models), -1).all(1) for leaf in leaves], 0)
        path = folder / f"models-{models[0]:04}-{models[-1]:04}-{uuid.uuid4().hex[:6]}"
        own, apart = _set_apart(self._root / FROZEN, results)
        with files.staged(path, private=True) as draft:
            draft.mkdir()
            if stage.holds_weights:
                checkpoints.save(draft / "checkpoint", own)
            else:
                np.savez(draft / "arrays.npz", **results)
            if curves is not None:
                np.save(draft / CURVES, curves)
            written = {p.relative_to(draft).as_posix(): p for p in files.files_in(draft)}
            manifest = {
                "format": FORMAT,
                "models": list(models),
                "not_finite": [model for model, ok in zip(models, finite, strict=True) if not ok],
                "digests": [
                    None if restored else digest(trees.take(results, row))[:16]
                    for row in range(len(models))
                ],
                "sources": {name: [*map(known.get, models)] for name, known in sources.items()},
                "sizes": {name: p.stat().st_size for name, p in written.items()},
                "sha256": {name: files.checksum(p) for name, p in written.items()},
            }
            if apart:
                manifest |= {"format": WITH_FROZEN, "frozen": apart}
                buckets.upload(self._root / FROZEN)
            (draft / MANIFEST).write_text(files.to_json(manifest))
        blocks.append(_open(path))
        snapshots.remove_finished(folder, self._digests(stage))
        buckets.upload(folder)

    @_on_leader
    def save_snapshot(
        self, stage: Stage, models: Sequence[int], snapshot: dict[str, PyTree]
    ) -> None:
        """Keeps the fields of a `Snapshot` of these models, until they are finished."""
        snapshots.write(self._root / stage.key, snapshot, self._sources(stage, models))
        buckets.upload(self._root / stage.key)

    @_on_leader
    def snapshot(self, stage: Stage, models: Sequence[int]) -> dict[str, PyTree] | None:
        """The fields of a `Snapshot` that these models can go on from, if there is one."""
        return snapshots.read(self._root / stage.key, self._sources(stage, models))

    @_on_leader
    def load(self, stage: Address, models: Sequence[int]) -> PyTree:
        """The stacked results of these models, all of which are stored."""
        by_model: dict[int, PyTree] = {}
        for block in self._find(stage):
            wanted = set(block.models) & set(models) - by_model.keys()
            if wanted:
                results = self._read(stage, block)
                if block.models == list(models):
                    return results
                by_model |= {m: trees.take(results, block.models.index(m)) for m in wanted}
        return jax.tree.map(lambda *rows: np.stack(rows), *(by_model[model] for model in models))

    @_on_leader
    def curves(self, stage: Address, models: Sequence[int]) -> list[np.ndarray | None]:
        """Each model's training curves, or None if it was stored without any."""
        by_model: dict[int, np.ndarray] = {}
        for block in self._find(stage):
            if CURVES in block.checksums and set(block.models) & set(models):
                if files.checksum(block.path / CURVES) != block.checksums[CURVES]:
                    self._drop(stage, block)
                    raise DamagedError(block.path)
                stacked = np.load(block.path / CURVES, allow_pickle=False)
                by_model |= zip(block.models, stacked, strict=True)
        return [by_model.get(model) for model in models]

    def _read(self, stage: Address, block: Block) -> PyTree:
        try:
            if any(files.checksum(block.path / n) != sha for n, sha in block.checksums.items()):
                raise DamagedError(block.path)
            if stage.holds_weights:
                own = checkpoints.load(block.path / "checkpoint")
                return _put_back(self._root / FROZEN, own, block.frozen)
        except DamagedError:
            self._drop(stage, block)
            raise
        with np.load(block.path / "arrays.npz", allow_pickle=False) as arrays:
            return dict(arrays)

    def _digests(self, stage: Address) -> dict[int, str | None]:
        pairs = (zip(block.models, block.digests, strict=True) for block in self._find(stage))
        return dict(itertools.chain(*pairs))

    def _sources(self, stage: Stage, models: Sequence[int]) -> snapshots.Sources:
        known = [self._digests(needed) for needed in stage.needs.values()]
        return {model: [digests.get(model) for digests in known] for model in models}

    def _is_outdated(self, stage: Address, block: Block) -> bool:
        """Whether a result that the block was computed from has since come out differently."""
        for name, needed in stage.needs.items():
            now = self._digests(needed)
            then = block.sources.get(name, [None] * len(block.models))
            if any(now.get(m, old) != old for m, old in zip(block.models, then, strict=True)):
                return True
        return False

    def _drop(self, stage: Address, block: Block) -> None:
        self._blocks[stage.key].remove(block)
        self._discard(block.path)
        self._dropped += 1

    def _find(self, stage: Address) -> list[Block]:
        if stage.key not in self._blocks:
            self._blocks[stage.key] = []
            for path in sorted((self._root / stage.key).glob("models-*")):
                try:
                    self._blocks[stage.key].append(_open(path))
                except DamagedError:
                    self._discard(path)
        return self._blocks[stage.key]

    def _discard(self, path: Path) -> None:
        if not self._read_only:
            files.remove(path)


def _open(path: Path) -> Block:
    """Reads a manifest, and checks that no file is gone or cut short."""
    try:
        manifest = json.loads((path / MANIFEST).read_text())
        if manifest["format"] > WITH_FROZEN:
            raise UsageError(f"{path} was written by a newer Entangle. Upgrade to open it.")
        if not {"arrays.npz", f"checkpoint/{checkpoints.ARRAYS}"} & manifest["sizes"].keys():
            raise DamagedError(path)
        if all((path / name).stat().st_size == size for name, size in manifest["sizes"].items()):
            models = manifest["models"]
            return Block(
                path,
                models,
                manifest["not_finite"],
                manifest["sha256"],
                manifest.get("digests", [None] * len(models)),
                manifest.get("sources", {}),
                manifest.get("frozen", []),
            )
    except (FileNotFoundError, json.JSONDecodeError, UnicodeDecodeError, KeyError) as error:
        raise DamagedError(path) from error
    raise DamagedError(path)


def _set_apart(folder: Path, results: PyTree) -> tuple[PyTree, list[str]]:
    """Stores any frozen weights of stacked models. Returns the rest, and each model's name."""
    stacked = results.get("variables", {}).get(FIXED)
    if not stacked:
        return results, []
    names: list[str] = []
    for row in range(trees.length(stacked)):
        content = serialization.msgpack_serialize(trees.named_leaves(trees.take(stacked, row)))
        name = _frozen_name(content)
        if name not in names and not _is_whole(folder / name):
            with files.staged(folder / name, private=True) as draft:
                draft.write_bytes(content)
        names.append(name)
    return _with_frozen(results, jax.tree.map(lambda _: np.zeros(len(names), bool), stacked)), names


def _put_back(folder: Path, results: PyTree, names: Sequence[str]) -> PyTree:
    """Undoes `_set_apart`."""
    if not names:
        return results
    read = {name: _read_frozen(folder / name) for name in set(names)}
    places = results["variables"][FIXED]
    stacked = [np.stack([read[n][path] for n in names]) for path in trees.named_leaves(places)]
    return _with_frozen(results, jax.tree.unflatten(jax.tree.structure(places), stacked))


def _with_frozen(results: PyTree, frozen: PyTree) -> PyTree:
    return {**results, "variables": {**results["variables"], FIXED: frozen}}


def _is_whole(path: Path) -> bool:
    return path.exists() and _frozen_name(path.read_bytes()) == path.name


def _read_frozen(path: Path) -> PyTree:
    if not _is_whole(path):
        raise DamagedError(path)
    return serialization.msgpack_restore(path.read_bytes())


def _frozen_name(content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()[:32]}.msgpack"
