"""Many hosts, each running the same command. Only the leader touches the workdir.

With one host, everything here is a plain call.
"""

import importlib.util
import ipaddress
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import numpy as np
from flax import serialization
from jax._src import distributed
from jax.experimental import multihost_utils

from entangle.errors import HostLostError, UsageError
from entangle.types import PyTree

T = TypeVar("T")
_MOST_BYTES_AT_ONCE = 2**24


def make_repeatable() -> None:
    """Has a GPU sum in a fixed order, unless the user has chosen. Call it before JAX starts.

    Otherwise, a training that is resumed ends with other weights than one that never stopped.
    """
    if not importlib.util.find_spec("jax_plugins"):  # JAX's support for GPUs is installed there.
        return
    flags = os.environ.get("XLA_FLAGS", "")
    # XLA takes a value that does not start with a dash as the name of a file of flags.
    if "deterministic_ops" not in flags and flags.lstrip()[:1] in ("", "-"):
        os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_deterministic_ops=true".strip()


def join(coordinator: str | None = None, hosts: int | None = None, host: int | None = None) -> None:
    """Connects to the other hosts; with no arguments, as Slurm or a TPU pod describes them."""
    options: dict[str, Any] = {}
    if coordinator is not None:
        options["cluster_detection_method"] = "deactivate"
        if _is_loopback(coordinator.rpartition(":")[0]):
            options["coordinator_bind_address"] = coordinator  # Else it binds every interface.
    if _owns_its_gpus(os.environ):
        options["local_device_ids"] = []  # With None, JAX gives each task one GPU, by its rank.
    # That service swallows SIGTERM, and a job that is told to stop would go on.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(coordinator, hosts, host, **options)
    except ValueError as error:
        raise UsageError(
            f"Cannot join the other hosts: {error} Outside Slurm and TPU pods, pass "
            "--coordinator=ADDRESS:PORT, --hosts=COUNT and --host=INDEX."
        ) from None


def _owns_its_gpus(environment: Mapping[str, str]) -> bool:
    """Whether the launcher means this task to use every GPU that it can see."""
    get = environment.get
    if get("JAX_LOCAL_DEVICE_IDS"):
        return False
    is_alone = get("SLURM_NTASKS") and get("SLURM_NTASKS") == get("SLURM_STEP_NUM_NODES")
    return bool(is_alone or get("SLURM_GPUS_PER_TASK") or get("OMPI_COMM_WORLD_LOCAL_SIZE") == "1")


def count() -> int:
    """How many hosts there are."""
    return jax.process_count()


def is_leader() -> bool:
    """Whether this is the host that reads, writes and speaks for all."""
    # This is the number that the user or the launcher gave. On a TPU pod, `jax.process_index()`
    # follows the wiring instead, and so can be 0 on a host without the workdir.
    return distributed.global_state.process_id == 0


def share_of(items: int) -> slice:
    """This host's part of some items. A host that is left over repeats the last, to keep step."""
    size = -(-items // count())
    return slice(min(jax.process_index() * size, items - 1), (jax.process_index() + 1) * size)


def gather(value: T) -> list[T]:
    """Every host's value: dictionaries and lists of arrays, numbers, text and None."""
    if count() == 1:
        return [value]
    return _exchange(value, multihost_utils.process_allgather)


def _broadcast(value: T) -> T:
    """The leader's value. Unlike `gather`, it does not put a copy for each host on each device."""

    def send(array: np.ndarray) -> np.ndarray:
        return multihost_utils.broadcast_one_to_all(array, is_source=is_leader())[None]

    return _exchange(value, send)[0]


def _exchange(value: T, send: Callable[[np.ndarray], np.ndarray]) -> list[T]:
    """`send` is a collective, which returns the array of each host that is heard."""
    packed = serialization.msgpack_serialize({"value": value})
    try:
        lengths = send(np.array(divmod(len(packed), 2**30), np.int32))
        sizes = [int(high) * 2**30 + int(low) for high, low in lengths]
        # Few shapes make few compilations, and small pieces leave the devices' memory to training.
        length = min(1 << max(*sizes, 2**10).bit_length(), _MOST_BYTES_AT_ONCE)
        received = [bytearray() for _ in sizes]
        for start in range(0, max(sizes), length):
            piece = np.frombuffer(packed[start : start + length].ljust(length), np.int32)
            for so_far, row in zip(received, send(piece), strict=True):
                so_far += row.tobytes()
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        raise HostLostError(
            "Lost contact with another host. Its own output should say why it stopped. Start all "
            f"hosts again, and they go on from the finished work. ({str(error)[:200]})"
        ) from error
    return [
        serialization.msgpack_restore(bytes(so_far[:size]))["value"]
        for so_far, size in zip(received, sizes, strict=True)
    ]


def by_leader(function: Callable[[], T], *expected: type[Exception]) -> T:
    """Calls a function on the leader, and gives every host its result or its foreseen error."""
    if count() == 1:
        return function()
    kinds: tuple[type[Exception], ...] = (*expected, UsageError, OSError)
    outcome: dict[str, PyTree] = {}
    if is_leader():
        try:
            outcome = {"result": function()}
        except kinds as error:
            outcome = {"kind": [isinstance(error, k) for k in kinds].index(True), "why": str(error)}
    outcome = _broadcast(outcome)
    if "kind" in outcome:
        raise kinds[outcome["kind"]](outcome["why"])
    return outcome["result"]


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address.strip("[]")).is_loopback
    except ValueError:
        return address == "localhost"
