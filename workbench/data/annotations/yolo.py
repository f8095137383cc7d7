"""Reads YOLO text annotations, and the data.yaml or classes.txt that names their classes."""

import os
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from workbench.data.annotations.base import (
    AnnotatedDataset,
    AnnotatedObjects,
    mask_unlabelled_keypoints,
    require_fractions,
)
from workbench.data.annotations.layout import (
    Split,
    find_parallel_directory,
    list_enclosing_directories,
    read_split_list,
)
from workbench.data.datasets import Sample, list_directory
from workbench.data.label_files import convert_labels
from workbench.data.labels import read_labels
from workbench.errors import InputError, prefix_errors, translate_exceptions
from workbench.utils import filesystem

YAML_SUFFIXES = (".yaml", ".yml")
_NAMES_KEY = re.compile(rb"(?m)^(\xef\xbb\xbf)?names *:")
_NAME_FILES = ("classes.txt", "obj.names", "_darknet.labels", "classes.names")


def read_yolo(
    split: Split, label_directory: Path | None, config_path: Path | None, is_pose: bool
) -> AnnotatedDataset | None:
    """Return the images with their objects, or None if no image has a label file.

    Args:
        split: The images. One with no label file has no objects.
        label_directory: Holds `NAME.txt` for each image. The default is the `labels` directory
            that parallels `images`, or else that of the images.
        config_path: The data.yaml, or None to search the directories above the images.
        is_pose: Whether the values after a box are keypoints, and never a polygon.
    """
    image_directory = split.directory
    labels = label_directory or find_parallel_directory(image_directory, ["labels"])
    labels = labels or image_directory

    def get_label_path(image: Path) -> Path:
        return labels / image.relative_to(image_directory).with_suffix(".txt")

    image_count = sum(1 for _ in split.walk_inputs())
    file_count = sum(get_label_path(image).is_file() for image in split.walk_inputs())
    if not file_count:
        return None
    sources = map(_find_class_source, [labels, *list_enclosing_directories(image_directory)])
    names_path = config_path or next(filter(None, sources), None)
    config: dict[str, Any] = {}
    if names_path:
        is_config = names_path.suffix.lower() in YAML_SUFFIXES
        config = _read_config(names_path) if is_config else {"names": read_labels(names_path)}
    names = config.get("names", [])

    samples = (
        Sample(image.relative_to(image_directory).as_posix(), image, get_label_path(image))
        for image in split.walk_inputs()
    )
    read_label = partial(
        _read_objects, names=names, keypoint_shape=config.get("kpt_shape"), is_pose=is_pose
    )
    description = f"YOLO text in {labels}{split.describe_selection()}"
    description += f", with class names from {names_path}" * bool(names)
    if file_count < image_count:
        description += f"; {image_count - file_count:,} with no file count as having no objects"
    return AnnotatedDataset(samples, image_count, description, names, read_label=read_label)


def _find_class_source(directory: Path) -> Path | None:
    name_files = filter(Path.is_file, (directory / name for name in _NAME_FILES))
    return find_config(directory) or next(name_files, None)


def find_config(directory: Path) -> Path | None:
    """Return the YAML file in `directory` that lists class names, if there is one."""
    paths = [
        directory / name
        for name in list_directory(directory)
        if name.lower().endswith(YAML_SUFFIXES)
        and (directory / name).is_file()
        and _NAMES_KEY.search(filesystem.read_bytes(directory / name))
    ]
    paths = [path for path in paths if path.stem in ("data", "dataset")] or paths
    if len(paths) > 1:
        raise InputError(f"{paths[0]} and {paths[1]} both name classes. Give one as the data.")
    return paths[0] if paths else None


def find_validation_split(config_path: Path) -> Split:
    """Return the `val` split of the data.yaml at `config_path`."""
    config = _read_config(config_path)
    split = config.get("val") or config.get("validation") or config.get("test")
    split = split[0] if isinstance(split, list) and len(split) == 1 else split
    if isinstance(split, str):
        # `path` often holds the location on another machine. Roboflow writes `../valid/images`
        # for a directory beside the file.
        split, root = split.replace("\\", "/"), config_path.parent
        declared_root = str(config.get("path") or "")
        for base in (root / declared_root, root, root / "datasets" / declared_root):
            for path in (base / split.removeprefix("../"), base / split):
                if path.is_dir():
                    return Split(path)
                if path.is_file() and (directory := _find_listed_directory(path)):
                    return Split(directory, path)
    raise InputError(
        f"{config_path} has val: {split!r}, which is not a directory or a list of its images. "
        "Give the directory of the images as the data, and this file as the annotations."
    )


def _find_listed_directory(list_path: Path) -> Path | None:
    """Return the deepest directory that holds every existing image in the list at `list_path`."""
    paths = filter(Path.is_file, map(Path, read_split_list(list_path)))
    directories = {path.parent for path in paths if path.is_absolute()}
    return Path(os.path.commonpath(directories)) if directories else None


def _read_config(path: Path) -> dict[str, Any]:
    import yaml

    with (
        prefix_errors(f"Cannot read {path}"),
        translate_exceptions(InputError, "it is not a YOLO data.yaml ({}).".format),
    ):
        # BaseLoader keeps scalars as text, so the classes "no", "on" and "007" keep their names.
        text = filesystem.read_bytes(path, limit="attachment_bytes")
        config = dict(yaml.load(text, yaml.BaseLoader))
        if isinstance(names := config.get("names"), Mapping):
            names = [names[str(class_id)] for class_id in range(len(names))]
        config["names"] = convert_labels(names or [])
        if config.get("kpt_shape"):
            keypoint_count, dimensions = map(int, config["kpt_shape"])
            config["kpt_shape"] = keypoint_count, dimensions
        return config


def _read_objects(
    path: Path, names: Sequence[str], keypoint_shape: tuple[int, int] | None, is_pose: bool
) -> AnnotatedObjects:
    data = filesystem.read_bytes(path, limit="attachment_bytes") if path.is_file() else b""
    classes: list[str | int] = []
    keypoints: list[np.ndarray] = []
    boxes, seen_rows = [], set()
    for number, line in enumerate(data.decode("utf-8-sig", "replace").splitlines(), 1):
        with prefix_errors(f"Line {number} of {path}"):
            try:
                row = tuple(map(float, line.split()))
            except ValueError:
                raise InputError(
                    f"expected UTF-8 text with numbers between spaces, got {line!r:.60}."
                ) from None
            if not row or row in seen_rows:  # Ultralytics drops duplicates too
                continue
            seen_rows.add(row)
            if not (row[0].is_integer() and 0 <= row[0] < (len(names) or np.inf)):
                class_ids = f"0 to {len(names) - 1}" if names else "0 up"
                raise InputError(f"the class is {row[0]:g}, but class ids run from {class_ids}.")
            box, points = _parse_geometry(np.array(row[1:]), keypoint_shape, is_pose)
            if is_pose and keypoints and len(points) != len(keypoints[0]):
                raise InputError(f"expected {len(keypoints[0])} keypoints, got {len(points)}.")
        classes.append(names[int(row[0])] if names else int(row[0]))
        boxes.append(box)
        keypoints.append(points)
    return AnnotatedObjects(
        classes,
        np.reshape(boxes, (-1, 4)),
        keypoints=np.array(keypoints) if is_pose and keypoints else None,
    )


def _parse_geometry(
    values: np.ndarray, keypoint_shape: tuple[int, int] | None, is_pose: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the box and the keypoints of a row that holds a box, a pose or a polygon."""
    extra_values = values[4:]
    has_visibility = len(extra_values) % 3 == 0 and np.isin(extra_values[2::3], (0, 1, 2)).all()
    dimensions = keypoint_shape[1] if keypoint_shape else 3 if has_visibility else 2
    if len(values) < 4 or len(extra_values) % dimensions:
        raise InputError(
            f"expected a class with a box, a box and keypoints, or a polygon, but got "
            f"{len(values) + 1} values. Predictions with a confidence are not annotations."
        )
    points = extra_values.reshape(-1, dimensions)
    is_polygon = dimensions == 2 and len(points) > 0 and not (is_pose or keypoint_shape)
    require_fractions(values if is_polygon else values[:4])
    if is_polygon:
        corners = values.reshape(-1, 2)
        return np.append(corners.min(axis=0), np.ptp(corners, axis=0)), points[:0]
    if dimensions == 2:  # with no visibility, (0, 0) or a negative value means "not labelled"
        points = np.column_stack([points, (points >= 0).all(axis=1) & points.any(axis=1)])
    box = np.append(values[:2] - values[2:4] / 2, values[2:4])
    return box, mask_unlabelled_keypoints(points)
