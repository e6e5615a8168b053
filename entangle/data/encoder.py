"""The contract of an encoder, which turns raw records into a model's inputs."""

import abc
import collections
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np

from entangle.errors import UsageError
from entangle.messages import Notice, counted, note, some

#: About how many cells, pixels or tokens are held at a time.
CHUNK_VALUES = 2**18


class Chunk(NamedTuple):
    """Some consecutive records.

    Attributes:
        inputs: `[records, *encoder.shape]`.
        share: How much of the source has been read, from 0 to 1.
        files: The file of each record, if they come from several.
    """

    inputs: np.ndarray
    share: float
    files: Sequence[str] = ()


class Notes:
    """Collects notices, and adds up the counts of all chunks. Iterating gives their sentences."""

    def __init__(self) -> None:
        self._plain: dict[str, Notice] = {}
        self._counts: dict[tuple[str, str, str], collections.Counter[str]] = {}

    def add(self, *notices: Notice) -> None:
        """Keeps each notice only once."""
        self._plain |= {notice.text: notice for notice in notices}

    def count(self, code: str, template: str, noun: str, count: int, column: str = "") -> None:
        """Counts toward a sentence that has `{}` for the total, and `{where}` for any columns."""
        if count:
            counts = self._counts.setdefault((code, template, noun), collections.Counter())
            counts[column] += int(count)

    @property
    def notices(self) -> tuple[Notice, ...]:
        """Those that were added, and then those that count."""
        notices = list(self._plain.values())
        for (code, template, noun), counts in self._counts.items():
            text = template.format(counted(counts.total(), noun), where=some(sorted(counts)))
            columns = sorted(filter(None, counts))
            notices.append(note(code, text, count=counts.total(), columns=columns))
        return tuple(notices)

    def __iter__(self) -> Iterator[str]:
        return (notice.text for notice in self.notices)


class Encoder(abc.ABC):
    """How raw records become a model's inputs. Each is a dataclass that JSON can hold.

    It gives one input for every record, in order, whatever other records come with it.

    Attributes:
        dtype: The type of the inputs.
        shape: The shape of one record's input.
    """

    dtype: ClassVar[str] = "float32"
    shape: tuple[int, ...]

    @abc.abstractmethod
    def read(self, rows: object, notes: Notes, folder: Path) -> Iterator[Chunk]:
        """Yields the inputs for a path or for records in memory. `folder` is the model's."""

    @abc.abstractmethod
    def in_words(self) -> str:
        """Says in Markdown how to make the inputs from its JSON, without Entangle."""

    def files_in(self, folder: Path) -> list[Path]:
        """The files in a model's folder that `read` needs."""
        return []

    @property
    def chunk_size(self) -> int:
        """How many records are read at a time."""
        return max(CHUNK_VALUES // math.prod(self.shape), 1)

    def slices(self, count: int) -> Iterator[tuple[slice, float]]:
        """Cuts so many records into chunks, each with its `Chunk.share`."""
        for start in range(0, count, self.chunk_size):
            stop = min(start + self.chunk_size, count)
            yield slice(start, stop), stop / count


def as_path(rows: object) -> Path | None:
    """Returns the existing file or folder that `rows` names, or None for records in memory."""
    if not isinstance(rows, str | os.PathLike):
        return None
    path = os.path.expanduser(rows)  # noqa: PTH111, as `Path` raises for a name that is too long.
    if not os.path.exists(path):  # noqa: PTH110
        raise UsageError(
            f"There is no file or folder {path[:200]!r}. Pass the path of the records, or in "
            "Python, a list of them."
        )
    return Path(path)
