"""Measures the signal-to-noise ratio of a quantized network against its source."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from workbench.graph import Network, Op, Tensor
from workbench.lowering.registry import FORMATS
from workbench.runtime.interpreter import Interpreter
from workbench.transforms.quantize.calibration import Arrays
from workbench.utils.progress import track_progress

DETECTION_OP_TYPE = "TFLite_Detection_PostProcess"
# The deviation that is assumed of one sample's gain, so that few samples need a larger gain.
_PRIOR_DEVIATION_DB = 1.5


class Noise(NamedTuple):
    """The sums of squares of the errors and of the source's values, as [sample, tensor]."""

    errors: np.ndarray
    signals: np.ndarray

    @property
    @np.errstate(all="ignore")
    def relative_errors(self) -> np.ndarray:
        """Each error, as a fraction of its tensor's signal in all samples."""
        return np.where(self.errors == 0, 0, self.errors / self.signals.sum(axis=0))

    @property
    def power(self) -> float:
        """The largest noise-to-signal ratio of a tensor."""
        return float(self.relative_errors.sum(axis=0).max(initial=0))

    @property
    def snr_db(self) -> float:
        """The lowest signal-to-noise ratio of a tensor."""
        return -10 * math.log10(self.power) if self.power else math.inf

    @np.errstate(all="ignore")
    def is_measurably_below(self, other: Noise) -> bool:
        """Return whether the SNR is higher, and the mean gain per sample is two standard errors."""
        own, others = (noise.relative_errors.sum(axis=1) + 1e-30 for noise in (self, other))
        gains_db = 10 * np.log10(others / own)
        squares = np.sum((gains_db - gains_db.mean()) ** 2) + _PRIOR_DEVIATION_DB**2
        standard_error = math.sqrt(squares) / gains_db.size
        return self.power < other.power and bool(gains_db.mean() > 2 * standard_error)


class Measurement(NamedTuple):
    """The noise in the outputs, and in the logits: the same tensors before an op that saturates."""

    outputs: Noise
    logits: Noise


class Accuracy(NamedTuple):
    """The noise of one choice of types. Each figure is the lower of its measurements.

    Attributes:
        retained: Of the final network, on the retained samples.
        held_out: On the held-out samples, with ranges calibrated without them. It includes the
            clipping that new inputs cause. None if too few samples are held out.
    """

    retained: Measurement
    held_out: Measurement | None = None

    @property
    def snr_db(self) -> float:
        return min(item.outputs.snr_db for item in self if item)

    @property
    def logit_snr_db(self) -> float:
        return min(item.logits.snr_db for item in self if item)


class NoiseMeter:
    """Runs networks on fixed samples, each from the initial state, and compares them to `source`.

    Class indices and decoded boxes have no signal-to-noise ratio. The operands of the op that
    computes them are measured in their place.

    Attributes:
        skipped_ops: The ops whose operands stand for an output.
        saturating_ops: The final ops whose operands are the logits.
    """

    def __init__(self, source: Network, samples: Sequence[Arrays]) -> None:
        self._samples = samples
        producers = source.main.get_producers()
        self.skipped_ops: list[Op] = []
        outputs, pending = [], list(dict.fromkeys(source.main.outputs))
        for tensor in pending:
            op = producers.get(tensor)
            is_real = tensor.dtype.kind == "f" or tensor.quantization
            if op and (not is_real or op.type == DETECTION_OP_TYPE):
                self.skipped_ops.append(op)
                pending += [t for t in op.operands if t.data is None and t not in pending]
            elif is_real and tensor.data is None:
                outputs.append(tensor)
        final_ops = find_saturating_ops(source)
        self.saturating_ops = [final_ops[tensor] for tensor in outputs if tensor in final_ops]
        logits = [final_ops[t].operands[0] if t in final_ops else t for t in outputs]
        self._tensors = list(dict.fromkeys([*outputs, *logits]))
        self._columns = [list(map(self._tensors.index, side)) for side in (outputs, logits)]
        self._source_inputs = source.main.inputs
        interpreter = self.compile(source, {tensor: tensor for tensor in self._tensors})
        self._expected = [
            self._run(interpreter, arrays)
            for arrays in track_progress(samples, "Running the source")
        ]

    def compile(self, network: Network, tensor_map: Mapping[Tensor, Tensor]) -> Interpreter:
        """Compile `network` to return the measured tensors. `tensor_map` is from the source's."""
        graph = replace(network.main, outputs=[tensor_map[tensor] for tensor in self._tensors])
        return Interpreter(replace(network, graphs=[graph, *network.graphs[1:]], signatures=[]))

    def measure(
        self,
        interpreter: Interpreter,
        extra_inputs: Sequence[np.ndarray] = (),
        sample_count: int | None = None,
    ) -> Measurement:
        """Measure on the first `sample_count` samples or all, each with `extra_inputs` added."""
        pairs = list(zip(self._samples, self._expected, strict=True))[:sample_count]
        sums = np.zeros((2, len(pairs), len(self._tensors)))
        for row, (arrays, expected) in enumerate(track_progress(pairs, "Measuring")):
            actual = self._run(interpreter, arrays, extra_inputs)
            for column, pair in enumerate(zip(actual, expected, strict=True)):
                sums[:, row, column] = _sum_squares(*pair)
        return Measurement(*(Noise(*sums[:, :, columns]) for columns in self._columns))

    def _run(
        self, interpreter: Interpreter, arrays: Arrays, extra_inputs: Sequence[np.ndarray] = ()
    ) -> Arrays:
        graph = interpreter.graph
        real_values = map(Tensor.dequantize, self._source_inputs, arrays, strict=True)
        interpreter.reset()
        inputs = map(encode_input, graph.inputs[: len(arrays)], real_values, strict=True)
        outputs = interpreter.run([*inputs, *extra_inputs])
        return list(map(Tensor.dequantize, graph.outputs, outputs, strict=True))


def encode_input(tensor: Tensor, values: np.ndarray) -> np.ndarray:
    """Return real `values` in the type of the input `tensor`."""
    quantization = tensor.quantization if tensor.dtype.kind in "iu" else None
    return quantization.quantize(values, tensor.dtype) if quantization else values


def find_saturating_ops(network: Network) -> dict[Tensor, Op]:
    """Return, by output, each final op whose saturation would hide errors, such as a softmax."""
    graph, get_traits = network.main, FORMATS[network.format].get_op_traits
    producers, consumers = graph.get_producers(), graph.get_consumers()
    return {
        tensor: op
        for tensor in graph.outputs
        if (op := producers.get(tensor)) and get_traits(op).is_saturating
        if op.operands[0] in producers and not consumers[tensor]
    }


def _sum_squares(actual: np.ndarray, expected: np.ndarray) -> tuple[float, float]:
    """Return the error's and the signal's sum of squares, where `expected` is finite."""
    is_finite = np.isfinite(expected)
    signal = expected[is_finite].astype(np.float64)
    if actual.shape != expected.shape or not np.isfinite(values := actual[is_finite]).all():
        return math.inf, float(signal @ signal)
    return float(np.sum((values - signal) ** 2)), float(signal @ signal)
