"""The causes and remedies that several lowering rules give when they refuse an op."""

import numpy as np

from workbench.core.dtypes import FLOATS, INT16
from workbench.core.graph import Group
from workbench.errors import UnsupportedError
from workbench.utils.messages import format_option


def make_missing_kernel_error(operation: str) -> UnsupportedError:
    return UnsupportedError(
        f"the cortex-m backend has no kernel for {operation}; replace the op, or run the model on "
        "tflite-micro"
    )


def make_dtype_error(group: Group, operation: str, dtype: np.dtype) -> UnsupportedError:
    """Return the error for an `operation` of `group` that has no kernel for operands of `dtype`."""
    input_dtypes = {value.dtype for value in group.inputs}
    if dtype in FLOATS:
        remedy = "quantize the float model to int8, as model.quantize(samples) does"
        if group.op.type == "Softmax" and not any(x in FLOATS for x in input_dtypes):
            remedy = "model.convert_to_tflite() gives an integer softmax"
        return UnsupportedError(
            f"it computes in {dtype}, and the cortex-m backend only in integers; {remedy}"
        )
    if input_dtypes == {INT16}:
        return UnsupportedError(
            f"the cortex-m backend has no kernel for {operation} of int16 activations; quantize "
            f"the float model with {format_option('activations', 'int8')}"
        )
    return make_missing_kernel_error(f"the {operation} of {dtype} within this op")
