"""The workdir: its lock, and the config that a finished run leaves in it."""

import contextlib
import json
import platform
from collections.abc import Collection, Iterator
from importlib import metadata
from pathlib import Path

import filelock
from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict

from entangle import files
from entangle.engine import hosts
from entangle.errors import UsageError
from entangle.results import FORMAT
from entangle.settings.config import default_config
from entangle.settings.reading import as_json, names_code

_PACKAGES = ("entangle", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


@contextlib.contextmanager
def claim(workdir: Path) -> Iterator[None]:
    """Holds the workdir for one run. The system drops the lock even after `kill -9`."""
    lock = filelock.FileLock(workdir / ".lock")
    try:
        hosts.by_leader(lambda: _enter(workdir, lock))
        yield
    finally:
        lock.release()


def _enter(workdir: Path, lock: filelock.BaseFileLock) -> None:
    try:
        workdir.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise UsageError(
            f"Another run is using {workdir}. Wait for it, or choose another --workdir."
        ) from None
    except OSError as error:
        raise UsageError(
            f"Cannot write to {workdir}: {error.strerror}. Choose another --workdir."
        ) from None
    refuse_newer(workdir / "results.json")
    files.sweep(workdir)
    for draft in filter(Path.is_file, workdir.glob(f"{files.PARTIAL}*")):
        files.remove(draft)


def refuse_study(workdir: Path) -> None:
    """Keeps an audit of outputs from replacing a study's results."""
    if (workdir / "store").exists():
        raise UsageError(f"{workdir} holds a study. Choose another --workdir.")


def read_choice(workdir: Path) -> tuple[ConfigDict, str]:
    """The config of a finished search, and the arm that it chose."""
    refuse_newer(workdir / "results.json")
    try:
        chosen = json.loads((workdir / "results.json").read_bytes())["chosen"]
        config = read_config(workdir)
    except (OSError, ValueError, KeyError, TypeError):
        raise UsageError(
            f"{workdir} holds no finished search. Run one with: entangle run --config=frontier"
        ) from None
    if chosen is None:
        raise UsageError(
            f"The search in {workdir} confirmed no arm within its budget. Raise frontier.budget."
        )
    return config, chosen


def read_config(workdir: Path) -> ConfigDict:
    """The config that a finished study ran with."""
    config, stored = default_config(), json.loads((workdir / "config.json").read_bytes())["config"]
    config.arms = ConfigDict(stored.pop("arms"), type_safe=False)
    for path, value in flatten_dict(stored, is_leaf=lambda path, _: len(path) == 2).items():
        section = config[path[0]] if path[1:] else config
        if value is not None:
            section[path[-1]] = tuple(value) if isinstance(value, list) else value
    return config


def with_code(stored: ConfigDict, given: ConfigDict, overrides: Collection[str]) -> ConfigDict:
    """Returns a stored config, with the user's code that it only names taken from `given`.

    Everything else stays as the study ran it, unless its path is among the `overrides`.
    """
    ours, theirs = (flatten_dict(config.to_dict()) for config in (stored, given))
    flagged = [tuple(path.split(".")) for path in overrides]
    if not (named := [path for path, value in ours.items() if names_code(value)]):
        return given
    for path in named:
        if as_json(theirs.get(path)) != as_json(ours[path]) and path not in flagged:
            raise UsageError(
                f"The search ran with {'.'.join(path)} = {ours[path]}, and --config has "
                f"{as_json(theirs.get(path))}. Pass the config that the search ran with."
            )
    merged = ours | {path: theirs[path] for path in (*named, *flagged)}
    return ConfigDict(unflatten_dict(merged), type_safe=False)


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
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return  # Results are rebuilt from the store, so unreadable ones are no loss.
    if newer:
        raise UsageError(f"{results} was written by a newer Entangle. Upgrade to open it.")
