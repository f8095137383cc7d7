import pytest

from tests.support import operator_table
from workbench.formats.tflite.lowerings.registry import BUILTINS, CUSTOMS


def test_every_op_is_listed():
    text = operator_table.PAGE.read_text()
    names = [*BUILTINS, *CUSTOMS, *operator_table.ONNX_OPS]
    assert [name for name in names if f"`{name}`" not in text] == []


@pytest.mark.whole
def test_operator_page_is_up_to_date():
    assert operator_table.PAGE.read_text() == operator_table.format_page()
