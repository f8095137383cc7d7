"""The format-independent checks that the lowerer applies to every op."""

import numpy as np
import pytest

import workbench as wb
from tests.support.tosa_files import make_conv_layer_file
from workbench.core.dtypes import INT32
from workbench.core.graph import Spec
from workbench.lowering.lowerer import Lowerer


def lower_first_op(network, lowering):
    lowerer = Lowerer(network, custom=lambda _: lowering)
    op = network.main.ops[0]
    op.attributes.clear()
    lowerer.add_input(op.operands[0], Spec(op.operands[0].shape, op.operands[0].dtype))
    return lowerer.lower_op(op)[op.outputs[0]]


@pytest.fixture
def network():
    return wb.load(make_conv_layer_file()).network.copy()


def test_lower_op_names_op_when_constant_folding_runs_out_of_memory(network):
    with pytest.raises(wb.LimitError, match=r"^op 0 CONV2D.*out of memory.*Unable to allocate"):
        lower_first_op(network, lambda _: np.empty(2**60, np.uint8))


def test_lower_op_accepts_other_output_shape_only_for_shape_hint(network):
    with pytest.raises(wb.InvalidModelError, match="gives int32 3, but its output says"):
        lower_first_op(network, lambda _: np.zeros(3, INT32))
    network.main.ops[0].outputs[0].is_shape_hint = True
    assert lower_first_op(network, lambda _: np.zeros(3, INT32)).shape == (3,)
