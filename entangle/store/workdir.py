"""The workdir: its lock, and the config that a finished run leaves in it."""

import contextlib
import json
import platform
from collections.abc import Iterator, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock
from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict

from entangle import files
from entangle.engine import hosts
from entangle.errors import NO_ROOM, UsageError
from entangle.results import FORMAT, Results
from entangle.settings.config import as_json, default_config, names_code
from entangle.store import ownership

_PACKAGES = ("entangle", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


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
    refuse_newer(workdir / "results.json")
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
    ours = [path for path in entries if path.name in (*ownership.WORKDIR, ownership.SHIPPED)]
    for path in [workdir, *ours] if ours == entries else ours:
        # Only its owner can change it. What we add is private even so.
        with contextlib.suppress(PermissionError):
            files.make_private(path)


def refuse_study(workdir: Path) -> None:
    """Keeps an audit of outputs from replacing a study's results."""
    if (workdir / "store").exists():
        raise UsageError(f"{workdir} holds a study. Choose another --workdir.")


def read_results(workdir: Path) -> Results:
    """The results of a finished run."""
    refuse_newer(workdir / "results.json")
    try:
        return Results.from_json(json.loads((workdir / "results.json").read_bytes()))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"{workdir} holds no finished study ({type(error).__name__}). Pass the --workdir of "
            "`entangle run`, and if that run was stopped, finish it first."
        ) from error


def read_config(workdir: Path) -> ConfigDict:
    """The config that a finished study ran with."""
    return as_config(read_provenance(workdir)["config"])


def read_provenance(workdir: Path) -> dict[str, Any]:
    """The content of `config.json`."""
    try:
        return json.loads((workdir / "config.json").read_bytes())
    except (FileNotFoundError, ValueError):
        raise UsageError(
            f"{workdir / 'config.json'} is missing or damaged. Run the study again in that workdir."
        ) from None


def as_config(resolved: dict[str, Any]) -> ConfigDict:
    """Undoes `Settings.resolved`, but for the user's own code, which stays a name."""
    config, stored = default_config(), dict(resolved)
    config.arms = ConfigDict(stored.pop("arms"), type_safe=False)
    for path, value in flatten_dict(stored, is_leaf=lambda path, _: len(path) == 2).items():
        section = config[path[0]] if path[1:] else config
        if value is not None:
            section[path[-1]] = tuple(value) if isinstance(value, list) else value
    # Before version 0.2.0, a search took the reference set as public unless it was told not to.
    was_public = stored.get("frontier", {}).get("public_reference", True)
    config.frontier.public_reference = was_public and config.frontier.budget is not None
    return config


def amended(stored: ConfigDict, code: ConfigDict | None, flags: Mapping[str, Any]) -> ConfigDict:
    """Returns a stored config with some flags' values, and the user's code that it only names.

    That code is taken from the config `code`, if there is one, and nothing else of it is.
    """
    ours = flatten_dict(stored.to_dict())
    changes = {tuple(path.split(".")): value for path, value in flags.items()}
    theirs = flatten_dict(code.to_dict()) if code else {}
    for path in (path for path, value in ours.items() if code and names_code(value)):
        if path not in changes and as_json(theirs.get(path)) != as_json(ours[path]):
            raise UsageError(
                f"The study ran with {'.'.join(path)} = {ours[path]}, and --config has "
                f"{as_json(theirs.get(path))}. Pass the config that the study ran with."
            )
        changes.setdefault(path, theirs.get(path))
    return ConfigDict(unflatten_dict(ours | changes), type_safe=False)


def versions() -> dict[str, str]:
    """The versions of Python and of the packages that results depend on."""
    found = {"python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def refuse_newer(results: Path) -> None:
    """Raises if a `results.json` has a format that this release does not know."""
    try:
        newer = json.loads(results.read_bytes())["format"] > FORMAT
    except (OSError, ValueError, KeyError, TypeError):
        return
    if newer:
        raise UsageError(f"{results} was written by a newer Entangle. Upgrade to open it.")
