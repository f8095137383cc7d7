"""The methods of `Model` that measure it on a data set."""

from collections.abc import Sequence
from concurrent.futures import Executor
from typing import TYPE_CHECKING, Any

from workbench.analysis.tasks.decoder import TaskOption
from workbench.api.base import ModelBase
from workbench.api.options import check_keywords
from workbench.data.labels import read_labels
from workbench.data.options import InputOptions, Normalize
from workbench.runtime.options import check_option_names
from workbench.utils.filesystem import PathLike

if TYPE_CHECKING:
    from workbench.analysis.evaluation.evaluation import Evaluation


class EvaluationMethods(ModelBase):
    @check_keywords
    def evaluate(
        self,
        data: Any,
        task: TaskOption | None = None,
        metric: Any = None,
        *,
        annotations: PathLike | None = None,
        labels: Any = None,
        backend: str = "cpu",
        against: Any = None,
        executor: Executor | None = None,
        scheduler: str | None = None,
        normalize: Normalize | None = None,
        resize: str | None = None,
        channel_order: str | None = None,
        frontend: Any = None,
        fill: str | None = None,
        output: int | None = None,
        threshold: float = 0.5,
        classes: Sequence[str] | None = None,
        ignore_index: int | None = None,
        keep: int = 1000,
        **backend_options: Any,
    ) -> "Evaluation":
        """Measure accuracy on a data set, running each sample from the initial state.

        Args:
            data: A directory, a COCO .json, a YOLO data.yaml, an .npz, a pair `(x, y)`, or an
                iterable of samples.
            task: As for `load`. The default is the model's; if that is unknown, the labels choose
                between classification and regression.
            metric: A function of a sample's `Result` and its label, which returns a number or a
                dict of numbers. The mean of each is added to the metrics.
            annotations: A COCO .json, a data.yaml, or a directory of YOLO text files, masks or
                true outputs. The default is to search in and beside `data`.
            labels: The model's class names, as a file or a list. The default is the model's own.
            backend: The name of the backend.
            against: A backend or a model, or a list of these, to compare predictions with.
            executor: A `concurrent.futures.Executor` that runs the samples in parallel.
            scheduler: The address of a Dask scheduler, whose workers run the samples.
            normalize, resize, channel_order, frontend, fill: As for `prepare`.
            output: The index of the output that holds the class scores or the regressed values.
                The default is 0, and all outputs for the SNR against a baseline.
            threshold: The score from which a box or a pose counts as found. mAP ranks all boxes.
            classes: The names of the only classes on which to score a detector.
            ignore_index: The mask value that is not scored. The default is 255, unless the masks
                of a two-class model hold only 0 and 255.
            keep: The maximum length of each list of samples.
            **backend_options: The options of `backend`, and `rounding`, `arena_size`,
                `custom_ops` and `profiler`, as for `compile`.

        Returns:
            The task's metrics in `.metrics`, the agreement with each of `against`, and the worst
            samples.

        Raises:
            InputError: An argument is invalid, `data` has no sample that the model can take, a
                label does not suit the model, or most input values are clipped.
            RemoteError: `scheduler` cannot be reached, or has no workers.
        """
        from workbench.analysis.evaluation.evaluator import EvaluatedModel, evaluate
        from workbench.analysis.evaluation.scorers.base import ScoringOptions
        from workbench.analysis.evaluation.workers import open_executor
        from workbench.api.diff import resolve_evaluation_baseline

        def resolve_baseline(item: Any) -> str | EvaluatedModel:
            if isinstance(item, ModelBase):
                return EvaluatedModel(item.network, item.user_task, item.user_labels)
            baseline = resolve_evaluation_baseline(item)
            return baseline if isinstance(baseline, str) else EvaluatedModel(baseline)

        check_option_names(backend, backend_options)
        items = against if isinstance(against, list | tuple) else [against] * (against is not None)
        baselines = list(map(resolve_baseline, items))
        model = EvaluatedModel(
            self.network,
            self.user_task if task is None else task,
            self.user_labels if labels is None else read_labels(labels),
        )
        input_options = InputOptions(normalize, resize, channel_order, frontend, fill)
        with open_executor(executor, scheduler) as sample_executor:
            return evaluate(
                model,
                data,
                ScoringOptions(input_options, output, threshold, classes, ignore_index),
                annotations=annotations,
                metric=metric,
                backend=backend,
                backend_options=backend_options,
                against=baselines,
                executor=sample_executor,
                keep=keep,
            )
