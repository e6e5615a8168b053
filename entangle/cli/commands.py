"""The commands. Each returns whether it fully succeeded, and its docstring is its help."""

import inspect
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
from absl import flags

from entangle import devices, files
from entangle.cli.flags import parse_with_config
from entangle.errors import UsageError
from entangle.report import terminal
from entangle.report.findings import Results
from entangle.study.progress import clock
from entangle.study.study import Study

Command = Callable[[Sequence[str]], bool]


def run(arguments: Sequence[str]) -> bool:
    """entangle run [--config=FILE] --workdir=DIR [--config.FIELD=VALUE ...]

    Trains, defends and audits the arms of a study; with no config, the quick start.
    The same command goes on after an interruption, and reuses all that is unchanged.
    """
    started, values = time.monotonic(), flags.FlagValues()
    flags.DEFINE_string("workdir", None, "", flag_values=values)
    parse_with_config(values, arguments)
    folder = _required_path(values, "workdir")
    _prepare_jax()
    return _close(Study(values.config).run(folder).results, folder, started)


COMMANDS: dict[str, Command] = {"run": run}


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
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(files.cache_folder() / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def _close(results: Results, folder: Path, started: float) -> bool:
    print(f"\n{terminal.closing_text(results)}\n")
    print(f"Done in {clock(time.monotonic() - started)}. The report is {folder / 'report.html'}")
    return not any("error" in arm for arm in results["arms"].values())
