"""A diff's baselines from a device's log, files or arrays: one for each inference."""

import zlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workbench.analysis.device_logs.directory import SUFFIXES_TEXT, read_tensor_files
from workbench.analysis.device_logs.log_file import (
    LogFile,
    describe_device_fault,
    describe_skipped,
    describe_uncompared,
    read_log,
)
from workbench.analysis.device_logs.plain_log import parse_plain_log
from workbench.analysis.device_logs.trace import TracedInference, is_trace, parse_trace
from workbench.analysis.device_logs.values import PrintedValues
from workbench.analysis.diff.baselines import ComparisonTensors, dequantize_tensors, restore_shape
from workbench.analysis.diff.dump_baseline import DumpBaseline, select_number_reading
from workbench.errors import InputError
from workbench.graph import Network, Tensor
from workbench.runtime.executors.base import Tensors
from workbench.runtime.protocols import InterpreterProtocol
from workbench.transforms.c_tracer import compute_constants_fingerprint

_STATELESS_CUSTOM_OPS = ("ethos-u", "TFLite_Detection_PostProcess")
_CUT_REMEDY = (
    "If the capture cut it off, delete that inference's lines. Otherwise the device stopped in it."
)
_LABEL_REMEDY = "Start each result on a new line with 'op N:', counting ops from 0, or delete it."


class DeviceCapture(NamedTuple):
    """The distinct inferences of a log or a directory that can be reproduced.

    Attributes:
        baselines: One per inference, by the number of its first line. The first is complete.
        notes: What was skipped and is not a result of the model.
        problems: What cannot be compared, and so keeps the diff from agreeing.
        partial_line_numbers: The keys of `baselines` whose inference is cut off.
        has_checksums: Whether damage to the capture would have been detected, if it is a log.
        uses_own_inputs: Whether an inference's inputs replace the caller's. False for arrays.
    """

    baselines: Mapping[int, DumpBaseline]
    notes: Sequence[str] = ()
    problems: Sequence[str] = ()
    partial_line_numbers: Collection[int] = ()
    has_checksums: bool = True
    uses_own_inputs: bool = True

    @property
    def first(self) -> DumpBaseline:
        return next(iter(self.baselines.values()))


class _PrintedBaseline(DumpBaseline):
    """Values that were printed with few decimals. An error that printing explains is ignored."""

    def __init__(self, network: Network, name: str, values: Mapping[Tensor, PrintedValues]) -> None:
        super().__init__(network, name, {t.index: printed.array for t, printed in values.items()})
        self._open_ends = {t: v.open_end for t, v in values.items() if v.open_end}
        self._errors = {t: v.rounding_error for t, v in values.items() if v.rounding_error}
        if self._errors:
            self.findings = (
                f"{name} has rounded decimals, which hide errors up to "
                f"{max(self._errors.values()):.0e}. Print floats with %.9g.",
            )

    def check_fault(self, tensor: Tensor, element: tuple[int, ...] | None) -> None:
        if tensor in self._open_ends and element == tuple(size - 1 for size in tensor.shape):
            raise InputError(
                f"{self._open_ends[tensor]}: the last value differs and has no line ending, so it "
                "may be cut off. If it is whole, end the line."
            )

    def get_values(self, tensor: Tensor, computed: np.ndarray) -> np.ndarray:
        array = super().get_values(tensor, computed)
        if not (error := self._errors.get(tensor)) or array.shape != computed.shape:
            return array
        nearest = np.clip(tensor.dequantize(computed), array - error, array + error)
        return np.where(np.isnan(nearest), array, nearest)


class ChecksumBaseline(DumpBaseline):
    """A trace with checksums. The device's values are known only up to the first mismatch."""

    def __init__(self, network: Network, name: str, inference: TracedInference) -> None:
        self.name, self.tensors = name, inference.arrays
        self._inputs, self._checksums = network.main.inputs, inference.checksums

    def matches_checksum(self, tensor: Tensor, array: np.ndarray) -> bool:
        return self._checksums.get(tensor) == zlib.crc32(array.tobytes())

    def collect_tensors(self, subject: InterpreterProtocol, captured: Tensors) -> ComparisonTensors:
        actual = dequantize_tensors(captured)
        known: Tensors = {}
        checksum_mismatch, reason = None, ""
        producers = subject.graph.get_producers()
        for tensor in (t for t in producers if t in captured):
            array = captured[tensor]
            if tensor in self.tensors:
                known[tensor] = restore_shape(self.tensors[tensor], array.shape)
            elif self.matches_checksum(tensor, array):
                known[tensor] = array
            elif tensor in self._checksums:
                checksum_mismatch = tensor
            is_exact = tensor not in known or known[tensor].tobytes() == array.tobytes()
            if checksum_mismatch or not (is_exact or self._is_final(subject, tensor)):
                reason = f"checksums cannot be compared after op {producers[tensor].index}"
                break
        expected = dequantize_tensors(known)
        return ComparisonTensors(
            actual, expected, actual, expected, captured, checksum_mismatch, reason
        )

    @staticmethod
    def _is_final(subject: InterpreterProtocol, tensor: Tensor) -> bool:
        return not any(tensor in op.operands for op in subject.graph.ops)


def load_arrays(network: Network, name: str, arrays: Mapping[Any, Any]) -> DeviceCapture:
    reading = select_number_reading(network, arrays)
    if reading is None:
        hint = "A bare number is a tensor's index. For the result of op N, use the key 'op_N'."
        try:
            baseline = DumpBaseline(network, name, arrays)
        except InputError as error:
            raise InputError(f"{error} {hint}") from None
        baseline.problems += (f"The sizes in {name} match neither tensors nor ops. {hint}",)
    else:
        baseline = DumpBaseline(network, name, arrays, op_keys=reading)
        if reading:
            baseline.findings = (f"By their arrays' sizes, the keys of {name} are op indices.",)
    return DeviceCapture({1: baseline}, uses_own_inputs=False)


def load_tensor_files(network: Network, source: Path) -> DeviceCapture:
    files, name = read_tensor_files(source, network), source.resolve().name
    baseline = _PrintedBaseline(network, name, files.values)
    baseline.set_unmatched(files.unmatched)
    notes, problems = [], []
    if files.ignored:
        notes.append(f"Not read in {name}: {_describe_files(files.ignored)}.")
    if files.unsupported:
        problems.append(
            f"Not compared in {name}: {_describe_files(files.unsupported)}. "
            f"Save each tensor as {SUFFIXES_TEXT}, and remove its other files."
        )
    return DeviceCapture({1: baseline}, notes, problems)


def _describe_files(names: Sequence[str]) -> str:
    return names[0] + f" and {len(names) - 1:,} more" * (len(names) > 1)


def load_log(network: Network, path: Path) -> DeviceCapture:
    log = read_log(path)
    return _load_trace(network, log) if is_trace(log) else _load_plain_log(network, log)


def _load_trace(network: Network, log: LogFile) -> DeviceCapture:
    trace = parse_trace(log, network)
    inferences = [each for each in trace.complete if each.arrays or each.checksums]
    if not inferences:
        raise log.make_error(
            trace.complete[0].line_number, "the trace has only ticks. Use kChecksums or kTensors."
        )
    problems = [
        *describe_device_fault(log, inferences[0].line_number),
        *describe_uncompared(log, trace.incomplete, _CUT_REMEDY),
    ]
    partial = [
        each for each in trace.partial if _has_result(network, [*each.arrays, *each.checksums])
    ]
    if _has_state(network):
        initial = [inference for inference in inferences if inference.run_index == 0]
        if not initial:
            raise log.make_error(
                inferences[0].line_number,
                f"{network.name} has state, and this is run {inferences[0].run_index}. Trace the "
                "first inference after the tracer is constructed.",
            )
        reason = f"{network.name} has state, so only run 0 can be reproduced"
        later = [(each.line_number, reason) for each in inferences if each.run_index]
        remedy = "Delete the later runs, or call SetDetail(kOff) after the first."
        problems += describe_uncompared(log, later, remedy)
        inferences, partial = initial, [each for each in partial if each.run_index == 0]
    fingerprint = compute_constants_fingerprint(network)
    distinct: dict[object, TracedInference] = {}
    for inference in inferences + partial:
        key = _make_key(inference.arrays), *inference.checksums.values()
        distinct.setdefault((*key, inference.constants_fingerprint), inference)
    baselines = {}
    for inference in distinct.values():
        arrays = {tensor.index: array for tensor, array in inference.arrays.items()}
        baselines[inference.line_number] = baseline = (
            ChecksumBaseline(network, log.name, inference)
            if inference.checksums
            else DumpBaseline(network, log.name, arrays)
        )
        if inference.constants_fingerprint != fingerprint:
            baseline.problems = (
                f"The firmware was exported from a model with the ops of {network.name}, but other "
                "weights or scales.",
            )
    notes = describe_skipped(log, trace.foreign)
    return DeviceCapture(baselines, notes, problems, {each.line_number for each in partial})


def _load_plain_log(network: Network, log: LogFile) -> DeviceCapture:
    complete, partial, unknown = parse_plain_log(log, network)
    first_line_number, inputs = min(complete), set(network.main.inputs)
    problems = [
        *describe_device_fault(log, min(complete | partial)),
        *describe_uncompared(log, [(n, "the inference is cut off") for n in partial], _CUT_REMEDY),
        *describe_uncompared(log, unknown, _LABEL_REMEDY),
    ]
    inferences = complete | {
        line_number: values
        for line_number, values in partial.items()
        if inputs <= values.keys() and _has_result(network, values)
    }
    distinct: dict[object, int] = {}
    for line_number, values in inferences.items():
        distinct.setdefault(_make_key({t: v.array for t, v in values.items()}), line_number)
    line_numbers = list(distinct.values())
    if _has_state(network):
        reason = f"{network.name} has state, so only its first inference can be reproduced"
        later = [(n, reason) for n in complete if n != first_line_number]
        problems += describe_uncompared(log, later, "Delete the later inferences.")
        del line_numbers[1:]
    elif not inputs <= complete[first_line_number].keys():
        reason = f"the results are not those at line {first_line_number}, and no input is logged"
        remedy = "Print each inference's input, or keep only the one that ran on the given input."
        problems += describe_uncompared(log, [(n, reason) for n in line_numbers[1:]], remedy)
        del line_numbers[1:]
    baselines = {n: _PrintedBaseline(network, log.name, inferences[n]) for n in line_numbers}
    return DeviceCapture(baselines, (), problems, partial.keys(), has_checksums=False)


def _has_result(network: Network, tensors: Collection[Tensor]) -> bool:
    return any(tensor not in network.main.inputs for tensor in tensors)


def _make_key(arrays: Mapping[Tensor, np.ndarray]) -> tuple[bytes, ...]:
    return tuple(array.tobytes() for array in arrays.values())


def _has_state(network: Network) -> bool:
    return any(
        (op.is_custom and op.type not in _STATELESS_CUSTOM_OPS)
        or any(tensor.is_variable or tensor.is_resource for tensor in op.operands)
        for op in network.iterate_ops()
    )
