"""Score the samples of an evaluation, in this thread or on the workers of an executor."""

import pickle
import threading
import uuid
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import contextmanager
from dataclasses import replace
from itertools import batched
from typing import Any

from workbench.analysis.evaluation.outcomes import SampleOutcome
from workbench.analysis.evaluation.runner import EvaluationJob, SampleRunner
from workbench.analysis.evaluation.scorers.base import load_label
from workbench.data.datasets import Sample, load_sample
from workbench.errors import InputError, LimitError, RemoteError, UnsupportedError
from workbench.utils.messages import format_option_name

# The product of these two bounds the number of samples in flight.
_SAMPLES_PER_TASK = 16
_MAX_PENDING_TASKS = 32
_CONNECT_TIMEOUT_SECONDS = 10


class _PackedJob:
    """A job that is pickled once, and compiled once in each worker thread.

    The caller's functions stay outside the pickle, so that the executor serializes them: a thread
    pool needs no serialization, and Dask's can send a lambda.
    """

    _compiled = threading.local()  # the last job that each worker thread compiled

    def __init__(self, job: EvaluationJob) -> None:
        self._key, self._metric = uuid.uuid4().hex, job.metric
        self._functions = [target.decoder.function for target in job.targets]
        self._data = pickle.dumps(_replace_functions(job, None, [None] * len(job.targets)))

    def get_runner(self) -> SampleRunner:
        compiled = self._compiled
        if getattr(compiled, "key", None) != self._key:
            job = _replace_functions(pickle.loads(self._data), self._metric, self._functions)
            compiled.runner, compiled.key = SampleRunner(job), self._key
        runner: SampleRunner = compiled.runner
        return runner


def _replace_functions(job: EvaluationJob, metric: Any, functions: Sequence[Any]) -> EvaluationJob:
    targets = [
        target._replace(decoder=replace(target.decoder, function=function))
        for target, function in zip(job.targets, functions, strict=True)
    ]
    return job._replace(targets=targets, metric=metric)


class _ScoringTask:
    """A job with a batch of samples. As a callable object, it is opaque to schedulers like Dask."""

    def __init__(self, job: _PackedJob, items: Sequence[Sample | SampleOutcome]) -> None:
        self._job, self._items = job, items

    def __call__(self) -> list[SampleOutcome]:
        runner = self._job.get_runner()
        return [i if isinstance(i, SampleOutcome) else runner.score(i) for i in self._items]


def score_samples(
    job: EvaluationJob, samples: Iterable[Sample], executor: Executor | None
) -> Iterator[SampleOutcome]:
    """Yield one outcome for each sample, in order."""
    if executor is None:
        yield from map(SampleRunner(job).score, samples)
        return
    packed_job = _PackedJob(job)
    items = (_preload_sample(job, sample) for sample in samples)
    pending: deque[Future[list[SampleOutcome]]] = deque()
    try:
        for chunk in batched(items, _SAMPLES_PER_TASK, strict=False):
            pending.append(executor.submit(_ScoringTask(packed_job, chunk)))
            if len(pending) >= _MAX_PENDING_TASKS:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    except pickle.PicklingError as error:
        raise InputError(
            f"The executor cannot send a function or a label to its workers ({error}). "
            "Define it in a module, or use threads or Dask."
        ) from error
    finally:
        for future in pending:
            future.cancel()


def _preload_sample(job: EvaluationJob, sample: Sample) -> Sample | SampleOutcome:
    """Read the files of `sample` now, so that workers need no access to them."""
    try:
        sample = load_sample(sample)
    except (InputError, LimitError) as error:
        return SampleOutcome(sample.name, error=str(error))
    if job.scores_labels and job.ranked_output is None and job.scorer and job.scorer.reads_files:
        return sample._replace(label=load_label(sample.label))
    return sample


@contextmanager
def open_executor(executor: Executor | None, scheduler: str | None) -> Iterator[Executor | None]:
    """Yield `executor`, or one on the Dask cluster whose scheduler has the address `scheduler`."""
    if executor is not None and not hasattr(executor, "submit"):
        raise InputError(f"executor must be a concurrent.futures.Executor, got {executor!r:.60}.")
    if scheduler is None:
        yield executor
        return
    option = format_option_name("scheduler")
    if executor is not None:
        raise InputError(f"Pass either executor or {option}, not both.")
    if not (isinstance(scheduler, str) and scheduler.rpartition(":")[2].isdecimal()):
        raise InputError(f"{option} must be an address such as tcp://HOST:PORT, got {scheduler!r}.")
    try:
        from distributed import Client
    except ImportError as error:
        raise UnsupportedError(f"{option} needs Dask. Run: pip install distributed") from error
    try:
        client = Client(scheduler, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise RemoteError(
            f"Cannot connect to the Dask scheduler at {scheduler} ({error}). Check the address."
        ) from error
    with client:
        try:
            client.wait_for_workers(1, timeout=_CONNECT_TIMEOUT_SECONDS)
        except TimeoutError as error:
            raise RemoteError(
                f"The Dask scheduler at {scheduler} has no workers. Start one with: dask worker"
            ) from error
        yield client.get_executor(pure=False)
