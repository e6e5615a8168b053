"""Notices, and helpers for wording the notes and error messages that users read."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from entangle.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Notice:
    """Something to tell the user. Code goes by its `code`, and never by its words.

    Attributes:
        code: Names its kind, such as `dropped_rows`.
        text: Its sentences. They can quote the data.
        is_warning: Whether it casts doubt on the figures, and does not just say what was done.
        fields: The values that it is about, such as a count or some columns' names.
    """

    code: str
    text: str
    is_warning: bool = False
    fields: dict[str, int | float | str | list[str]] = dataclasses.field(default_factory=dict)


def note(code: str, text: str, **fields: int | float | str | list[str]) -> Notice:
    """Returns a notice of something that was dropped, filled, converted or assumed."""
    return Notice(code, text, False, fields)


def warning(code: str, text: str, **fields: int | float | str | list[str]) -> Notice:
    """Returns a notice of something that could make the figures mislead."""
    return Notice(code, text, True, fields)


def notes_among(notices: Iterable[Notice]) -> list[str]:
    """Returns the sentences of the notices that are no warnings."""
    return [notice.text for notice in notices if not notice.is_warning]


def warnings_among(notices: Iterable[Notice]) -> list[str]:
    """Returns the sentences of the warnings."""
    return [notice.text for notice in notices if notice.is_warning]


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


def as_cell(text: str) -> str:
    """Keeps a spreadsheet from running a user's text as a formula."""
    is_number = text[:1] == "-" and text[1:].replace(".", "", 1).isdecimal()
    risky = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if risky and not is_number else str(text)


def counted(count: int, noun: str) -> str:
    """Writes a count with its noun, in the singular or the plural.

    >>> counted(1, "row"), counted(1200, "row")
    ('1 row', '1,200 rows')
    """
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
