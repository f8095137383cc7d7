"""onnxruntime sessions with logging, thread spinning and graph optimizations disabled."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnxruntime
from onnx import ModelProto, TensorProto, ValueInfoProto, helper

from workbench.errors import UnpredictableError, UnsupportedError
from workbench.formats.onnx.parsing import iterate_nodes, translate_onnx_errors
from workbench.formats.onnx.writer import serialize_model
from workbench.graph import Tensor
from workbench.utils.validation import require_count

_LOG_SEVERITY_FATAL = 4

Weights = Sequence[Tensor]


class OnnxRuntimeSession:
    """An inference session. It may modify `model`; `weights` are the model's external tensors."""

    def __init__(
        self,
        model: ModelProto,
        threads: int,
        weights: Weights = (),
        profile_prefix: Path | None = None,
    ) -> None:
        require_count("threads", threads)
        self._output_dtypes = _get_dtypes(model.graph.output)
        _cast_unsupported_io_types(model)
        names = [value.name for value in model.graph.input]
        self._inputs = dict(zip(names, _get_dtypes(model.graph.input), strict=True))
        # ORT_DISABLE_TELEMETRY has no effect if onnxruntime was imported before Workbench.
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        # Fusions would bring in kernels that differ by host, and by which values are captured.
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.intra_op_num_threads = threads
        options.log_severity_level = _LOG_SEVERITY_FATAL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.enable_profiling = profile_prefix is not None
        options.profile_file_prefix = str(profile_prefix)
        self._weights = _wrap_weights(model, weights)  # must outlive the session
        if self._weights:
            options.add_external_initializers([*self._weights], [*self._weights.values()])
        data = serialize_model(model)
        with translate_onnx_errors(UnsupportedError, "onnxruntime cannot load the model"):
            self._session = onnxruntime.InferenceSession(
                data, options, ["CPUExecutionProvider"], enable_fallback=0
            )

    def run(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        if not self._output_dtypes:
            return []
        pairs = zip(self._inputs.items(), arrays, strict=True)
        feeds = {name: np.asarray(array, dtype) for (name, dtype), array in pairs}
        try:
            results = self._session.run(None, feeds)
        except Exception:  # the context manager is too slow to enter for each op of a replay
            with translate_onnx_errors(UnpredictableError, "onnxruntime failed to run the model"):
                raise
        if not all(isinstance(result, np.ndarray) for result in results):
            raise UnsupportedError(
                "an output is not a tensor, and Workbench supports only tensors."
            )
        return [np.asarray(*pair) for pair in zip(results, self._output_dtypes, strict=True)]

    def end_profiling(self) -> Path:
        return Path(self._session.end_profiling())


def profile_nodes(
    model: ModelProto, threads: int, arrays: Sequence[np.ndarray], weights: Weights = ()
) -> Counter[str]:
    """Return the seconds per node name that onnxruntime's profiler measures after a warm-up."""
    with TemporaryDirectory() as directory:
        session = OnnxRuntimeSession(model, threads, weights, Path(directory, "profile"))
        session.run(arrays)
        session.run(arrays)
        events = json.loads(session.end_profiling().read_bytes(), strict=False)
    start_time = max((event["ts"] for event in events if event["name"] == "model_run"), default=0)
    seconds: Counter[str] = Counter()
    for event in events:
        if event["cat"] == "Node" and event["ts"] >= start_time:
            seconds[event["name"].removesuffix("_kernel_time")] += event["dur"] / 1e6
    return seconds


def _wrap_weights(model: ModelProto, weights: Weights) -> dict[str, Any]:
    """Wrap the weights that a node reads: onnxruntime drops the rest and rejects their values."""
    input_names = (
        {name for node in iterate_nodes(model.graph.node) for name in node.input} if weights else ()
    )
    wrap = onnxruntime.OrtValue.ortvalue_from_numpy
    return {t.name: wrap(np.ascontiguousarray(t.data)) for t in weights if t.name in input_names}


def _get_dtypes(values: Sequence[ValueInfoProto]) -> list[np.dtype | None]:
    """Return the dtype of each of `values`, or None where it declares none."""
    for value in values:
        if value.type.WhichOneof("value") not in ("tensor_type", None):
            raise UnsupportedError(
                f"{value.name} is not a tensor, and Workbench supports only tensors."
            )
    element_types = (value.type.tensor_type.elem_type for value in values)
    return [
        helper.tensor_dtype_to_np_dtype(element_type) if element_type else None
        for element_type in element_types
    ]


def _cast_unsupported_io_types(model: ModelProto) -> None:
    """Cast inputs and outputs whose dtype onnxruntime's Python API lacks from and to float32.

    These are bfloat16 and the narrower types, all of which float32 represents exactly.
    """
    graph = model.graph
    for values, is_input in ((graph.input, True), (graph.output, False)):
        for value, dtype in zip(values, _get_dtypes(values), strict=True):
            if dtype is None or dtype.isbuiltin == 1:
                continue
            original_name, element_type = value.name, value.type.tensor_type.elem_type
            value.name += "/as input" if is_input else "/as output"
            value.type.tensor_type.elem_type = TensorProto.FLOAT
            if is_input:
                cast_attributes: dict[str, Any] = (
                    {"saturate": 0} if dtype.name.startswith("float8") else {}
                )
                cast = helper.make_node(
                    "Cast", [value.name], [original_name], to=element_type, **cast_attributes
                )
                graph.node.insert(0, cast)
            else:
                graph.node.append(
                    helper.make_node("Cast", [original_name], [value.name], to=TensorProto.FLOAT)
                )
