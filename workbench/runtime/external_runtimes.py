"""Captures every tensor of a run in LiteRT or tflite-micro, if those packages are installed.

They run in a subprocess, because both abort the process on some models.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from workbench.errors import UnsupportedError

RUNTIME_MODULES = {"litert": "ai_edge_litert", "tflite-micro": "tflite_micro"}
# Some of tflite-micro's kernels read op data that they never wrote. With this value glibc zeroes
# each new block, so the arena starts as a firmware's static one does.
ZEROING_PERTURB = 0xFF


def is_runtime_installed(runtime_name: str) -> bool:
    return find_spec(RUNTIME_MODULES[runtime_name]) is not None


def require_runtime(runtime_name: str) -> None:
    if not is_runtime_installed(runtime_name):
        package = RUNTIME_MODULES[runtime_name].replace("_", "-")
        raise UnsupportedError(f"{runtime_name} is not installed. Run: pip install {package}")


def capture_tensors(
    runtime_name: str, model: bytes, arrays: Sequence[np.ndarray], arena_bytes: int
) -> dict[int, np.ndarray]:
    """Run `model` in a subprocess and return its tensors by index. `arena_bytes` must fit all."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        (directory / "model.tflite").write_bytes(model)
        np.savez(directory / "inputs.npz", *arrays)
        command = [sys.executable, "-m", __name__, runtime_name, name, str(arena_bytes)]
        env = {**os.environ, "MALLOC_PERTURB_": str(ZEROING_PERTURB)}
        process = subprocess.run(command, capture_output=True, text=True, errors="replace", env=env)
        if process.returncode:
            lines = [
                line for line in process.stderr.splitlines() if not line.startswith((" ", "Tr"))
            ]
            cause = " ".join(lines[-3:]) or f"the process exited with status {process.returncode}"
            raise UnsupportedError(
                f"{runtime_name} cannot run this model with reference kernels: {cause}"
            )
        with np.load(directory / "tensors.npz") as tensors:
            return {int(index): array for index, array in tensors.items()}


def capture_litert_tensors(model: bytes, arrays: Sequence[np.ndarray]) -> dict[int, np.ndarray]:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    interpreter = Interpreter(
        model_content=model,
        experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
        experimental_preserve_all_tensors=True,
    )
    inputs = [detail["index"] for detail in interpreter.get_input_details()]
    for index, array in zip(inputs, arrays, strict=True):
        interpreter.resize_tensor_input(index, array.shape)
    interpreter.allocate_tensors()
    for index, array in zip(inputs, arrays, strict=True):
        interpreter.set_tensor(index, array)
    interpreter.invoke()
    return {index: interpreter.get_tensor(index) for index in _get_result_indices(model)}


def capture_tflm_tensors(
    model: bytes, arrays: Sequence[np.ndarray], arena_bytes: int
) -> dict[int, np.ndarray]:
    from tflite_micro.python.tflite_micro import runtime

    interpreter = runtime.Interpreter.from_bytes(
        model,
        arena_size=arena_bytes,
        intrepreter_config=runtime.InterpreterConfig.kPreserveAllTensors,
    )
    for input_index, array in enumerate(arrays):
        interpreter.set_input(array, input_index)
    interpreter.invoke()
    return {
        index: interpreter.GetTensor(index, 0)["tensor_data"]
        for index in _get_result_indices(model)
    }


def _get_result_indices(model: bytes) -> list[int]:
    from workbench.formats.loading import read_network

    graph = read_network(model, "model").main
    used = {*graph.outputs, *(tensor for op in graph.ops for tensor in op.operands)}
    # LiteRT never writes a loop's unused results, and a resource handle has no numeric value.
    ops = (op for op in graph.ops if op.type != "VAR_HANDLE")
    written = (t for op in ops for t in op.outputs if op.type != "WHILE" or t in used)
    return [t.index for t in written if t.size and t.dtype.kind in "biufc"]


def _main(runtime_name: str, directory: Path, arena_bytes: int) -> None:
    model = (directory / "model.tflite").read_bytes()
    with np.load(directory / "inputs.npz") as inputs:
        arrays = list(inputs.values())
    tensors = (
        capture_litert_tensors(model, arrays)
        if runtime_name == "litert"
        else capture_tflm_tensors(model, arrays, arena_bytes)
    )
    np.savez(
        directory / "tensors.npz", allow_pickle=False, **{str(i): a for i, a in tensors.items()}
    )


if __name__ == "__main__":
    _main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
