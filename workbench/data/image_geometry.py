"""Where a resized image lies in a model's input, and the mapping back to the original image."""

from typing import NamedTuple

import numpy as np

type Size = tuple[int, int]  # width and height, in pixels


class ImageGeometry(NamedTuple):
    """How an image was resized for a model input.

    Attributes:
        image_size: The size of the original image, after its EXIF rotation.
        input_size: The size of the model input.
        scaled_size: The size of the whole image at the input's scale. It is less than `input_size`
            on the padded axis of a letterbox, and more on the cut axis of a crop.
    """

    image_size: Size
    input_size: Size
    scaled_size: Size

    @classmethod
    def from_resize(cls, image_size: Size, input_size: Size, resize: str) -> ImageGeometry:
        """Return the geometry for a `resize` of "stretch", "letterbox" or "crop"."""
        if resize == "stretch":
            return cls(image_size, input_size, input_size)
        ratios = (target / size for target, size in zip(input_size, image_size, strict=True))
        ratio = min(ratios) if resize == "letterbox" else max(ratios)
        width, height = (max(round(size * ratio), 1) for size in image_size)
        return cls(image_size, input_size, (width, height))

    @property
    def offset(self) -> tuple[int, int]:
        """The input pixel (x, y) of the image's top left corner. It is negative for a crop."""
        x, y = (int((a - b) / 2) for a, b in zip(self.input_size, self.scaled_size, strict=True))
        return x, y

    def map_to_image(self, points: np.ndarray) -> np.ndarray:
        """Convert points [..., (x, y)] from fractions of the input to fractions of the image."""
        return np.asarray((points * self.input_size - self.offset) / self.scaled_size)

    def map_to_input(self, points: np.ndarray) -> np.ndarray:
        """Convert points [..., (x, y)] from fractions of the image to fractions of the input."""
        return np.asarray((points * self.scaled_size + self.offset) / self.input_size)

    def resample_mask(self, mask: np.ndarray, fill_value: int) -> np.ndarray:
        """Resample `mask`, which covers the input, to `image_size` by nearest neighbour.

        Pixels of the image that a crop left out get `fill_value`.
        """
        indices = []
        for axis, (size, mask_size) in enumerate(
            zip(self.image_size, mask.shape[::-1], strict=True)
        ):
            centers = (np.arange(size) + 0.5)[:, None] / size
            positions = np.floor(self.map_to_input(centers)[:, axis] * mask_size).astype(np.intp)
            indices.append(positions.clip(-1, mask_size) + 1)
        padded = np.pad(mask, 1, constant_values=fill_value)
        return padded.take(indices[1], axis=0).take(indices[0], axis=1)
