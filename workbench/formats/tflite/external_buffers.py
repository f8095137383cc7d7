"""Constants that a .tflite file stores in other files, each named by a buffer group."""

import numpy as np

from workbench import limits
from workbench.core.op_definition import require
from workbench.errors import ModelFileError, UnsupportedError
from workbench.formats.external_data import read_external_data
from workbench.formats.flatbuffer import Record
from workbench.lowering.format import ExternalDataLocator


class ExternalBuffers:
    """Reads the external buffers of one model. A range that several tensors share is read once."""

    def __init__(self, model: Record, locator: ExternalDataLocator) -> None:
        self._groups = model["external_buffer_groups"] or []
        self._records = {record["id"]: record for record in model["external_buffers"] or []}
        self._locator = locator
        self._contents: dict[tuple[str, int, int], np.ndarray] = {}
        self._total_bytes = 0

    def read_buffer(self, buffer_id: int) -> np.ndarray:
        require(buffer_id in self._records, f"external buffer {buffer_id} is not defined.")
        record = self._records[buffer_id]
        group_index, group_count = record["group"], len(self._groups)
        require(
            group_index < group_count,
            f"external buffer group {group_index} is out of range: there are {group_count}.",
        )
        require(record["length"], f"external buffer {buffer_id} has length=0.")
        if record["packing"] not in (None, "", "unpacked"):
            raise UnsupportedError(
                f"external buffer {buffer_id} has packing={record['packing']!r}. "
                "Export the model with packing='unpacked'."
            )
        key = (self._groups[group_index]["name"] or "", record["offset"], record["length"])
        if key not in self._contents:
            self._contents[key] = self._read_range(*key)
        return self._contents[key]

    def _read_range(self, location: str, offset: int, length: int) -> np.ndarray:
        self._total_bytes += length
        limits.check("file_bytes", self._total_bytes, "The size of the external buffers in bytes")
        content = read_external_data(self._locator, location, offset, length, "the tensor's data")
        if len(content) < length:
            raise ModelFileError(
                f"{location!r} is truncated: it ends before the buffer with offset={offset}, "
                f"length={length} does. Get a fresh copy."
            )
        return np.frombuffer(content, np.uint8)
