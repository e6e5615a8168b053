"""The workdir: its lock, and the one reader of what a finished run leaves in it."""

import contextlib
import dataclasses
import functools
import json
import platform
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path

import filelock
from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict

from entangle import files
from entangle.engine import hosts
from entangle.errors import NO_ROOM, UsageError
from entangle.results import FORMAT, Results
from entangle.settings.config import as_json, default_config, names_code
from entangle.store import legacy, ownership
from entangle.store.base import Address, DamagedError
from entangle.store.blocks import Store
from entangle.types import Json, PyTree

_PACKAGES = ("entangle", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
#: The folder of a pooled workdir with each seed's own figures.
SEEDS = "seeds"
RUN_AGAIN = "Run the study again in that workdir, which computes only what is missing."


@dataclasses.dataclass(frozen=True)
class FinishedRun:
    """What a study or an audit left in its workdir.

    Attributes:
        content: That of `results.json`, as it was stored.
        provenance: That of `config.json`.
    """

    folder: Path
    content: Json
    results: Results
    provenance: Json

    @property
    def config(self) -> ConfigDict:
        """The config that a study ran with."""
        return as_config(self.provenance["config"])

    @property
    def seeds(self) -> list[int]:
        """The seeds that it pools, or its only one. An audit of outputs has none."""
        seed = self.provenance["config"].get("seed")
        return self.results.audit.seeds or ([] if seed is None else [seed])

    @property
    def first_seed(self) -> "FinishedRun":
        """The run itself, or if it pools several seeds, that of the first alone."""
        return read(seed_folder(self.folder, self.seeds[0])) if self.seeds[1:] else self

    @property
    def pooled_in(self) -> Path | None:
        """If it is one seed's folder, the pooled workdir that it belongs to."""
        above = self.folder.resolve().parent
        is_a_seeds = above.name == SEEDS and not (self.folder / "store").exists()
        return above.parent if is_a_seeds else None

    @property
    def store_folder(self) -> Path:
        """Where its models are. One seed's folder shares the store of its pooled workdir."""
        return (self.pooled_in or self.folder) / "store"

    @functools.cached_property
    def store(self) -> Store:
        """A study's models and signals."""
        return Store(self.store_folder, read_only=True)

    def load(self, stage: Address, models: list[int]) -> PyTree:
        """Returns a stage's results for some models."""
        try:
            if self.store.missing(stage, models):
                raise DamagedError(self.store_folder / stage.key)
            return self.store.load(stage, models)
        except DamagedError as damage:
            raise UsageError(f"{damage} is missing or damaged. {RUN_AGAIN}") from None

    def models_of(self, arm: str) -> range:
        """Returns the models that an arm's figures are from. A search confirms on fresh ones."""
        count = self.results.audit.models
        if not self.results.frontier:
            return range(count)
        if arm in self.results.arms:
            return range(count, 2 * count)
        return range(self.results.frontier.candidates[arm].models or count)


def seed_folder(folder: Path, seed: int) -> Path:
    """Where a pooled workdir has one seed's own figures."""
    return folder / SEEDS / str(seed)


def read(folder: Path) -> FinishedRun:
    """Reads a finished workdir of any release, and changes nothing in it."""
    if not folder.is_dir():
        problem = "is a file" if folder.exists() else "does not exist"
        raise UsageError(
            f"{folder} {problem}, so it holds no finished study or audit. Pass its --workdir."
        )
    _refuse_newer(folder / "results.json")
    try:
        content = json.loads((folder / "results.json").read_bytes())
        results = legacy.with_notices(Results.from_json(content))
        provenance = json.loads((folder / "config.json").read_bytes())
        provenance |= {part: dict(provenance[part]) for part in ("config", "versions")}
    except FileNotFoundError as error:
        raise UsageError(
            f"{folder} holds no finished study or audit, since it has no "
            f"{Path(error.filename).name}. Pass the --workdir of one, and if that was stopped, "
            "finish it first."
        ) from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(
            f"The results.json or config.json in {folder} is damaged, or is not Entangle's. "
            f"{RUN_AGAIN}"
        ) from error
    return FinishedRun(folder, content, results, provenance)


def read_study(folder: Path) -> FinishedRun:
    """Like `read`, but it refuses an audit of models that were trained elsewhere."""
    run = read(folder)
    if run.results.data.records is None:
        raise UsageError(
            f"{folder} holds an audit of {run.results.data.source}, and no study, so it stores no "
            "models or signals. Pass a workdir of `entangle run`."
        )
    return run


@contextlib.contextmanager
def claim(workdir: Path) -> Iterator[None]:
    """Holds the workdir for one run. The system drops the lock even after `kill -9`."""
    lock = filelock.FileLock(workdir / ".lock", mode=0o600)
    try:
        hosts.by_leader(lambda: _enter(workdir, lock))
        yield
    finally:
        lock.release()


def _enter(workdir: Path, lock: filelock.BaseFileLock) -> None:
    _refuse_newer(workdir / "results.json")
    ownership.require_workdir(workdir)
    try:
        workdir.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock.acquire(blocking=False)
        files.sweep(workdir)
        _make_private(workdir)
    except filelock.Timeout:
        raise UsageError(
            f"Another run is using {workdir}. Wait for it, or choose another --workdir."
        ) from None
    except OSError as error:
        if error.errno in NO_ROOM:
            raise
        raise UsageError(
            f"Cannot write to {workdir}: {error.strerror}. Choose another --workdir."
        ) from None


def _make_private(workdir: Path) -> None:
    """Closes our files to others, and the folder too unless it holds files of the user's."""
    entries = list(workdir.iterdir())
    ours = [path for path in entries if ownership.is_all_ours(path)]
    for path in [workdir, *ours] if ours == entries else ours:
        # Only its owner can change it. What we add is private even so.
        with contextlib.suppress(PermissionError):
            files.make_private(path)


def as_config(resolved: Json) -> ConfigDict:
    """Undoes `Settings.resolved`, but for the user's own code, which stays a name."""
    config = default_config()
    stored = legacy.with_its_defenses(legacy.with_its_reading(resolved))
    config.arms = ConfigDict(stored.pop("arms"), type_safe=False)
    for path, value in flatten_dict(stored, is_leaf=lambda path, _: len(path) == 2).items():
        section = config[path[0]] if path[1:] else config
        if value is not None:
            section[path[-1]] = tuple(value) if isinstance(value, list) else value
    config.frontier.public_reference = legacy.was_public(resolved)
    return config


def amended(stored: ConfigDict, code: ConfigDict | None, flags: Mapping[str, object]) -> ConfigDict:
    """Returns a stored config with some flags' values, and the user's code that it only names.

    That code is taken from the config `code`, if there is one, and nothing else of it is.
    """
    values = flatten_dict(stored.to_dict())
    changes = {tuple(path.split(".")): value for path, value in flags.items()}
    given = flatten_dict(code.to_dict()) if code else {}
    for path, value in values.items():
        if not (code and names_code(value)) or path in changes:
            continue
        if as_json(given.get(path)) != as_json(value):
            raise UsageError(
                f"The study ran with {'.'.join(path)} = {value}, and --config has "
                f"{as_json(given.get(path))}. Pass the config that the study ran with."
            )
        changes[path] = given[path]
    return ConfigDict(unflatten_dict(values | changes), type_safe=False)


def versions() -> dict[str, str]:
    """The versions of Python and of the packages that results depend on."""
    installed = {"python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            installed[name] = metadata.version(name)
    return installed


def _refuse_newer(results: Path) -> None:
    try:
        newer = json.loads(results.read_bytes())["format"] > FORMAT
    except (OSError, ValueError, KeyError, TypeError):
        return
    if newer:
        raise UsageError(f"{results} was written by a newer Entangle. Upgrade to open it.")
