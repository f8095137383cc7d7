"""Decide what an evaluation measures, from the task and, where that is unknown, from the labels."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from workbench.analysis.evaluation.class_mapping import is_one_hot
from workbench.analysis.evaluation.runner import (
    EvaluationJob,
    EvaluationTarget,
    MetricFunction,
    is_probability,
)
from workbench.analysis.evaluation.scorers.base import Scorer, ScoringOptions
from workbench.analysis.evaluation.scorers.masks import SegmentationScorer
from workbench.analysis.evaluation.scorers.objects import DetectionScorer, PoseScorer
from workbench.analysis.evaluation.scorers.signals import SignalScorer
from workbench.analysis.tasks.class_scores import find_ranking_problem
from workbench.data.inputs import prepare_inputs
from workbench.errors import InputError
from workbench.graph import Network
from workbench.runtime.interpreter import Interpreter
from workbench.utils.messages import format_option_name

_SCORERS: dict[str, type[Scorer[Any]]] = {
    "detection": DetectionScorer,
    "segmentation": SegmentationScorer,
    "pose": PoseScorer,
    "regression": SignalScorer,
}


def get_task(target: EvaluationTarget) -> str | None:
    """Return the task of `target`. A decoding function tells it by its result on a random input."""
    network, decoder = target.network, target.decoder
    if decoder.function is None:
        return decoder.task
    arrays = prepare_inputs(network, network.main, None).arrays
    return decoder.decode(Interpreter(network, target.backend, **target.options).run(arrays)).task


def plan_job(
    targets: Sequence[EvaluationTarget],
    task: str | None,
    options: ScoringOptions,
    metric: MetricFunction | None,
    label: Any,
    has_class_directories: bool,
) -> tuple[EvaluationJob, str | None]:
    """Return the job for a data set whose first label is `label`, and the task that it scores.

    Raises:
        InputError: The task is unknown, and neither the labels nor the other arguments give
            anything to measure.
    """
    network, position = targets[0].network, options.output or 0
    output = network.main.outputs[position]
    is_class = has_class_directories or _is_class_label(label, output.size)
    if task is None and metric is None:
        task = _infer_task(targets[0], position, label, is_class, has_class_directories)
    elif options.output is not None and task in ("detection", "segmentation", "pose"):
        raise InputError(
            f"The task {task} decodes all outputs together. To score output {position} alone, pass "
            f"{format_option_name('task')} as classification or regression."
        )
    job = EvaluationJob(targets, options.input_options, None, None, metric)
    if task == "classification":
        return job._replace(ranked_output=position, scores_labels=is_class or not metric), task
    if task is None and metric:
        signal_scorer = SignalScorer(options) if len(targets) > 1 else None
        return job._replace(scorer=signal_scorer, scores_labels=False), None
    if task is None:
        # One unlabelled row may be logits or not, so measure both kinds of agreement.
        is_comparable = len({_list_output_sizes(t.network, options.output) for t in targets}) == 1
        signal_scorer = SignalScorer(options) if is_comparable else None
        return job._replace(scorer=signal_scorer, ranked_output=position), None
    scorer = _SCORERS[task](options)
    is_accepted = not metric or label is None or scorer.accepts_label(label)
    if metric and task == "regression" and np.isscalar(label) and not isinstance(label, str):
        is_accepted = output.size == 1
    return job._replace(
        scorer=scorer, scores_labels=is_accepted and not has_class_directories
    ), task


def _infer_task(
    target: EvaluationTarget, position: int, label: Any, is_class: bool, has_directories: bool
) -> str | None:
    """Return "classification", "regression", or None if both fit."""
    network, decoder = target.network, target.decoder
    output = network.main.outputs[position]
    if is_probability(target, position):
        return "classification" if is_class or label is None else "regression"
    problem = find_ranking_problem(network, network.main, decoder, position, output.shape)
    if problem and is_class and not has_directories and output.size > 1:
        raise InputError(
            f"The labels are classes, which {format_option_name('metric')} could use. {problem}"
        )
    is_row = sum(size != 1 for size in output.shape) == 1 or not output.shape_known
    if problem or not (is_row or is_class):
        return "regression"
    if label is None:
        return "classification" if is_class or (decoder.labels and not position) else None
    return "classification" if is_class else "regression"


def _is_class_label(label: Any, class_count: int) -> bool:
    """Return whether `label` is a class's name, its id, or a one-hot row that may be smoothed."""
    try:
        values = np.asarray(list(label.values()) if isinstance(label, Mapping) else label).ravel()
    except ValueError:
        return False
    if values.dtype.kind not in "biuf":
        is_name = values.size == 1 and isinstance(values.item(), str | bytes)
        return is_name and not str(values.item()).lower().endswith((".npy", ".npz"))
    if values.size == 1:
        return float(values[0]).is_integer()
    return values.size == max(class_count, 2) and is_one_hot(values)


def _list_output_sizes(network: Network, position: int | None) -> tuple[int, ...]:
    outputs = network.main.outputs
    return tuple(tensor.size for tensor in (outputs if position is None else [outputs[position]]))
