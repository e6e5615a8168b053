"""Spreads models over devices. Nothing else in the package knows about `pmap`."""

import contextlib
import functools
import math
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from entangle import trees
from entangle.types import PyTree


def use_all_cores() -> None:
    """Gives each CPU core a device, unless the user chose a number or JAX has started.

    Small models train faster side by side than with each product split over the cores.
    """
    chosen = jax.config.values["jax_num_cpu_devices"] > 0
    if not chosen and "host_platform_device_count" not in os.environ.get("XLA_FLAGS", ""):
        affinity = getattr(os, "sched_getaffinity", None)
        cores = len(affinity(0)) if affinity else os.cpu_count() or 1
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", min(cores, 16))


def describe() -> str:
    """The devices in words, such as `2 × cpu`."""
    return f"{jax.device_count()} × {jax.devices()[0].device_kind}"


@functools.lru_cache(maxsize=8)
def _across(function: Callable[[PyTree, PyTree], PyTree], devices: tuple[Any, ...]) -> Any:
    def on_device(shared: PyTree, stacked: PyTree) -> PyTree:
        return jax.lax.map(lambda per_model: function(shared, per_model), stacked)

    return jax.pmap(on_device, in_axes=(None, 0), devices=devices)


class Mapper:
    """Runs `function(shared, per_model)` for a group of models, several on each device."""

    def __init__(self, function: Callable[[PyTree, PyTree], PyTree], models: int, limit: int):
        """Sizes the groups evenly for `models` in all, with at most `limit` on a device."""
        self._devices = jax.local_devices()[:models]
        groups = math.ceil(models / (len(self._devices) * limit))
        self._per_device = math.ceil(models / (len(self._devices) * groups))
        self._mapped = _across(function, tuple(self._devices))

    @property
    def group_size(self) -> int:
        """How many models one call takes."""
        return len(self._devices) * self._per_device

    def place(self, shared: PyTree) -> PyTree:
        """Copies data to every device, once for all calls."""
        mesh = jax.sharding.Mesh(np.array(self._devices), ("devices",))
        return jax.device_put(shared, jax.NamedSharding(mesh, jax.P()))

    def __call__(self, shared: PyTree, stacked: PyTree) -> PyTree:
        """NumPy results for up to `group_size` models, stacked like the input."""
        models = trees.length(stacked)
        # Repeating the last model fills a short group, so that it needs no compilation of its own.
        rows = np.minimum(np.arange(self.group_size), models - 1).reshape(len(self._devices), -1)

        def unpad(leaf: Any) -> np.ndarray:
            return np.asarray(leaf).reshape(self.group_size, *leaf.shape[2:])[:models]

        return jax.tree.map(unpad, self._mapped(shared, trees.take(stacked, rows)))
