"""Spreads models over this host's devices."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from entangle.errors import UsageError
from entangle.numerics import trees
from entangle.types import PyTree

PerModel = Callable[[PyTree, PyTree], PyTree]


@functools.lru_cache(maxsize=16)
def _across(function: PerModel, devices: tuple[Any, ...], vectorized: bool) -> Any:
    on_device = jax.vmap(function, in_axes=(None, 0)) if vectorized else function
    # On CPU the inputs can alias NumPy's memory, which is not ours to give away.
    donated = () if devices[0].platform == "cpu" else (1,)
    return jax.pmap(on_device, in_axes=(None, 0), devices=devices, donate_argnums=donated)


class Mapper:
    """Runs `function(shared, per_model)` for any number of models, with one compilation.

    Attributes:
        width: How many models a device takes at once, under `vmap`. The others wait their turn.
    """

    def __init__(self, function: PerModel, devices: int, width: int = 1):
        self._devices = tuple(jax.local_devices()[:devices])
        self.width = width
        # A sweep over many networks would push its own programs out of the shared cache.
        self._programs = functools.cache(functools.partial(_across, function, self._devices))

    def place(self, shared: PyTree) -> PyTree:
        """Copies data to every device, once for all calls."""
        mesh = jax.sharding.Mesh(np.array(self._devices), ("devices",))
        return jax.device_put(shared, jax.NamedSharding(mesh, jax.P()))

    def __call__(self, shared: PyTree, stacked: PyTree) -> PyTree:
        """NumPy results, stacked like the input. If memory runs out, it halves the width."""
        while True:
            try:
                return self._in_waves(shared, stacked)
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                if "RESOURCE_EXHAUSTED" not in str(error):
                    raise
                if self.width == 1:
                    raise UsageError(
                        "Even one model at a time does not fit in the device's memory. Lower the "
                        "batch sizes (train, finetune, score), or choose a smaller model."
                    ) from error
                self.width //= 2

    def _in_waves(self, shared: PyTree, stacked: PyTree) -> PyTree:
        models, size = trees.length(stacked), len(self._devices) * self.width
        shape = (len(self._devices), self.width) if self.width > 1 else (size,)
        mapped = self._programs(self.width > 1)
        # Repeating the last model fills a short wave, so that it needs no compilation of its own.
        rows = np.minimum(np.arange(models + -models % size), models - 1).reshape(-1, *shape)
        waves = [mapped(shared, trees.take(stacked, wave)) for wave in rows]

        def join(*parts: Any) -> np.ndarray:
            flat = [np.asarray(part).reshape(size, *part.shape[len(shape) :]) for part in parts]
            return (np.concatenate(flat) if flat[1:] else flat[0])[:models]

        return jax.tree.map(join, *waves)
