"""What is too large is refused before it is unpacked, parsed or decoded."""

import bz2
import gzip
import io
import lzma
import tarfile
import types
import zipfile

import numpy as np
import psutil
import pytest
from PIL import Image, PngImagePlugin

from entangle.data.arrays import from_arrays
from entangle.data.limits import LIMITS, require_memory
from entangle.data.outputs import check_outputs
from entangle.data.sources import reader_for
from entangle.errors import UsageError
from entangle.messages import errors_naming

REPETITIVE = b"x,label\n" + b"1,a\n2,b\n" * 2**18


def zipped(members):
    with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return out.getvalue()


def tarred(name):
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w:gz") as archive:
        member = tarfile.TarInfo(name)
        member.size = len(REPETITIVE)
        archive.addfile(member, io.BytesIO(REPETITIVE))
    return out.getvalue()


PACKERS = {
    "t.csv.gz": lambda: gzip.compress(REPETITIVE),
    "t.csv.bz2": lambda: bz2.compress(b"0" * 2**21),
    "t.csv.xz": lambda: lzma.compress(REPETITIVE, preset=0),
    "t.zip": lambda: zipped({"t.csv": REPETITIVE}),
    "t.xlsx": lambda: zipped({"xl/sharedStrings.xml": REPETITIVE}),
    "images.zip": lambda: zipped({"a/1.bmp": REPETITIVE, "b/1.bmp": REPETITIVE}),
    "t.tar.gz": lambda: tarred("t.csv"),
    "skipped.tar.gz": lambda: tarred("video.mp4"),
}


@pytest.mark.parametrize("name", PACKERS)
def test_a_file_that_unpacks_to_something_huge(tmp_path, monkeypatch, name):
    monkeypatch.setitem(LIMITS, "unpacked bytes", 2**20)
    (tmp_path / name).write_bytes(PACKERS[name]())
    with pytest.raises(UsageError, match=r"limit is 1 MiB, or 100 times its own size"):
        reader_for(str(tmp_path / name))()


def test_ordinary_compression_may_pass_that_size(read, monkeypatch):
    monkeypatch.setitem(LIMITS, "unpacked bytes", 10)
    assert len(read(gzip.compress(REPETITIVE[:408]), "t.csv.gz").rows) == 100


@pytest.mark.parametrize(
    ("available", "limit", "message"),
    [(2**40, 10**6, "2,000,000 pixels.*limit is 1,000,000"), (10**6, 10**9, "Holding 2 images")],
)
def test_huge_images_are_refused_undecoded(
    tmp_path, monkeypatch, limit_memory, available, limit, message
):
    for name in "ab":
        (tmp_path / name).mkdir()
        Image.new("1", (1000, 1000)).save(tmp_path / name / "1.png")
    monkeypatch.setitem(LIMITS, "decoded pixels", limit)
    monkeypatch.setattr(PngImagePlugin.PngImageFile, "load", lambda _: pytest.fail("decoded"))
    limit_memory(available)
    with pytest.raises(UsageError, match=message):
        reader_for(str(tmp_path))()


@pytest.mark.parametrize("newline", ["\n", "\r"])
def test_the_longest_line(read, monkeypatch, newline):
    monkeypatch.setitem(LIMITS, "characters in a line", 8)
    assert len(read(newline.join(["x,label", "123456,a", "2,b"])).rows) == 2
    with pytest.raises(UsageError, match=r"limit of 8 characters.*line of its own"):
        read(newline.join(["x,label", "1234567,a", "2,b"]))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.csv", "1,2,3\n"),
        ("t.json", '[{"a": 1}, {"b": 1}, {"c": 1}]'),
        ("t.json", '{"a": [1], "b": [1], "c": [1]}'),
        ("t.arff", "@relation r\n" + "@attribute a real\n" * 3),
    ],
)
def test_too_many_columns(read, monkeypatch, name, text):
    monkeypatch.setitem(LIMITS, "columns", 2)
    with pytest.raises(UsageError, match="3 columns, and the limit is 2"):
        read(text, name)


def test_too_many_classes(read):
    labels = np.arange(150_003) % 50_001
    message = "50,001 classes, and the limit is 50,000"
    with pytest.raises(UsageError, match=message):
        read("x,label\n" + "".join(f"1,{label}\n" for label in labels))
    with pytest.raises(UsageError, match=message):
        from_arrays(labels, labels)
    with pytest.raises(UsageError, match=message):
        check_outputs({"logits": np.ones((2, 50_001)), "labels": [0, 1], "membership": [0, 1]})


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_AS"), reason="The system has no such cap.")
def test_a_cap_on_the_address_space_counts(monkeypatch, limit_memory):
    limit_memory(2**40)
    monkeypatch.setattr(psutil.Process, "rlimit", lambda *_: (500 * 2**20, -1))
    used = types.SimpleNamespace(vms=400 * 2**20)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: used)
    require_memory(100 * 2**20, "Reading", "")
    with pytest.raises(UsageError, match="101 MiB of memory, and 100 MiB are available"):
        require_memory(101 * 2**20, "Reading", "")


def test_running_out_of_memory_names_the_file():
    with pytest.raises(UsageError, match=r"t\.csv: It does not fit"), errors_naming("t.csv"):
        raise MemoryError
