"""Reads files that each hold one tensor, as a debugger or a test bench saves them."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from workbench.analysis.device_logs.log_file import read_log
from workbench.analysis.device_logs.tensor_names import TensorNames
from workbench.analysis.device_logs.values import (
    PrintedValues,
    decode_bytes,
    detect_radix,
    is_number,
    parse_values,
    split_tokens,
)
from workbench.analysis.diff.dump_baseline import validate_array
from workbench.data.input_files import read_input
from workbench.errors import InputError, prefix_errors
from workbench.graph import Network, Tensor
from workbench.utils.filesystem import read_bytes

_SUFFIXES = (".bin", ".csv", ".txt", ".npy")
SUFFIXES_TEXT = f"{', '.join(_SUFFIXES[:-1])} or {_SUFFIXES[-1]}"


class TensorFiles(NamedTuple):
    """The values of each tensor that has a file, and the names of the other files.

    Attributes:
        unmatched: Those with a supported suffix that name no tensor.
        unsupported: Those with another suffix that name a tensor.
        ignored: The rest.
    """

    values: dict[Tensor, PrintedValues]
    unmatched: list[str]
    unsupported: list[str]
    ignored: list[str]


def is_tensor_file(path: Path, network: Network) -> bool:
    """Whether `path` holds one tensor's values, and is not a log."""
    suffix = path.suffix.lower()
    if suffix not in _SUFFIXES:
        return False
    is_named = TensorNames(network).find_tensor(path.stem) is not None
    if suffix == ".npy" or (suffix == ".bin" and is_named):
        return True
    has_labels = any(":" in line or "=" in line for line in read_log(path).lines)
    return not has_labels and (is_named or suffix != ".txt")


def read_tensor_files(source: Path, network: Network) -> TensorFiles:
    """Read `source`, which is a directory or one file.

    Raises:
        InputError: No file names a tensor, or a file does not hold its tensor's values.
    """
    paths = _list_files(source) if source.is_dir() else [source]
    names = TensorNames(network, (path.stem for path in paths))
    files = TensorFiles({}, [], [], [])
    parsed = files.values
    first_paths: dict[Tensor, Path] = {}
    for path in paths:
        tensor = names.find_tensor(path.stem)
        if path.suffix.lower() not in _SUFFIXES:
            (files.unsupported if tensor else files.ignored).append(path.name)
            continue
        if tensor is None:
            files.unmatched.append(path.name)
            continue
        is_index = path.stem.isdigit() and path.stem != tensor.name
        hint = f" (a number is a tensor's index; an op's is op_{path.stem})" * is_index
        with prefix_errors(f"{path}{hint}"):
            if is_index and tensor.is_constant:
                raise InputError(
                    f"{tensor} is a constant, not a result. Rename or remove the file."
                )
            values = _read_file(path, tensor)
            validate_array(tensor, values.array)
            first_path = first_paths.setdefault(tensor, path)
            first = parsed.setdefault(tensor, values)
            if first is not values and not np.array_equal(first.array.flat, values.array.flat):
                raise InputError(f"{first_path.name} has other values for {tensor}. Remove one.")
    if not parsed:
        cause = f"has no {SUFFIXES_TEXT} file that names a" if source.is_dir() else "names no"
        raise InputError(
            f"{source} {cause} tensor of {network.name}. Name each file after its tensor, such "
            "as input_0.bin, op_3.bin or output_0.csv."
        )
    return files


def _list_files(directory: Path) -> list[Path]:
    try:
        paths = sorted(directory.iterdir())
    except OSError as cause:
        raise InputError(f"Cannot read {directory}: {cause.strerror}. Check the path.") from cause
    return [path for path in paths if not path.name.startswith(".")]


def _read_file(path: Path, tensor: Tensor) -> PrintedValues:
    suffix = path.suffix.lower()
    if suffix == ".bin":
        return PrintedValues(decode_bytes(tensor, read_bytes(path)))
    if suffix == ".npy":
        if not isinstance(array := read_input(path), np.ndarray):
            raise InputError("the file is not one array. Write it with numpy.save.")
        return PrintedValues(array)
    lines, rows = read_log(path).lines, []
    for line_number, line in enumerate(lines, 1):
        row = split_tokens(line)
        invalid = [token for token in row if not is_number(token)]
        is_header = line_number == 1 and (line.startswith("#") or 2 * len(invalid) > len(row))
        if invalid and not is_header:
            raise InputError(f"line {line_number}: {invalid[0]!r:.40} is not a number.")
        if row and not is_header:
            rows.append(row)
    tokens = _flatten_table(rows, tensor.size, has_index=lines[0].startswith(","))
    return parse_values(tensor, tokens, [detect_radix(tensor, tokens) or 10])


def _flatten_table(rows: Sequence[Sequence[str]], size: int, has_index: bool) -> list[str]:
    """Omit the column and row numbers that pandas writes, if exactly `size` values remain."""
    if rows and _is_numbering(rows[0]):
        has_index = has_index and _is_numbering([row[0] for row in rows[1:]])
        if len(values := [token for row in rows[1:] for token in row[has_index:]]) == size:
            return values
    return [token for row in rows for token in row]


def _is_numbering(tokens: Sequence[str]) -> bool:
    return all(token == str(index) for index, token in enumerate(tokens))
