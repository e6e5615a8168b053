"""`entangle run`, which runs a study."""

import contextlib
import time
from collections.abc import Sequence
from pathlib import Path

from entangle import scenarios
from entangle.cli.common import prepare_jax, required
from entangle.cli.flags import define, parse_with_config
from entangle.data import cache
from entangle.engine import hosts
from entangle.progress import clock
from entangle.report import terminal
from entangle.results import Results
from entangle.store import buckets
from entangle.study import run


def command(arguments: Sequence[str]) -> bool:
    """entangle run [--config=FILE] --workdir=DIR [--config.FIELD=VALUE ...]

    Trains, defends and audits the arms of a study; with no config, the quick start.
    The same command goes on after an interruption, and reuses all that is unchanged.
      --dry_run        only estimate its time, memory and disk
      --distributed    share the work among the hosts of a Slurm job or a TPU pod
      --coordinator=ADDRESS:PORT --hosts=COUNT --host=INDEX    or among these hosts
    """
    started = time.monotonic()
    values = define(
        workdir=str, dry_run=bool, distributed=bool, coordinator=str, hosts=int, host=int
    )
    parse_with_config(values, arguments, "quickstart")
    place = required(values, "workdir")
    prepare_jax()
    cluster = values.coordinator, values.hosts, values.host
    if values.distributed or cluster != (None, None, None):
        hosts.join(*cluster)
    with cache.read_only() if values.dry_run else contextlib.nullcontext():
        plan = run.checked_plan(values.config)
    folder = buckets.workdir(place)
    if values.dry_run:
        show(run.estimate(plan, folder))
        return True
    return close(run.refresh(plan, folder), folder, started)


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
    return not results.failures
