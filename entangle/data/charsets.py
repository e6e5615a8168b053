"""Turns the bytes of a text file into text, for every reader of such files."""

import codecs
import math
from collections.abc import Sequence
from typing import IO, NamedTuple

import charset_normalizer

from entangle.errors import UsageError
from entangle.messages import some

# Offered more code pages, the library often picks a wrong one for a table that is mostly digits.
_CANDIDATES = ["utf_8", "utf_16", "utf_32", "cp1252"]
_BLOCK_BYTES = 2**20
_REMEDY = "Set data.encoding to the file's encoding, such as cp1251, gbk or utf-16-le."


class Decoded(NamedTuple):
    """A file's text, and the encoding that was assumed if the file is not Unicode."""

    text: str
    assumed: str | None


def decode(raw: bytes, charset: str | None = None) -> Decoded:
    """Decodes bytes with the encoding that the user stated, or else with a detected one.

    >>> decode("café".encode("cp1252"))
    Decoded(text='café', assumed='cp1252')

    Raises:
        UsageError: If `charset` is unknown or does not fit, or the bytes are not text.
    """
    if charset is None:
        match = _detect(raw)
        if match is None:
            raise UsageError(f"The file is not text in UTF-8, UTF-16 or Windows-1252. {_REMEDY}")
        text, assumed = str(match), None if match.encoding.startswith("utf") else match.encoding
    else:
        text, assumed = _decode_as(raw, charset), None
    if "\0" in text:
        raise UsageError(
            f"The file has NUL characters, so it is not text or is in another encoding. {_REMEDY}"
        )
    if text.startswith("ï»¿"):  # How Windows-1252 and Latin-1 spell UTF-8's byte-order mark.
        raise UsageError(
            f"The file is marked as UTF-8, but was read as {charset or assumed}. "
            "Set data.encoding to utf-8, which also finds any damaged line."
        )
    return Decoded(text.removeprefix("\ufeff"), assumed)


def charset_of(stream: IO[bytes], usual: str | None) -> tuple[str, list[str]]:
    """Returns the encoding of a file of any size, and the note to give if it was assumed.

    It is told from the first lines that are not ASCII. Unless those are Unicode, it is `usual`.
    """
    sample = b""
    while sample.isascii() and b"\0" not in sample and (block := stream.read(_BLOCK_BYTES)):
        # A block of UTF-16 is whole as it is, and one of UTF-8 may end within a character.
        sample = block if b"\0" in block else block + stream.readline(_BLOCK_BYTES)
    match = _detect(sample)
    if match is not None and match.encoding.startswith("utf") and "\0" not in str(match):
        return "utf-8-sig" if match.encoding == "utf_8" else match.encoding, []
    if usual and not usual.lower().startswith("utf"):
        return usual, []
    if match is None or b"\0" in sample or sample.startswith(codecs.BOM_UTF8):
        raise UsageError(
            "The file has NUL characters, or bytes that fit no known encoding. Save it as UTF-8."
        )
    note = f"Assumed the encoding {match.encoding}. If that is wrong, save the file as UTF-8."
    return match.encoding, [note]


def _detect(raw: bytes) -> charset_normalizer.CharsetMatch | None:
    # These options turn off the test for natural prose, which valid UTF-8 tables can fail.
    return charset_normalizer.from_bytes(
        raw,
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        cp_isolation=_CANDIDATES,
        preemptive_behaviour=False,
    ).best()


def encoding_notes(assumed: str | None, files: Sequence[str] = ()) -> list[str]:
    """Returns the note that tells the user which encoding was assumed, if one was."""
    if assumed is None:
        return []
    return [
        f"Assumed the encoding {assumed} for {some(files) or 'the file'}, as the bytes are not "
        "valid UTF-8. If letters look wrong, set data.encoding to override it."
    ]


def _decode_as(raw: bytes, charset: str) -> str:
    try:
        return raw.decode(charset)
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(charset, "replace").count("\n") + 1
        raise UsageError(
            f"data.encoding is {charset!r}, but line {line} is not valid in that encoding. "
            "Set it to the encoding that the file was saved in, or repair the line."
        ) from error
    except (LookupError, ValueError) as error:
        raise UsageError(
            f"data.encoding is {charset!r}, which is not a known text encoding. "
            "Use a name such as utf-8, cp1252 or shift_jis."
        ) from error
