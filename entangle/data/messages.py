"""Phrases that the readers' notes and errors share."""

import contextlib
from collections.abc import Iterator, Sequence

from entangle.errors import UsageError


@contextlib.contextmanager
def errors_naming(source: object) -> Iterator[None]:
    """Starts the message of any failed read with the name of its source."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise UsageError(f"{source}: {cause}. Give the path of a readable file.") from error
    except UsageError as error:
        raise UsageError(f"{source}: {error}") from error


def some(items: Sequence[object], limit: int = 5) -> str:
    """Lists the first few items.

    >>> some(["a", "b", "c"], limit=2)
    "'a', 'b' and 1 more"
    """
    listed = ", ".join(map(repr, items[:limit]))
    return f"{listed} and {len(items) - limit:,} more" if len(items) > limit else listed


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
