"""The commands. Each returns whether it fully succeeded, and its docstring is its help."""

import contextlib
import inspect
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import jax
from absl import flags

from entangle import files
from entangle.cli.flags import define, overridden, parse, parse_with_config, peek
from entangle.engine import devices, hosts
from entangle.errors import UsageError
from entangle.release.protect import DEFAULT_ARM, Protection
from entangle.report import terminal
from entangle.report.progress import clock
from entangle.results import Results
from entangle.settings.config import default_config
from entangle.store import workdir
from entangle.study import api
from entangle.study.study import Study

Command = Callable[[Sequence[str]], bool]


def run(arguments: Sequence[str]) -> bool:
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
    folder = _required_path(values, "workdir")
    _prepare_jax()
    cluster = values.coordinator, values.hosts, values.host
    if values.distributed or cluster != (None, None, None):
        hosts.join(*cluster)
    study = Study(values.config)
    if values.dry_run:
        _print(study.estimate(folder))
        return True
    return _close(study.run(folder).results, folder, started)


def audit(arguments: Sequence[str]) -> bool:
    """entangle audit OUTPUTS.npz --workdir=DIR [--attacks=NAME,NAME] [--values=KIND]

    Audits models that were trained anywhere. The file holds logits [models, records, classes],
    labels [records] and membership [models, records], and may hold inputs [records, ...],
    groups [records] that name people, population_logits and population_labels, and each model's
    classes. A regression has predictions [models, records] and targets in place of the first two.
      --values=KIND    whether it holds logits or probabilities, where that is not clear
    """
    started, values = time.monotonic(), define(workdir=str, attacks=str, values=str)
    sources = parse(values, arguments, positional=1)
    if not sources:
        raise UsageError(
            "The outputs file is missing. Run: entangle audit OUTPUTS.npz --workdir=DIR"
        )
    folder = _required_path(values, "workdir")
    kind = cast(str | None, values["values"].value)
    results = api.audit_outputs(sources[0], attacks=values.attacks, values=kind, workdir=folder)
    return _close(Results.from_json(results), folder, started)


def protect(arguments: Sequence[str]) -> bool:
    """entangle protect [--config=FILE] --output=DIR [--config.FIELD=VALUE ...]

    Defends one model whose training set is data.source, and writes it to a new folder.
      --checkpoint=PATH    the trained model; without it, one is trained first
      --initial=PATH       the weights that its training started from, or seed:N, or fresh
      --held_out=SOURCE    records that it never trains on, or a share of the data to set aside
      --arm=NAME           the arm to apply, by default the candidate, usually cwrf
      --choice=WORKDIR     the config and the arm that a frontier search chose
      --without_members    data.source holds only non-members
    """
    texts = dict.fromkeys(("output", "checkpoint", "initial", "held_out", "arm", "choice"), str)
    values = define(**texts, without_members=bool)
    config, arm = default_config(), DEFAULT_ARM
    if choice := peek(arguments, "choice"):
        config, arm = workdir.read_choice(Path(choice).expanduser())
    parse_with_config(values, arguments, config)
    overrides, from_file = overridden(arguments), peek(arguments, "config")
    config = workdir.with_code(config, values.config, overrides) if from_file else values.config
    output = _required_path(values, "output")
    _use_compilation_cache()
    held_out: Any = values.held_out
    with contextlib.suppress(TypeError, ValueError):
        held_out = float(held_out)
    summary = Protection(
        config,
        arm=values.arm or arm,
        held_out=held_out,
        checkpoint=values.checkpoint,
        initial=values.initial,
        without_members=values.without_members,
        overrides=overrides,
    ).run(output)
    print(f"\n{terminal.protection_text(summary)}\n\nThe defended model is {output / 'model'}")
    return True


COMMANDS: dict[str, Command] = {"run": run, "audit": audit, "protect": protect}


def usage(command: Command) -> str:
    """A command's help."""
    synopsis, _, text = (inspect.getdoc(command) or "").partition("\n\n")
    return synopsis + "".join(f"\n    {line}" for line in text.splitlines())


def _required_path(values: flags.FlagValues, name: str) -> Path:
    if not values[name].value:
        raise UsageError(f"--{name} is missing. Pass --{name}=PATH.")
    return Path(str(values[name].value)).expanduser()


def _prepare_jax() -> None:
    devices.use_cores()
    _use_compilation_cache()


def _use_compilation_cache() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(files.cache_folder() / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def _print(text: str) -> None:
    if hosts.is_leader():
        print(text)


def _close(results: Results, folder: Path, started: float) -> bool:
    _print(f"\n{terminal.closing_text(results)}\n")
    _print(f"Done in {clock(time.monotonic() - started)}. The report is {folder / 'report.html'}")
    return not results.failures
