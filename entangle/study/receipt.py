"""Tells that a workdir's results are up to date, so that a command need not attack again.

A run leaves a hash of all that its results came from, and of the files that it left. Any change to
either, or to the installed code, makes the next run compute the results anew.
"""

import dataclasses
import importlib.metadata
from pathlib import Path

import joblib

from entangle import files
from entangle.settings.reading import names_code
from entangle.store import ownership, workdir
from entangle.study.plan import Plan

NAME = ".receipt"
_PACKAGE = Path(__file__).parent.parent
_LIBRARIES = ("scipy", "scikit-learn", "matplotlib", "jinja2")


class Receipt:
    """Make it before the run, since code that is edited meanwhile is not the code that ran."""

    def __init__(self, plan: Plan, folder: Path):
        config, self._folder = plan.settings.resolved(), folder
        # A user's attack is known by its name alone, and may have been edited.
        self._can_vouch = not names_code(config["audit"]["attacks"])
        code = [path for path in files.files_in(_PACKAGE) if path.suffix != ".pyc"]
        self._origin = (
            config,
            str(Path.cwd()),
            dataclasses.replace(plan.dataset, tokenizer=None),
            [arm.model.key for arm in plan.arms.values()] + [plan.inspection.key],
            [files.checksum(path) for path in code],
            workdir.versions() | {name: importlib.metadata.version(name) for name in _LIBRARIES},
        )

    def holds(self) -> bool:
        """Whether the last run had the same inputs, and none of its files has changed since."""
        path = self._folder / NAME
        return self._can_vouch and path.is_file() and path.read_bytes() == self._hash().encode()

    def write(self) -> None:
        """Vouches for the workdir as it is now."""
        files.write_texts({self._folder / NAME: self._hash()}, private=True)

    def _hash(self) -> str:
        ours = (self._folder / name for name in ownership.WORKDIR if not name.startswith("."))
        found = (path for each in ours for path in files.files_in(each))
        stamps = [(str(path), (now := path.stat()).st_size, now.st_mtime_ns) for path in found]
        return joblib.hash((self._origin, stamps), "sha1")
