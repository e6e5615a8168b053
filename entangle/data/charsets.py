"""Turns the bytes of a text file into text, for every reader of such files."""

import io
import math
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import charset_normalizer

from entangle.errors import UsageError
from entangle.messages import Notice, note, some

# Offered more code pages, the library often picks a wrong one for a table that is mostly digits.
_CANDIDATES = ["utf_8", "utf_16", "utf_32", "cp1252"]
_BLOCK_BYTES = 2**20
_BLOCK_CHARACTERS = 2**17
_REMEDY = (
    "Save it as UTF-8, or set data.encoding to the file's encoding, such as cp1251, gbk or "
    "utf-16-le."
)


class TextFile:
    """The text in a stream of any size.

    Attributes:
        assumed: The encoding, if the user did not state it and the file is not Unicode.
    """

    def __init__(self, stream: IO[bytes], stated: str | None = None, *, is_certain: bool = True):
        """Unless it is certain, the `stated` encoding is another file's, and yields to Unicode."""
        detected = None if stated and is_certain else _detect(stream)
        # Detection tells Unicode from other text for sure, but not one code page from another.
        if stated and detected and (detected.startswith("utf") or stated.lower().startswith("utf")):
            stated = None
        charset = stated or detected
        if charset is None:
            raise UsageError(f"The file is not text in UTF-8, UTF-16 or Windows-1252. {_REMEDY}")
        self.assumed = None if stated or charset.startswith("utf") else charset
        self._is_stated = bool(stated)
        try:
            self._file = io.TextIOWrapper(stream, charset, newline="")
        except (LookupError, ValueError) as error:
            raise UsageError(
                f"data.encoding is {charset!r}, which is not a known text encoding. "
                "Use a name such as utf-8, cp1252 or shift_jis."
            ) from error

    def blocks(self, longest_line: int = -1) -> Iterator[str]:
        """Yields the text from its start, in blocks of whole lines, unless one is too long."""
        self._file.seek(0)
        block = self._next_block(longest_line).removeprefix("\ufeff")
        if block.startswith("ï»¿"):  # How Windows-1252 and Latin-1 spell UTF-8's byte-order mark.
            raise UsageError(
                f"The file is marked as UTF-8, but was read as {self._file.encoding}. "
                "Set data.encoding to utf-8, which also finds any damaged line."
            )
        while block:
            yield block
            block = self._next_block(longest_line)

    def close(self) -> None:
        """Closes the stream."""
        self._file.close()

    def _next_block(self, longest_line: int) -> str:
        try:
            block = self._file.read(_BLOCK_CHARACTERS) + self._file.readline(longest_line)
        except UnicodeError as error:
            raise self._undecodable() from error
        if "\0" in block:
            raise UsageError(
                "The file has NUL characters, so it is not text or is in another encoding. "
                + _REMEDY
            )
        return block

    def _undecodable(self) -> UsageError:
        charset = self._file.encoding
        end = self._file.buffer.tell()
        self._file.buffer.seek(0)
        sound = self._file.buffer.read(end).decode(charset, "replace").partition("\ufffd")[0]
        line = sound.count("\n") + 1
        if self._is_stated:
            return UsageError(
                f"data.encoding is {charset!r}, but line {line} is not valid in that encoding. "
                "Set it to the encoding that the file was saved in, or repair the line."
            )
        return UsageError(
            f"The file starts in the encoding {charset}, and on line {line} goes on in another or "
            f"is damaged. {_REMEDY}"
        )


def _detect(stream: IO[bytes]) -> str | None:
    """Returns the encoding of the first lines that are not ASCII."""
    sample = stream.read(_BLOCK_BYTES)
    while sample and sample.isascii():
        sample = stream.read(_BLOCK_BYTES)
    if b"\0" not in sample:  # A block of UTF-16 is whole, and one of UTF-8 may end in a character.
        sample += stream.readline(_BLOCK_BYTES)
    # These options turn off the test for natural prose, which valid UTF-8 tables can fail.
    match = charset_normalizer.from_bytes(
        sample,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        cp_isolation=_CANDIDATES,
        preemptive_behaviour=False,
    ).best()
    return None if match is None else match.encoding


class Decoded(NamedTuple):
    """A file's text, and `TextFile.assumed`."""

    text: str
    assumed: str | None


def decode(raw: bytes, charset: str | None = None) -> Decoded:
    """Decodes bytes with the encoding that the user stated, or else with a detected one.

    >>> decode("café".encode("cp1252"))
    Decoded(text='café', assumed='cp1252')
    """
    file = TextFile(io.BytesIO(raw), charset)
    return Decoded("".join(file.blocks()), file.assumed)


def encoding_notices(
    assumed: str | None, files: Sequence[str] = (), *, can_be_set: bool = True
) -> list[Notice]:
    """Tells the user which encoding was assumed, if one was."""
    if assumed is None:
        return []
    text = f"Assumed the encoding {assumed}. If that is wrong, save the file as UTF-8."
    if can_be_set:
        text = (
            f"Assumed the encoding {assumed} for {some(files) or 'the file'}, as the bytes are not "
            "valid UTF-8. If letters look wrong, set data.encoding to override it."
        )
    return [note("assumed_encoding", text, encoding=assumed, files=list(files))]
