"""Image decoding, and conversion to a model input's size, channels and layout."""

import io
import struct
import sys
from functools import lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from workbench import limits
from workbench.data.image_geometry import ImageGeometry
from workbench.data.normalization import IMAGENET, Normalization, has_range
from workbench.errors import InputError
from workbench.graph import Tensor
from workbench.graph.tensor import format_shape
from workbench.utils.formatting import format_count
from workbench.utils.messages import format_option

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageCms import ImageCmsTransform

RESIZE_MODES = ("stretch", "letterbox", "crop")
CHANNEL_ORDERS = ("rgb", "bgr")
_RESIZE_VERBS = {"stretch": "resized", "letterbox": "letterboxed", "crop": "resized and cropped"}
_LETTERBOX_COLOR = "rgb(114, 114, 114)"  # as in YOLOv5, YOLOX and Ultralytics
_PREVIEW_SIDE = 640
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_MODE_NAMES = {"L": "grey", "RGB": "RGB", "RGBA": "RGBA"}


class ImageLayout(NamedTuple):
    """The image layout of an input tensor. A height or width of None is dynamic."""

    axes: str  # such as "NHWC" or "HW"
    height: int | None
    width: int | None
    channels: int


class ConvertedImage(NamedTuple):
    """An image that is fitted to an input, with a description of each conversion."""

    image: "Image"
    original: "Image"  # upright, and before the resize
    geometry: ImageGeometry
    conversions: list[str]


def is_image(value: object) -> bool:
    pillow = sys.modules.get("PIL.Image")  # no image can exist before Pillow is imported
    return pillow is not None and isinstance(value, pillow.Image)


def decode_image(data: bytes) -> "Image | None":
    """Return the image of a file, or None if Pillow does not recognize its format."""
    from PIL import Image, UnidentifiedImageError

    try:
        image = Image.open(io.BytesIO(data))
        limits.check("tensor_bytes", 4 * image.width * image.height, "the image's size in bytes")
        image.load()
    except UnidentifiedImageError:
        return None
    except Image.DecompressionBombError as error:
        raise InputError("the image has too many pixels. Reduce it first.") from error
    except (OSError, ValueError, SyntaxError, EOFError, IndexError, struct.error) as error:
        raise InputError(f"the image is damaged ({error}). Save or copy it again.") from error
    return image


def infer_image_layout(tensor: Tensor, is_channels_first: bool) -> ImageLayout | None:
    """Return the image layout of `tensor`, or None. `is_channels_first` resolves ambiguity."""
    candidates = {4: ["NHWC", "NCHW"], 3: ["HWC", "NHW", "CHW"], 2: ["HW"]}
    if is_channels_first:
        candidates[4].reverse()
    declared = tensor.signature or tensor.shape
    # A dynamic dimension whose size is 1 was never set.
    sizes = [None if d != n == 1 else n for d, n in zip(declared, tensor.shape, strict=True)]
    for axes in candidates.get(len(sizes), []):
        size = dict(zip(axes, sizes, strict=True))
        channels = size.get("C", 1)
        if channels is None or channels not in _MODES or (axes == "NHW" and size["N"] == 3):
            continue
        if {size["H"], size["W"]}.isdisjoint((0, 1)) and (axes != "HW" or None not in sizes):
            return ImageLayout(axes, size["H"], size["W"], channels)
    return None


def convert_image(image: "Image", layout: ImageLayout, resize: str = "stretch") -> ConvertedImage:
    """Convert `image` for `layout`. `resize` is one of `RESIZE_MODES`."""
    from PIL import ExifTags, Image, ImageOps

    if 0 in image.size:
        raise InputError("the image has no pixels. Check how it was cropped.")
    conversions = []
    mode = _MODES[layout.channels]
    icc_profile = image.info.get("icc_profile")
    try:
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            image = ImageOps.exif_transpose(image)
            conversions.append("turned upright")
        if image.mode.startswith(("I", "F")):
            image = _reduce_to_8_bits(image)
            conversions.append("reduced to 8 bits")
        if icc_profile and (converted := _convert_to_srgb(image, icc_profile)):
            image = converted
            conversions.append("converted to sRGB")
        if image.has_transparency_data and mode != "RGBA":
            image = image.convert("RGBA")
            if image.getchannel("A").getextrema() != (255, 255):
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
                conversions.append("laid on white")
        original = image
        if image.mode != mode:
            image = image.convert(mode)
            conversions.append(f"made {_MODE_NAMES[mode]}")
        size = (layout.width or image.width, layout.height or image.height)
        geometry = ImageGeometry.from_resize(image.size, size, resize)
        if size != image.size:
            verb = _RESIZE_VERBS["stretch" if geometry.scaled_size == size else resize]
            conversions.append(f"{verb} from {format_shape(image.size)} to {format_shape(size)}")
        return ConvertedImage(_resize_image(image, geometry), original, geometry, conversions)
    except (OSError, ValueError, SyntaxError, struct.error) as error:
        raise InputError(f"the image cannot be converted ({error}). Save it as PNG.") from error


def _resize_image(image: "Image", geometry: ImageGeometry) -> "Image":
    from PIL import Image

    size, resample = geometry.input_size, Image.Resampling.BILINEAR
    if geometry.scaled_size == size:
        return image.resize(size, resample)
    if geometry.scaled_size[0] < size[0] or geometry.scaled_size[1] < size[1]:
        canvas = Image.new(image.mode, size, _LETTERBOX_COLOR)
        canvas.paste(image.resize(geometry.scaled_size, resample), geometry.offset)
        return canvas
    corners = geometry.map_to_image(np.array([[0, 0], [1, 1]])) * image.size
    return image.resize(size, resample, tuple(corners.ravel().tolist()))


def make_preview(image: "Image") -> "Image":
    """Return a copy of `image` for display, with neither side above twice `_PREVIEW_SIDE`."""
    return image.convert("RGB").reduce(max(max(image.size) // _PREVIEW_SIDE, 1))


def _convert_to_srgb(image: "Image", icc_profile: bytes) -> "Image | None":
    """Return `image` in sRGB, or None if `icc_profile` requires no conversion."""
    mode = {"LA": "L", "P": "RGB", "PA": "RGB", "RGBA": "RGB"}.get(image.mode, image.mode)
    transform = _build_srgb_transform(icc_profile, mode)
    if transform is None:
        return None
    rgba = image.convert("RGBA") if image.has_transparency_data else None
    converted = transform.apply((rgba or image).convert(mode))
    if rgba:
        converted.putalpha(rgba.getchannel("A"))
    return converted


@lru_cache(maxsize=8)
def _build_srgb_transform(icc_profile: bytes, mode: str) -> "ImageCmsTransform | None":
    from PIL import ImageCms

    try:
        profile = ImageCms.getOpenProfile(io.BytesIO(icc_profile))
        if "srgb" in ImageCms.getProfileDescription(profile).lower():
            return None  # variants of sRGB differ only by rounding
        return ImageCms.buildTransform(profile, ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None  # damaged, or left over from another colour mode; viewers ignore it too


def _reduce_to_8_bits(image: "Image") -> "Image":
    """Scale 16-bit pixels to 8 bits. Pillow's own conversion would clip them."""
    from PIL import Image

    values = np.asarray(image)
    if values.dtype.kind == "f" or values.min() < 0 or values.max() > 65535:
        raise InputError("32-bit pixels have no defined range. Save the image with 8 or 16 bits.")
    if values.max() <= 255 and values.any():
        raise InputError(
            "the image has 16 bits or more, but no pixel is above 255, so it would be black. "
            "Save it with 8 bits, or pass an array."
        )
    return Image.fromarray(np.rint(values / 257).astype(np.uint8))


def convert_to_array(
    image: "Image",
    tensor: Tensor,
    layout: ImageLayout,
    normalization: Normalization,
    is_bgr: bool = False,
) -> np.ndarray:
    """Return a converted `image` in the dtype and layout of `tensor`, with a batch size of 1.

    A mean and a deviation are in the tensor's channel order, but ImageNet's follow their colours.
    """
    if len(normalization.mean) not in (1, layout.channels):
        raise InputError(
            f"the input has {format_count(layout.channels, 'channel')}, but the normalization has "
            f"{len(normalization.mean)}. Pass {format_option('normalize')} one mean and "
            "deviation for each channel."
        )
    pixels = np.asarray(image).reshape(1, image.height, image.width, layout.channels)
    if is_bgr:
        pixels = pixels[..., [2, 1, 0, 3][: layout.channels]]
        if normalization is IMAGENET:
            normalization = Normalization(IMAGENET.mean[::-1], IMAGENET.std[::-1])
    if len(normalization.mean) == 1 and has_range(tensor, normalization, 1.01 / 255):
        # One LSB per pixel level, as firmware does it; rounding would skip or repeat a level.
        values = pixels.astype(np.int16) + np.iinfo(tensor.dtype).min
    elif tensor.dtype.kind not in "iu":
        values = normalization.apply(pixels)
    elif tensor.quantization:
        values = tensor.quantization.quantize(normalization.apply(pixels), tensor.dtype)
    else:
        dtype_info = np.iinfo(tensor.dtype)
        values = np.rint(normalization.apply(pixels)).clip(dtype_info.min, dtype_info.max)
    return np.einsum(f"NHWC->{layout.axes}", values).astype(tensor.dtype, order="C")
