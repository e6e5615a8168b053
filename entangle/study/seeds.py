"""What a workdir keeps of each seed, and what a run says before it replaces another's results."""

import contextlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from entangle import files
from entangle.errors import UsageError
from entangle.measure.findings import Findings
from entangle.plan.plan import Plan
from entangle.report import records
from entangle.store import buckets, ownership, workdir
from entangle.study import curves
from entangle.types import Json

_FILES = "results.json", "config.json", "records.csv"


def earlier_run(folder: Path) -> workdir.FinishedRun | None:
    """Returns what the workdir holds now, if that can be read."""
    try:
        return workdir.read(folder)
    except UsageError:
        return None


def replacement(plan: Plan, folder: Path) -> str | None:
    """Says so if a run would replace the results of another seed or other data."""
    earlier = earlier_run(folder)
    if not earlier:
        return None
    name = buckets.name_of(folder)
    data = earlier.results.data
    if data.fingerprint not in (None, plan.task.fingerprint):
        held = f"other records, from {data.source}"
        remedy = "choose another --workdir"
    elif set(earlier.seeds) - set(plan.seeds):
        held = f"seed{'s' if earlier.seeds[1:] else ''} {', '.join(map(str, earlier.seeds))}"
        both = ",".join(map(str, sorted({*earlier.seeds, *plan.seeds})))
        remedy = "choose another --workdir"
        if plan.can_pool:
            remedy = f'pool them with --config.seed="({both})", or {remedy}'
    else:
        return None
    return (
        f"Warning: {name} holds the results of {held}, and this run will replace them when it "
        f"ends. To keep both, {remedy}. The earlier models stay stored, so the earlier command "
        "brings its results back without training."
    )


def require_room(folder: Path, seeds: Iterable[int]) -> None:
    """Raises if writing these seeds' own figures would replace anything that is not ours."""
    for own in (workdir.seed_folder(folder, seed) for seed in seeds):
        ownership.require_workdir(own)
        if any(path.is_file() for path in (own, own.parent)) or (own / "store").exists():
            raise UsageError(
                f"{own} is needed for one seed's figures, and something else is in its way. "
                "Choose another --workdir, or move that away. Nothing was changed."
            )


def keep(folder: Path, by_seed: Mapping[int, Findings], earlier: Iterable[int]) -> None:
    """Writes each seed's own figures, and removes those of `earlier` seeds that are not pooled now.

    A seed's folder reads as a workdir, whose store is that of the pooled one.
    """
    provenance = workdir.read(folder).provenance if by_seed else {}
    for seed, findings in by_seed.items():
        own: Json = provenance | {"config": provenance["config"] | {"seed": seed}}
        texts = [*map(files.to_json, (findings.results.to_json(), own)), records.to_csv(findings)]
        paths = (workdir.seed_folder(folder, seed) / name for name in _FILES)
        files.write_texts(dict(zip(paths, texts, strict=True)), private=True)
        curves.write(workdir.seed_folder(folder, seed), findings.training)
    for seed in set(earlier) - by_seed.keys():
        stale = workdir.seed_folder(folder, seed)
        with contextlib.suppress(UsageError, OSError):  # A user's own files stay.
            require_room(folder, [seed])
            for name in _FILES:
                (stale / name).unlink(missing_ok=True)
            curves.write(stale, {})
            stale.rmdir()
            stale.parent.rmdir()
    buckets.upload(folder / workdir.SEEDS)
