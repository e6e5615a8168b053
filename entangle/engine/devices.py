"""Devices and hosts. Nothing else in the package knows about `pmap` or processes."""

import contextlib
import os

import jax
import joblib

from entangle import memory


def use_cores() -> None:
    """Gives each CPU core a device, unless the user chose a number or JAX has started.

    Small models train faster side by side than with each product split over the cores.
    """
    chosen = jax.config.values["jax_num_cpu_devices"] > 0
    if not chosen and "host_platform_device_count" not in os.environ.get("XLA_FLAGS", ""):
        cores = joblib.cpu_count()  # It knows a container's share of the host.
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", min(cores, 16))


def describe() -> str:
    """The devices in words, such as `2 × cpu`."""
    hosts = f" in {jax.process_count()} hosts" * (jax.process_count() > 1)
    return f"{jax.device_count()} × {jax.devices()[0].device_kind}{hosts}"


def free_memory() -> int:
    """The bytes that each local device can still take."""
    stats = jax.local_devices()[0].memory_stats()
    if stats and "bytes_limit" in stats:
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return memory.available() // jax.local_device_count()
