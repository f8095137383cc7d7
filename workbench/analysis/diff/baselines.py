"""The interface of a diff's baseline, and the baseline that is another backend."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from workbench.analysis.diff.tensor_matching import squeeze_shape
from workbench.backends import BACKENDS
from workbench.core.fixed_point import Rounding
from workbench.graph import Network, Op, Shape, Tensor
from workbench.runtime.custom import CustomOp
from workbench.runtime.executors.base import Tensors
from workbench.runtime.interpreter import Interpreter
from workbench.runtime.options import select_baseline_rounding
from workbench.runtime.protocols import InterpreterProtocol
from workbench.utils.messages import format_option

CustomOpFactories = Mapping[str, Callable[[], CustomOp]]


class ComparisonTensors(NamedTuple):
    """Dequantized values for the tensors of the model under test. A missing tensor is unchecked.

    Attributes:
        actual: Each op's result on the backend under test.
        expected: Each op's result on the baseline, from the same operands as `actual`.
        actual_end_to_end: Each tensor when the backend under test runs the whole model.
        expected_end_to_end: Each tensor when the baseline runs the whole model.
        operands: The operands from which `actual` was computed, not dequantized.
        checksum_mismatch: A tensor that `expected` lacks, whose checksum on the baseline differs.
        unchecked_reason: Why `expected` lacks any other tensor, if there is a specific reason.
    """

    actual: Tensors
    expected: Tensors
    actual_end_to_end: Tensors
    expected_end_to_end: Tensors
    operands: Tensors
    checksum_mismatch: Tensor | None = None
    unchecked_reason: str = ""


class Baseline(ABC):
    """The source of a diff's expected values.

    Attributes:
        is_bit_exact: True if quantized results must be identical.
        is_same_model: True if it runs the model under test, so that a float64 evaluation can
            decide between the two results.
        is_dump: True if its values were recorded, so that an op is not isolated from the
            preceding ops whose results it lacks.
        unmatched: Descriptions of the ops or arrays that have no counterpart.
        problems: Reasons why no backend can agree with it, whatever each op's verdict is.
        findings: Facts about it that the summary states, and that do not affect the verdict.
    """

    name: str
    is_bit_exact = True
    is_same_model = True
    is_dump = False
    unmatched: tuple[str, ...] = ()
    provenance_notes: Sequence[str] = ()
    problems: tuple[str, ...] = ()
    findings: tuple[str, ...] = ()

    @abstractmethod
    def collect_tensors(self, subject: InterpreterProtocol, captured: Tensors) -> ComparisonTensors:
        """Return the values to compare, given the tensors `captured` in a run of `subject`."""

    def has_different_precision(self, op: Op) -> bool:
        return False

    def get_max_scale(self, tensor: Tensor) -> float:
        """Between precisions, return the larger of the two scales of `tensor`; 0 for floats."""
        return 0.0

    def get_representable_range(self, tensor: Tensor) -> tuple[float, float]:
        """Between precisions, return the real range that both sides can represent in `tensor`."""
        return -math.inf, math.inf

    def describe_static_mismatch(self, op: Op) -> str:
        """Describe a difference in the constants or quantization of `op`, or return ""."""
        return ""

    def find_self_comparisons(self, subject: InterpreterProtocol) -> dict[Op, str]:
        """Return the ops that both sides run on one backend, and that backend's name."""
        return {}


class BackendBaseline(Baseline):
    """The model under test, run on another backend, with the same `rounding` if it takes that."""

    def __init__(
        self,
        network: Network,
        backend: str,
        custom_ops: CustomOpFactories | None = None,
        rounding: Rounding = "double",
    ) -> None:
        self.name = backend
        own_rounding = select_baseline_rounding(network, backend, rounding)
        self.is_bit_exact = BACKENDS[backend].uses_integer_kernels and own_rounding == rounding
        self._interpreter = Interpreter(
            network, backend, rounding=own_rounding, deferred=True, custom_ops=custom_ops
        )
        self._end_to_end: Tensors | None = None
        if any(op.is_custom and op.type.startswith("Signal") for op in network.iterate_ops()):
            option = format_option("against", "tflite-micro")
            self.findings = (f"All backends share the Signal ops' kernels. {option} checks them.",)

    def collect_tensors(self, subject: InterpreterProtocol, captured: Tensors) -> ComparisonTensors:
        if self._end_to_end is None:
            inputs = {tensor: captured[tensor] for tensor in subject.graph.inputs}
            self._end_to_end = dequantize_tensors(
                self._interpreter.replay(inputs, fallback_tensors=captured)
            )
        actual = dequantize_tensors(captured)
        expected = dequantize_tensors(self._interpreter.replay(captured))
        return ComparisonTensors(actual, expected, actual, self._end_to_end, captured)

    def find_self_comparisons(self, subject: InterpreterProtocol) -> dict[Op, str]:
        if not isinstance(subject, Interpreter):  # a server's backend runs on another machine
            return {}
        if subject.backend == self.name:
            return dict.fromkeys(subject.graph.ops, self.name)
        baseline_backends = {op: p.backend for op, p in self._interpreter.placements.items()}
        return {
            op: placement.backend
            for op, placement in subject.placements.items()
            if placement.backend == baseline_backends.get(op) != "vm"
        }


def dequantize_tensors(tensors: Mapping[Tensor, np.ndarray]) -> Tensors:
    return {tensor: tensor.dequantize(array) for tensor, array in tensors.items()}


def get_real_range(tensor: Tensor) -> tuple[float, float]:
    """Return the minimum and maximum real value of a quantized tensor; infinite for any other."""
    if tensor.quantization is None or tensor.dtype.kind not in "iu":
        return -math.inf, math.inf
    limits, quantization = np.iinfo(tensor.dtype), tensor.quantization
    zero_points, scales = quantization.zero_points.astype(float), quantization.scales
    low, high = ((limit - zero_points) * scales for limit in (limits.min, limits.max))
    return float(low.min()), float(high.max())


def encode_values(tensor: Tensor, values: np.ndarray) -> np.ndarray:
    """Convert `values` to the dtype of `tensor`, quantizing floats if it is quantized."""
    with np.errstate(invalid="ignore"):
        if tensor.quantization and tensor.dtype.kind in "iu" and values.dtype.kind == "f":
            return tensor.quantization.quantize(values, tensor.dtype)
        return values.astype(tensor.dtype, copy=False)


def restore_shape(array: np.ndarray, shape: Shape) -> np.ndarray:
    """Reshape an `array` that is flat or lacks axes of size 1, as dumps often do, to `shape`.

    Any other shape is left unchanged, to be reported as a mismatch.
    """
    has_same_order = array.ndim == 1 or squeeze_shape(array.shape) == squeeze_shape(shape)
    return array.reshape(shape) if has_same_order and array.size == math.prod(shape) else array
