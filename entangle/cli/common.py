"""What several commands do before and after their work."""

import warnings
from pathlib import Path

import jax
from absl import flags

from entangle import files
from entangle.engine import devices, hosts
from entangle.errors import UsageError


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
    hosts.make_repeatable()
    use_compilation_cache()


def use_compilation_cache() -> None:
    """Keeps compiled programs between runs, unless the user has chosen a cache."""
    # A full disk fails a write, and leaves an entry that cannot be read. Both only cost time.
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(files.cache_folder() / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
