"""`entangle run`, which runs a study."""

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path

from ml_collections import ConfigDict

from entangle import scenarios
from entangle.cli.common import prepare_jax, required
from entangle.cli.flags import define, parse_with_config
from entangle.data import cache
from entangle.engine import hosts
from entangle.progress import clock
from entangle.report import terminal
from entangle.results import Results
from entangle.settings.config import with_kept_arms
from entangle.store import buckets, workdir
from entangle.study import run, variants


def command(arguments: Sequence[str]) -> bool:
    """entangle run [--config=FILE] --workdir=DIR [--config.FIELD=VALUE ...]

    Trains, defends and audits the arms of a study; with no config, the quick start.
    The same command goes on after an interruption, and reuses all that is unchanged.
      --config.rewind.rate="(0.01,0.1)"    try each value, as for any numeric field
      --config.seed="(0,1,2)"    pool these seeds into one result
      --arms=NAME,NAME    audit only these of the config's arms
      --dry_run        only estimate its time, memory and disk
      --distributed    share the work among the hosts of a Slurm job or a TPU pod
      --coordinator=ADDRESS:PORT --hosts=COUNT --host=INDEX    or among these hosts
    """
    started = time.monotonic()
    values = define(
        workdir=str, arms=str, dry_run=bool, distributed=bool, coordinator=str, hosts=int, host=int
    )
    parse_with_config(values, arguments, "quickstart")
    place = required(values, "workdir")
    prepare_jax()
    cluster = values.coordinator, values.hosts, values.host
    if values.distributed or cluster != (None, None, None):
        hosts.join(*cluster)
    config = with_kept_arms(values.config, values.arms)
    studies = variants.of(config)
    if studies:
        return _run_each(studies, buckets.workdir(place), started, dry_run=values.dry_run)
    with cache.read_only() if values.dry_run else contextlib.nullcontext():
        plan = run.checked_plan(config)
    folder = buckets.workdir(place)
    if values.dry_run:
        show(run.estimate(plan, folder))
        return True
    return close(run.refresh(plan, folder), folder, started)


def _run_each(
    studies: dict[str, ConfigDict], folder: Path, started: float, *, dry_run: bool
) -> bool:
    plans = variants.planned(studies, folder)
    if dry_run:
        with cache.read_only():
            for plan, own in plans:
                show(run.estimate(plan, own))
        return True
    failures = [failure for plan, own in plans for failure in run.refresh(plan, own).failures]
    show(f"\n{variants.compare(studies, folder)}\n")
    name = buckets.name_of(folder)
    show(f"Done in {clock(time.monotonic() - started)}. The comparison is {name}/report.html")
    show(f"Each study has a workdir in there, such as {name}/{next(iter(studies))}")
    return not failures


def show(text: str) -> None:
    """Prints once, however many hosts run."""
    if hosts.is_leader():
        print(text)


def close(results: Results, folder: Path, started: float) -> bool:
    """Prints an audit's outcome, and returns whether every arm has figures."""
    show(f"\n{terminal.closing_text(results, scenarios.additions(results))}\n")
    name = buckets.name_of(folder)
    show(f"Done in {clock(time.monotonic() - started)}. The report is {name}/report.html")
    show(f"A summary to hand over, with no id and no record, is {name}/summary.html")
    if results.audit.seeds:
        show(f"Each seed's own figures are in {name}/{workdir.SEEDS}")
    return not results.failures
