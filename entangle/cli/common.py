"""What several commands do before and after their work."""

import time
import warnings
from pathlib import Path

import jax
from absl import flags

from entangle import files
from entangle.engine import devices, hosts
from entangle.errors import UsageError
from entangle.progress import clock
from entangle.results import Results
from entangle.store import buckets


def required(values: flags.FlagValues, name: str) -> str:
    """Returns a path's flag as it was typed, or raises if the flag is missing."""
    if not values[name].value:
        raise UsageError(f"--{name} is missing. Pass --{name}=PATH.")
    return str(values[name].value)


def required_path(values: flags.FlagValues, name: str) -> Path:
    """Returns a flag's local path, or raises if the flag is missing."""
    return files.local_path(required(values, name))


def prepare_jax() -> None:
    """Sets JAX up for training many models."""
    devices.use_cores()
    use_compilation_cache()


def use_compilation_cache() -> None:
    """Keeps compiled programs between runs, unless the user has chosen a cache."""
    warnings.filterwarnings("ignore", "Error writing persistent compilation cache")  # A full disk.
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(files.cache_folder() / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def show(text: str) -> None:
    """Prints once, however many hosts run."""
    if hosts.is_leader():
        print(text)


def close(results: Results, folder: Path, started: float) -> bool:
    """Prints an audit's outcome, and returns whether every arm has figures."""
    from entangle.report import terminal  # `predict` must not import the reports.

    show(f"\n{terminal.closing_text(results)}\n")
    name = buckets.name_of(folder)
    show(f"Done in {clock(time.monotonic() - started)}. The report is {name}/report.html")
    show(f"A summary to hand over, with no id and no record, is {name}/summary.html")
    return not results.failures
