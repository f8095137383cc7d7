"""The matrix multiplication op."""

import numpy as np

from workbench.core.accumulation import (
    finalize_sums,
    infer_accumulator_dtype,
    make_mac_counter,
    prepare_factors,
)
from workbench.core.graph import Operand, Spec
from workbench.core.op_definition import core_op
from workbench.core.shape_checks import broadcast_shape
from workbench.errors import InvalidModelError
from workbench.graph.tensor import format_shape


def _infer_matmul_spec(a: Operand, b: Operand, *, a_zp: int, b_zp: int) -> Spec:
    if not a.ndim == b.ndim >= 2:
        raise InvalidModelError(
            f"a and b must have equal ranks of at least 2, got {a.ndim} and {b.ndim}."
        )
    if a.shape[-1] != b.shape[-2]:
        raise InvalidModelError(
            f"{format_shape(a.shape)} and {format_shape(b.shape)} differ in their inner dimension."
        )
    shape = (*broadcast_shape(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    return Spec(shape, infer_accumulator_dtype(a, b, a_zp=a_zp, b_zp=b_zp))


@core_op(_infer_matmul_spec, make_mac_counter(0, slice(-1, None)))
def matmul(a: np.ndarray, b: np.ndarray, *, a_zp: int = 0, b_zp: int = 0) -> np.ndarray:
    """Multiply a [...,H,C] by b [...,C,W], minus their zero points. Batch dimensions broadcast."""
    return finalize_sums(np.matmul(*prepare_factors(a, a_zp, b, b_zp, a.shape[-1])), a, b, None)
