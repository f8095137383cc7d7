"""Measure a model's accuracy on a data set, and its agreement with other models and backends."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from itertools import chain, islice
from numbers import Integral, Real
from typing import Any, NamedTuple

from workbench.analysis.evaluation.class_mapping import create_class_mappings, match_class_name
from workbench.analysis.evaluation.classification import ClassificationEvaluation
from workbench.analysis.evaluation.evaluation import Evaluation
from workbench.analysis.evaluation.outcomes import SampleOutcome
from workbench.analysis.evaluation.planning import get_task, plan_job
from workbench.analysis.evaluation.runner import EvaluationJob, EvaluationTarget, MetricFunction
from workbench.analysis.evaluation.scorers.base import ScoringOptions
from workbench.analysis.evaluation.workers import score_samples
from workbench.analysis.tasks.decoder import HEADS, Decoder, TaskOption, format_matching_heads
from workbench.analysis.tasks.resolution import resolve_decoder
from workbench.data.annotations.discovery import open_annotated_dataset
from workbench.data.annotations.layout import find_class_split
from workbench.data.datasets import Dataset
from workbench.data.labels import get_embedded_labels
from workbench.errors import InputError, prefix_errors
from workbench.graph import Network
from workbench.runtime.options import select_baseline_rounding
from workbench.utils.filesystem import PathLike
from workbench.utils.messages import format_option, format_option_name
from workbench.utils.progress import track_progress
from workbench.utils.validation import require_count

_EARLY_CHECK_SAMPLE_COUNT = 100


class EvaluatedModel(NamedTuple):
    """A network, with the task and the labels that the caller gave it, if any."""

    network: Network
    task: TaskOption | None = None
    labels: Sequence[str] | None = None


def evaluate(
    model: EvaluatedModel,
    data: Any,
    options: ScoringOptions,
    *,
    annotations: PathLike | None,
    metric: MetricFunction | None,
    backend: str,
    backend_options: dict[str, Any],
    against: Sequence[str | EvaluatedModel],
    executor: Executor | None,
    keep: int,
) -> Evaluation:
    """Score every sample of `data`, each from a fresh state. `Model.evaluate` has the arguments."""
    _check_arguments(options, metric, keep)
    network = model.network
    decoder = resolve_decoder(network, model.task, model.labels)
    if model.task:
        decoder.validate()
    subject = EvaluationTarget(network, backend, backend_options, decoder, model.labels)
    task = get_task(subject)
    if options.classes and task != "detection":
        raise InputError(f"{format_option_name('classes')} is for the task detection, not {task}.")
    annotated = open_annotated_dataset(data, annotations, task)
    is_classifier = task in ("classification", None) and not annotated
    class_split = find_class_split(data) if is_classifier else None
    dataset = annotated or Dataset(network, class_split or data)
    if annotated:
        names = annotated.class_names or annotated.category_names
        options = replace(options, annotation_classes=names)
        if annotated.class_names and not decoder.labels and task != "pose":
            # As for a model that was trained on this data set.
            subject = subject._replace(decoder=replace(decoder, labels=annotated.class_names))
    targets = [subject, *(_create_baseline_target(subject, baseline) for baseline in against)]
    for target in targets:
        if (options.output or 0) >= len(target.network.main.outputs):
            raise InputError(f"{target.network.name} has no output {options.output}. Count from 0.")
    for name in options.classes or ():
        with prefix_errors(format_option_name("classes")):
            match_class_name(name, subject.decoder.labels)

    directories = dataset.class_directories if isinstance(dataset, Dataset) else []
    samples = iter(dataset)
    first_samples = list(islice(samples, 1))
    label = next((sample.label for sample in first_samples), None)
    job, task = plan_job(targets, task, options, metric, label, bool(directories))
    job = job._replace(has_annotations=bool(annotated))
    candidates = _create_evaluations(job, task, keep, directories)
    outcomes = score_samples(job, chain(first_samples, samples), executor)
    evaluation = _count_outcomes(
        track_progress(outcomes, "Evaluating", dataset.size), candidates, bool(directories)
    )
    if not evaluation.samples:
        causes = [f" The first: {reason}" for reason in evaluation.unreadable["reason"][:1]]
        hint = "".join(causes) or " Pass a directory of class directories, an .npz or an iterable."
        raise InputError(f"There is no sample that {network.name} can take.{hint}")
    if annotated:
        evaluation.notes.append(f"Annotations: {annotated.description}.")
    if class_split:
        evaluation.notes.append(f"Only the split {class_split} is used.")
    if directories and task == "regression" and not metric:
        evaluation.notes.append("The output is not class scores, so directory names are not used.")
    evaluation.notes += [*_explain_method(evaluation, decoder, options), *network.provenance_notes]
    return evaluation


def _check_arguments(options: ScoringOptions, metric: Any, keep: int) -> None:
    require_count("keep", keep)
    require_count("output", 0 if options.output is None else options.output, minimum=0)
    threshold, classes = options.threshold, options.classes
    is_names = isinstance(classes, list | tuple) and all(isinstance(c, str) for c in classes)
    for name, value, is_valid, expected in (
        ("metric", metric, metric is None or callable(metric), "a function of (result, label)"),
        ("threshold", threshold, isinstance(threshold, Real) and 0 <= threshold <= 1, "in [0, 1]"),
        ("classes", classes, classes is None or is_names, "a list of class names"),
        (
            "ignore_index",
            options.ignore_index,
            isinstance(options.ignore_index, Integral | None),
            "an integer",
        ),
    ):
        if not is_valid:
            raise InputError(f"{format_option_name(name)} must be {expected}, got {value!r:.60}.")


def _create_evaluations(
    job: EvaluationJob, task: str | None, keep: int, directories: Sequence[str]
) -> Sequence[Evaluation]:
    """Return an empty evaluation for each way in which the data set may number the classes."""
    names, subject = _name_targets(job.targets), job.targets[0]
    if job.ranked_output is None:
        return [Evaluation(names, task, keep)]
    labels = subject.labels or get_embedded_labels(subject.network, job.ranked_output) or []
    mappings = create_class_mappings(labels, directories)
    return [ClassificationEvaluation(names, task, keep, mapping) for mapping in mappings]


def _count_outcomes(
    outcomes: Iterable[SampleOutcome], evaluations: Sequence[Evaluation], are_ids_known: bool
) -> Evaluation:
    """Count `outcomes` under each numbering of the classes, and return the one that the ids fit."""
    candidates = list(evaluations)
    for outcome in outcomes:
        for candidate in list(candidates):
            try:
                candidate.add(outcome)
            except InputError:
                candidates.remove(candidate)
                if not candidates:
                    raise
        if are_ids_known:
            _require_one_numbering(candidates)
        if candidates[0].samples == _EARLY_CHECK_SAMPLE_COUNT:
            candidates[0].check_clipping()
    _require_one_numbering(candidates)
    candidates[0].check_clipping()
    return candidates[0]


def _require_one_numbering(candidates: Sequence[Any]) -> None:
    if len(candidates) > 1 and candidates[1].class_mapping.has_shifted_id:
        raise InputError(
            "The data set's class ids are ambiguous: the labels are numbered one apart from the "
            "scores' indices, and the ids fit both. Give the classes by name or as one-hot rows, "
            f"or pass {format_option('labels')} with one name for each score, numbered from 0."
        )


def _explain_method(evaluation: Evaluation, decoder: Decoder, options: ScoringOptions) -> list[str]:
    """Return notes on what was measured, or on how to measure something."""
    notes = []
    if evaluation.task == "detection" and evaluation.metrics:
        notes.append(f"Precision, recall and F1 are at a score of {options.threshold:g} or more.")
    if "psnr_db" in evaluation.metrics:
        notes.append("The true images are resized and scaled as the inputs are.")
    if not evaluation.metrics:
        notes.append(
            f"Nothing was measured. Give labels, {format_option_name('annotations')} or "
            f"{format_option_name('against')}."
        )
    is_unknown = decoder.task is None and decoder.function is None and not evaluation.labelled
    heads = is_unknown and format_matching_heads(decoder.layout)
    if heads and evaluation.truth_name != "input":
        notes.append(
            f"{decoder.model_name} does not state its task. To score boxes, masks or keypoints, "
            f"pass {heads}."
        )
    return notes


def _create_baseline_target(
    subject: EvaluationTarget, baseline: str | EvaluatedModel
) -> EvaluationTarget:
    """Replace the backend or the network of `subject`, and keep its rounding where possible."""
    rounding: Any = subject.options.get("rounding") or "double"
    if isinstance(baseline, str):
        target = subject._replace(backend=baseline, options={})
    else:
        decoder = _resolve_baseline_decoder(subject.decoder, baseline)
        target = subject._replace(network=baseline.network, decoder=decoder, labels=baseline.labels)
    rounding = select_baseline_rounding(target.network, target.backend, rounding)
    return target._replace(options={**target.options, "rounding": rounding})


def _resolve_baseline_decoder(subject: Decoder, baseline: EvaluatedModel) -> Decoder:
    """Return the decoder of `baseline`, by default with the task and labels of `subject`."""
    decoder = resolve_decoder(*baseline)
    if subject.has_prediction and not decoder.has_prediction:
        is_same_head = subject.head_name and HEADS[subject.head_name][1].match(decoder.layout)
        task = subject.function or (subject.head_name if is_same_head else subject.task)
        decoder = resolve_decoder(baseline.network, task, baseline.labels)
    return replace(decoder, labels=decoder.labels or subject.labels)


def _name_targets(targets: Sequence[EvaluationTarget]) -> list[str]:
    names: list[str] = []
    for target in targets:
        name = f"{target.network.name} on {target.backend}"
        names.append(f"{name} ({len(names) + 1})" if name in names else name)
    return names
