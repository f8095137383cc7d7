"""Pairs each input file with a file of the same name that holds its mask or its true output."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from workbench.data import images
from workbench.data.annotations.base import AnnotatedDataset
from workbench.data.annotations.layout import Split
from workbench.data.datasets import Sample
from workbench.data.labels import read_labels
from workbench.errors import InputError

_MASK_SUFFIX = "_mask"
_EXTENSIONS = (".png", ".npy", ".bmp", ".tif", ".tiff", ".gif", ".jpg", ".jpeg", ".webp")
_CLASS_FILE = "_classes.csv"  # Roboflow's table of pixel values and names


def pair_files(split: Split, target_directory: Path, description: str) -> AnnotatedDataset | None:
    """Label each input with `NAME.*` or `NAME_mask.*` in `target_directory`, if any has one."""
    is_shared = split.directory.resolve() == target_directory.resolve()
    suffixes = [_MASK_SUFFIX] if is_shared else ["", _MASK_SUFFIX]

    # Without this check, each input of a data set of another kind would be tried with every name.
    target_paths = Split(target_directory).walk_inputs()
    if not any(path.stem.endswith(_MASK_SUFFIX) or not is_shared for path in target_paths):
        return None

    def iterate_samples() -> Iterator[Sample]:
        for path in split.walk_inputs():
            if not (is_shared and path.stem.endswith(_MASK_SUFFIX)):
                name = path.relative_to(split.directory)
                yield Sample(name.as_posix(), path, _find_target(target_directory / name, suffixes))

    if all(sample.label is None for sample in iterate_samples()):
        return None
    class_file = target_directory / _CLASS_FILE
    class_names = read_labels(class_file) if class_file.is_file() else []
    size = sum(1 for _ in iterate_samples())
    description += f" in {target_directory}{split.describe_selection()}"
    return AnnotatedDataset(iterate_samples(), size, description, class_names)


def _find_target(path: Path, suffixes: Sequence[str]) -> Path | None:
    extensions = (*_EXTENSIONS, path.suffix, *map(str.upper, _EXTENSIONS))
    candidates = (path.with_name(path.stem + s + e) for s in suffixes for e in extensions)
    return next(filter(Path.is_file, candidates), None)


def convert_mask(value: Any) -> np.ndarray:
    """Return the class index of each pixel of a mask image or array.

    Raises:
        InputError: `value` is not a two-dimensional array of integers, or is an image whose
            colours or compression leave the indices unknown.
    """
    if images.is_image(value):
        from PIL import ImageOps

        if value.format in ("JPEG", "MPO"):
            raise InputError("the mask is a JPEG, which alters class indices. Export it as PNG.")
        mode, value = value.mode, np.asarray(ImageOps.exif_transpose(value))
        if value.ndim == 3:
            if mode not in ("LA", "PA") and (value[..., 1:3] != value[..., :1]).any():
                raise InputError(
                    "the mask holds colours, not class indices. Save it as a grey or palette PNG "
                    "whose pixel values are the indices."
                )
            value = value[..., 0]
    mask = np.asarray(value)
    if mask.ndim > 2 and mask.squeeze().ndim == 2:
        mask = mask.squeeze()
    is_integral = mask.dtype.kind in "biu" or (mask.dtype.kind == "f" and (mask % 1 == 0).all())
    if mask.ndim != 2 or not mask.size or not is_integral:
        raise InputError(
            "a mask is an image, or an array [height, width] of class indices, but got "
            f"{mask.dtype} of shape {mask.shape}."
        )
    return mask.astype(np.int32)
