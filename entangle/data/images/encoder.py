"""Records that are images."""

import dataclasses
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar, Literal

import numpy as np
from PIL import Image

from entangle.data.archives import ARCHIVE_SUFFIXES, is_image, list_files, printable
from entangle.data.array_encoder import array_of, holds_array
from entangle.data.arrays import as_images
from entangle.data.dataset import counting
from entangle.data.encoder import Chunk, Encoder, Notes, as_path
from entangle.data.images.pixels import Resizing, decode_as
from entangle.errors import UsageError
from entangle.messages import errors_naming, note

#: Each image's name, and its path or its bytes.
Files = list[tuple[str, Path | bytes]]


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
        pixels = decode_as(distinct, self.shape, self.resizing, notes)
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
