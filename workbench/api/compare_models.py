"""`wb.compare_models`."""

from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from typing import Any

from workbench.analysis.model_comparison import ModelComparison
from workbench.analysis.tasks.decoder import TaskOption
from workbench.api.loading import load
from workbench.api.model import Model
from workbench.api.options import check_keywords
from workbench.data.options import Normalize
from workbench.errors import InputError, prefix_errors
from workbench.targets.target import Target, resolve_target
from workbench.utils.notebook_progress import show_notebook_progress

_DEFAULT_CPU = "cortex-m4"


@check_keywords
@show_notebook_progress("Comparing")
def compare_models(
    models: Iterable[Any] | Mapping[str, Any],
    target: Target | str | None = None,
    data: Any = None,
    *,
    task: TaskOption | None = None,
    metric: Any = None,
    annotations: str | PathLike[str] | None = None,
    labels: Any = None,
    normalize: Normalize | None = None,
    resize: str | None = None,
    channel_order: str | None = None,
    frontend: Any = None,
    fill: str | None = None,
) -> ModelComparison:
    """Set versions or candidates side by side. They may differ in inputs, widths and ops.

    Args:
        models: Two or more models, or anything that `load` takes; a dict also names them. The
            first is the baseline.
        target: A board, or its CPU's name. By default RAM is enough for every built-in target,
            and flash and latency are for a Cortex-M4.
        data: Labelled samples, as for `Model.evaluate`, on which to measure the task's headline
            metric: top-1, mAP, mIoU, keypoint error or SNR.
        task, metric, annotations, labels, normalize, resize, channel_order, frontend, fill: As
            for `Model.evaluate`.

    Returns:
        RAM, flash, MACs, latency and accuracy in `.table`, and the differing ops in `.changes`.

    Raises:
        InputError: There are fewer than two models, or another argument is invalid.
        ModelFileError: A model cannot be read.
    """
    is_collection = isinstance(models, Iterable) and not isinstance(models, str | bytes | PathLike)
    sources = (
        list(models.values() if isinstance(models, Mapping) else models) if is_collection else []
    )
    if len(sources) < 2:
        raise InputError("compare_models takes a list of at least two models or files.")
    board = resolve_target(target)
    loaded = [source if isinstance(source, Model) else load(source) for source in sources]
    names = list(map(str, models)) if isinstance(models, Mapping) else _name_models(loaded)
    fits = [model.check_fit(board or _DEFAULT_CPU) for model in loaded]
    plans = [fit.plan for fit in fits] if board else [model.plan() for model in loaded]
    samples = list(data) if isinstance(data, Iterator) else data  # each model reads them all
    evaluations = []
    for name, model in zip(names, loaded, strict=True) if data is not None else ():
        with prefix_errors(f"Cannot evaluate {name}"):
            evaluations.append(
                model.evaluate(
                    samples,
                    task,
                    metric,
                    annotations=annotations,
                    labels=labels,
                    normalize=normalize,
                    resize=resize,
                    channel_order=channel_order,
                    frontend=frontend,
                    fill=fill,
                )
            )
    return ModelComparison(names, board, fits, plans, evaluations)


def _name_models(models: list[Model]) -> list[str]:
    """Return the models' names, with its 1-based position after each name that repeats."""
    names = [model.name for model in models]
    return [
        f"{name} ({position})" if names.count(name) > 1 else name
        for position, name in enumerate(names, 1)
    ]
