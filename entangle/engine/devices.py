"""This host's devices: how many there are, their memory, and mapping a function over them.

A `Mapper` runs one function for any number of models. The models go in *waves*, each of which fills
every device once, so that all waves share one compiled program.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator

import jax
import joblib
import numpy as np
import threadpoolctl

from entangle import memory
from entangle.errors import UsageError
from entangle.numerics import trees
from entangle.types import PyTree

#: `function(shared, *per_model)`
PerModel = Callable[..., PyTree]
#: Starts a compilation, and does not wait for it.
Compiler = Callable[[jax.stages.Lowered], object]
_BY_DEVICE = jax.P("devices")
#: Each compilation takes memory, and one thread traces programs no faster than so many finish.
_MOST_COMPILATIONS = 4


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
    devices = f"{jax.device_count()} × {jax.devices()[0].device_kind}"
    return f"{devices} in {jax.process_count()} hosts" if jax.process_count() > 1 else devices


def free_memory() -> int:
    """The bytes that each local device can still take."""
    stats = jax.local_devices()[0].memory_stats()
    if stats and "bytes_limit" in stats:
        return stats["bytes_limit"] - stats["bytes_in_use"]
    return memory.available() // jax.local_device_count()


@contextlib.contextmanager
def background_compiler() -> Iterator[Compiler]:
    """Compiles on other threads, into JAX's own cache.

    A call that needs a program waits for its compilation if that is under way, and else compiles
    it, so a failure here is met again there.
    """
    threads = concurrent.futures.ThreadPoolExecutor(min(joblib.cpu_count(), _MOST_COMPILATIONS))
    try:
        yield lambda program: threads.submit(program.compile)
    finally:
        threads.shutdown(cancel_futures=True)


@dataclasses.dataclass
class Waves:
    """Some models' values on the devices, in parts that each fill all devices once.

    Attributes:
        shape: The leading axes of each part's arrays.
    """

    parts: list[PyTree]
    shape: tuple[int, ...]
    models: int

    def fetch(self) -> PyTree:
        """Returns the values in NumPy, stacked by model."""
        size = math.prod(self.shape)
        axes = len(self.shape)

        def join(*parts: jax.Array) -> np.ndarray:
            flat = [np.asarray(part).reshape(size, *part.shape[axes:]) for part in parts]
            return (np.concatenate(flat) if len(flat) > 1 else flat[0])[: self.models]

        return jax.tree.map(join, *self.parts)


class Mapper:
    """Runs `function(shared, *per_model)` for any number of models, with one compilation.

    Attributes:
        width: How many models a device takes at once, under `vmap`. The others wait their turn.
    """

    def __init__(self, function: PerModel, devices: int, width: int = 1):
        self._devices = tuple(jax.local_devices()[:devices])
        self._mesh = jax.sharding.Mesh(np.array(self._devices), ("devices",))
        self.width = width
        # A sweep over many networks would push its own programs out of the shared cache.
        self._programs = functools.cache(functools.partial(_mapped, function, self._mesh))

    def __call__(self, shared: PyTree, stacked: PyTree) -> PyTree:
        """Returns NumPy results, stacked like the input."""
        return self.apply(shared, self.spread(stacked)).fetch()

    def place(self, shared: PyTree) -> PyTree:
        """Copies data to every device, once for all calls."""
        return jax.device_put(shared, jax.NamedSharding(self._mesh, jax.P()))

    def spread(self, stacked: PyTree) -> Waves:
        """Deals stacked values out to the devices."""
        models = trees.length(stacked)
        shape = self._shape
        sharding = jax.NamedSharding(self._mesh, _BY_DEVICE)
        waves = (trees.take(stacked, wave) for wave in filled_rows(models, shape))
        return Waves([jax.device_put(wave, sharding) for wave in waves], shape, models)

    def apply(
        self, shared: PyTree, *per_model: Waves, tell: Callable[[float], None] = lambda _: None
    ) -> Waves:
        """Leaves the results on the devices. If memory runs out, it halves the width.

        After each wave, `tell` gets the share of them that is done.
        """
        while True:
            try:
                return self._in_waves(shared, per_model, tell)
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                if "RESOURCE_EXHAUSTED" not in str(error):
                    raise
                if self.width == 1:
                    raise UsageError(
                        "Even one model at a time does not fit in the device's memory. Lower the "
                        "batch sizes (train, finetune, score), or choose a smaller model."
                    ) from error
                self.width //= 2

    def prepare(self, compiler: Compiler, shared: PyTree, *stacked: PyTree) -> PyTree:
        """Starts to compile what `apply` needs for such values, and returns its results' shapes.

        It reads only the shapes and types of the `stacked` values, for any number of models.
        """
        shape = self._shape
        sharding = jax.NamedSharding(self._mesh, _BY_DEVICE)

        def in_wave(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((*shape, *leaf.shape[1:]), leaf.dtype, sharding=sharding)

        def by_model(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((1, *leaf.shape[len(shape) :]), leaf.dtype)

        program = self._programs(self.width > 1).lower(shared, jax.tree.map(in_wave, stacked))
        compiler(program)
        return jax.tree.map(by_model, program.out_info)

    @property
    def _shape(self) -> tuple[int, ...]:
        return (len(self._devices), self.width) if self.width > 1 else (len(self._devices),)

    def _in_waves(
        self, shared: PyTree, per_model: tuple[Waves, ...], tell: Callable[[float], None]
    ) -> Waves:
        for waves in per_model:
            if waves.shape != self._shape:
                stacked = waves.fetch()
                waves.parts = []  # Frees the devices' memory first.
                waves.parts = self.spread(stacked).parts
                waves.shape = self._shape
        mapped = self._programs(self.width > 1)
        parts = []
        queued = (mapped(shared, wave) for wave in zip(*(w.parts for w in per_model), strict=True))
        # XLA calls LAPACK, whose spare threads would spin on the other devices' cores.
        with _thread_pools().limit(limits=1 if len(self._devices) > 1 else None, user_api="blas"):
            # Pairing queues the next wave early, so that no device waits for Python or another.
            for part, _ in itertools.pairwise(itertools.chain(queued, [None])):
                parts.append(jax.block_until_ready(part))
                tell(len(parts) / len(per_model[0].parts))
        return Waves(parts, self._shape, per_model[0].models)


def filled_rows(count: int, shape: tuple[int, ...]) -> np.ndarray:
    """Cuts the indices of so many items into parts of one shape.

    Repeating the last item fills a short part, so that it needs no compilation of its own.
    """
    return np.minimum(np.arange(count + -count % math.prod(shape)), count - 1).reshape(-1, *shape)


@functools.lru_cache(maxsize=16)
def _mapped(function: PerModel, mesh: jax.sharding.Mesh, vectorized: bool) -> jax.stages.Wrapped:
    """Like `pmap`, which takes no options for the compiler."""

    def one(shared: PyTree, per_model: tuple[PyTree, ...]) -> PyTree:
        return function(shared, *per_model)

    def on_device(shared: PyTree, per_model: tuple[PyTree, ...]) -> PyTree:
        own = jax.tree.map(lambda leaf: jax.lax.squeeze(leaf, [0]), per_model)
        results = (jax.vmap(one, in_axes=(None, 0)) if vectorized else one)(shared, own)
        return jax.tree.map(lambda leaf: jax.lax.expand_dims(leaf, [0]), results)

    specs = jax.P(), _BY_DEVICE
    shardings = tuple(jax.NamedSharding(mesh, spec) for spec in specs)
    return jax.jit(
        jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=_BY_DEVICE, check_vma=False),
        in_shardings=shardings,
        out_shardings=shardings[1],
        compiler_options=_compiler_options(),
    )


@functools.cache
def _thread_pools() -> threadpoolctl.ThreadpoolController:
    """Finding them takes longer than a small program runs."""
    return threadpoolctl.ThreadpoolController()


def _compiler_options() -> dict[str, int]:
    """On CPU, the default level takes a third longer to compile, and runs no faster."""
    level = "xla_backend_optimization_level"
    # XLA would fill half of an AVX-512 register, and take twice as long to draw noise.
    options = {level: 1, "xla_cpu_prefer_vector_width": 512}
    chosen = os.environ.get("XLA_FLAGS", "")
    left = {name: value for name, value in options.items() if name not in chosen}
    return left if jax.default_backend() == "cpu" else {}
