"""Decides what a model's folder says about its making, and what stays with its owner."""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path

from entangle import files
from entangle.errors import UsageError
from entangle.messages import some
from entangle.models.hub import INPUT_FILES
from entangle.release import serving
from entangle.report import cautions
from entangle.results import Protected, Shipped, as_json
from entangle.settings.starts import with_their_starts
from entangle.tasks import Task
from entangle.types import Json

#: The entries of a summary that an ε covers. The rest are exact sizes, hashes and figures.
_COVERED = (
    *("format", "arm", "settings", "privacy", "held_out", "config", "versions"),
    *("weights", "classes", "encoding", "target"),
)
#: The entries beside the config that can hold a path.
_WITH_PATHS = "arm", "settings", "cautions"
#: Under these keys are our own words and the user's settings, which a cell can equal by chance.
_NOT_FROM_DATA = frozenset(
    {"kind", "config", "settings", "versions", "privacy", "module", "estimator", "output_defense"}
    | {"unit", "symbol", "delimiter", "decimal_mark", "charset"}
)
_PLACES = ("data", "source"), ("data", "dir"), ("data", "tokenizer"), ("model", "pretrained")


def published(summary: Shipped | Protected) -> Json:
    """Returns the part of a summary that goes into the model's folder."""
    content = as_json(summary)
    config = content["config"]
    series = summary.arm.partition(":")[0]
    recipe = with_their_starts(config, [series])
    config["arms"] = _without_folders({n: arm for n, arm in config["arms"].items() if n in recipe})
    if content["settings"]["procedure"] == "estimator":
        content["settings"] = _without_values(content["settings"])
        config["arms"][series] = _without_values(config["arms"][series])
    for section, name in _PLACES:
        config[section][name] = _without_folders(config[section][name])
    config["audit"]["spans"] = None  # The pattern can spell out what is private.
    content.pop("held_out_rows", None)
    content.get("leakage", {}).pop("by_column", None)
    if summary.privacy:
        content = {key: content[key] for key in _COVERED if key in content}
        content["cautions"] = [cautions.guarantee(summary.privacy)]
    return content | {key: _without_folders(content[key]) for key in _WITH_PATHS}


def require_nothing_rare(folder: Path, task: Task) -> None:
    """Refuses a finished folder in which any string is an id, or a value that few people hold."""
    dataset = task.dataset
    secrets = set[str]().union(*dataset.rare.values())
    for names in (dataset.ids, dataset.people):
        secrets.update(() if names is None else names.tolist())
    # A value that is rare in one column can be common in another, or be the name of one.
    secrets -= {*(task.class_names or ()), *(dataset.layout.names if dataset.layout else ())}
    for column in dataset.encoding:
        secrets -= {*column.get("categories", ())} - dataset.rare.get(column["name"], set())
    for file in folder.rglob("*.json"):
        if file.name in INPUT_FILES:  # Copies of the pretrained model's, with every word there is.
            continue
        exposed = sorted(secrets.intersection(_strings(json.loads(file.read_bytes()))))
        if exposed:
            raise UsageError(
                f"{file.name} would publish {some(exposed)}, which is an id in the data or a value "
                "that few people hold. If it is the name of an arm, rename that. Otherwise, "
                "remove it from the data."
            )


def remember(folder: Path, summary: Shipped | Protected) -> None:
    """Keeps the whole summary in its owner's cache, where an audit of the folder finds it."""
    content = as_json(summary)
    for section, name in _PLACES:
        place = content["config"][section][name]
        if place and Path(place).expanduser().exists():
            content["config"][section][name] = str(Path(place).expanduser().absolute())
    with contextlib.suppress(OSError):  # Flags can say the same.
        files.write_texts({_note(serving.name_of(folder)): files.to_json(content)}, private=True)


def recalled(folder: Path, summary: Json, records: Path | None = None) -> Json:
    """Completes a folder's summary from the cache, or else from a workdir's folder of `records`."""
    name = serving.name_of(folder)
    for path in (_note(name), *([records / f"{name}.json"] if records else [])):
        with contextlib.suppress(OSError, ValueError):
            whole = json.loads(path.read_bytes())
            for section, key in _PLACES:  # What has moved may be in the working directory.
                place = whole["config"][section].get(key)
                if place and not Path(place).expanduser().exists():
                    whole["config"][section][key] = summary["config"][section][key]
            return whole
    return summary


def notes_in(folder: Path) -> Iterator[tuple[Path, Json]]:
    """Yields each whole summary that is kept in a folder, with its file."""
    for path in sorted(folder.glob("[0-9a-f]" * 16 + ".json")):
        with contextlib.suppress(OSError, ValueError):
            yield path, json.loads(path.read_bytes())


def cached_notes() -> Path:
    """The cache's folder of whole summaries."""
    return files.cache_folder() / "models"


def _note(name: str) -> Path:
    return cached_notes() / f"{name}.json"


def _without_values(settings: Json) -> Json:
    """An estimator's parameters can list the data's own words, as an encoder's categories do."""
    kept = {}
    for key, value in settings.items():
        if isinstance(value, str):
            kept[key] = re.sub(r"\(.*[^>]", "(...)", value)
        else:
            kept[key] = "..." if any(_strings(value)) or isinstance(value, dict) else value
    return kept


def _without_folders(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_folders(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_folders(item) for item in value]
    return files.without_folders(value) if isinstance(value, str) else value


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        value = [item for key, item in value.items() if key not in _NOT_FROM_DATA]
    if isinstance(value, list):
        for item in value:
            yield from _strings(item)
    elif isinstance(value, str) and value:
        yield value
