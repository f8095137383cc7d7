"""Each format's table of op traits covers its ops."""

import numpy as np
import onnx.defs
import pytest

from workbench.formats.onnx import op_traits as onnx_traits
from workbench.formats.onnx.lowerings import LOWERINGS as ONNX_LOWERINGS
from workbench.formats.tflite import op_traits as tflite_traits
from workbench.formats.tflite.lowerings import BUILTINS, CUSTOMS
from workbench.formats.tosa import op_traits as tosa_traits
from workbench.formats.tosa.lowerings import LOWERINGS as TOSA_LOWERINGS
from workbench.formats.tosa.schema import OPS as TOSA_OPS
from workbench.graph import Op, Tensor
from workbench.graph.op_traits import OpFamily, OpKind, OpTraits, build_trait_table
from workbench.lowering.registry import FORMATS


@pytest.mark.parametrize(
    ("lowerings", "table"),
    [
        pytest.param(BUILTINS, tflite_traits.OP_TRAITS, id="tflite"),
        pytest.param(CUSTOMS, tflite_traits.CUSTOM_TRAITS_BY_TYPE, id="tflite-custom"),
        pytest.param(ONNX_LOWERINGS, onnx_traits.OP_TRAITS, id="onnx"),
        pytest.param(TOSA_LOWERINGS, tosa_traits.OP_TRAITS, id="tosa"),
    ],
)
def test_trait_table_lists_every_op_with_a_lowering(lowerings, table):
    assert lowerings
    assert set(lowerings) - set(table) == set()


def test_tosa_table_matches_schema():
    assert set(tosa_traits.OP_TRAITS) == set(TOSA_OPS)


def test_onnx_table_lists_every_op_with_a_schema():
    op_types = {f"{s.domain}.{s.name}".lstrip(".") for s in onnx.defs.get_all_schemas()}
    assert op_types - set(onnx_traits.OP_TRAITS) == set()


@pytest.mark.parametrize(
    ("group_count", "family"),
    [(1, OpFamily.CONVOLUTION), (2, OpFamily.CONVOLUTION), (8, OpFamily.DEPTHWISE)],
)
def test_onnx_conv_is_depthwise_with_one_group_per_channel(group_count, family):
    output = Tensor(0, "y", (1, 8, 4, 4), np.dtype(np.float32))
    op = Op(0, "Conv", [], [output], {"group": group_count})
    assert FORMATS["onnx"].get_op_traits(op) == OpTraits(family, OpKind.CONVOLUTION)


@pytest.mark.parametrize(
    ("format_name", "op_type"), [("tflite", "ADD"), ("onnx", "Add"), ("tosa", "ADD")]
)
def test_custom_op_does_not_get_traits_of_builtin_with_same_name(format_name, op_type):
    get_op_traits = FORMATS[format_name].get_op_traits
    assert get_op_traits(Op(0, op_type, [], [])).kind is OpKind.ADD
    assert get_op_traits(Op(0, op_type, [], [], is_custom=True)) == OpTraits(OpFamily.CUSTOM)


def test_build_trait_table_rejects_duplicate_op_type():
    with pytest.raises(ValueError, match="ADD is listed twice"):
        build_trait_table((OpTraits(), "ADD SUB"), (OpTraits(OpFamily.POOL), "ADD"))
