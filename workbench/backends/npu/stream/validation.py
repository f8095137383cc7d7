"""Bounds on an untrusted stream: on every address, every allocation and the total work."""

from collections.abc import Mapping, Sequence

from workbench import limits
from workbench.backends.npu.hardware import Accelerator
from workbench.backends.npu.stream.footprint import (
    Footprint,
    compute_footprint,
    compute_range_footprint,
    compute_transfer_footprints,
    list_parameter_ranges,
)
from workbench.backends.npu.stream.operation import (
    ActivationFunction,
    ClipRange,
    DmaTransfer,
    KernelOperation,
    Operation,
    Operator,
    Region,
    Shape,
    compute_ifm_shape,
)
from workbench.backends.npu.stream.weights import WeightLayout
from workbench.errors import InvalidModelError, UnsupportedError, prefix_errors

_WORKING_BYTES_PER_ELEMENT = 8  # the simulator computes in int64
# The unit of `limits.npu_work` is about the time that it takes to process one array element.
_MACS_PER_WORK_UNIT = 16
_WORK_PER_OUTPUT = 8
_WORK_PER_WEIGHT = 8


def describe_operation(operation: Operation, index: int) -> str:
    """Return how error messages name the operation at `index` of its stream."""
    if isinstance(operation, KernelOperation):
        name = operation.operator.value
    else:
        name = "DMA" if isinstance(operation, DmaTransfer) else "wait"
    offset = "" if operation.stream_offset is None else f" at {operation.stream_offset:#x}"
    return f"command {index} ({name}{offset})"


def describe_region(region: int) -> str:
    if region not in Region:
        return f"region {region}"
    return "SHRAM" if region == Region.SHRAM else Region(region).name.lower().replace("_", " ")


def validate_stream(
    operations: Sequence[Operation], accelerator: Accelerator, region_sizes: Mapping[int, int]
) -> int:
    """Check that `operations` stay within regions of `region_sizes` bytes, and within limits.

    Returns:
        The work of simulating them, in the units of `limits.npu_work`.

    Raises:
        InvalidModelError: An address is outside its region, or the registers are inconsistent.
        UnsupportedError: An operation uses a hardware feature that is not modelled.
        LimitError: An operation exceeds `limits.tensor_bytes`, or all exceed `limits.npu_work`.
    """
    sizes = {**region_sizes, Region.SHRAM: accelerator.shram_bytes}
    work = 0
    for index, operation in enumerate(operations):
        with prefix_errors(describe_operation(operation, index)):
            if isinstance(operation, KernelOperation):
                _validate_configuration(operation, accelerator)
                _validate_addresses(operation, accelerator, sizes)
                work += _estimate_work(operation, accelerator)
            elif isinstance(operation, DmaTransfer):
                source, destination = compute_transfer_footprints(operation)
                _check_bounds("source", source, sizes)
                _check_bounds("destination", destination, sizes, is_written=True)
                work += operation.source.length
            limits.check("npu_work", work, "The work of simulating the command stream")
    return work


def _validate_configuration(operation: KernelOperation, accelerator: Accelerator) -> None:
    ifm, ofm, kernel = operation.ifm, operation.ofm, operation.kernel
    mixes_channels = operation.operator in (Operator.CONVOLUTION, Operator.REDUCE_SUM)
    depth = ifm.shape.depth if mixes_channels else ofm.shape.depth
    ifm_shape = compute_ifm_shape(ofm.shape, depth, kernel, operation.padding, operation.upscale)
    if min(ifm_shape) < 1:
        raise InvalidModelError(f"{operation.padding} leaves no input for {kernel}.")
    if ifm.shape != ifm_shape:
        raise InvalidModelError(f"the hardware reads an input of {ifm_shape}, not {ifm.shape}.")
    if len(operation.scales) > accelerator.core_count:
        raise InvalidModelError(f"PARALLEL_MODE selects two cores, but {accelerator.name} has one.")
    if operation.operator is Operator.REDUCE_SUM and ofm.shape.depth != 1:
        raise InvalidModelError(f"the output depth must be 1, got {ofm.shape.depth}.")
    if operation.operator.has_weights and ifm.dtype.itemsize > 2:
        raise InvalidModelError(f"the input must have 8 or 16 bits, got {ifm.dtype}.")
    function, clip_range = operation.activation.function, operation.activation.clip_range
    if function is ActivationFunction.LUT:
        has_8_bit_index = clip_range in (ClipRange.INT8, ClipRange.UINT8)
        is_modelled = (
            ofm.dtype == "int16" and clip_range in (ClipRange.OFM, ClipRange.INT16)
            if ofm.dtype.itemsize == 2
            else has_8_bit_index or (ofm.dtype.itemsize == 1 and clip_range is ClipRange.OFM)
        )
    else:
        is_modelled = function is ActivationFunction.NONE or ofm.dtype == "int16"
    if not is_modelled:
        raise UnsupportedError(
            f"activation {function.name} with clip range {clip_range.name} is not modelled for "
            f"an output of {ofm.dtype}."
        )


def _validate_addresses(
    operation: KernelOperation, accelerator: Accelerator, sizes: Mapping[int, int]
) -> None:
    for feature_map in operation.input_feature_maps:
        _check_bounds("input", compute_footprint(feature_map), sizes)
    for name, address_range in list_parameter_ranges(operation, accelerator):
        _check_bounds(name, compute_range_footprint(address_range), sizes)
    output = compute_footprint(operation.ofm)
    _check_bounds("output", output, sizes, is_written=True)
    if operation.ofm.shape.size * operation.ofm.dtype.itemsize > output.end - output.start:
        raise InvalidModelError(f"{operation.ofm.strides} make the output overlap itself.")


def _check_bounds(
    name: str, footprint: Footprint, sizes: Mapping[int, int], is_written: bool = False
) -> None:
    region, start, end, _ = footprint
    if region not in sizes:
        raise InvalidModelError(
            f"the range of the {name} is in {describe_region(region)}, which is not bound."
        )
    if is_written and region == Region.CONSTANTS:
        raise InvalidModelError(f"the {name} is at {start:#x} of the read-only constants.")
    if start < 0 or end > sizes[region]:
        raise InvalidModelError(
            f"the range of the {name} is {start:#x} to {end:#x} of {describe_region(region)}, "
            f"which has {sizes[region]:#x} bytes."
        )


def _estimate_work(operation: KernelOperation, accelerator: Accelerator) -> int:
    """Return the units of `limits.npu_work` for `operation`, and check its working memory."""
    kernel, (height, width, _) = operation.kernel, operation.ofm.shape
    padded_input = Shape(
        height * kernel.stride_y + kernel.dilated_height,
        width * kernel.stride_x + kernel.dilated_width,
        operation.ifm.shape.depth,
    )
    weight_count = 0
    if operation.weights:
        layout = WeightLayout.from_operation(operation, accelerator)
        weight_count = layout.count_padded_weights(operation.ofm.shape.depth)
    element_count = max(padded_input.size, operation.ofm.shape.size, weight_count)
    limits.check("tensor_bytes", _WORKING_BYTES_PER_ELEMENT * element_count, "The working memory")
    tap_count = height * width * kernel.height * kernel.width * padded_input.depth
    return (
        padded_input.size
        + tap_count
        + height * width * weight_count // _MACS_PER_WORK_UNIT
        + _WORK_PER_OUTPUT * operation.ofm.shape.size
        + _WORK_PER_WEIGHT * weight_count
    )
