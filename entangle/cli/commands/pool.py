"""`entangle pool`, which joins the seeds that ran in separate workdirs."""

import time
from collections.abc import Sequence

from entangle.cli.commands.run import close
from entangle.cli.common import prepare_jax, required
from entangle.cli.flags import define, flagged, parse_with_config, peek
from entangle.settings.config import default_config
from entangle.store import buckets
from entangle.study.pool import pool


def command(arguments: Sequence[str]) -> bool:
    """entangle pool WORKDIR WORKDIR... --workdir=DIR

    Pools finished studies that differ only in their seed, to the result that one run of all those
    seeds gives. It trains nothing, and DIR then holds the models too.
      --config=FILE        the studies' config, if they have code of your own
      --config.data.source=PATH    their data, if it has moved
    """
    started = time.monotonic()
    values = define(workdir=str)
    places = parse_with_config(values, arguments, default_config(), positional=len(arguments))
    output = buckets.workdir(required(values, "workdir"))
    code = values.config if peek(arguments, "config") else None
    prepare_jax()
    folders = [buckets.workdir(place) for place in places]
    findings = pool(folders, output, code, flagged(values.config, arguments))
    return close(findings.results, output, started)
