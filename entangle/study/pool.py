"""Pools the seeds that ran in separate workdirs, as if one command had run them all."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from entangle.errors import UsageError
from entangle.measure.findings import Findings
from entangle.settings.config import as_json
from entangle.store import buckets, checkpoints, workdir
from entangle.store.workdir import FinishedRun
from entangle.study import finished, run, seeds
from entangle.types import Source

#: These may differ, since the data goes by its fingerprint, and the layout changes no model.
_FREE = "seed", *finished.PLACES, "data.infer_types", "run.devices", "run.models_per_device"


def pool(
    folders: Sequence[Path],
    output: Path,
    code: ConfigDict | None = None,
    flags: Mapping[str, object] | None = None,
    data: Source | None = None,
) -> Findings:
    """Brings the workdirs' models into `output`, and measures them there. It trains nothing.

    `code`, `flags` and `data` are as in `finished.reopen`.
    """
    if len(folders) < 2:
        raise UsageError(
            "Pooling needs at least two workdirs. Run: entangle pool WORKDIR WORKDIR --workdir=DIR"
        )
    runs = [workdir.read_study(folder) for folder in folders]
    by_seed = _by_seed(runs)
    for other in runs[1:]:
        _require_same(runs[0], other)
    first = by_seed[min(by_seed)]
    config = finished.config_of(first, code, flags or {})
    finished.require_data(first, config, data)
    config.seed = tuple(by_seed)
    plan = run.checked_plan(config, data)
    if first.results.data.fingerprint not in (None, plan.task.fingerprint):
        raise UsageError(finished.other_records(plan, first))
    for seed, source in by_seed.items():
        if run.lacks(plan.of_seed(seed), source.store):
            raise UsageError(
                f"{source.folder} lacks some models of seed {seed}, or your code has changed since "
                f"they were trained. {workdir.RUN_AGAIN}"
            )
    checkpoints.require_plain_path(output)
    seeds.require_room(output, plan.seeds)
    with workdir.claim(output):
        for source in runs:
            _take_in(source.store_folder, output / "store")
        buckets.upload(output / "store")
    return run.run(plan, output)


def _by_seed(runs: list[FinishedRun]) -> dict[int, FinishedRun]:
    by_seed: dict[int, FinishedRun] = {}
    for each in runs:
        for seed in each.seeds:
            if seed in by_seed:
                raise UsageError(
                    f"{by_seed[seed].folder} and {each.folder} both have seed {seed}, which would "
                    "count twice. Pass only one of them."
                )
            by_seed[seed] = each
    return by_seed


def _require_same(first: FinishedRun, second: FinishedRun) -> None:
    def fields(each: FinishedRun) -> dict[str, object]:
        values = flatten_dict(as_json(each.config.to_dict()), sep=".")
        fixed = {path: value for path, value in values.items() if path not in _FREE}
        return fixed | {"the records of data.source": each.results.data.fingerprint}

    ours = fields(first)
    theirs = fields(second)
    for path in ours | theirs:
        if ours.get(path) != theirs.get(path):
            raise UsageError(
                f"The studies differ in {path}: {ours.get(path)} in {first.folder}, and "
                f"{theirs.get(path)} in {second.folder}. Only the seed may differ. Run one again "
                "with the other's settings, or use entangle compare."
            )


def _take_in(source: Path, store: Path) -> None:
    """A stored file never changes, so a hard link serves as a copy, and takes no room."""

    def link(original: str, copy: str) -> None:
        if not Path(copy).exists():
            try:
                os.link(original, copy)
            except OSError:
                shutil.copy2(original, copy)

    if not (store.exists() and store.samefile(source)):
        drafts = shutil.ignore_patterns(".*")
        shutil.copytree(source, store, ignore=drafts, copy_function=link, dirs_exist_ok=True)
