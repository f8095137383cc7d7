"""Flash estimates, against the sizes of linked binaries."""

import numpy as np
import pytest

from benchmarks import estimates
from tests.support.shared import get_shared_path
from workbench.graph import Graph, Network, Op, Tensor
from workbench.targets.flash import (
    CODE_TOLERANCE,
    estimate_flash,
    get_int8_registrations,
    list_unmeasured_ops,
)
from workbench.targets.support.kernels import KERNELS
from workbench.targets.target import CPUS


def make_network(*signatures):
    """Make a network from signatures such as "ADD int8 int8 int8": inputs, then the output."""
    ops = []
    for op_type, *type_names in map(str.split, signatures):
        tensors = [
            Tensor(
                0, "", (1,), np.dtype(name.replace("4", "8")), bits=4 if name == "int4" else None
            )
            for name in type_names
        ]
        ops.append(Op(len(ops), op_type, tensors[:-1], tensors[-1:]))
    return Network("tflite", [Graph("", [], ops, [], [])])


def estimate_kernel_bytes(*signatures):
    return estimate_flash(make_network(*signatures), 0, CPUS["cortex-m4"])["kernels"]


def test_code_size_matches_linked_binaries():
    get_shared_path("field")
    assert max(estimates.compute_code_errors()) <= CODE_TOLERANCE


def test_shared_code_is_counted_once():
    conv, dense = "CONV_2D int8 int8 int8", "FULLY_CONNECTED int8 int8 int8"
    separate = [estimate_kernel_bytes(conv), estimate_kernel_bytes(dense)]
    assert max(separate) < estimate_kernel_bytes(conv, dense) < sum(separate)
    assert estimate_kernel_bytes(conv, conv) == separate[0]
    assert estimate_kernel_bytes("CONV_2D float32 float32 float32") > separate[0]


@pytest.mark.parametrize(
    ("signatures", "expected_types"),
    [
        (["CONV_2D int8 int8 int32 int8", "RESHAPE int8 int8"], ["CONV_2D"]),
        (["TRANSPOSE_CONV int32 int8 int8 int8"], ["TRANSPOSE_CONV"]),
        (["CONV_2D int8 int4 int32 int8"], []),
        (["SOFTMAX int8 int16"], []),
        (["ADD int8 int8 int8", "ADD int32 int32 int32", "MUL int8 int8 int8"], ["MUL"]),
        (["ADD int8 int8"], []),
    ],
)
def test_int8_registration_requires_every_op_of_its_type_to_be_int8(signatures, expected_types):
    expected = {op_type: f"Register_{op_type}_INT8" for op_type in expected_types}
    assert get_int8_registrations(make_network(*signatures)) == expected


def test_only_ops_that_tflite_micro_lacks_are_unmeasured():
    network = make_network(*KERNELS, "ethos-u", "TFLite_Detection_PostProcess", "GELU", "MyOp")
    assert list_unmeasured_ops(network) == ["GELU", "MyOp"]


def test_host_counts_only_the_model():
    assert estimate_flash(make_network("RELU int8 int8"), 123, CPUS["host"]) == {"model": 123}
