"""Decodes images and brings them to one size: for training, and for prediction."""

import collections
import contextlib
import dataclasses
import io
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from entangle.data.archives import ARCHIVE_SUFFIXES, is_image, list_files, printable
from entangle.data.array_encoder import array_of, holds_array
from entangle.data.arrays import as_images
from entangle.data.dataset import counting
from entangle.data.encoder import Chunk, Encoder, Notes, as_path
from entangle.data.limits import require_count, require_decoded, require_memory, require_shape
from entangle.errors import UsageError
from entangle.messages import Notice, counted, errors_naming, note

# Naming the formats keeps Pillow from those, like EPS, that run another program.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_READ_ERRORS = (OSError, ValueError, SyntaxError, EOFError, TypeError)
_BYTES_TO_DECODE_A_PIXEL = 12
_SHRINK = "Set data.image_size to a smaller size, such as 32, or keep fewer images."
#: Each image's name, and its path or its bytes.
Files = list[tuple[str, Path | bytes]]


@dataclasses.dataclass(frozen=True)
class Resizing:
    """How an image of any size becomes an RGB image of one size.

    Attributes:
        shorter_side: The image is scaled until its shorter side is this long, and cropped at the
            center. With None, it is stretched.
        filter: The name of Pillow's resampling filter.
        rounds_to_even: Whether a margin of a half pixel is rounded to an even number, as `timm`
            does, and not down.
    """

    height: int
    width: int
    shorter_side: int | None
    filter: str
    rounds_to_even: bool = False

    def __post_init__(self) -> None:
        if self.filter not in Image.Resampling.__members__:
            raise ValueError(f"Pillow has no filter {self.filter!r}")

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of a resized image's pixels."""
        return self.height, self.width, 3

    def to_side(self, side: int) -> "Resizing":
        """Returns the same steps for a square of another size, which shows as much of an image."""
        shorter = self.shorter_side and self.shorter_side * side // min(self.height, self.width)
        return dataclasses.replace(self, height=side, width=side, shorter_side=shorter)

    def apply(self, image: Image.Image) -> Image.Image:
        """Resizes one image."""
        resample = Image.Resampling[self.filter]
        if not self.shorter_side:
            return image.resize((self.width, self.height), resample)
        width, height = (self.shorter_side * side // min(image.size) for side in image.size)
        require_memory(4 * width * height, "Scaling a very narrow image", "Crop or remove it.")
        margins = (width - self.width) / 2, (height - self.height) / 2
        left, top = (round(margin) if self.rounds_to_even else int(margin) for margin in margins)
        scaled = image.resize((width, height), resample)
        return scaled.crop((left, top, left + self.width, top + self.height))

    def apply_to_all(self, images: np.ndarray) -> np.ndarray:
        """Resizes `[images, height, width, channels]` bytes."""
        if images.dtype != np.uint8 or images.shape[3] not in (1, 3):
            raise UsageError(
                f"A pretrained model takes gray or RGB pixels from 0 to 255, and these are "
                f"{images.dtype} with {images.shape[3]} channels. Give them as uint8."
            )
        what = f"Holding {len(images):,} images of {self.width}×{self.height} pixels"
        remedy = "Set data.image_size to a smaller size, such as 64, or keep fewer images."
        require_memory(len(images) * self.height * self.width * 3, what, remedy)
        resized = np.empty((len(images), *self.shape), np.uint8)
        for index, pixels in enumerate(images):
            image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
            resized[index] = np.asarray(self.apply(image.convert("RGB")))
        return resized

    def in_words(self) -> str:
        """Says what `apply` does, as an instruction."""
        how = f"with Pillow's filter {self.filter}"
        size = f"{self.width}×{self.height} pixels"
        if not self.shorter_side:
            return f"stretch it to {size} {how}"
        return f"scale its shorter side to {self.shorter_side} {how}, and keep the central {size}"


class _Header(NamedTuple):
    size: tuple[int, int]  # Width and height, once upright.
    gray: bool
    is_16_bit: bool
    transparent: bool
    rotated: bool


def decode_images(
    files: Mapping[str, Path | bytes], image_size: int | None, resizing: Resizing | None = None
) -> tuple[np.ndarray, list[Notice]]:
    """Decodes images into one `[N, H, W, C]` array, with notices of what was converted."""
    notes = Notes()
    if resizing:
        return _decode_as(files, resizing.shape, resizing, notes), list(notes.notices)
    if image_size is not None and image_size < 1:
        raise UsageError(f"data.image_size is {image_size}. Give a side in pixels, such as 32.")
    headers = _read_headers(files, (image_size, image_size) if image_size else None)
    reason = "" if image_size else ", the most common size; data.image_size sets another"
    pixels = _decode(files, headers, _shape_for(headers, image_size), notes, reason)
    return pixels, list(notes.notices)


def _decode_as(
    files: Mapping[str, Path | bytes],
    shape: tuple[int, ...],
    resizing: Resizing | None,
    notes: Notes,
) -> np.ndarray:
    """Decodes images to one `(H, W, C)`."""
    headers = _read_headers(files, (shape[1], shape[0]))
    return _decode(files, headers, shape, notes, resizing=resizing)


def usual_shape(files: Mapping[str, Path | bytes], image_size: int | None) -> tuple[int, int, int]:
    """Returns the `(H, W, C)` that `decode_images` would give."""
    return _shape_for(_read_headers(files, (1, 1)), image_size)


def _shape_for(headers: list[_Header], image_size: int | None) -> tuple[int, int, int]:
    sizes = collections.Counter(header.size for header in headers)
    width, height = (image_size, image_size) if image_size else _usual(sizes)
    return height, width, 1 if all(header.gray for header in headers) else 3


def _decode(
    files: Mapping[str, Path | bytes],
    headers: list[_Header],
    shape: tuple[int, ...],
    notes: Notes,
    reason: str = "",
    resizing: Resizing | None = None,
) -> np.ndarray:
    height, width, channels = shape
    _require_room((len(files), height, width, channels))
    pixels = np.empty((len(files), *shape), np.uint8)
    gray = channels == 1
    for index, (name, file) in enumerate(files.items()):
        with _opened(name, file) as image:
            ImageOps.exif_transpose(image, in_place=True)
            plain = _as_8_bit(image, "L" if gray else "RGB")
            if resizing:
                plain = resizing.apply(plain)
            elif plain.size != (width, height):
                plain = plain.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3)
            pixels[index] = np.asarray(plain).reshape(shape)

    def count(code: str, template: str, flags: Iterable[bool]) -> None:
        notes.count(code, template, "image", sum(flags))

    text = f"Resized {{}} to {width}×{height} pixels{reason}."
    count("resized_images", text, (header.size != (width, height) for header in headers))
    text = f"Converted {{}} from {'RGB to gray' if gray else 'gray to RGB'}."
    count("recolored_images", text, (header.gray != gray for header in headers))
    count("rescaled_images", "Scaled {} from 16 to 8 bits.", (h.is_16_bit for h in headers))
    text = "Put {} with transparency on white."
    count("flattened_images", text, (header.transparent for header in headers))
    text = "Turned {} upright by the EXIF orientation."
    count("rotated_images", text, (header.rotated for header in headers))
    return pixels


def _read_headers(files: Mapping[str, Path | bytes], size: tuple[int, int] | None) -> list[_Header]:
    """Checks the sizes first, as Pillow decodes a whole PNG to find its orientation or palette."""
    sizes: collections.Counter[tuple[int, int]] = collections.Counter()
    channels = 1
    for name, file in files.items():
        with _opened(name, file) as image:
            require_count(image.width * image.height, "pixels", "Shrink or remove the image.")
            sizes[image.size] += 1
            channels = 3 if image.mode in ("RGB", "RGBA", "CMYK") else channels
    stored = sum(len(f) if isinstance(f, bytes) else f.stat().st_size for f in files.values())
    require_decoded(sum(width * height * n for (width, height), n in sizes.items()), stored)
    width, height = size or _usual(sizes)
    _require_room((len(files), height, width, channels))
    largest = max(width * height for width, height in sizes)
    require_memory(_BYTES_TO_DECODE_A_PIXEL * largest, "Decoding the largest image", "Shrink it.")
    return [_read_header(name, file) for name, file in files.items()]


def _usual(sizes: collections.Counter[tuple[int, int]]) -> tuple[int, int]:
    # Of equally common sizes the smallest wins, which invents the fewest pixels.
    return min(sizes, key=lambda size: (-sizes[size], size[0] * size[1]))


def _require_room(shape: tuple[int, int, int, int]) -> None:
    count, height, width, channels = shape
    require_shape(shape, _SHRINK)
    what = f"Holding {counted(count, 'image')} of {width}×{height} pixels"
    require_memory(count * height * width * channels, what, _SHRINK)


@contextlib.contextmanager
def _opened(name: str, file: Path | bytes) -> Iterator[Image.Image]:
    with (
        errors_naming(name),
        io.BytesIO(file) if isinstance(file, bytes) else file.open("rb") as stream,
    ):
        try:
            yield Image.open(stream, formats=_FORMATS)
        except UsageError:
            raise
        except Image.DecompressionBombError as error:
            raise UsageError("The image has too many pixels. Shrink or remove it.") from error
        except _READ_ERRORS as error:
            cause = "" if isinstance(error, Image.UnidentifiedImageError) else f" ({error})"
            raise UsageError(
                f"The file is truncated, damaged or not an image{cause}. Replace or remove it."
            ) from error


def _read_header(name: str, file: Path | bytes) -> _Header:
    with _opened(name, file) as image:
        width, height = image.size
        orientation = image.getexif().get(ExifTags.Base.Orientation)
        # Pillow already gives a TIFF's size upright.
        sideways = orientation in (5, 6, 7, 8) and image.format != "TIFF"
        return _Header(
            size=(height, width) if sideways else (width, height),
            gray=_is_gray(image),
            is_16_bit=image.mode.startswith("I"),
            transparent=image.has_transparency_data,
            rotated=orientation in range(2, 9),
        )


def _is_gray(image: Image.Image) -> bool:
    if image.mode in ("P", "PA"):
        palette = image.getpalette() or []
        return palette[0::3] == palette[1::3] == palette[2::3]
    return Image.getmodebase(image.mode) == "L"


def _as_8_bit(image: Image.Image, mode: str) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips at 255, which turns most 16-bit images white.
        values = np.asarray(image)
        if image.mode == "F" or values.min() < 0 or values.max() > 65535:
            raise UsageError(
                "The pixels are floats, negative or wider than 16 bits, so their range is "
                "unknown. Save the image with 8 or 16 bits, or all images as floats in an .npz."
            )
        image = Image.fromarray(np.rint(values / 257).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


@dataclasses.dataclass(frozen=True)
class ImageEncoder(Encoder):
    """Images of one height, width and number of channels, perhaps by a model's own `resizing`."""

    dtype: ClassVar[str] = "uint8"

    shape: tuple[int, ...]
    kind: Literal["image"] = "image"
    resizing: Resizing | None = None

    def read(self, rows: object, notes: Notes, folder: Path) -> Iterator[Chunk]:
        files = image_files(rows, notes)
        if files is not None:
            for part, share in self.slices(len(files)):
                names = [printable(name) for name, _ in files[part]]
                yield Chunk(self._decode(files[part], notes), share, names)
            return
        pixels = self._as_batch(array_of(rows))
        for part, share in self.slices(len(pixels)):
            images, changes = as_images(_as_bytes(pixels[part]))
            if changes:
                text = "Moved the images' channels last, from NCHW to NHWC."
                notes.add(note("moved_channels", text))
            fits = images.shape[1:] == self.shape and not self.resizing
            yield Chunk(images if fits else self._fit(images, notes), share)

    def in_words(self) -> str:
        height, width = self.shape[:2]
        channels = self.shape[-1]
        colors = {1: "gray (Pillow's mode `L`)", 3: "RGB"}.get(channels, f"{channels} channels")
        resizing = (
            f"If it is not {width} pixels wide and {height} high, resize it as Pillow's "
            f"`resize(({width}, {height}), BICUBIC, reducing_gap=3)` does"
        )
        resizing = f"Then {self.resizing.in_words()}" if self.resizing else resizing
        return (
            "Turn each image upright by its EXIF orientation, put any transparency on white, and "
            f"convert it to 8-bit {colors}. {resizing}. "
            "Give the pixels from 0 to 255, with the channels last. The model scales them itself."
        )

    def _decode(self, files: Files, notes: Notes) -> np.ndarray:
        if len(self.shape) != 3 or self.shape[2] not in (1, 3):
            raise UsageError(f"The model takes uint8 arrays of shape {self.shape}. Pass those.")
        distinct = dict(files)
        pixels = _decode_as(distinct, self.shape, self.resizing, notes)
        position = {name: index for index, name in enumerate(distinct)}
        return pixels[[position[name] for name, _ in files]]

    def _as_batch(self, pixels: np.ndarray) -> np.ndarray:
        has_channels = pixels.ndim == 3 and pixels.shape[2] <= 4
        is_one = pixels.ndim == 2 or (has_channels and pixels.shape[1:] != self.shape[:2])
        pixels = pixels[None] if is_one or pixels.shape == self.shape else pixels
        if pixels.ndim not in (3, 4) or not all(pixels.shape[1:]):
            raise UsageError(
                f"The images have shape {pixels.shape}. Give [images, height, width, channels], "
                f"where each is ideally {self.shape}."
            )
        return pixels

    def _fit(self, images: np.ndarray, notes: Notes) -> np.ndarray:
        """Converts arrays of another shape exactly as their files would be."""
        if images.shape[3] > 4:
            raise UsageError(f"The images have {images.shape[3]} channels. Give {self.shape[2]}.")
        planes = images[..., 0] if images.shape[3] == 1 else images
        files: Files = [(str(i), _encoded(Image.fromarray(x))) for i, x in enumerate(planes)]
        return self._decode(files, notes)


def image_files(rows: object, notes: Notes) -> Files | None:
    """Lists a folder, an archive, one image or a list of images. It returns None for arrays."""
    path = as_path(rows)
    if path and holds_array(path):
        return None
    if path and (path.is_dir() or path.name.lower().endswith(ARCHIVE_SUFFIXES)):
        with errors_naming(path):
            files, skipped = list_files(path, is_image)
            if not files:
                raise UsageError("Found no images. Pass a folder or an archive that has some.")
        notes.add(*counting("skipped_files", "Skipped {}", "hidden or non-image file", skipped))
        return list(files.items())
    items = rows if isinstance(rows, list | tuple) else [rows]
    listed: Files = []
    for index, item in enumerate(items):
        if isinstance(item, Image.Image):
            listed.append((f"image {index}", _encoded(item)))
        elif isinstance(item, str | os.PathLike):
            listed.append((str(item), Path(item).expanduser()))
        else:
            return None
    return listed


def _encoded(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image = image.convert("RGB") if image.mode in ("CMYK", "YCbCr", "HSV") else image
    image.save(file, "TIFF" if image.mode in ("I", "F") else "PNG", exif=image.getexif())
    return file.getvalue()


def _as_bytes(pixels: np.ndarray) -> np.ndarray:
    if pixels.dtype.kind not in "iu" or pixels.min() < 0 or pixels.max() > 255:
        raise UsageError(
            f"The pixels are {pixels.dtype}, and the model takes whole numbers from 0 to 255. "
            "Convert them, as in (255 * pixels).round().astype('uint8')."
        )
    return pixels.astype(np.uint8)
