"""One `ethos-u` op: its decoded stream, and the addresses of its tensors."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from workbench.backends.npu.hardware import ACCELERATORS
from workbench.backends.npu.stream.decoder import decode_commands
from workbench.backends.npu.stream.footprint import (
    Footprint,
    compute_footprint,
    compute_transfer_footprints,
)
from workbench.backends.npu.stream.operation import (
    AddressRange,
    DmaTransfer,
    KernelOperation,
    Operation,
    Operator,
    Region,
)
from workbench.backends.npu.stream.simulator import Simulator
from workbench.core.dtypes import UINT8
from workbench.errors import InvalidModelError, UnsupportedError
from workbench.formats.tflite.ethos_u import read_payload
from workbench.graph import Op, Tensor


class EthosUCall:
    """The command stream of `op`, decoded and validated.

    The hardware knows only the scratch. A tensor is in it because the file's offline plan puts the
    tensor within the scratch tensor. `get_offsets` reads that plan, when a run first needs it.

    Attributes:
        inputs: The tensors that are copied into the scratch before the stream starts.
        has_separate_fast_scratch: Whether region 2 is another memory than region 1.
        memories: The scratch tensor, and the fast scratch tensor if it is separate.
        work: The cost of one run, in the units of `limits.npu_work`.

    Raises:
        InvalidModelError: The stream is damaged.
        UnsupportedError: The stream is for hardware, or uses a feature, that is not simulated.
    """

    def __init__(self, op: Op, get_offsets: Callable[[], Mapping[Tensor, int]]) -> None:
        payload = read_payload(op)
        if payload.accelerator_name not in ACCELERATORS:
            raise UnsupportedError(
                f"it is compiled for {payload.accelerator_name}, whose commands Workbench does not "
                "simulate. Run the original model, or compile it for an Ethos-U55 or U65."
            )
        if payload.has_separate_io:
            raise UnsupportedError(
                "its inputs and outputs have regions of their own, which are not simulated. "
                "Compile it without Vela's --separate-io-regions."
            )
        _, constants, scratch, fast_scratch, *operands = op.operands
        if constants.size and (constants.data is None or constants.dtype.kind not in "iu"):
            raise InvalidModelError(f"tensor {constants.index}, its constants, holds no bytes.")
        self.op, self.accelerator = op, ACCELERATORS[payload.accelerator_name]
        self.operations = decode_commands(payload.commands)
        self.inputs = [tensor for tensor in operands if not tensor.is_constant]
        self._scratch, self._get_offsets = scratch, get_offsets
        for tensor in (*self.inputs, *op.outputs):
            if tensor.dtype.kind not in "biufc" or tensor.bits:
                raise UnsupportedError(f"the op does not support the type {tensor.type_name}.")
        self.has_separate_fast_scratch = (
            self.accelerator.is_u65
            and fast_scratch is not scratch
            and (
                fast_scratch.nbytes != scratch.nbytes
                or any(item.region == Region.FAST_SCRATCH for item in self.iterate_writes())
            )
        )
        self.memories = [scratch, fast_scratch][: 1 + self.has_separate_fast_scratch]
        data = np.empty(0, UINT8) if constants.data is None else constants.data
        self._constants = np.ascontiguousarray(data).reshape(-1).view(UINT8)
        self.region_sizes: dict[int, int] = {
            Region.CONSTANTS: self._constants.size,
            Region.SCRATCH: scratch.nbytes,
            Region.FAST_SCRATCH: self.memories[-1].nbytes,
        }
        # Each run binds its own memory, so these stand-ins need no more than their sizes.
        stand_ins = {r: np.broadcast_to(np.uint8(0), size) for r, size in self.region_sizes.items()}
        self._simulator = Simulator(self.operations, self.accelerator, stand_ins)
        self.work = self._simulator.work + sum(t.nbytes for t in (*self.inputs, *op.outputs))

    @cached_property
    def macs(self) -> int:
        return sum(map(count_macs, self.operations))

    @property
    def scratch_offset(self) -> int:
        """The offset of the scratch in the arena. Raises as `addresses` does."""
        return _get_offset(self._scratch, self._get_offsets())

    @cached_property
    def addresses(self) -> dict[Tensor, AddressRange]:
        """The bytes of each input and output.

        Raises:
            InvalidModelError: The offline plan does not put one of them within the scratch.
        """
        return {tensor: self._locate_tensor(tensor) for tensor in (*self.inputs, *self.op.outputs)}

    @property
    def results(self) -> list[Tensor]:
        """The tensors that `run` returns: the outputs, then the inputs that are variables."""
        return [*self.op.outputs, *(tensor for tensor in self.inputs if tensor.is_variable)]

    def iterate_writes(self) -> Iterator[Footprint]:
        for operation in self.operations:
            if isinstance(operation, KernelOperation):
                yield compute_footprint(operation.ofm)
            elif isinstance(operation, DmaTransfer):
                yield compute_transfer_footprints(operation)[1]

    def run(self, arrays: Sequence[np.ndarray], memories: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Return `results`. The arguments are as for `start_run`."""
        self.start_run(arrays, memories).run()
        return [self._create_view(memories[0], tensor).copy() for tensor in self.results]

    def start_run(self, arrays: Sequence[np.ndarray], memories: Sequence[np.ndarray]) -> Simulator:
        """Copy an array for each of `inputs` into the uint8 `memories`, and bind a simulator."""
        for tensor, array in zip(self.inputs, arrays, strict=True):
            self._create_view(memories[0], tensor)[...] = array
        regions = self._constants, memories[0], memories[-1]
        return self._simulator.bind(dict(zip(self.region_sizes, regions, strict=True)))

    def _locate_tensor(self, tensor: Tensor) -> AddressRange:
        offset = _get_offset(tensor, self._get_offsets()) if tensor.size else self.scratch_offset
        address, scratch_bytes = offset - self.scratch_offset, self._scratch.nbytes
        if not 0 <= address <= scratch_bytes - tensor.nbytes:
            raise InvalidModelError(
                f"the offline plan puts the {tensor.nbytes:,} bytes of tensor {tensor.index} at "
                f"{address:,}, outside the op's scratch of {scratch_bytes:,} bytes."
            )
        return AddressRange(Region.SCRATCH, address, tensor.nbytes)

    def _create_view(self, scratch: np.ndarray, tensor: Tensor) -> np.ndarray:
        return np.ndarray(tensor.shape, tensor.dtype, scratch, self.addresses[tensor].address)


def allocate_memory(tensor: Tensor) -> np.ndarray:
    return np.zeros(tensor.nbytes, UINT8)


def count_macs(operation: Operation) -> int:
    if not (isinstance(operation, KernelOperation) and operation.operator.has_weights):
        return 0
    depth = operation.ifm.shape.depth if operation.operator is Operator.CONVOLUTION else 1
    return operation.ofm.shape.size * operation.kernel.height * operation.kernel.width * depth


def _get_offset(tensor: Tensor, offsets: Mapping[Tensor, int]) -> int:
    if tensor not in offsets:
        raise InvalidModelError(
            f"the file's offline plan has no offset for tensor {tensor.index} ({tensor.name}), so "
            "the command stream would not find it. Compile the original model again."
        )
    return offsets[tensor]
