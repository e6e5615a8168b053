"""Helps to word the notes and error messages that users read."""

import contextlib
from collections.abc import Iterator, Sequence

from entangle.errors import UsageError


@contextlib.contextmanager
def errors_naming(source: object) -> Iterator[None]:
    """Turns a failed read into a `UsageError` whose message starts with the file's name."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise UsageError(f"{source}: {cause}. Give the path of a readable file.") from error
    except MemoryError as error:
        raise UsageError(
            f"{source}: It does not fit in the available memory. Keep fewer records, or use a "
            "machine with more memory."
        ) from error
    except UsageError as error:
        raise UsageError(f"{source}: {error}") from error


def some(items: Sequence[object], limit: int = 5) -> str:
    """Lists the first few items for a message, and counts the rest.

    >>> some(["a", "b", "c"], limit=2)
    "'a', 'b' and 1 more"
    """
    listed = ", ".join(map(repr, items[:limit]))
    return f"{listed} and {len(items) - limit:,} more" if len(items) > limit else listed


def counted(count: int, noun: str) -> str:
    """Writes a count with its noun, in the singular or the plural.

    >>> counted(1, "row"), counted(1200, "row")
    ('1 row', '1,200 rows')
    """
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
