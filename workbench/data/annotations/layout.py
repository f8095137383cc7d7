"""The directory conventions that annotation formats share."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from workbench.data.datasets import list_directory, walk_files
from workbench.utils import filesystem

_INPUT_DIRECTORIES = ("images", "JPEGImages", "imgs", "inputs")
_VALIDATION_DIRECTORIES = ("val", "valid", "validation", "val2017", "val2014", "test")
_TRAINING_DIRECTORIES = ("train", "training")
_TEXT_SUFFIXES = (".txt", ".json", ".xml", ".csv", ".yaml", ".yml", ".md")
_TOOL_SUFFIXES = (".cache", ".names", ".labels", ".data")


class Split(NamedTuple):
    """The inputs of one split: all files under `directory`, or those that a text file lists.

    Attributes:
        list_path: A file with one input on each line: its path, as Ultralytics writes it, or its
            name without the extension, as Pascal VOC does.
    """

    directory: Path
    list_path: Path | None = None

    def walk_inputs(self) -> Iterator[Path]:
        """Yield the input files, without those that labelling tools put among them."""
        ignored_suffixes = _TEXT_SUFFIXES + _TOOL_SUFFIXES
        entries = set(read_split_list(self.list_path)) if self.list_path else None
        for path in walk_files(self.directory):
            is_listed = entries is None or path.stem in entries or os.path.abspath(path) in entries  # noqa: PTH100
            if is_listed and path.suffix.lower() not in ignored_suffixes:
                yield path

    def describe_selection(self) -> str:
        return f", for the inputs listed in {self.list_path}" if self.list_path else ""


def read_split_list(path: Path) -> list[str]:
    """Return each line of the list at `path`: a bare name as it is, and a path as absolute."""
    lines = (
        filesystem.read_bytes(path).decode("utf-8-sig", "replace").replace("\\", "/").splitlines()
    )
    return [
        os.path.abspath(path.parent / entry) if "/" in entry else entry  # noqa: PTH100 - removes ".."
        for entry in filter(None, map(str.strip, lines))
    ]


def find_segmentation_list(directory: Path) -> Path | None:
    """Return Pascal VOC's list of the validation inputs in `directory`, if there is one."""
    lists = directory.absolute().parent / "ImageSets" / "Segmentation"
    return next(filter(Path.is_file, (lists / "val.txt", lists / "test.txt")), None)


def select_validation_split(directory: Path) -> Path:
    """Return the validation split if `directory` is divided into splits, or else `directory`.

    The training split is returned if there is no other subdirectory.
    """
    splits = [directory / name for name in _VALIDATION_DIRECTORIES if (directory / name).is_dir()]
    if not splits and any((directory / name).is_dir() for name in _TRAINING_DIRECTORIES):
        subdirectories = _list_subdirectories(directory)
        splits = [directory / subdirectories[0]] if len(subdirectories) == 1 else []
    return splits[0] if splits else directory


def find_class_split(data: object) -> Path | None:
    """Return the validation split if `data` is a directory of splits with class directories."""
    if not isinstance(data, str | os.PathLike):
        return None
    root = filesystem.expand_user_path(data)
    names = _list_subdirectories(root) if root.is_dir() else []
    if not names or not set(names) <= {*_VALIDATION_DIRECTORIES, *_TRAINING_DIRECTORIES}:
        return None
    split = select_validation_split(root)
    return split if split != root and _list_subdirectories(split) else None


def _list_subdirectories(directory: Path) -> list[str]:
    return [name for name in list_directory(directory) if (directory / name).is_dir()]


def find_input_directory(root: Path) -> Path:
    """Return the inputs of a data set, as in `root/valid/images` or `root/images/val`."""
    split = select_validation_split(root)
    directories = [split / name for name in _INPUT_DIRECTORIES if (split / name).is_dir()]
    return select_validation_split(directories[0]) if directories else split


def list_enclosing_directories(inputs: Path) -> list[Path]:
    """Return `inputs` and the directories above it that may belong to its data set."""
    parent = inputs.absolute().parent
    is_nested = parent.name in (
        *_INPUT_DIRECTORIES,
        *_VALIDATION_DIRECTORIES,
        *_TRAINING_DIRECTORIES,
    )
    directories = [inputs, parent, *[parent.parent] * is_nested]
    return [directory for directory in directories if os.access(directory, os.R_OK)]


def find_parallel_directory(directory: Path, names: Sequence[str]) -> Path | None:
    """Return `directory` with its last `images` replaced by one of `names`, if that exists."""
    parts = (
        directory if set(directory.parts) & set(_INPUT_DIRECTORIES) else directory.resolve()
    ).parts
    positions = [index for index, part in enumerate(parts) if part in _INPUT_DIRECTORIES]
    candidates = (Path(*parts[:i], name, *parts[i + 1 :]) for i in positions[-1:] for name in names)
    return next(filter(Path.is_dir, candidates), None)
