"""Finds the annotations of a data set, in the layouts that labelling tools export."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from workbench.data.annotations import yolo
from workbench.data.annotations.base import AnnotatedDataset
from workbench.data.annotations.coco import read_coco
from workbench.data.annotations.layout import (
    Split,
    find_input_directory,
    find_parallel_directory,
    find_segmentation_list,
    select_validation_split,
)
from workbench.data.annotations.target_files import pair_files
from workbench.data.datasets import Sample, list_directory, walk_files
from workbench.errors import InputError
from workbench.utils import filesystem
from workbench.utils.messages import format_option_name

_MASK_DIRECTORIES = ("masks", "SegmentationClass", "annotations", "labels")
_TARGET_DIRECTORIES = ("targets",)
_ANNOTATION_SUFFIXES = (".json", *yolo.YAML_SUFFIXES)


def open_annotated_dataset(
    data: Any, annotations: filesystem.PathLike | None, task: str | None
) -> AnnotatedDataset | None:
    """Return the samples of `data` with their annotations, or None if it has none.

    Args:
        data: Any form of data set. Only a directory, a COCO file or a data.yaml has annotations.
        annotations: A COCO file, a data.yaml, or a directory of label files, masks or true
            outputs. None searches in and beside `data`.
        task: The task's name, which selects the kind of annotation.

    Raises:
        InputError: The annotations are unreadable or ambiguous, or do not suit `data` or `task`.
    """
    is_path = isinstance(data, str | os.PathLike)
    directory = filesystem.expand_user_path(data) if is_path else None
    source = None if annotations is None else filesystem.expand_user_path(annotations)
    if directory and not source and directory.suffix.lower() in _ANNOTATION_SUFFIXES:
        directory, source = (directory, None) if directory.is_dir() else (None, directory)
    elif not (directory and directory.is_dir()):
        if source:
            raise InputError(
                f"With {format_option_name('annotations')}, the data must be a directory of "
                f"inputs, got {data!r:.60}."
            )
        return None
    if source and not source.exists():
        raise InputError(f"Cannot read {source}: there is no such file. Check the path.")
    dataset = None
    if task in ("detection", "pose"):
        dataset = _open_objects(directory, source, is_pose=task == "pose")
    elif task != "classification" and directory and (not source or source.is_dir()):
        dataset = _open_targets(directory, source, is_mask=task == "segmentation")
    elif source:
        expected = {
            "classification": "one directory for each class",
            "segmentation": "a directory of mask images",
        }.get(str(task), "a directory of true outputs")
        raise InputError(
            f"{source} does not suit the task {task or 'regression'}, which takes {expected}. "
            f"For boxes or keypoints, pass {format_option_name('task')}."
        )
    if source and not dataset:
        raise InputError(
            f"No input in {directory or source.parent} has annotations in {source}. "
            "Each annotation file must have the name and the subdirectory of its input."
        )
    return dataset


def open_annotated_inputs(data: Any) -> AnnotatedDataset | None:
    """Return the samples that `open_annotated_dataset` gives for any task, or None.

    It is for a caller that needs only the inputs, so invalid annotations in a directory are no
    error.

    Raises:
        InputError: `data` is a COCO file or a data.yaml that leads to no images.
    """
    if not isinstance(data, str | os.PathLike):
        return None
    root = filesystem.expand_user_path(data)
    if not root.is_dir():
        return open_annotated_dataset(root, None, "detection")
    try:
        return (
            _open_targets(root, None, is_mask=True)
            or _open_targets(root, None, is_mask=False)
            or _open_objects(root, None, is_pose=False)
        )
    except InputError:
        paths = list(Split(find_input_directory(root)).walk_inputs())
        samples = (Sample(path.relative_to(root).as_posix(), path) for path in paths)
        return AnnotatedDataset(samples, len(paths), "none")


def _open_targets(root: Path, source: Path | None, is_mask: bool) -> AnnotatedDataset | None:
    inputs = find_input_directory(root)
    names = _MASK_DIRECTORIES if is_mask else _TARGET_DIRECTORIES
    targets = source or find_parallel_directory(inputs, names) or (inputs if is_mask else None)
    if source and (source / inputs.name).is_dir():
        targets = source / inputs.name
    split = Split(inputs, find_segmentation_list(inputs) if is_mask else None)
    return pair_files(split, targets, "masks" if is_mask else "true outputs") if targets else None


def _open_objects(root: Path | None, source: Path | None, is_pose: bool) -> AnnotatedDataset | None:
    if source and source.is_file() and source.suffix.lower() not in yolo.YAML_SUFFIXES:
        return read_coco(source, root and select_validation_split(root), is_pose)
    if root is None:
        assert source
        split = yolo.find_validation_split(source)
    else:
        split = Split(find_input_directory(root))
        with suppress(InputError):  # a file with no usable split still names the classes
            config = yolo.find_config(root)
            declared = config and yolo.find_validation_split(config)
            if declared and declared.directory.resolve().is_relative_to(root.resolve()):
                split = declared
    images = split.directory
    config, labels = (None, source) if source and source.is_dir() else (source, None)
    if labels and (labels / images.name).is_dir():
        labels /= images.name
    if root and not source and (path := _find_coco_file(root, images, is_pose)):
        return read_coco(path, images, is_pose)
    dataset = yolo.read_yolo(split, labels, config, is_pose)
    if not dataset and root:
        xml_directory = labels or find_parallel_directory(images, ["Annotations"]) or images
        if any(path.suffix == ".xml" for path in walk_files(xml_directory)):
            raise InputError(
                f"{xml_directory} holds XML annotations, which are not supported. "
                "Export them as COCO JSON or YOLO text."
            )
    return dataset


def _find_coco_file(root: Path, images: Path, is_pose: bool) -> Path | None:
    """Return the one COCO file in the data set, or the one that is named after its split."""
    own_directories = dict.fromkeys((images, select_validation_split(root), root))
    paths = [path for directory in own_directories for path in _list_coco_files(directory)]
    paths = paths or _list_coco_files(root / "annotations")
    parents = list(images.absolute().parents)[:2]
    shared = [path for parent in parents for path in _list_coco_files(parent / "annotations")]
    for candidates in (paths, shared):
        if named := [path for path in candidates if path.stem.endswith(f"_{images.name}")]:
            paths = named
            break
    paths = [path for path in paths if ("keypoints" in path.stem) == is_pose] or paths
    paths = [path for path in paths if path.stem.startswith("instances_")] or paths
    if len(paths) > 1:
        raise InputError(
            f"{paths[0]} and {paths[1]} may both be the annotations. "
            f"Name one with {format_option_name('annotations')}."
        )
    return paths[0] if paths else None


def _list_coco_files(directory: Path) -> list[Path]:
    names = list_directory(directory) if directory.is_dir() else []
    paths = [directory / name for name in names if name.lower().endswith(".json")]
    return [path for path in paths if path.is_file() and _has_coco_keys(path)]


def _has_coco_keys(path: Path) -> bool:
    data = filesystem.read_bytes(path).replace(b"\0", b"")  # UTF-16 has a zero after each letter
    return b'"images"' in data and b'"annotations"' in data
