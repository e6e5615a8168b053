"""Runs one study for each value of the fields that change the data or the audit.

Such studies share no split, so each has a workdir of its own, and a comparison joins them.
"""

from collections.abc import Iterator, Mapping
from pathlib import Path

from flax.traverse_util import flatten_dict, unflatten_dict
from ml_collections import ConfigDict

from entangle.engine import hosts
from entangle.errors import UsageError
from entangle.plan.plan import Plan
from entangle.progress import say
from entangle.report import comparison
from entangle.settings import sweeps
from entangle.store import buckets, ownership
from entangle.study import publishing, run
from entangle.types import Source


def of(config: ConfigDict) -> dict[str, ConfigDict]:
    """Returns the studies by name, such as `data.pool=0.4`, or none if the config is one study."""
    if not isinstance(config, ConfigDict):
        return {}
    fields = flatten_dict(config.to_dict(), is_leaf=lambda path, _: len(path) == 2)
    paths = {".".join(key): key for key, value in fields.items() if value is not None}
    given = {
        path: sweeps.values_of(path, fields[key])
        for path, key in paths.items()
        if sweeps.is_numeric(path) and path.startswith(sweeps.OF_STUDIES)
    }
    swept = {path: values for path, values in given.items() if values[1:]}
    studies = {}
    for point in sweeps.grid(swept) if swept else []:
        name = ",".join(f"{path}={value}".removesuffix(".0") for path, value in point.items())
        changes = {paths[path]: value for path, value in point.items()}
        studies[name] = ConfigDict(unflatten_dict(fields | changes), type_safe=False)
    return studies


def planned(
    studies: Mapping[str, ConfigDict], folder: Path, data: Source | None = None
) -> Iterator[tuple[Plan, Path]]:
    """Checks all the studies first, and then plans one at a time, since each holds its data."""
    for config in studies.values():
        run.checked_plan(config, data)
    hosts.by_leader(lambda: _require_room(studies, folder))
    for name, config in studies.items():
        say(f"With {name}:")
        yield run.checked_plan(config, data), folder / name


def compare(studies: Mapping[str, ConfigDict], folder: Path) -> str:
    """Writes the finished studies' joint `report.html`, and returns their table as text."""

    def write() -> str:
        workdirs = publishing.compare([folder / name for name in studies], folder)
        buckets.upload(folder)
        return comparison.text(workdirs)

    return hosts.by_leader(write)


def _require_room(studies: Mapping[str, ConfigDict], folder: Path) -> None:
    ownership.require_workdir(folder)
    if any((folder / name).exists() for name in ("results.json", "store", ".lock")):
        raise UsageError(
            f"{folder} holds one study, and {next(iter(studies))} is the first of several, each "
            "with a workdir inside it. Choose another --workdir."
        )
    for name in studies:
        ownership.require_workdir(folder / name)
