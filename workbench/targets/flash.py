"""Estimates of flash: the model, tflite-micro's runtime, and the kernels that the model needs."""

import csv
from functools import cache
from pathlib import Path
from typing import NamedTuple

from workbench.graph import Network, Op
from workbench.lowering.registry import FORMATS
from workbench.targets.target import Cpu

CODE_TOLERANCE = 0.05  # the error to allow for, as a fraction of the runtime and kernels
# For each op with an int8-only registration that `micro_mutable_op_resolver.h` declares: the inputs
# that must be int8, as its output must.
_INT8_INPUTS = {
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D", "SOFTMAX"), (0,)),
    **dict.fromkeys(("ADD", "BATCH_MATMUL", "MAXIMUM", "MINIMUM", "MUL"), (0, 1)),
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"), (0, 1)),
    **dict.fromkeys(("SVDF", "UNIDIRECTIONAL_SEQUENCE_LSTM"), (0, 1)),
    "TRANSPOSE_CONV": (1, 2),
}


class _CodeGroup(NamedTuple):
    """Code and constants that the linker keeps if any one of `registrations` is used.

    The group with no registrations is the runtime, which is always kept.
    """

    registrations: frozenset[str]
    byte_counts: dict[str, int]  # by the name of the CPU


def estimate_flash(network: Network, model_byte_count: int, cpu: Cpu) -> dict[str, int]:
    """Estimate the bytes of flash for "model", "runtime" and "kernels". The host has only "model".

    The kernels are those that `export_c` registers for a Cortex-M, less `list_unmeasured_ops`.
    """
    if not cpu.uses_cmsis_nn:
        return {"model": model_byte_count}
    int8_types = get_int8_registrations(network)
    used = {op.type + "_INT8" * (op.type in int8_types) for op in network.iterate_ops()}
    sizes = {"model": model_byte_count, "runtime": 0, "kernels": 0}
    for registrations, byte_counts in _load_code_groups():
        if not registrations or registrations & used:
            sizes["kernels" if registrations else "runtime"] += byte_counts[cpu.name]
    return sizes


def estimate_saved_flash(network: Network, cpu: Cpu) -> int:
    """Estimate the total bytes of flash for the file that `network` is saved as."""
    return sum(estimate_flash(network, len(FORMATS[network.format].write(network)), cpu).values())


def list_unmeasured_ops(network: Network) -> list[str]:
    """Return the op types whose kernels `estimate_flash` does not count."""
    measured = frozenset().union(*(group.registrations for group in _load_code_groups()))
    return sorted({op.type for op in network.iterate_ops()} - measured)


def get_int8_registrations(network: Network) -> dict[str, str]:
    """Return, by op type, the int8-only registration functions that suit every op of that type.

    They keep the linker from including the float, int16 and int4 kernels.
    """
    ops = [op for op in network.iterate_ops() if op.type in _INT8_INPUTS]
    op_types = {op.type for op in ops} - {op.type for op in ops if not _is_int8(op)}
    return {op_type: f"Register_{op_type}_INT8" for op_type in sorted(op_types)}


def _is_int8(op: Op) -> bool:
    inputs = dict(enumerate(op.inputs))
    tensors = (*map(inputs.get, _INT8_INPUTS[op.type]), *op.outputs)
    return not op.is_custom and all(tensor and tensor.type_name == "int8" for tensor in tensors)


@cache
def _load_code_groups() -> list[_CodeGroup]:
    with Path(__file__).with_name("flash_sizes.csv").open(encoding="utf-8", newline="") as file:
        return [
            _CodeGroup(
                frozenset(row.pop("registrations").split()),
                {cpu_name: int(byte_count) for cpu_name, byte_count in row.items()},
            )
            for row in csv.DictReader(file)
        ]
