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
    """Raises a `UsageError` if a step needs more memory than is available.

    Args:
        bytes_needed: An estimate of the step's memory.
        what: The step, as the subject of a sentence, such as "Reading the file".
        remedy: A sentence that tells the user what to do about it.
    """
    available = psutil.virtual_memory().available
    if bytes_needed > available:
        raise UsageError(
            f"{what} needs about {bytes_needed / 2**20:,.0f} MiB of memory, and "
            f"{available / 2**20:,.0f} MiB are available. {remedy}"
        )


def require_count(count: int, unit: str, remedy: str) -> None:
    """Raises a `UsageError` if a count, such as of "classes", is over its entry in `LIMITS`."""
    if count > LIMITS[unit]:
        raise UsageError(f"Found {count:,} {unit}, and the limit is {LIMITS[unit]:,}. {remedy}")


def require_shape(shape: Sequence[int], remedy: str = "Keep fewer features.") -> None:
    """Raises a `UsageError` if there are too many records, or too many features in each."""
    require_count(shape[0], "records", "Keep a sample of the records.")
    require_count(math.prod(shape[1:]), "features per record", remedy)
