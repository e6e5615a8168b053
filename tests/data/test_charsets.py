import io

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from entangle.data.charsets import TextFile, decode
from entangle.errors import UsageError


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(
    text=st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff")),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
@example(text="x,label\n0,ÄÖ\n1,ß\n", encoding="utf-8")
@example(text="# coding: cp1252\né", encoding="utf-8")
@example(text="\x1b[1mé", encoding="utf-8-sig")
def test_valid_unicode_is_never_taken_for_anything_else(text, encoding):
    assert decode(text.encode(encoding)) == (text, None)


def test_other_bytes_are_assumed_to_be_windows_1252():
    assert decode(b"5 \x80, caf\xe9") == ("5 €, café", "cp1252")


def test_a_stated_encoding_drops_the_byte_order_mark():
    assert decode(b"\xef\xbb\xbfa", "utf-8") == ("a", None)
    assert decode(b"\xff\xfea\0", "utf-16-le") == ("a", None)


@pytest.mark.parametrize(
    ("raw", "charset", "message"),
    [
        (b"a", "utf-9", "'utf-9', which is not a known text encoding"),
        (b"a", "base64", "not a known text encoding"),
        (b"a\nb\ncaf\xe9\n", "utf-8", "line 3 is not valid"),
        (b"a\0b\0", "cp1252", "NUL characters"),
        (b"a\0b\0", None, "NUL characters"),
        (b"\x81\x40", None, "not text in UTF-8"),
        (b"\xef\xbb\xbfa", "latin-1", "marked as UTF-8, but was read as latin-1"),
        (b"\xef\xbb\xbfcaf\xe9", None, "marked as UTF-8"),
    ],
)
def test_bytes_that_do_not_fit_are_refused_with_the_field_to_set(raw, charset, message):
    with pytest.raises(UsageError, match=message) as caught:
        decode(raw, charset)
    assert "data.encoding" in str(caught.value)


def test_a_file_that_changes_its_encoding_late_is_refused_with_the_line(monkeypatch):
    monkeypatch.setattr("entangle.data.charsets._BLOCK_BYTES", 16)
    raw = "thé\n".encode() * 20 + "thé\n".encode("cp1252")
    with pytest.raises(UsageError, match="on line 21 goes on in another"):
        list(TextFile(io.BytesIO(raw)).blocks())
