"""Eager ops on NumPy arrays: TOSA's operators, computed by the core ops' kernels.

Operands are positional and attributes are keywords.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from workbench.core.op_definition import as_operands
from workbench.errors import WorkbenchError
from workbench.formats.tosa.operators import OPERATORS
from workbench.formats.tosa.verifier import BROADCASTING_OPS

_RAISES_SECTION = """

Raises:
    InvalidModelError: The operands or attributes break a TOSA rule.
    UnpredictableError: The values fail a TOSA REQUIRE.
    InputError: An argument is missing or unknown.
"""


def _make_eager_op(name: str) -> Callable[..., Any]:
    operator = OPERATORS[name]

    @wraps(operator, assigned=())
    def run_eagerly(*operands: Any, **attributes: Any) -> Any:
        arrays = as_operands(operands)
        if name in BROADCASTING_OPS:  # TOSA requires equal ranks, so expand Python numbers
            rank = max((array.ndim for array in arrays if array is not None), default=0)
            arrays = tuple(
                np.reshape(array, (1,) * rank) if isinstance(operand, int | float) else array
                for operand, array in zip(operands, arrays, strict=True)
            )
        try:
            return operator(*arrays, **attributes)
        except WorkbenchError as error:
            error.args = (f"{name}: {str(error).removeprefix(f'{name}: ')}",)
            raise

    run_eagerly.__name__ = run_eagerly.__qualname__ = name
    run_eagerly.__doc__ = operator.__doc__ and operator.__doc__.rstrip() + _RAISES_SECTION
    return run_eagerly


abs = _make_eager_op("abs")
add = _make_eager_op("add")
argmax = _make_eager_op("argmax")
arithmetic_right_shift = _make_eager_op("arithmetic_right_shift")
avg_pool2d = _make_eager_op("avg_pool2d")
bitwise_and = _make_eager_op("bitwise_and")
bitwise_not = _make_eager_op("bitwise_not")
bitwise_or = _make_eager_op("bitwise_or")
bitwise_xor = _make_eager_op("bitwise_xor")
cast = _make_eager_op("cast")
ceil = _make_eager_op("ceil")
clamp = _make_eager_op("clamp")
clz = _make_eager_op("clz")
concat = _make_eager_op("concat")
conv2d = _make_eager_op("conv2d")
conv3d = _make_eager_op("conv3d")
cos = _make_eager_op("cos")
depthwise_conv2d = _make_eager_op("depthwise_conv2d")
equal = _make_eager_op("equal")
erf = _make_eager_op("erf")
exp = _make_eager_op("exp")
fft2d = _make_eager_op("fft2d")
floor = _make_eager_op("floor")
gather = _make_eager_op("gather")
greater = _make_eager_op("greater")
greater_equal = _make_eager_op("greater_equal")
identity = _make_eager_op("identity")
intdiv = _make_eager_op("intdiv")
log = _make_eager_op("log")
logical_and = _make_eager_op("logical_and")
logical_left_shift = _make_eager_op("logical_left_shift")
logical_not = _make_eager_op("logical_not")
logical_or = _make_eager_op("logical_or")
logical_right_shift = _make_eager_op("logical_right_shift")
logical_xor = _make_eager_op("logical_xor")
matmul = _make_eager_op("matmul")
max_pool2d = _make_eager_op("max_pool2d")
maximum = _make_eager_op("maximum")
minimum = _make_eager_op("minimum")
mul = _make_eager_op("mul")
negate = _make_eager_op("negate")
pad = _make_eager_op("pad")
pow = _make_eager_op("pow")
reciprocal = _make_eager_op("reciprocal")
reduce_all = _make_eager_op("reduce_all")
reduce_any = _make_eager_op("reduce_any")
reduce_max = _make_eager_op("reduce_max")
reduce_min = _make_eager_op("reduce_min")
reduce_product = _make_eager_op("reduce_product")
reduce_sum = _make_eager_op("reduce_sum")
rescale = _make_eager_op("rescale")
reshape = _make_eager_op("reshape")
resize = _make_eager_op("resize")
reverse = _make_eager_op("reverse")
rfft2d = _make_eager_op("rfft2d")
rsqrt = _make_eager_op("rsqrt")
scatter = _make_eager_op("scatter")
select = _make_eager_op("select")
sigmoid = _make_eager_op("sigmoid")
sin = _make_eager_op("sin")
slice = _make_eager_op("slice")
sub = _make_eager_op("sub")
table = _make_eager_op("table")
tanh = _make_eager_op("tanh")
tile = _make_eager_op("tile")
transpose = _make_eager_op("transpose")
transpose_conv2d = _make_eager_op("transpose_conv2d")
