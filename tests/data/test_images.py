import io
import os
import shutil
import tarfile
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from entangle.data.images import reader as images
from entangle.data.images.encoder import Resizing, decode_images
from entangle.data.images.reader import find_classes
from entangle.data.limits import LIMITS
from entangle.data.sources import reader_for
from entangle.errors import UsageError
from entangle.messages import notes_among

NOISE = np.random.default_rng(0).integers(256, size=(40, 40, 3), dtype=np.uint8)


def encode(image, kind="PNG", **options):
    stream = io.BytesIO()
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(stream, kind, **options)
    return stream.getvalue()


def flat(color, mode="RGB", size=(4, 4)):
    return encode(Image.new(mode, size, color))


def read(path, **options):
    return reader_for(str(path))(**options)


def contents(data):
    return {k: (v.dtype, v.tolist()) if hasattr(v, "dtype") else v for k, v in vars(data).items()}


@pytest.fixture
def pets(tmp_path):
    files = {
        "train/dog/b.png": flat((4, 0, 0)),
        "train/dog/a.PNG": flat((3, 0, 0), size=(9, 5)),
        "train/chaton é/a.png": flat((2, 0, 0)),
        "test/dog/a.png": flat((1, 0, 0)),
        "test/chaton é/a.png": flat((0, 0, 9)),
        "train/dog/._a.png": b"fork",
        "train/dog/Thumbs.db": b"",
        "__MACOSX/train/dog/a.png": b"fork",
        ".DS_Store": b"",
        "README": b"Pets",
    }
    for name, content in files.items():
        path = tmp_path / "pets" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return tmp_path / "pets"


def test_reads_a_folder_in_path_order(pets):
    data = read(pets)
    assert (data.inputs.shape, data.inputs.dtype) == ((5, 4, 4, 3), np.uint8)
    assert data.inputs[:, 0, 0, 0].tolist() == [0, 1, 2, 3, 4]
    assert (data.classes, data.labels.tolist()) == (("chaton é", "dog"), [0, 1, 0, 1, 1])
    assert data.ids[[0, 3]].tolist() == ["test/chaton é/a.png", "train/dog/a.PNG"]
    joined, skipped, resized = notes_among(data.notices)
    assert joined == "Joined the splits 'test', 'train'."
    assert skipped.startswith("Skipped 5 hidden or non-image files: '.DS_Store', 'README'")
    assert resized.startswith("Resized 1 image to 4×4 pixels, the most common size")


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar", "bztar"])
def test_archive_reads_as_its_folder_does(pets, kind):
    os.link(pets / "test/dog/a.png", pets / "test/dog/hard.png")
    (pets / "train/dog/soft.png").symlink_to("../../test/dog/a.png")
    archive = shutil.make_archive(pets, kind, root_dir=pets)
    assert contents(read(archive)) == contents(read(pets))


def test_reads_a_windows_zip(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.ZIP", "w") as archive:
        archive.writestr("set\\10\\a.png", flat(7, "L"))
        archive.writestr("set\\2\\a.png", flat(9, "L"))
    data = read(tmp_path / "a.ZIP")
    assert (data.classes, data.labels.tolist()) == (("2", "10"), [1, 0])
    assert data.inputs[:, 0, 0].tolist() == [[7], [9]]


def test_follows_linked_folders_but_not_in_circles(pets):
    (pets / "train/dog/loop").symlink_to(pets / "train")
    (pets / "train/wolf").symlink_to(pets / "test/dog")
    assert read(pets / "train").labels.tolist() == [0, 1, 1, 2]


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar"])
def test_truncated_archive(pets, kind):
    (pets / "train/dog/z.png").write_bytes(encode(np.vstack([NOISE, NOISE[::-1] // 2] * 2)))
    archive = shutil.make_archive(pets, kind, root_dir=pets)
    length = (pets.parent / archive).stat().st_size - 4
    if kind == "tar":
        with tarfile.open(archive) as tar:
            length = tar.getmembers()[-1].offset  # Between two files, where tarfile sees no harm.
    for cut in (length, length // 2, 0):
        os.truncate(archive, cut)
        with pytest.raises(UsageError, match="archive is truncated or damaged"):
            read(archive)


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("share", [0, 0.01, 0.7])
def test_truncated_image_is_named(pets, kind, share):
    content = encode(NOISE, kind)
    (pets / "train/dog/cut.jpg").write_bytes(content[: int(share * len(content))])
    with pytest.raises(UsageError, match=r"train/dog/cut\.jpg: The file is truncated"):
        read(pets)


def test_converts_every_mode():
    palette = Image.new("P", (4, 4), 1)
    palette.putpalette([0, 0, 0, 10, 20, 30])
    deep = np.full((4, 4), 100 * 257, np.uint16)
    cases = [
        (flat(77, "L"), [77] * 3),
        (flat(1, "1"), [255] * 3),
        (encode(palette), [10, 20, 30]),
        (encode(palette, transparency=1), [255] * 3),
        (flat((0, 255, 0, 51), "RGBA"), [204, 255, 204]),
        (flat((9, 255), "LA"), [9] * 3),
        (encode(deep), [100] * 3),
        (encode(deep, "PPM"), [100] * 3),
        (encode(Image.new("CMYK", (4, 4), (255, 0, 0, 0)), "TIFF"), [0, 255, 255]),
    ]
    pixels, notes = decode_images({str(i): file for i, (file, _) in enumerate(cases)}, None)
    assert pixels[:, 0, 0].tolist() == [color for _, color in cases]
    assert notes_among(notes) == [
        "Converted 5 images from gray to RGB.",
        "Scaled 2 images from 16 to 8 bits.",
        "Put 3 images with transparency on white.",
    ]


@pytest.mark.parametrize("kind", ["GIF", "BMP", "PNG"])
def test_gray_palette_has_one_channel(kind):
    gray = NOISE[..., 0] // 64 * 50
    pixels, _ = decode_images({"a": encode(Image.fromarray(gray).convert("P"), kind)}, None)
    np.testing.assert_array_equal(pixels, gray[None, ..., None])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_turns_images_upright(kind):
    stored = np.zeros((8, 16), np.uint8)
    stored[:, :8] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    pixels, notes = decode_images({"a": encode(stored, kind, exif=exif, lossless=True)}, None)
    np.testing.assert_allclose(pixels[0, ..., 0], np.rot90(stored, -1), atol=2)
    assert notes_among(notes) == ["Turned 1 image upright by the EXIF orientation."]


@given(arrays(np.uint8, st.tuples(*[st.integers(1, 4)] * 3, st.sampled_from([1, 3]))))
def test_lossless_images_come_back_exactly(pixels):
    planes = pixels[..., 0] if pixels.shape[3] == 1 else pixels
    decoded, notes = decode_images({str(i): encode(x) for i, x in enumerate(planes)}, None)
    np.testing.assert_array_equal(decoded, pixels, strict=True)
    assert not notes


def test_refuses_float_pixels():
    with pytest.raises(UsageError, match="range is unknown"):
        decode_images({"a": encode(np.ones((2, 2), np.float32), "TIFF")}, None)


def test_checks_sizes_before_allocating(pets, limit_memory, monkeypatch):
    limit_memory(2**20)
    with pytest.raises(UsageError, match=r"5 images of 512×512 .* 4 MiB .*data\.image_size"):
        read(pets, image_size=512)
    with pytest.raises(UsageError, match="Extract the archive"):
        read(shutil.make_archive(pets, "tar", root_dir=pets))
    with pytest.raises(UsageError, match=r"data\.image_size is 0"):
        read(pets, image_size=0)
    monkeypatch.setitem(LIMITS, "pixels", 40)
    with pytest.raises(UsageError, match=r"a\.PNG: Found 45 pixels"):
        read(pets)


@pytest.mark.parametrize(
    ("paths", "classes"),
    [
        ("a/b/cat/1 a/b/dog/1 preview a/logo", "cat dog"),
        ("cat/old/1 cat/2 dog/1", "cat cat dog"),
        ("car/1 train/1", "car train"),
        ("car/images/1 train/images/1", "car train"),
        ("train/a/1 valid/a/1 valid/b/1 test/b/1", "a a b b"),
        ("seg_train/seg_train/a/1 seg_train/seg_train/b/1 seg_test/seg_test/a/1", "a b a"),
        ("Training/a/1 Training/b/1 Testing/1", "a b"),
        ("train/train/1 train/car/1 test/train/1", "train car train"),
    ],
)
def test_finds_classes(paths, classes):
    assert list(find_classes(paths.split()).of_file.values()) == classes.split()


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ("", "Found no images"),
        ("1 2", "No image is in a class folder"),
        ("train/1 test/1", "No image is in a class folder"),
        ("train/a/1 train/b/1 extra/a/1", "'extra' do not"),
        ("train/a/1 train/b/1 val/images/1", "none is a class of 'train'"),
    ],
)
def test_refuses_unclear_layouts(paths, message):
    with pytest.raises(UsageError, match=message):
        find_classes(paths.split())


def test_refuses_a_single_class(pets):
    shutil.rmtree(pets / "test/dog")
    with pytest.raises(UsageError, match="only the class 'chaton é'"):
        read(pets / "test")


def test_cache_serves_a_copy_without_decoding(pets, monkeypatch):
    first = read(pets)
    copy = shutil.copytree(pets, pets.with_name("copy"), copy_function=shutil.copy)
    monkeypatch.setattr(images, "decode_images", None)
    assert contents(read(copy)) == contents(first)


def test_cache_follows_content_names_options_and_version(pets, cache, monkeypatch):
    read(pets)
    path = pets / "test/dog/a.png"
    before = path.stat()
    path.write_bytes(flat((8, 0, 0)))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert read(pets).inputs[1, 0, 0, 0] == 8
    path.rename(pets / "test/chaton é/b.png")
    assert read(pets).labels[1] == 0
    assert read(pets, image_size=2).inputs.shape == (5, 2, 2, 3)
    monkeypatch.setattr("entangle.data.cache.FORMAT_VERSION", -1)
    read(pets)
    assert len(list(cache.iterdir())) == 5


def test_damaged_cache_is_rebuilt(pets, cache):
    expected = contents(read(pets))
    (entry,) = cache.iterdir()
    whole = entry.read_bytes()
    flips = (
        whole[:i] + bytes([whole[i] ^ 0x11]) + whole[i + 1 :] for i in range(0, len(whole), 41)
    )
    for damaged in (*flips, b"", whole[:-30]):
        entry.write_bytes(damaged)
        assert contents(read(pets)) == expected
    assert entry.stat().st_size == len(whole)


def test_unwritable_cache_is_ignored(pets, monkeypatch):
    monkeypatch.setenv("ENTANGLE_CACHE", str(pets / "README"))
    assert len(read(pets).labels) == 5


@pytest.mark.parametrize(("rounds_to_even", "first"), [(False, 1), (True, 2)])
def test_a_central_crop_rounds_half_a_pixel_as_the_models_library_does(rounds_to_even, first):
    columns = np.broadcast_to(np.arange(5, dtype=np.uint8)[:, None], (1, 2, 5, 1))
    cropped = Resizing(2, 2, 2, "NEAREST", rounds_to_even).apply_to_all(columns)
    assert cropped[0, 0].tolist() == [[first] * 3, [first + 1] * 3]
