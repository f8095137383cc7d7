"""The simulator: executes the operations of a command stream, in order, on real memory."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self
from weakref import WeakValueDictionary

import numpy as np

from workbench.backends.npu.hardware import Accelerator
from workbench.backends.npu.stream.arithmetic import Operands, compute_output
from workbench.backends.npu.stream.footprint import (
    Footprint,
    compute_footprint,
    compute_transfer_footprints,
    get_lut_range,
    read_elements,
    write_elements,
)
from workbench.backends.npu.stream.operation import (
    AddressRange,
    DmaTransfer,
    FeatureMap,
    KernelOperation,
    Operation,
    Region,
    Scalar,
)
from workbench.backends.npu.stream.validation import (
    describe_operation,
    validate_stream,
)
from workbench.backends.npu.stream.weights import (
    ScaleRecords,
    WeightLayout,
    decode_scales,
    decode_weights,
)
from workbench.core.dtypes import UINT8
from workbench.utils.allocation import translate_memory_errors


@dataclass
class _Parameters:
    weights: np.ndarray | None
    scales: ScaleRecords


class Simulator:
    """Executes `operations` on `regions`: one-dimensional uint8 arrays, by region number.

    Each operation finishes before the next starts, and reads all its input before it writes.
    `checker.check_stream` tells whether the hardware, which overlaps them, gives the same result.

    Raises:
        WorkbenchError: As `validation.validate_stream`.
    """

    def __init__(
        self,
        operations: Sequence[Operation],
        accelerator: Accelerator,
        regions: Mapping[int, np.ndarray],
    ) -> None:
        region_sizes = {region: len(array) for region, array in regions.items()}
        self.work = validate_stream(operations, accelerator, region_sizes)
        self.operations = operations
        self.accelerator = accelerator
        self._footprints: dict[FeatureMap, Footprint] = {}
        # Decoded weights are found by content, and live while they are some operation's latest.
        self._parameters: WeakValueDictionary[object, _Parameters] = WeakValueDictionary()
        self._latest_parameters: dict[int, _Parameters] = {}
        self._set_regions(regions)

    def bind(self, regions: Mapping[int, np.ndarray]) -> Self:
        """Return a simulator on other `regions` of the same sizes, which shares decoded weights."""
        simulator = copy.copy(self)
        simulator._set_regions(regions)
        return simulator

    def run(self) -> None:
        for index in range(len(self.operations)):
            self.execute(index)

    def execute(self, index: int) -> np.ndarray | None:
        """Execute the operation at `index`. For a kernel operation, also return its output.

        Raises:
            InvalidModelError: Its weights or scale records cannot be decoded.
        """
        operation = self.operations[index]
        with translate_memory_errors(describe_operation(operation, index)):
            if isinstance(operation, KernelOperation):
                output = compute_output(operation, self._read_operands(operation, index))
                footprint = self._get_footprint(operation.ofm)
                write_elements(output, footprint, self._regions[footprint.region])
                return output
            if isinstance(operation, DmaTransfer) and operation.source.length:
                source, destination = (
                    footprint.segments[0].create_view(self._regions[footprint.region], UINT8)
                    for footprint in compute_transfer_footprints(operation)
                )
                destination[...] = source
        return None

    def read_feature_map(self, feature_map: FeatureMap) -> np.ndarray:
        """Return a copy of the current elements of `feature_map`, as an array [H, W, C]."""
        footprint = self._get_footprint(feature_map)
        return read_elements(feature_map, footprint, self._regions[feature_map.region])

    def _set_regions(self, regions: Mapping[int, np.ndarray]) -> None:
        self._regions = {**regions, Region.SHRAM: np.zeros(self.accelerator.shram_bytes, UINT8)}

    def _get_footprint(self, feature_map: FeatureMap) -> Footprint:
        if (footprint := self._footprints.get(feature_map)) is None:
            footprint = self._footprints[feature_map] = compute_footprint(feature_map)
        return footprint

    def _read_range(self, address_range: AddressRange) -> np.ndarray:
        return self._regions[address_range.region][address_range.address : address_range.end]

    def _read_operands(self, operation: KernelOperation, index: int) -> Operands:
        ifm2 = None
        if isinstance(operation.ifm2, Scalar):
            ifm2 = np.full((1, 1, 1), operation.ifm2.value)
        elif operation.ifm2 is not None:
            ifm2 = self.read_feature_map(operation.ifm2)
        parameters = self._read_parameters(operation, index) if operation.scales else None
        lut_range = get_lut_range(operation, self.accelerator)
        return Operands(
            ifm=self.read_feature_map(operation.ifm),
            ifm2=ifm2,
            weights=parameters.weights if parameters else None,
            scales=parameters.scales if parameters else None,
            table=self._read_range(lut_range) if lut_range else None,
        )

    def _read_parameters(self, operation: KernelOperation, index: int) -> _Parameters:
        """Decode the weights and scale records that are in memory now, or find them decoded."""
        depth = operation.ofm.shape.depth
        weight_streams, scale_streams = (
            tuple(
                self._read_range(item).tobytes() if item.length else b"" for item in ranges[:depth]
            )
            for ranges in (operation.weights, operation.scales)
        )
        layout = (
            WeightLayout.from_operation(operation, self.accelerator) if operation.weights else None
        )
        key = weight_streams, scale_streams, layout, depth
        if (parameters := self._parameters.get(key)) is None:
            parameters = self._parameters[key] = _Parameters(
                decode_weights(weight_streams, layout) if layout else None,
                decode_scales(scale_streams, depth, self.accelerator),
            )
        self._latest_parameters[index] = parameters
        return parameters
