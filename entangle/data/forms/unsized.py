"""Arrays or images whose shape a folder does not record, as those from release 0.1.0 do not."""

import dataclasses
import math
from typing import Any

import numpy as np

from entangle.data.arrays import as_images
from entangle.data.forms.array import ArrayForm, array_of, holds_array
from entangle.data.forms.base import Notes, as_path
from entangle.data.forms.image import ImageForm, image_files
from entangle.data.images.pixels import usual_shape
from entangle.data.images.reader import is_image
from entangle.data.listing import ARCHIVE_SUFFIXES
from entangle.errors import UsageError


@dataclasses.dataclass(frozen=True)
class Unsized:
    """What the weights and the config tell of the inputs.

    Attributes:
        values: How many numbers a record has.
        channels: How many channels an image has.
        image_size: The side to which the training images were resized.
    """

    values: int | None = None
    channels: int | None = None
    image_size: int | None = None

    def form_for(self, rows: Any, notes: Notes) -> ArrayForm | ImageForm:
        """Returns the form that training would have given these records, or None of them."""
        if self.image_size and (self.channels or self.values):
            return self._images(self.image_size, self.image_size, 3)
        if rows is None or _is_table(rows):
            if not self.values:
                raise UsageError(
                    "The folder does not record the shape of its inputs. Give images or an array "
                    "like those that it was trained on; to an export, as its example."
                )
            return ArrayForm((self.values,))
        if files := image_files(rows, notes):
            height, width, channels = usual_shape(dict(files), self.image_size)
            notes.add(
                "The folder does not record the size of its training images, so it was taken to "
                f"be {width}×{height} pixels, the most common size of these."
            )
            return self._images(height, width, channels)
        inputs = array_of(rows)
        if inputs.dtype == np.uint8 and inputs.ndim in (3, 4):
            return self._images(*as_images(inputs[:1])[0].shape[1:])
        is_flat = self.values and math.prod(inputs.shape[1:]) != self.values
        return ArrayForm((self.values,) if self.values and is_flat else inputs.shape[1:] or (1,))

    def _images(self, height: int, width: int, channels: int) -> ImageForm:
        if self.values in (height * width, 3 * height * width):
            channels = self.values // (height * width)
        return ImageForm((height, width, self.channels or channels))


def _is_table(rows: Any) -> bool:
    if not (path := as_path(rows)) or path.is_dir():
        return False
    name = path.name.lower()
    return not (holds_array(path) or is_image(name) or name.endswith(ARCHIVE_SUFFIXES))
