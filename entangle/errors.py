"""The errors that the product foresees, most of which mean "change your input"."""

import contextlib
import difflib
import errno
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

T = TypeVar("T")
#: The system's errors for a write that finds no room.
NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


class UsageError(ValueError):
    """A mistake in the user's input. The message gives the cause and the remedy."""


class NotApplicableError(UsageError):
    """An arm makes no sense for this kind of data. A search passes over such an arm."""


class HostLostError(RuntimeError):
    """Another host of the same run has stopped."""


def unknown(what: str, name: object, known: Iterable[str]) -> UsageError:
    """Builds the error for a name that is not among the known ones."""
    choices = list(known)
    close = difflib.get_close_matches(str(name), choices, n=1)
    hint = f"Did you mean {close[0]!r}? " if close else ""
    listed = ", ".join(choices[:30]) + (", ..." if len(choices) > 30 else "")
    return UsageError(f"Unknown {what} {name!r}. {hint}Choose from: {listed}.")


def choose(what: str, name: str, table: Mapping[str, T]) -> T:
    """Looks a name up in a table, and lists the choices when it is missing."""
    if name not in table:
        raise unknown(what, name, table)
    return table[name]


def cause_of(error: BaseException) -> str:
    """Returns an error's type and its whole message, on one line and with no final period.

    >>> cause_of(ValueError("Too\\n  few."))
    'ValueError: Too few'
    """
    return f"{type(error).__name__}: {' '.join(str(error).split()).rstrip('.')}"


@contextlib.contextmanager
def running_users_code(what: str, remedy: str) -> Iterator[None]:
    """Turns any failure of a user's own code into a `UsageError` that names that code."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            raise
        cause = " ".join(str(error).partition("\n")[0].split()).rstrip(".")
        raise UsageError(f"{what} fails: {type(error).__name__}: {cause}. {remedy}") from error
