"""Functions that set the inputs, run and get the outputs, in each configuration of a runtime."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, numpy_helper

from workbench.formats.onnx.export import export_onnx
from workbench.formats.tflite.writer import write_network
from workbench.graph import Network, Tensor
from workbench.lowering.lowerer import lower

type Arrays = Sequence[np.ndarray]
type Run = Callable[[], Arrays]
# The name of a configuration, and a function that creates its run or raises the runtime's error.
type Configuration = tuple[str, Callable[[], Run]]

# Runtimes round differently, and their 8-bit products saturate on some processors.
MAX_QUANTIZED_ERROR = 0.5
_LOG_SEVERITY_FATAL = 4


def compute_relative_error(tensors: Sequence[Tensor], expected: Arrays, actual: Arrays) -> float:
    """Return the RMS difference of the real values of `tensors`, over the RMS of `expected`."""
    error = norm = 0.0
    for tensor, left, right in zip(tensors, expected, actual, strict=True):
        if (left.dtype, right.dtype) == (np.int8, np.uint8):
            right = (right ^ np.uint8(128)).view(np.int8)
        real_left, real_right = (
            tensor.dequantize(array.reshape(left.shape)).astype(np.float64)
            for array in (left, right)
        )
        error += np.sum(np.square(real_left - real_right))
        norm += np.sum(np.square(real_left))
    return float(np.sqrt(error / max(norm, 1e-30)))


def list_litert_configurations(
    network: Network, arrays: Arrays, threads: int = 1
) -> Iterator[Configuration]:
    """The first is LiteRT's default. `network` must be in the .tflite format."""
    write_model = cache(partial(write_network, network))
    # The built-in kernels are faster on some depthwise convolutions.
    for name, resolver in (
        ("XNNPACK", "AUTO"),
        ("no delegate", "BUILTIN_WITHOUT_DEFAULT_DELEGATES"),
    ):
        yield name, partial(_make_litert_run, write_model, resolver, arrays, threads)


def _make_litert_run(
    write_model: Callable[[], bytes], resolver: str, arrays: Arrays, threads: int
) -> Run:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(
        model_content=write_model(),
        num_threads=threads,
        experimental_op_resolver_type=OpResolverType[resolver],
    )
    inputs = []
    for detail, array in zip(interpreter.get_input_details(), arrays, strict=True):
        if tuple(detail["shape"]) != array.shape:
            interpreter.resize_tensor_input(detail["index"], array.shape)
        inputs.append((detail["index"], array))
    interpreter.allocate_tensors()
    outputs = [detail["index"] for detail in interpreter.get_output_details()]

    def run() -> Arrays:
        for index, array in inputs:
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return run


def export_with_state(network: Network) -> tuple[bytes, list[np.ndarray]]:
    """Return `network` as .onnx, and the initial values of the inputs that hold its state."""
    data = export_onnx(network)
    state = [] if network.format == "onnx" else lower(network, exact=False).state
    return data, [initial.copy() for _, initial in state]


def carry_state(infer: Callable[[Arrays], Arrays], arrays: Arrays, state: Arrays) -> Run:
    """Return a run that calls `infer`, and passes its last outputs to the next call as `state`."""
    if not state:
        return partial(infer, list(arrays))
    inputs, count = [*arrays, *state], len(state)

    def run() -> Arrays:
        outputs = infer(inputs)
        inputs[-count:] = outputs[-count:]
        return outputs[:-count]

    return run


def list_onnxruntime_configurations(
    network: Network, arrays: Arrays, threads: int = 1
) -> Iterator[Configuration]:
    """All have every graph optimization. The first is onnxruntime's default."""
    export_model = cache(partial(export_with_state, network))

    @cache
    def create_session(activations: str) -> tuple[Any, Arrays, Arrays]:
        (data, state), inputs = export_model(), arrays
        if activations == "uint8":
            data = _make_activations_unsigned(data)
            inputs, state = ([_to_uint8(array) for array in side] for side in (arrays, state))
        # ORT_DISABLE_TELEMETRY has no effect if onnxruntime was imported before Workbench.
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, _LOG_SEVERITY_FATAL
        if activations:
            allows_int8 = str(int(activations == "int8"))
            options.add_session_config_entry("session.qdqisint8allowed", allows_int8)
        session = onnxruntime.InferenceSession(data, options, ["CPUExecutionProvider"])
        return session, inputs, state

    def make_run(activations: str, binds_io: bool) -> Run:
        return (_make_bound_run if binds_io else _make_session_run)(*create_session(activations))

    has_int8 = any(t.dtype == np.int8 and t.data is None for t in network.main.tensors)
    for activations in ("", "int8", "uint8") if has_int8 else ("",):
        name = f"optimized, {activations} activations" if activations else "optimized"
        yield name, partial(make_run, activations, False)
        yield f"{name}, I/O binding", partial(make_run, activations, True)


def _make_session_run(session: Any, arrays: Arrays, state: Arrays) -> Run:
    input_names = [value.name for value in session.get_inputs()]
    output_names = [value.name for value in session.get_outputs()]
    if not state:
        return partial(session.run, output_names, dict(zip(input_names, arrays, strict=True)))
    return carry_state(
        lambda inputs: session.run(output_names, dict(zip(input_names, inputs, strict=True))),
        arrays,
        state,
    )


def _make_bound_run(session: Any, arrays: Arrays, state: Arrays) -> Run:
    binding, wrap = session.io_binding(), onnxruntime.OrtValue.ortvalue_from_numpy
    inputs = [array.copy() for array in (*arrays, *state)]
    feeds = {value.name: array for value, array in zip(session.get_inputs(), inputs, strict=True)}
    buffers = [array.copy() for array in session.run(None, feeds)]
    for name, array in feeds.items():
        binding.bind_ortvalue_input(name, wrap(array))
    for value, array in zip(session.get_outputs(), buffers, strict=True):
        binding.bind_ortvalue_output(value.name, wrap(array))
    outputs = buffers[: len(buffers) - len(state)]
    input_copies = list(zip(inputs, arrays, strict=False))
    state_copies = list(zip(inputs[len(arrays) :], buffers[len(outputs) :], strict=True))

    def run() -> Arrays:
        for target, source in input_copies:
            target[...] = source
        session.run_with_iobinding(binding)
        for target, source in state_copies:
            target[...] = source
        return [array.copy() for array in outputs]

    return run


def _to_uint8(array: np.ndarray) -> np.ndarray:
    return np.asarray(array.view(np.uint8) ^ np.uint8(128)) if array.dtype == np.int8 else array


def _make_activations_unsigned(data: bytes) -> bytes:
    """Convert activations to uint8: on x86, onnxruntime's fast kernels take uint8 by int8.

    That changes the result of arithmetic on int8 values themselves, so check the outputs.
    """
    model = onnx.load_from_string(data)
    graph = model.graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "DequantizeLinear" and node.input[0] in constants:
            continue  # weights
        for index, name in enumerate(node.input):
            if name in constants and constants[name].data_type == TensorProto.INT8:
                node.input[index] = unsigned_name = f"{name} unsigned"
                if unsigned_name not in constants:
                    values = _to_uint8(numpy_helper.to_array(constants[name]))
                    constants[unsigned_name] = numpy_helper.from_array(values, unsigned_name)
                    graph.initializer.append(constants[unsigned_name])
        for attribute in node.attribute if node.op_type == "Cast" else ():
            if attribute.name == "to" and attribute.i == TensorProto.INT8:
                attribute.i = TensorProto.UINT8
    del graph.value_info[:]
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type == TensorProto.INT8:
            value.type.tensor_type.elem_type = TensorProto.UINT8
    return bytes(model.SerializeToString())


LIST_CONFIGURATIONS = {
    "litert": list_litert_configurations,
    "onnxruntime": list_onnxruntime_configurations,
}
