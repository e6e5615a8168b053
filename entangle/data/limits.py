"""Refuses data that is too large, before it is allocated."""

import math
from collections.abc import Sequence

from entangle import memory
from entangle.errors import UsageError

LIMITS = {
    "records": 100_000_000,
    "features per record": 10_000_000,
    "classes": 50_000,
    "pixels": 80_000_000,
    "columns": 100_000,
    "characters in a line": 20_000_000,
    "unpacked bytes": 256 * 2**20,
    "decoded pixels": 1_000_000_000,
}
#: Past its entry in `LIMITS`, what a file holds may be this many times the file's size.
MOST_UNPACKED_PER_BYTE = 100
MOST_PIXELS_PER_BYTE = 200
SHRINK = "Keep fewer rows or columns in the file, or use a machine with more memory."


def require_memory(bytes_needed: int, what: str, remedy: str) -> None:
    """Raises a `UsageError` if a step needs more memory than is available.

    Args:
        bytes_needed: An estimate of the step's memory.
        what: The step, as the subject of a sentence, such as "Reading the file".
        remedy: A sentence that tells the user what to do about it.
    """
    available = memory.available()
    if bytes_needed > available:
        raise UsageError(
            f"{what} needs about {bytes_needed / 2**20:,.0f} MiB of memory, and "
            f"{available / 2**20:,.0f} MiB are available. {remedy}"
        )


def require_unpacked(
    size: int, packed: int, remedy: str = "Unpack it, and set data.source to what it holds."
) -> None:
    """Raises a `UsageError` if a file of `packed` bytes unpacks to far more than data does."""
    if size > max(LIMITS["unpacked bytes"], MOST_UNPACKED_PER_BYTE * packed):
        raise UsageError(
            f"The file unpacks to {size / 2**20:,.0f} MiB or more. The limit is "
            f"{LIMITS['unpacked bytes'] / 2**20:,.0f} MiB, or {MOST_UNPACKED_PER_BYTE} times its "
            f"own size if that is more. {remedy}"
        )


def require_decoded(pixels: int, stored: int) -> None:
    """Raises a `UsageError` if images of `stored` bytes hold far more pixels than pictures do."""
    if pixels > max(LIMITS["decoded pixels"], MOST_PIXELS_PER_BYTE * stored):
        raise UsageError(
            f"The images have {pixels:,} pixels in {stored:,} bytes. The limit is "
            f"{LIMITS['decoded pixels']:,} pixels, or {MOST_PIXELS_PER_BYTE} for each byte if "
            "that is more. Save them at a smaller size."
        )


def require_count(count: int, unit: str, remedy: str) -> None:
    """Raises a `UsageError` if a count, such as of "classes", is over its entry in `LIMITS`."""
    if count > LIMITS[unit]:
        raise UsageError(f"Found {count:,} {unit}, and the limit is {LIMITS[unit]:,}. {remedy}")


def require_shape(shape: Sequence[int], remedy: str = "Keep fewer features.") -> None:
    """Raises a `UsageError` if there are too many records, or too many features in each."""
    require_count(shape[0], "records", "Keep a sample of the records.")
    require_count(math.prod(shape[1:]), "features per record", remedy)
