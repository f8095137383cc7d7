"""Per-op tolerances: how far a result may be from the baseline's before it is a mismatch."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from workbench.analysis.diff.baselines import Baseline, ComparisonTensors
from workbench.analysis.diff.float64 import Float64Result, evaluate_in_float64
from workbench.analysis.diff.metrics import (
    LOST_SIGNAL_DB,
    ErrorMetrics,
    compute_abs_error,
    compute_metrics,
)
from workbench.core.dtypes import FLOAT32, NARROW_FLOATS
from workbench.graph import Network, Op, Shape, Tensor
from workbench.graph.op_traits import OpKind, OpTraits
from workbench.lowering.format import OpGroup
from workbench.lowering.network_analysis import analyze_network, get_anchor_op
from workbench.lowering.registry import FORMATS

_FLOAT_RTOL = 1e-4  # relative to the tensor's largest magnitude
_NARROW_FLOAT_ULPS = 8
_MAX_FLOAT32 = float(np.finfo(np.float32).max)
_HYBRID_RTOL = 4 / 127  # a hybrid op rounds its float input to 8 bits; the float reference does not
_MIN_SNR_DB = 20.0  # between precisions; correct int8 layers have 25 to 45 dB


class Judgement(NamedTuple):
    verdict: str
    diagnostic: str = ""
    # Unchecked because the results differ, and this input cannot show whether the op is wrong.
    is_inconclusive: bool = False


@dataclass(frozen=True)
class TolerancePolicy:
    baseline: Baseline
    tolerance: float | None  # set by the user; replaces every rule of this class
    network: Network
    is_input_synthetic: bool = False

    def judge(
        self,
        backend: str,
        group: OpGroup,
        tensor: Tensor,
        metrics: ErrorMetrics,
        compared: ComparisonTensors,
    ) -> Judgement:
        """Return the verdict on `tensor`, an output of `group` whose own error is `metrics`."""
        op, traits = group.op, self._get_traits(group.op)
        diagnostic = metrics.diagnostic or self.baseline.describe_static_mismatch(op)
        violation = self._describe_violation(group, metrics)
        if metrics.diagnostic and (reason := self._explain_infinity(group, tensor, compared)):
            diagnostic = self.baseline.describe_static_mismatch(op) or violation
            if not diagnostic:
                return Judgement("unchecked", f"{reason}; the rest agrees")
        if diagnostic:
            return Judgement("differs", diagnostic)
        if violation and traits.kind is OpKind.RANDOM:
            return Judgement("unchecked", "each side draws its own random values")
        if (
            violation
            and traits.kind is OpKind.CAST
            and _has_only_undefined_cast_errors(op, tensor, compared)
        ):
            return Judgement("unchecked", "it casts infinity to an integer; the rest agrees")
        if self.tolerance is None and self.baseline.has_different_precision(op):
            return self._judge_between_precisions(group, tensor, metrics, compared)
        if not violation:
            return Judgement("agrees")
        if self.tolerance is not None:
            return Judgement("differs", violation)
        is_bit_exact = self.baseline.is_bit_exact
        if tensor.dtype == np.int16 and traits.is_approximate_in_int16 and not is_bit_exact:
            violation += "; its int16 kernel is approximate, so diff against tflite-micro"
        if self.baseline.is_same_model and (
            reference := self._evaluate_in_float64(group, tensor, compared)
        ):
            with np.errstate(all="ignore"):
                return self._judge_against_float64(
                    backend, group, tensor, compared, reference, violation
                )
        return Judgement("differs", violation)

    def judge_missing(
        self, backend: str, group: OpGroup, tensor: Tensor, compared: ComparisonTensors
    ) -> Judgement:
        """Return the verdict on `tensor`, an output of `group` for which a side has no values."""
        if tensor not in compared.actual:
            return Judgement("unchecked", f"{backend} has no value for it")
        if tensor is not compared.checksum_mismatch:
            default_reason = f"{self.baseline.name} has no value for it"
            return Judgement("unchecked", compared.unchecked_reason or default_reason)
        if self._get_tolerance(group, in_lsbs=tensor.dtype.kind in "iub"):
            diagnostic = "its checksum differs, which an error within the tolerance also causes"
            return Judgement("unchecked", f"{diagnostic}; trace tensors", is_inconclusive=True)
        return Judgement("differs", "its checksum differs")

    def _get_traits(self, op: Op) -> OpTraits:
        return FORMATS[self.network.format].get_op_traits(op)

    def _evaluate_in_float64(
        self, group: OpGroup, tensor: Tensor, compared: ComparisonTensors
    ) -> Float64Result | None:
        if tensor.dtype not in NARROW_FLOATS | {FLOAT32}:
            return None
        with np.errstate(all="ignore"):
            reference = evaluate_in_float64(self.network, group, tensor, compared.operands)
        return (
            reference
            if reference and reference.values.shape == compared.actual[tensor].shape
            else None
        )

    def _judge_against_float64(
        self,
        backend: str,
        group: OpGroup,
        tensor: Tensor,
        compared: ComparisonTensors,
        reference: Float64Result,
        violation: str,
    ) -> Judgement:
        """Accept a difference only if rounding explains each side's distance from float64."""
        if not np.isfinite(reference.values).all():
            return Judgement("differs", violation)
        magnitude = np.abs(reference.values).max()
        atol = self._get_tolerance(group, in_lsbs=False) * magnitude
        errors = [
            compute_abs_error(side[tensor], reference.values)
            for side in (compared.actual, compared.expected)
        ]
        is_actual_close, is_expected_close = (error.max() <= atol for error in errors)
        actual_error, expected_error = (f"{e.max() / (magnitude or 1):.1e}" for e in errors)
        baseline_name = self.baseline.name
        if is_actual_close and not is_expected_close:
            text = f"the error is {baseline_name}'s ({expected_error}; {backend} {actual_error})"
        elif is_expected_close and not is_actual_close:
            text = f"the error is {backend}'s ({actual_error}; {baseline_name} {expected_error})"
        else:
            text = f"{backend} is off by {actual_error} and {baseline_name} by {expected_error}"
        is_rounding = all(
            error.max() <= atol
            or (error <= atol + reference.estimate_error_bound(allows_approximation)).all()
            for error, allows_approximation in zip(errors, (False, True), strict=True)
        )
        if is_rounding:
            return Judgement("agrees", f"against float64 {text}, within float32's rounding")
        if is_actual_close:
            # The float64 run shares the backend's lowering, so it cannot validate the lowering.
            text = (
                f"{backend} matches its own formula ({actual_error}), and {baseline_name} does not"
            )
        return Judgement("differs", f"{violation}; against float64 {text}")

    def _judge_between_precisions(
        self, group: OpGroup, tensor: Tensor, metrics: ErrorMetrics, compared: ComparisonTensors
    ) -> Judgement:
        op, actual, expected = group.op, compared.actual[tensor], compared.expected[tensor]
        scale = self.baseline.get_max_scale(tensor)

        def is_within_one_lsb(actual: np.ndarray, expected: np.ndarray) -> bool:
            error_lsbs = compute_metrics(tensor, actual, expected).steps
            return error_lsbs <= 1 or compute_abs_error(actual, expected).max(initial=0) <= scale

        violation = self._describe_violation(group, metrics)
        if metrics.snr_db < _MIN_SNR_DB:
            max_error = float(compute_abs_error(actual, expected).max())
            if max_error <= self._compute_reduction_atol(group, tensor, compared):
                return Judgement("agrees", "its inputs cancel, which leaves only their rounding")
            if self._is_negligible_addend(tensor, max_error, compared):
                return Judgement("agrees", "its error is too small to change the sums that read it")
        if violation and not is_within_one_lsb(actual, expected):
            bounds = self.baseline.get_representable_range(tensor)
            clipped = np.clip(actual, *bounds), np.clip(expected, *bounds)
            if self.is_input_synthetic and (
                is_within_one_lsb(*clipped)
                or compute_metrics(tensor, *clipped).snr_db >= _MIN_SNR_DB
            ):
                diagnostic = "it saturates on a synthetic input; give a real input"
                return Judgement("unchecked", diagnostic, is_inconclusive=True)
            return Judgement("differs", violation)
        for label, index in self._split_by_operand(self._find_source_op(group), actual.shape):
            snr_db = compute_metrics(tensor, actual[index], expected[index]).snr_db
            if snr_db < LOST_SIGNAL_DB:
                diagnostic = f"signal to noise is {snr_db:.1f} dB{label}"
                diagnostic += f": a step of {scale:.3g} is too large for its values" * bool(scale)
                # One value, or a synthetic input's values, can be near zero by chance.
                is_rescaling = bool(label) or self._get_traits(op).is_qdq
                if actual[index].size == 1 or (self.is_input_synthetic and not is_rescaling):
                    diagnostic += " on this input; give another"
                    return Judgement("unchecked", diagnostic, is_inconclusive=True)
                return Judgement("differs", diagnostic)
        return Judgement("agrees")

    def _split_by_operand(self, op: Op, shape: Shape) -> Iterator[tuple[str, Any]]:
        """Yield a label and an index for the whole result, then for each concatenated operand.

        One operand's large values would otherwise hide the loss of another's small ones.
        """
        yield "", ...
        parts = [tensor for tensor in op.operands if len(tensor.shape) == len(shape)]
        if self._get_traits(op).kind is OpKind.CONCATENATE and shape:
            axis = op.attributes.get("axis", 0) % len(shape)
            offsets = np.cumsum([0, *(tensor.shape[axis] for tensor in parts)])
            for index in range(len(parts) if offsets[-1] == shape[axis] else 0):
                span = slice(offsets[index], offsets[index + 1])
                yield f" in the part from input {index}", (*[slice(None)] * axis, span)

    def _compute_reduction_atol(
        self, group: OpGroup, tensor: Tensor, compared: ComparisonTensors
    ) -> float:
        """Return how far the rounding of its terms can move a sum or a mean; 0 for other ops.

        The mean of values that are already centred is all rounding error, whatever its magnitude.
        """
        kind = self._get_traits(get_anchor_op(*group)).kind
        is_reduction = kind in (OpKind.SUM, OpKind.MEAN)
        terms = compared.actual_end_to_end.get(group.op.operands[0]) if is_reduction else None
        if terms is None or terms.dtype.kind != "f":
            return 0.0
        term_count = max(terms.size / compared.actual[tensor].size, 1) if kind is OpKind.SUM else 1
        float_error = float(np.finfo(np.float32).eps * np.abs(terms).max(initial=0))
        return term_count * max(float_error, self._sum_scales(group.op.operands[0]) / 2)

    def _sum_scales(self, tensor: Tensor) -> float:
        """Return the scale of `tensor`, plus the scales of its operands if it is a difference.

        Values centred by subtracting their quantized mean all keep that mean's rounding error.
        """
        producer = self._producers.get(tensor)
        is_difference = producer and self._get_traits(producer).kind is OpKind.SUBTRACT
        operands = producer.operands if producer and is_difference else ()
        return sum(map(self.baseline.get_max_scale, (tensor, *operands)))

    def _is_negligible_addend(
        self, tensor: Tensor, error: float, compared: ComparisonTensors
    ) -> bool:
        """Return whether `tensor` is only added to values so large that `error` is lost in them.

        Keras's LayerNormalization subtracts such a term, of about 1e-12, from the variance.
        """
        if tensor in self.network.main.outputs or not self._consumers[tensor]:
            return False
        for op in self._consumers[tensor]:
            traits = self._get_traits(op)
            if traits.is_qdq:
                is_negligible = self._is_negligible_addend(op.outputs[0], error, compared)
            elif (
                traits.kind in (OpKind.ADD, OpKind.SUBTRACT)
                and op.outputs[0] in compared.actual_end_to_end
            ):
                total = compared.actual_end_to_end[op.outputs[0]]
                is_negligible = error < _FLOAT_RTOL * abs(total).max(initial=0)
            else:
                is_negligible = False
            if not is_negligible:
                return False
        return True

    @cached_property
    def _consumers(self) -> Mapping[Tensor, Sequence[Op]]:
        return self.network.main.get_consumers()

    def _find_source_op(self, group: OpGroup) -> Op:
        """Return the anchor op or, for a quantize or dequantize op, the producer of its input."""
        op = get_anchor_op(*group)
        return self._producers.get(op.operands[0], op) if self._get_traits(op).is_qdq else op

    @cached_property
    def _producers(self) -> dict[Tensor, Op]:
        return self.network.main.get_producers()

    def compute_atol(
        self, group: OpGroup, tensor: Tensor, metrics: ErrorMetrics, expected: np.ndarray
    ) -> float:
        """Return the tolerated error in real values, so that rounding is not reported first."""
        if math.isnan(metrics.steps):
            max_magnitude = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            return self._get_tolerance(group, False) * float(max_magnitude)
        scale = tensor.quantization.scale if tensor.quantization else 1
        return (self._get_tolerance(group, True) + 0.5) * scale

    def _explain_infinity(self, group: OpGroup, tensor: Tensor, compared: ComparisonTensors) -> str:
        """Return why infinities on both sides are acceptable, or "" if they are a mismatch."""
        op, actual, expected = group.op, compared.actual[tensor], compared.expected[tensor]
        if actual.shape != expected.shape or np.isnan(actual).any():
            return ""
        is_non_finite = ~(np.isfinite(actual) & np.isfinite(expected))
        # TFLite's runtimes clamp a sum to the largest float.
        clamped = [
            np.clip(side[is_non_finite].astype(float), -_MAX_FLOAT32, _MAX_FLOAT32)
            for side in (actual, expected)
        ]
        if not np.array_equal(*clamped):
            return ""
        inputs, traits = self.network.main.inputs, self._get_traits(op)
        operand_values = (
            compared.actual_end_to_end.get(t, t.data) for t in op.operands if t not in inputs
        )
        if traits.kind is OpKind.CONSTANT or any(
            a is not None and a.dtype.kind == "f" and np.isinf(a).any() for a in operand_values
        ):
            return "it passes on an infinity, as a mask does"
        reference = traits.has_pole and self._evaluate_in_float64(group, tensor, compared)
        if reference and np.array_equal(reference.values[is_non_finite], actual[is_non_finite]):
            return "its exact result is infinite, as log(0) is"
        return ""

    def _describe_violation(self, group: OpGroup, metrics: ErrorMetrics) -> str:
        """Describe how `metrics` exceeds the tolerance of `group`, or return "" if it does not."""
        in_lsbs = not math.isnan(metrics.steps)
        error = metrics.steps if in_lsbs else metrics.error
        steps_text = f"{error:g} step{'s' * (error != 1)}"
        text = f"off by {steps_text}" if in_lsbs else f"off by {error:.2g} of its magnitude"
        if self.tolerance is None and self.baseline.has_different_precision(group.op):
            is_noisy = metrics.snr_db < _MIN_SNR_DB and not metrics.steps <= 1
            return f"signal to noise is {metrics.snr_db:.1f} dB, {text}" if is_noisy else ""
        return text if error > self._get_tolerance(group, in_lsbs) else ""

    @cached_property
    def _float_fallback_outputs(self) -> set[Tensor]:
        """The results of quantized ops that have no integer kernel, and so may be off by 1 LSB."""
        is_needed = FORMATS[self.network.format].has_float_fallback and self.baseline.is_bit_exact
        groups = analyze_network(self.network).groups if is_needed else []
        return {
            tensor
            for group in groups
            if any(value.dtype.kind == "f" for node in group.nodes for value in node.outputs)
            for tensor in group.results
        }

    def _get_tolerance(self, group: OpGroup, in_lsbs: bool) -> float:
        """Return the tolerance in LSBs if `in_lsbs`, else relative to the largest magnitude."""
        if self.tolerance is not None:
            return self.tolerance
        op = group.op
        tensors = [*op.operands, *op.outputs]
        if in_lsbs:
            is_computed_in_float = any(
                t.dtype.kind == "f" and not t.is_constant for t in op.operands
            )
            is_computed_in_float |= not self._float_fallback_outputs.isdisjoint(op.outputs)
            may_round_differently = is_computed_in_float or not self.baseline.is_bit_exact
            return 1 if may_round_differently and self._has_rounded_result(group) else 0
        is_hybrid = any(t.is_constant and t.quantization for t in op.operands[1:])
        is_hybrid |= self._get_traits(op).is_hybrid
        if is_hybrid and op.operands[0].dtype.kind == "f":
            return _HYBRID_RTOL
        float_dtypes = [t.dtype for t in tensors if "float" in t.dtype.name]
        return max(
            [
                _FLOAT_RTOL,
                *(_NARROW_FLOAT_ULPS * float(ml_dtypes.finfo(f).eps) for f in float_dtypes),
            ]
        )

    def _has_rounded_result(self, group: OpGroup) -> bool:
        """Return whether `group` rounds a real value. Only TFLite's tensors always have a scale."""
        outputs = group.op.outputs
        return (
            any(tensor.quantization for tensor in outputs)
            or all(tensor.dtype.kind in "iu" and tensor.dtype.itemsize <= 2 for tensor in outputs)
            or any(self._get_traits(op).rounds_result for op in group.members)
        )


def _has_only_undefined_cast_errors(cast: Op, tensor: Tensor, compared: ComparisonTensors) -> bool:
    """Return whether `cast` differs only where it converts infinity to an integer."""
    source = compared.operands.get(cast.operands[0])
    actual, expected = compared.actual[tensor], compared.expected[tensor]
    if source is None or source.dtype.kind != "f" or tensor.dtype.kind not in "iu":
        return False
    return bool((np.isinf(source) | (actual == expected)).all())
