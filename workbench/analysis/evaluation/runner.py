"""Run one sample on every target of an evaluation, and score it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from workbench.analysis.evaluation.class_mapping import NO_CLASS
from workbench.analysis.evaluation.outcomes import ClassRanking, SampleOutcome
from workbench.analysis.evaluation.previews import create_preview
from workbench.analysis.evaluation.scorers.base import LabelFile, Score, Scorer
from workbench.analysis.result import Result, RunContext
from workbench.analysis.tasks.decoder import Decoder
from workbench.analysis.top_k import TopK
from workbench.data.datasets import Sample, decode_sample
from workbench.data.inputs import Inputs, prepare_inputs
from workbench.data.normalization import ScalingError, count_clipped, get_quantized_tensor
from workbench.data.options import InputOptions
from workbench.errors import InputError, LimitError, prefix_errors
from workbench.graph import Network, Tensor
from workbench.runtime.interpreter import Interpreter
from workbench.utils.messages import format_option, format_option_name

type MetricFunction = Callable[[Result, Any], float | Mapping[str, float]]

_TOP_K = 5


class EvaluationTarget(NamedTuple):
    """A model on a backend. `labels` are the caller's, if any."""

    network: Network
    backend: str
    options: Mapping[str, Any]
    decoder: Decoder
    labels: Sequence[str] | None


class EvaluationJob(NamedTuple):
    """What to do with each sample.

    Attributes:
        scorer: Scores any task but classification.
        ranked_output: The position of the output whose classes are ranked, if any.
        scores_labels: Whether the labels are the task's truth. If not, only `metric` gets them.
        has_annotations: Whether the labels come from files, so that `metric` gets them decoded.
    """

    targets: Sequence[EvaluationTarget]
    input_options: InputOptions
    scorer: Scorer[Any] | None
    ranked_output: int | None
    metric: MetricFunction | None = None
    scores_labels: bool = True
    has_annotations: bool = False


class SampleRunner:
    """The compiled targets of an `EvaluationJob`."""

    def __init__(self, job: EvaluationJob) -> None:
        self._job = job
        self._interpreters = [Interpreter(t.network, t.backend, **t.options) for t in job.targets]
        self._quantized_inputs = [
            [get_quantized_tensor(target.network, tensor) for tensor in target.network.main.inputs]
            for target in job.targets
        ]
        self._is_binary = [
            job.ranked_output is not None and is_probability(target, job.ranked_output)
            for target in job.targets
        ]

    def score(self, sample: Sample) -> SampleOutcome:
        """Return the outcome of `sample`. An unreadable input is an outcome; a bad label raises."""
        job = self._job
        try:
            value = decode_sample(job.targets[0].network, sample)
            inputs = self._prepare_inputs(value)
        except ScalingError:
            raise  # every other image would fail in the same way
        except (InputError, LimitError) as error:
            return SampleOutcome(sample.name, error=str(error))
        results = list(map(_run_target, job.targets, self._interpreters, inputs, strict=True))
        label = sample.label if job.scores_labels else None
        clipping = list(map(_measure_clipping, self._quantized_inputs, inputs, strict=True))
        note = inputs[0].audio.sample_note if inputs[0].audio else ""
        outcome = SampleOutcome(sample.name, clipping=clipping, note=note)
        if job.ranked_output is not None:
            outcome = outcome._replace(label=label, ranking=self._rank_classes(results))
            label = None
        scores: list[Score] = []
        if job.scorer:
            with prefix_errors(sample.name):
                outcome, scores = _score_results(job.scorer, results, label, outcome)
        if job.metric:
            given = sample.label.path if isinstance(sample.label, LabelFile) else sample.label
            is_decoded = job.has_annotations and label is not None
            labels = [s.expected for s in scores] if is_decoded else [given] * len(results)
            values = [_call_metric(job.metric, *pair) for pair in zip(results, labels, strict=True)]
            outcome = outcome._replace(custom_values=values)
        sides = scores[0][1:] if scores else ()
        return outcome._replace(preview=create_preview(inputs[0], *sides))

    def _prepare_inputs(self, value: Any) -> list[Inputs]:
        network, *baselines = (target.network for target in self._job.targets)
        options = self._job.input_options
        prepared = prepare_inputs(network, network.main, value, options)

        def prepare_reference_inputs(reference: Network) -> Inputs:
            # A reference model has other quantization parameters, and may not state how it scales
            # pixels. In those cases it gets the dequantized inputs of the first target.
            if prepared.audio:  # its dequantized input would be only one window
                return prepare_inputs(reference, reference.main, value, options)
            if not _has_quantized_array(network, value):
                with suppress(InputError):
                    return prepare_inputs(reference, reference.main, value, options)
            dequantized = [
                t.dequantize(a) for t, a in zip(network.main.inputs, prepared.arrays, strict=True)
            ]
            inputs = prepare_inputs(reference, reference.main, dequantized)
            return replace(inputs, geometries=prepared.geometries)

        return [
            prepared,
            *(prepared if n is network else prepare_reference_inputs(n) for n in baselines),
        ]

    def _rank_classes(self, results: Sequence[Result]) -> ClassRanking:
        rows = list(map(self._get_class_scores, results, self._is_binary, strict=True))
        ranks = np.full((len(rows), _TOP_K), NO_CLASS)
        for ids, scores in zip(ranks, rows, strict=True):
            if not np.isnan(scores).any():
                ids[: scores.size] = TopK(scores, _TOP_K).ids[0]
        top_score = np.inf if ranks[0, 0] == NO_CLASS else float(rows[0].max())
        return ClassRanking(ranks, tuple(scores.size for scores in rows), top_score)

    def _get_class_scores(self, result: Result, is_binary: bool) -> np.ndarray:
        position = self._job.ranked_output or 0
        tensor = result.run.graph.outputs[position]
        scores = tensor.dequantize(result.arrays[position])
        if is_binary:
            return np.append(1 - scores, scores)
        if scores.squeeze().ndim != 1:
            raise InputError(
                f"{result.run.network.name} gives {tensor}, not one row of class scores. Evaluate "
                "a classifier with a batch of 1, or pick its scores with "
                f"{format_option('output')}."
            )
        return scores.reshape(-1)


def _run_target(target: EvaluationTarget, interpreter: Interpreter, inputs: Inputs) -> Result:
    interpreter.reset()
    network = target.network
    context = RunContext(network, network.main, target.backend, target.labels, target.decoder)
    result = Result(context, inputs.run_sample(interpreter.run))
    result.inputs = inputs
    return result


def _score_results(
    scorer: Scorer[Any], results: Sequence[Result], label: Any, outcome: SampleOutcome
) -> tuple[SampleOutcome, list[Score]]:
    """Return `outcome` with its accumulators, and the scores against the truth that applies."""
    predictions = list(map(scorer.predict, results))
    agreements = [scorer.score_baseline(results[0], predictions[0], p) for p in predictions[1:]]
    scores = []
    if label is not None:
        scores = [scorer.score_label(*run, label) for run in zip(results, predictions, strict=True)]
    elif not agreements and (score := scorer.score_reconstruction(results[0], predictions[0])):
        scores = [score]
    outcome = outcome._replace(
        scores=[score.accumulator for score in scores],
        is_reconstruction=label is None and bool(scores),
        agreements=[score.accumulator for score in agreements],
        class_names=scorer.get_class_names(predictions[0]),
    )
    return outcome, scores or agreements


def _call_metric(metric: MetricFunction, result: Result, label: Any) -> dict[str, float]:
    value = metric(result, label)
    name = getattr(metric, "__name__", "")
    default_key = name if name.isidentifier() else "metric"
    values = value if isinstance(value, Mapping) else {default_key: value}
    arrays = {str(key): np.asarray(item) for key, item in values.items() if item is not None}
    if any(array.size != 1 or array.dtype.kind not in "biuf" for array in arrays.values()):
        raise InputError(
            f"{format_option_name('metric')} must return a number, or a dict of numbers by name, "
            f"got {value!r:.60}."
        )
    return {key: float(array.item()) for key, array in arrays.items()}


def _measure_clipping(tensors: Sequence[Tensor], inputs: Inputs) -> tuple[int, int]:
    """Return how many float input values quantization clips, and how many are not zero.

    Zero is in every range, so counting it would hide a wrong scale in sparse data such as MNIST.
    """
    clipped_count = nonzero_count = 0
    for tensor, array in zip(tensors, inputs.raw_arrays, strict=True):
        if array is not None and array.dtype.kind == "f" and tensor.quantization:
            clipped_count += count_clipped(tensor, array)
            nonzero_count += int(np.count_nonzero(array))
    return clipped_count, nonzero_count


def _has_quantized_array(network: Network, inputs: Any) -> bool:
    """Return whether `inputs` has an array that a quantized input takes without conversion."""
    items = inputs.values() if isinstance(inputs, Mapping) else inputs
    arrays = items if isinstance(inputs, Mapping | list | tuple) else [inputs]
    quantized_dtypes = [tensor.dtype.name for tensor in network.main.inputs if tensor.quantization]
    return any(
        isinstance(array, np.ndarray) and array.dtype.name in quantized_dtypes for array in arrays
    )


def is_probability(target: EvaluationTarget, position: int) -> bool:
    """Return whether output `position` is a single sigmoid score, and so stands for two classes."""
    return target.network.main.outputs[position].size == 1 and any(
        spec.activation == "sigmoid" or spec.has_probability_range  # as after an Ethos-U op
        for spec in target.decoder.layout.outputs
        if spec.position == position
    )
