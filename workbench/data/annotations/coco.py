"""Reads COCO JSON: boxes, crowd regions and keypoints."""

import json
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from operator import itemgetter
from pathlib import Path
from posixpath import basename, normpath
from typing import Any, NamedTuple

import numpy as np

from workbench.data.annotations.base import (
    AnnotatedDataset,
    AnnotatedObjects,
    mask_unlabelled_keypoints,
)
from workbench.data.datasets import Sample
from workbench.errors import InputError, prefix_errors, translate_exceptions
from workbench.utils import filesystem
from workbench.utils.formatting import format_count

_SECTIONS = ("images", "annotations", "categories")
_KEYPOINT_COLUMN = 8  # of a packed annotation


def read_coco(path: Path, image_directory: Path | None, is_pose: bool) -> AnnotatedDataset:
    """Return the images that the COCO file at `path` lists, in order of their ids.

    Args:
        path: The JSON file.
        image_directory: The directory that `file_name` is relative to, or None to search the usual
            ones beside `path`.
        is_pose: Whether the file must have keypoints.

    Raises:
        InputError: The file is not COCO JSON, or none of its images exists.
    """
    packer = _AnnotationPacker()
    with prefix_errors(f"Cannot read {path}"), translate_exceptions(InputError, _describe_error):
        document = json.loads(filesystem.read_bytes(path), object_hook=packer.pack_if_annotation)
        if not (isinstance(document, dict) and all(key in document for key in _SECTIONS)):
            raise InputError("COCO annotations have images, annotations and categories.")
        names = {category["id"]: str(category["name"]) for category in document["categories"]}
        read_label = partial(
            _unpack_objects, category_ids=list(packer.category_indices), names=names
        )
        entries = _list_entries(
            document.pop("images"), packer.group_by_image(document.pop("annotations"))
        )
        keypoint_image_count = sum(read_label(entry).keypoints is not None for entry in entries)
    if is_pose and not keypoint_image_count:
        raise InputError(f"{path} has no keypoints. Give a file such as person_keypoints.json.")
    directory, is_flat = _find_images(path, image_directory, [entry.name for entry in entries])

    def iterate_samples() -> Iterator[Sample]:
        while entries:
            entry = entries.popleft()
            yield Sample(
                entry.name, directory / (basename(entry.name) if is_flat else entry.name), entry
            )

    return AnnotatedDataset(
        iterate_samples(),
        len(entries),
        f"COCO JSON in {path}",
        (),
        list(names.values()),
        read_label,
    )


class _ImageEntry(NamedTuple):
    """One image. `size` is None if the file omits it, and each record is a packed annotation."""

    name: str
    size: tuple[float, float] | None
    records: Sequence[bytes]


class _AnnotationPacker:
    """Replaces each annotation with float64 values as it is parsed, to save memory.

    A record holds the indices of the image and category ids, the crowd flag, the area, the box,
    and then any keypoints. Polygons, which are most of a file, are dropped.
    """

    def __init__(self) -> None:
        self.image_indices: dict[Any, int] = {}
        self.category_indices: dict[Any, int] = {}

    def pack_if_annotation(self, item: dict[str, Any]) -> dict[str, Any] | bytes:
        return self._pack(item) if "bbox" in item and "image_id" in item else item

    def _pack(self, annotation: Mapping[str, Any]) -> bytes:
        left, top, width, height = map(float, annotation["bbox"])
        values = [
            self.image_indices.setdefault(annotation["image_id"], len(self.image_indices)),
            self.category_indices.setdefault(annotation["category_id"], len(self.category_indices)),
            int(annotation.get("iscrowd") or 0),
            width * height if annotation.get("area") is None else annotation["area"],
        ]
        keypoints = annotation.get("keypoints") or ()
        return np.array([*values, left, top, width, height, *keypoints], np.float64).tobytes()

    def group_by_image(self, annotations: Sequence[Any]) -> dict[Any, list[bytes]]:
        """Return the records of each image id. An incomplete annotation raises KeyError."""
        records: list[list[bytes]] = [[] for _ in self.image_indices]
        for annotation in annotations:
            record = annotation if isinstance(annotation, bytes) else self._pack(annotation)
            records[int(np.frombuffer(record)[0])].append(record)
        return {i: records[index] for i, index in self.image_indices.items() if records[index]}


def _list_entries(
    images: Sequence[Mapping[str, Any]], records: Mapping[Any, list[bytes]]
) -> deque[_ImageEntry]:
    image_ids = {image["id"] for image in images}
    if len(image_ids) < len(images):
        raise InputError("two images have the same id. Export the annotations again.")
    if records and image_ids.isdisjoint(records):
        raise InputError(f"image_id {next(iter(records))!r} is not the id of an image.")
    return deque(
        _ImageEntry(
            normpath(image["file_name"].replace("\\", "/")),
            (float(image["width"]), float(image["height"]))
            if image.get("width") and image.get("height")
            else None,
            records.get(image["id"], ()),
        )
        for image in sorted(images, key=itemgetter("id"))  # COCO breaks ties in this order
    )


def _describe_error(error: Exception) -> str:
    cause = f"an entry has no {error}" if isinstance(error, KeyError) else error
    return f"it is not valid COCO JSON ({cause}). Export the annotations again."


def _unpack_objects(
    entry: _ImageEntry, category_ids: Sequence[Any], names: Mapping[Any, str]
) -> AnnotatedObjects:
    record_bytes = max(map(len, entry.records), default=8 * _KEYPOINT_COLUMN)
    data = b"".join(record.ljust(record_bytes, b"\0") for record in entry.records)
    rows = np.frombuffer(data).reshape(len(entry.records), record_bytes // 8)
    classes = []
    for category_id in (category_ids[int(index)] for index in rows[:, 1]):
        if category_id not in names:
            raise InputError(f"category_id {category_id!r} is not the id of any of its categories.")
        classes.append(names[category_id])
    boxes, values = rows[:, 4:_KEYPOINT_COLUMN], rows[:, _KEYPOINT_COLUMN:]
    if not np.isfinite(boxes).all() or (boxes[:, 2:] < 0).any():
        raise InputError(f"a bbox of {entry.name} is not [left, top, width, height].")
    if len(boxes) and 0 < boxes.max() <= 1:
        raise InputError(f"the boxes of {entry.name} are fractions. COCO has pixels.")
    keypoints = mask_unlabelled_keypoints(values.reshape(len(rows), -1, 3)) if values.size else None
    return AnnotatedObjects(classes, boxes, entry.size, rows[:, 3], rows[:, 2] != 0, keypoints)


def _find_images(
    path: Path, image_directory: Path | None, names: Sequence[str]
) -> tuple[Path, bool]:
    """Return the directory with the most of `names`, and whether their own directories are dropped.

    Labelling tools often record the path that an image had on another machine.
    """
    split, root = path.stem.rpartition("_")[2], path.absolute().parent.parent
    roots = [image_directory] if image_directory else [path.parent, root]
    directories = [r / n for r in roots for n in ("", split, f"images/{split}", "images", "data")]
    best, best_count = (roots[0], False), 0
    for directory in filter(Path.is_dir, directories):
        for is_flat in (False, True)[: 1 + (len(set(map(basename, names))) == len(names))]:
            count = sum((directory / (basename(n) if is_flat else n)).is_file() for n in names)
            if count == len(names) > 0:
                return directory, is_flat
            if count > best_count:
                best, best_count = (directory, is_flat), count
    if not best_count:
        example = f", such as {names[0]}," if names else ""
        raise InputError(
            f"{path} lists {format_count(len(names), 'image')}{example} and none is in {roots[0]}. "
            "Give the directory of the images as the data, and this file as the annotations."
        )
    return best
