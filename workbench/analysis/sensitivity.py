"""Per-op quantization sensitivity: the output error from quantizing each op alone."""

import math
from collections.abc import Container, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from workbench.analysis.diff.metrics import compute_metrics
from workbench.analysis.tables import get_op_columns, make_dataframe
from workbench.data.calibration_inputs import iterate_inputs
from workbench.data.options import DEFAULT_INPUT_OPTIONS, InputOptions
from workbench.errors import InputError
from workbench.graph import Network, Op
from workbench.runtime.interpreter import Interpreter
from workbench.transforms.quantize.builder import exclude_unsupported_int4
from workbench.transforms.quantize.calibration import calibrate
from workbench.transforms.quantize.canonicalize import canonicalize_float_network
from workbench.transforms.quantize.instrumentation import insert_op_switches
from workbench.transforms.quantize.measurement import find_saturating_ops
from workbench.transforms.quantize.options import QuantizeOptions, resolve_precisions
from workbench.transforms.quantize.tuning import tune_network
from workbench.utils.display import Displayable
from workbench.utils.formatting import format_count
from workbench.utils.progress import track_progress
from workbench.utils.validation import require_count

if TYPE_CHECKING:
    import pandas as pd

Arrays = list[np.ndarray]


class SensitivityScore(NamedTuple):
    snr_db: float  # the minimum over the outputs, against the float model; -inf if not finite
    changed: float  # the fraction of the first output's rows whose top-1 class changed


class Sensitivity(Displayable):
    """Ops ranked by the error that quantizing each one causes. `Model.sensitivity` returns one.

    Attributes:
        scores: The score of each op, from the lowest signal-to-noise ratio up.
        together: The score with all ops quantized.
        samples: The number of samples that each score was measured on.
        dtype: The name of the activation dtype.
        format: The name of the model's format.
    """

    def __init__(
        self,
        format: str,
        scores: dict[Op, SensitivityScore],
        together: SensitivityScore,
        samples: int,
        dtype: str,
        removed_op_type: str,
        notes: Sequence[str] = (),
    ) -> None:
        self._notes = notes
        self.format = format
        self.scores = dict(sorted(scores.items(), key=lambda item: item[1].snr_db))
        self.together, self.samples, self.dtype, self._removed_op_type = (
            together,
            samples,
            dtype,
            removed_op_type,
        )

    def worst(self, count: int = 1) -> list[int]:
        """Return the most sensitive ops.

        Args:
            count: The maximum number of ops.

        Returns:
            Op indices, the most sensitive first, as `keep_float=` takes them.
        """
        return [op.index for op in self.scores][:count]

    @cached_property
    def table(self) -> "pd.DataFrame":
        """One row per quantizable op. `noise_share` is its fraction of the noise of all rows."""
        with np.errstate(all="ignore"):
            noise = 10 ** (-np.array([score.snr_db for score in self.scores.values()]) / 10)
            fractions = noise / noise.sum()
        rows = (
            {**get_op_columns(op), **score._asdict(), "noise_share": fraction}
            for (op, score), fraction in zip(self.scores.items(), fractions, strict=True)
        )
        return make_dataframe(rows, ["op", "type", "name", "snr_db", "noise_share", "changed"])

    def summary(self) -> str:
        suffix = self._removed_op_type and f", before the final {self._removed_op_type}"
        op, score = next(iter(self.scores.items()))
        samples = format_count(self.samples, "sample")
        ranking = (
            f"In {self.dtype}, {op} harms the output most: alone it leaves a signal-to-noise of "
            f"{score.snr_db:.1f} dB.\nAll ops together leave "
            f"{self.together.snr_db:.1f} dB. Measured on {samples}{suffix}."
        )
        return "\n".join([ranking, *self._notes])


def measure_sensitivity(
    network: Network,
    samples: Any,
    options: QuantizeOptions,
    input_options: InputOptions = DEFAULT_INPUT_OPTIONS,
    trials: int = 32,
    source_format: str = "tflite",
) -> Sensitivity:
    """Measure the output error from quantizing each op of a float model alone.

    For each op, its inputs, weights and outputs are quantized, and its integer kernel runs.
    The model is equalized and its biases are corrected wherever `quantize` would do so.

    Args:
        network: A float TFLite model.
        samples: Calibration data, in any form that `quantize` takes. All of it calibrates.
        options: The types and methods, as for `quantize`.
        input_options: How the samples are preprocessed.
        trials: The number of samples, drawn at random, on which each op is measured.
        source_format: The format of `options.source_ops`, which are ranked if they are given.

    Returns:
        The ops, ranked by signal-to-noise ratio.

    Raises:
        InputError: An argument is invalid, or `network` is quantized or has no quantizable op.
    """
    require_count("trials", trials)
    network = canonicalize_float_network(network)
    # Inputs and outputs that no scale suits are no reason to refuse a ranking.
    precisions = resolve_precisions(network.main, replace(options, float_io=True))
    dtype = precisions.default_dtype
    inputs = iterate_inputs(network, samples, input_options, "Calibrating")
    calibration = calibrate(network, inputs, min_retained=trials)
    trial_inputs = calibration.retained_samples[:trials]
    calibrated, corrections = tune_network(network, calibration, precisions, options)
    notes = [f"{item.name} is applied, as in quantize." for item in corrections if item.is_applied]
    notes += network.provenance_notes
    precisions = exclude_unsupported_int4(calibrated, precisions, options.target)
    network, removed_op_type = _remove_saturating_outputs(calibrated.network)
    instrumented, ops = insert_op_switches(replace(calibrated, network=network), precisions)
    if all(precisions.get_source_op(op).index < 0 for op in ops):
        raise InputError(f"{network.name} has no op that can be quantized to {dtype}.")
    interpreter = Interpreter(instrumented.network)

    def compute_outputs(quantized: Container[Op]) -> Arrays:
        switches = [np.array(precisions.get_source_op(op) in quantized) for op in ops]
        runs = []
        for arrays in trial_inputs:
            interpreter.reset()
            runs.append(interpreter.run([*arrays, *switches]))
        return [
            np.concatenate(list(map(_flatten_to_rows, arrays_by_run)))
            for arrays_by_run in zip(*runs, strict=True)
        ]

    def measure_score(quantized: Container[Op]) -> SensitivityScore:
        actual = compute_outputs(quantized)
        metrics = map(compute_metrics, network.main.outputs, actual, expected, strict=True)
        min_snr_db = min(-math.inf if item.diagnostic else item.snr_db for item in metrics)
        return SensitivityScore(min_snr_db, _compute_changed_fraction(actual[0], expected[0]))

    expected = compute_outputs(())
    source_ops = precisions.list_source_ops(ops)
    ranked_ops = track_progress([op for op in source_ops if op.index >= 0], "Quantizing each op")
    return Sensitivity(
        source_format,
        {op: measure_score({op}) for op in ranked_ops},
        measure_score(set(source_ops)),
        len(trial_inputs),
        dtype.name,
        removed_op_type,
        notes,
    )


def _remove_saturating_outputs(network: Network) -> tuple[Network, str]:
    """Return `network` without the final ops that would hide errors, and their type or ""."""
    graph, final_ops = network.main, find_saturating_ops(network)
    graph = replace(
        graph,
        ops=[op for op in graph.ops if op not in final_ops.values()],
        outputs=[final_ops[t].operands[0] if t in final_ops else t for t in graph.outputs],
    )
    removed_op_type = " and ".join(sorted({op.type for op in final_ops.values()}))
    return replace(network, graphs=[graph, *network.graphs[1:]]), removed_op_type


def _flatten_to_rows(output: np.ndarray) -> np.ndarray:
    return output.reshape(-1, output.shape[-1] if output.ndim and output.size else 1)


def _compute_changed_fraction(actual: np.ndarray, expected: np.ndarray) -> float:
    if actual.shape != expected.shape or actual.shape[1] < 2:
        return math.nan
    return float(np.mean(actual.argmax(axis=1) != expected.argmax(axis=1)))
