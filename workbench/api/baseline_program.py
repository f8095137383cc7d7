"""What `Model.benchmark` times: a backend's program, or another runtime at its fastest."""

from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np

from workbench.analysis.benchmark import Benchmark
from workbench.api.base import ModelBase
from workbench.api.program import Program
from workbench.backends import BACKENDS
from workbench.data.inputs import Inputs
from workbench.errors import UnsupportedError
from workbench.graph import Network
from workbench.lowering.shape_inference import resize_inputs
from workbench.runtime.baselines.timer import BaselineTimer
from workbench.runtime.external_runtimes import is_runtime_installed, require_runtime
from workbench.runtime.options import CompileOptions, collect_option_names
from workbench.utils.progress import track_progress
from workbench.utils.validation import require_count, require_options

LITERT = "litert"


class BaselineProgram:
    """The `benchmark` of a `Program`, in LiteRT or in an optimized onnxruntime."""

    def __init__(self, model: ModelBase, runtime: str, options: CompileOptions) -> None:
        self._model, self._runtime, self._options = model, runtime, options
        self._threads = options.backend_options.get("threads", 1)
        require_options(runtime, options.to_keywords(), ["threads"])
        require_count("threads", self._threads)
        if runtime == LITERT:
            require_runtime(LITERT)
        self._needs_conversion = runtime == LITERT and model.format != "tflite"
        self._timer: BaselineTimer | None = None
        self._input_key: object = None
        self._fallback: Program | None = None

    def benchmark(self, inputs: Any, repeat: int, number: int, **input_keywords: Any) -> Benchmark:
        require_count("repeat", repeat)
        require_count("number", number)
        if self._fallback is not None:
            return self._fallback.benchmark(inputs, repeat, number, **input_keywords)
        prepared = self._model.prepare(inputs, **input_keywords)
        try:
            timer = self._get_timer(prepared)
        except UnsupportedError:
            if self._runtime == LITERT:
                raise
            # The backend also runs what has no .onnx form, such as a .tflite model with a loop.
            self._fallback = Program(self._model, self._runtime, self._options)
            return self._fallback.benchmark(inputs, repeat, number, **input_keywords)
        repeats = track_progress(range(repeat), f"Timing {self._runtime}")
        times = [timer.time_runs(number) for _ in repeats]
        configuration = timer.configuration + ", converted to .tflite" * self._needs_conversion
        return Benchmark(self._runtime, times, number, prepared.notes, configuration)

    def _get_timer(self, prepared: Inputs) -> BaselineTimer:
        key = [(array.shape, array.tobytes()) for array in prepared.arrays]
        if self._timer is None or not self._timer.is_open or key != self._input_key:
            network, arrays = self._model.network, prepared.arrays
            if self._needs_conversion:
                network, arrays = convert_for_litert(network, arrays)
            self._timer = BaselineTimer(self._runtime, network, arrays, self._threads)
            self._input_key = key
        return self._timer

    def close(self) -> None:
        """End the subprocess. A later benchmark starts another."""
        for resource in (self._timer, self._fallback):
            if resource is not None:
                resource.close()
        self._timer = self._fallback = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def convert_for_litert(
    network: Network, arrays: Sequence[np.ndarray]
) -> tuple[Network, list[np.ndarray]]:
    """Return `network` as .tflite for the shapes of `arrays`, and those in its input dtypes."""
    from workbench.transforms.convert import convert  # slow to import

    converted = convert(resize_inputs(network, [array.shape for array in arrays]), "keep").network
    pairs = zip(arrays, converted.main.inputs, strict=True)
    return converted, [array.astype(tensor.dtype) for array, tensor in pairs]


def list_benchmark_backends() -> list[str]:
    """Return the names that a benchmark can time on this machine."""
    return list(dict.fromkeys([*BACKENDS, *[LITERT] * is_runtime_installed(LITERT)]))


def is_baseline(backend: str, options: CompileOptions) -> bool:
    """Return whether a benchmark of `backend` takes a `BaselineProgram` instead of a `Program`."""
    if backend == "onnxruntime":  # the other options are features of the backend
        return options.to_keywords().keys() <= {"threads"} and options.token is None
    return backend == LITERT and LITERT not in BACKENDS


def create_timed_program(
    model: ModelBase, backend: str, options: CompileOptions, all_backends: Iterable[str] = ()
) -> Program | BaselineProgram:
    """Compile `model` for a benchmark, without the options that only `all_backends` take."""
    if backend in BACKENDS:
        options = options.select_for_backend(backend, all_backends)
    else:
        foreign_names = collect_option_names(all_backends) - {"threads"}
        keywords = options.to_keywords().items()
        options = CompileOptions.from_keywords(
            {k: v for k, v in keywords if k not in foreign_names}
        )
    return (BaselineProgram if is_baseline(backend, options) else Program)(model, backend, options)
