"""Finished workdirs side by side, and the ways in which their audits differ."""

from collections.abc import Callable
from typing import Any, NamedTuple

from entangle.report import wording
from entangle.results import Results


class Workdir(NamedTuple):
    """What a finished workdir says about its audit.

    Attributes:
        name: The name of its folder.
        provenance: The content of its `config.json`.
    """

    name: str
    results: Results
    provenance: dict[str, Any]


class Aspect(NamedTuple):
    """Something that should be the same in audits that are compared.

    Attributes:
        read: Gives its value in words, or None where a workdir does not record it.
        effect: Why a difference matters.
    """

    name: str
    read: Callable[[Workdir], str | None]
    effect: str


def _sizes(workdir: Workdir) -> str:
    data = workdir.results.data
    sizes = {"audited": data.pool, "reference": data.reference, "test": data.test}
    return ", ".join(f"{size:,} {name}" for name, size in sizes.items() if size is not None)


def _people(workdir: Workdir) -> str:
    people = workdir.results.data.people
    return f"{people:,}" if people else "not known"


def _models(workdir: Workdir) -> str:
    audit, config = workdir.results.audit, workdir.provenance["config"]
    if audit.one_model:
        return f"one given model, with {audit.one_model.shadows:,} shadows"
    text = f"{audit.models:,}"
    if audit.targets != audit.models:
        text += f", with {audit.targets:,} attacked"
    if shadows := config.get("audit", {}).get("shadows"):
        text += f", with {shadows} shadows each"
    return text


def _seed(workdir: Workdir) -> str | None:
    seed = workdir.provenance["config"].get("seed")
    return None if seed is None else str(seed)


ASPECTS = (
    Aspect(
        "data fingerprint",
        lambda workdir: workdir.results.data.fingerprint,
        "These audits read different data.",
    ),
    Aspect("number of records", _sizes, "A model that trains on fewer records tends to leak more."),
    Aspect("number of people", _people, "Keeping each person's records together changes leakage."),
    Aspect(
        "number of canaries",
        lambda workdir: f"{workdir.results.data.canaries:,}",
        "Canaries change both leakage and utility.",
    ),
    Aspect("number of models", _models, "Attacks get stronger with more models to learn from."),
    Aspect(
        "set of attacks",
        lambda workdir: ", ".join(sorted(workdir.results.audit.attacks)),
        "Leakage is the worst case over the attacks, so more of them find more.",
    ),
    Aspect(
        "measure of utility",
        lambda workdir: wording.utility(workdir.results).name,
        "Their figures for utility mean different things.",
    ),
    Aspect(
        "measure of leakage",
        lambda workdir: wording.headline(workdir.results),
        "Their verdicts rest on different figures.",
    ),
    Aspect("seed", _seed, "The seed chooses which records are audited, and which are for testing."),
)


def mismatches(workdirs: list[Workdir]) -> list[str]:
    """A warning for each aspect that differs, and one if the data cannot be told to be the same."""
    found = []
    for aspect in ASPECTS:
        names: dict[str, list[str]] = {}
        for workdir in workdirs:
            if (value := aspect.read(workdir)) is not None:
                names.setdefault(value, []).append(workdir.name)
        if len(names) > 1:
            values = "; ".join(f"{wording.listing(n)}: {value}" for value, n in names.items())
            found.append(f"The {aspect.name} differs ({values}). {aspect.effect}")
    if unknown := [each.name for each in workdirs if not each.results.data.fingerprint]:
        found.append(
            f"No data fingerprint is recorded in {wording.listing(unknown)}, so the data may "
            "differ. Running an audit again in its workdir records one."
        )
    return found
