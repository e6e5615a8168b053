"""Refuses data that is too large, before it is allocated."""

import math
from collections.abc import Sequence

import psutil

from entangle.errors import UsageError

LIMITS = {
    "records": 100_000_000,
    "features per record": 10_000_000,
    "classes": 100_000,
    "pixels": 80_000_000,
}


def require_memory(bytes_needed: int, what: str, remedy: str) -> None:
    """Refuses a task, such as "Reading the file", that would run out of memory."""
    available = psutil.virtual_memory().available
    if bytes_needed > available:
        raise UsageError(
            f"{what} needs about {bytes_needed / 2**20:,.0f} MiB of memory, and "
            f"{available / 2**20:,.0f} MiB are available. {remedy}"
        )


def require_count(count: int, unit: str, remedy: str) -> None:
    """Refuses more of something than `LIMITS` allows."""
    if count > LIMITS[unit]:
        raise UsageError(f"Found {count:,} {unit}, and the limit is {LIMITS[unit]:,}. {remedy}")


def require_shape(shape: Sequence[int], remedy: str = "Keep fewer features.") -> None:
    """Refuses inputs with too many records, or with records that `remedy` must shrink."""
    require_count(shape[0], "records", "Keep a sample of the records.")
    require_count(math.prod(shape[1:]), "features per record", remedy)
