"""What would make a model fit a board for which it is too large. Each remedy is tried."""

import warnings
from collections.abc import Sequence

import numpy as np

from workbench.analysis.tables import count_weight_bytes
from workbench.errors import BudgetError, UnsupportedError, WorkbenchError
from workbench.formats.tflite.ethos_u import list_ethos_u_ops
from workbench.graph import Network
from workbench.memory.plan import plan_memory
from workbench.targets.flash import estimate_saved_flash
from workbench.targets.target import Target
from workbench.transforms.quantize import quantize
from workbench.transforms.quantize.options import QuantizeOptions
from workbench.transforms.shrink import shrink
from workbench.utils.notebook_progress import show_notebook_progress


@show_notebook_progress("Trying remedies")
def list_remedies(
    network: Network,
    target: Target,
    exceeded_ram_bytes: int | None,
    exceeds_flash: bool,
    known_remedies: Sequence[str],
) -> list[str]:
    """Return a sentence for each remedy. `exceeded_ram_bytes` is None unless RAM is too small.

    `known_remedies` are enough, so they come first, and nothing untried is suggested beside them.
    """
    if list_ethos_u_ops(network):
        return ["Check the model that it was compiled from: another schedule may be smaller."]
    remedies, needs_ram = [*known_remedies], exceeded_ram_bytes is not None
    if exceeded_ram_bytes and not target.npu:
        needs_ram, outcome = _try_shrink(network, target, exceeded_ram_bytes)
        remedies.append(outcome)
    if known_remedies:
        return remedies
    if _is_mostly_float(network):
        return [*remedies, _try_int8(network, target)]
    if needs_ram and target.core.uses_cmsis_nn and not target.npu:
        remedies.append(
            "An NPU runs layers a few rows at a time, which usually takes less RAM still: "
            "check a board with an Ethos-U."
        )
    if needs_ram:
        remedies.append("A smaller input or a narrower model needs less RAM.")
    if exceeds_flash:
        remedies.append("Less flash takes fewer or narrower layers, or fewer types of op.")
    return remedies


def _is_mostly_float(network: Network) -> bool:
    tensors = [tensor for graph in network.graphs for tensor in graph.tensors]
    float_bytes = count_weight_bytes(tensor for tensor in tensors if tensor.dtype.kind == "f")
    return 2 * float_bytes > count_weight_bytes(tensors)


def _try_shrink(network: Network, target: Target, ram_bytes: int) -> tuple[bool, str]:
    """Return whether RAM remains a problem after `shrink`, and a sentence on its result."""
    try:
        result = shrink(network, target=target)
    except BudgetError as error:
        if error.needed >= ram_bytes:
            return True, "shrink() does not help: it finds no smaller arena."
        return True, f"shrink() is not enough: it reaches {error.needed:,} bytes of RAM."
    except UnsupportedError as error:
        return True, f"shrink() does not apply: {error}"
    overhead = result.overheads.get(target.cpu)
    cost = "" if overhead is None else f", for an estimated {overhead:+.1%} instructions"
    outcome = (
        f"shrink() brings the RAM to {result.after.total:,} bytes, with the same outputs{cost}."
    )
    return result.exceeds_flash, f"{outcome} {result.describe_flash()}".rstrip()


def _try_int8(network: Network, target: Target) -> str:
    """Quantize on noise, since the sizes barely depend on the calibration data."""
    if target.npu:
        return "quantize(samples) makes it int8, which is smaller, and which the NPU can run."
    rng = np.random.default_rng(0)
    samples = [
        {
            tensor.name: rng.random(tensor.shape).astype(tensor.dtype)
            for tensor in network.main.inputs
        }
        for _ in range(2)
    ]
    options = QuantizeOptions(equalize=False, correct_bias=False)
    try:
        with warnings.catch_warnings(action="ignore"):
            quantized = quantize(network, samples, options).network
    except WorkbenchError:
        return "quantize(samples) makes it int8, which is usually smaller."
    ram_bytes = plan_memory(quantized, target=target).total
    flash_bytes = estimate_saved_flash(quantized, target.core)
    is_enough = ram_bytes <= (target.ram or ram_bytes) and flash_bytes <= (
        target.flash or flash_bytes
    )
    return (
        f"quantize(samples) makes it int8, for an estimated {ram_bytes:,} bytes of RAM and "
        f"{flash_bytes:,} of flash, which is {'enough' if is_enough else 'still too much'}."
    )
