"""A diff's baseline of tensors from a run in LiteRT or tflite-micro."""

from collections.abc import Sequence

import numpy as np

from workbench.analysis.diff.dump_baseline import DumpBaseline
from workbench.errors import UnsupportedError
from workbench.graph import Network
from workbench.lowering.registry import FORMATS
from workbench.runtime.external_runtimes import capture_tensors, require_runtime
from workbench.targets.problems import find_problems, group_problems
from workbench.targets.target import Target

_MAX_LISTED_CAUSES = 3


def create_runtime_baseline(
    network: Network, runtime_name: str, arrays: Sequence[np.ndarray], rounding: str
) -> DumpBaseline:
    """Run `network` in an external runtime. tflite-micro is given the loaded file, unrepaired.

    Raises:
        UnsupportedError: The runtime is not installed, or it refuses the model or aborts.
    """
    model_format = FORMATS[network.format]
    if not model_format.runs_on_tflm:
        raise UnsupportedError(
            f"{runtime_name} runs only .tflite models. Diff against onnxruntime."
        )
    require_runtime(runtime_name)
    is_tflm = runtime_name == "tflite-micro"
    file = network.loaded_file if is_tflm else None
    groups = group_problems(find_problems(network, Target("host"))) if is_tflm else []
    groups = groups[:_MAX_LISTED_CAUSES]
    tensor_bytes = sum(
        t.nbytes + 256 for g in network.graphs for t in g.tensors if not t.is_constant
    )
    data = file.data if file else model_format.write(network)
    try:
        tensors = capture_tensors(runtime_name, data, arrays, 4 * tensor_bytes + (4 << 20))
    except UnsupportedError as error:
        raise UnsupportedError("\n".join(map(str, [error, *groups]))) from None
    # Some of LiteRT's integer kernels differ from tflite-micro's by one quantization step.
    # So does single rounding from the double rounding of tflite-micro's Python package.
    baseline = DumpBaseline(network, runtime_name, tensors, is_tflm and rounding == "double")
    baseline.problems += tuple(str(group) for group in groups if group.problems[0].is_blocking)
    return baseline
