"""The decoded `ethos-u` ops of a network, which its analyses, views and programs share."""

from copy import copy
from functools import cached_property
from weakref import WeakKeyDictionary

from workbench import limits
from workbench.backends.npu.precompiled.call import EthosUCall
from workbench.backends.npu.precompiled.layers import LayerAnalysis, analyze_layers
from workbench.backends.npu.precompiled.plan_check import check_offline_plan
from workbench.backends.npu.stream.checker import check_stream
from workbench.backends.npu.stream.operation import AddressRange, Region
from workbench.errors import prefix_errors
from workbench.formats.tflite.ethos_u import is_ethos_u_op, list_ethos_u_ops
from workbench.graph import Network, Op, Tensor
from workbench.memory.tflm.offline_plan import read_offsets

_WORK_PER_PAYLOAD_BYTE, _WORK_PER_COMMAND = 500, 50_000  # in the units of `limits.npu_work`
_DECODED_FILES: WeakKeyDictionary[Network, DecodedFile] = WeakKeyDictionary()


class DecodedFile:
    """The offline plan and the `ethos-u` ops of a network. Each op is decoded once."""

    def __init__(self, network: Network) -> None:
        self._network = copy(network)  # `network` itself is the weak key of this object
        self.ops = list_ethos_u_ops(network)
        self._calls: dict[Op, EthosUCall] = {}
        self._is_plan_checked = False
        payloads = (t for op in self.ops for t in op.operands[:1])
        self._work = _WORK_PER_PAYLOAD_BYTE * sum(tensor.nbytes for tensor in payloads)

    @cached_property
    def offsets(self) -> dict[Tensor, int]:
        return read_offsets(self._network)

    def get_call(self, op: Op) -> EthosUCall:
        if op not in self._calls:
            # Ops may share one payload, so the size of the file does not bound their work.
            limits.check("npu_work", self._work, "The work of all the ethos-u ops")
            call = self._calls[op] = EthosUCall(op, lambda: self.offsets)
            self._work += call.work + _WORK_PER_COMMAND * len(call.operations)
        return self._calls[op]

    @cached_property
    def layers(self) -> dict[Op, LayerAnalysis]:
        """The layers of every op. Raises as `EthosUCall` does."""
        return analyze_layers([self.get_call(op) for op in self.ops])

    def check_hazards(self) -> None:
        """Raise HazardError unless each stream gives one defined result on the hardware."""
        written: list[AddressRange] = []  # by earlier streams, which may leave a tensor for later
        for op in self.ops:
            call = self.get_call(op)
            written += (call.addresses[tensor] for tensor in call.inputs)
            inputs = [(r, None) for r in written if r.end <= call.region_sizes[r.region]]
            outputs = [(call.addresses[tensor], None) for tensor in op.outputs]
            with prefix_errors(op):
                check_stream(call.operations, call.accelerator, call.region_sizes, inputs, outputs)
            writes = (item for item in call.iterate_writes() if item.region != Region.SHRAM)
            written += (
                AddressRange(item.region, item.start, item.end - item.start) for item in writes
            )
            written = _merge_ranges(written)

    def check_plan(self) -> None:
        """Raise InvalidModelError if the offline plan misplaces or overwrites a live tensor."""
        for graph in [] if self._is_plan_checked else self._network.graphs:
            calls = {op: self.get_call(op) for op in graph.ops if is_ethos_u_op(op)}
            check_offline_plan(graph, self.offsets, calls)
        self._is_plan_checked = True


def _merge_ranges(ranges: list[AddressRange]) -> list[AddressRange]:
    merged: list[AddressRange] = []
    for item in sorted(ranges):
        if merged and merged[-1].region == item.region and item.address <= merged[-1].end:
            last = merged.pop()
            item = last._replace(length=max(last.end, item.end) - last.address)
        merged.append(item)
    return merged


def decode_file(network: Network) -> DecodedFile:
    """Return the one `DecodedFile` of `network`."""
    if network not in _DECODED_FILES:
        _DECODED_FILES[network] = DecodedFile(network)
    return _DECODED_FILES[network]
