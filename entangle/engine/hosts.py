"""Many hosts, each running the same command. Only the leader touches the workdir.

With one host, everything here is a plain call.
"""

import ipaddress
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from flax import serialization

from entangle.errors import UsageError

T = TypeVar("T")


def join(coordinator: str | None = None, hosts: int | None = None, host: int | None = None) -> None:
    """Connects to the other hosts; with no arguments, as Slurm or a TPU pod describes them."""
    options: dict[str, Any] = {}
    if coordinator is not None:
        options["cluster_detection_method"] = "deactivate"
        if _is_loopback(coordinator.rpartition(":")[0]):
            options["coordinator_bind_address"] = coordinator  # Else it binds every interface.
    try:
        jax.distributed.initialize(coordinator, hosts, host, **options)
    except ValueError as error:
        raise UsageError(
            f"Cannot join the other hosts: {error} Outside Slurm and TPU pods, pass "
            "--coordinator=ADDRESS:PORT, --hosts=COUNT and --host=INDEX."
        ) from None


def count() -> int:
    """How many hosts there are."""
    return jax.process_count()


def is_leader() -> bool:
    """Whether this is the host that reads, writes and speaks for all."""
    return jax.process_index() == 0


def share_of(items: int) -> slice:
    """This host's part of some items."""
    size = -(-items // count())
    return slice(jax.process_index() * size, (jax.process_index() + 1) * size)


def gather(value: T) -> list[T]:
    """Every host's value: dictionaries and lists of arrays, numbers, text and None."""
    if count() == 1:
        return [value]
    from jax.experimental.multihost_utils import process_allgather

    packed = serialization.msgpack_serialize({"value": value})
    lengths = process_allgather(np.array(divmod(len(packed), 2**30), np.int32))
    sizes = [int(high) * 2**30 + int(low) for high, low in lengths]
    padded = packed.ljust(1 << max(sizes).bit_length())  # Few shapes, so few compilations.
    rows = process_allgather(np.frombuffer(padded, np.uint8))
    return [
        serialization.msgpack_restore(row[:size].tobytes())["value"]
        for row, size in zip(rows, sizes, strict=True)
    ]


def by_leader(function: Callable[[], T], *expected: type[Exception]) -> T:
    """Calls a function on the leader, and gives every host its result or its foreseen error."""
    if count() == 1:
        return function()
    kinds: tuple[type[Exception], ...] = (*expected, UsageError, OSError)
    outcome: dict[str, Any] = {}
    if is_leader():
        try:
            outcome = {"result": function()}
        except kinds as error:
            outcome = {"kind": [isinstance(error, k) for k in kinds].index(True), "why": str(error)}
    outcome = gather(outcome)[0]
    if "kind" in outcome:
        raise kinds[outcome["kind"]](outcome["why"])
    return outcome["result"]


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address.strip("[]")).is_loopback
    except ValueError:
        return address == "localhost"
