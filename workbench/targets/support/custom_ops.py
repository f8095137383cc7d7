"""The custom ops that tflite-micro ships, and their checks."""

from collections.abc import Iterator

from workbench.errors import WorkbenchError
from workbench.formats.tflite import ethos_u
from workbench.graph import Op
from workbench.targets.support.findings import Finding, refuse
from workbench.targets.target import Target
from workbench.utils.messages import format_option

# The types that the first input of each signal op may have.
_SIGNAL_INPUT_TYPES = {
    **dict.fromkeys(("Delay", "Energy", "FftAutoScale", "Framer", "Stacker", "Window"), "int16"),
    **dict.fromkeys(
        ("FilterBank", "FilterBankLog", "FilterBankSpectralSubtraction", "PCAN"), "uint32"
    ),
    **dict.fromkeys(("Irfft", "Rfft"), "float32 int16 int32"),
    "FilterBankSquareRoot": "uint64",
    "OverlapAdd": "float32 int16",
}
_DETECTION = "TFLite_Detection_PostProcess"
# The MicroMutableOpResolver method that registers each op, without its "Add" prefix.
CUSTOM_KERNELS = {
    "BasicClassifier": "BasicClassifier",
    "CIRCULAR_BUFFER": "CircularBuffer",
    "TFLM_DECODE": "Decode",
    _DETECTION: "DetectionPostprocess",
    ethos_u.OP_TYPE: "EthosU",
    **{f"Signal{name}": name for name in _SIGNAL_INPUT_TYPES},
}
_INPUT_TYPES = {_DETECTION: "float32", "CIRCULAR_BUFFER": "int8"} | {
    f"Signal{name}": types for name, types in _SIGNAL_INPUT_TYPES.items()
}


def check_custom_op(op: Op, target: Target | None) -> Iterator[Finding]:
    if op.type.startswith("Flex") or op.type == "edgetpu-custom-op":
        runtime = "TensorFlow" if op.type.startswith("Flex") else "an Edge TPU"
        yield refuse(f"it needs {runtime}", "Export the model with builtin ops only.")
    elif op.type not in CUSTOM_KERNELS:
        yield Finding("unknown", "it is a custom op", "Register its kernel in the firmware.")
    elif op.type == ethos_u.OP_TYPE:
        yield from _check_ethos_u(op, target)
    elif expected_types := _INPUT_TYPES.get(op.type, "").split():
        for tensor in op.operands if op.type == _DETECTION else op.operands[:1]:
            if tensor.type_name not in expected_types:
                cause = f"tflite-micro has no kernel for {tensor.type_name}"
                yield refuse(cause, f"Convert its input to {' or '.join(expected_types)}.")


def _check_ethos_u(op: Op, target: Target | None) -> Iterator[Finding]:
    """Without a `target`, the NPU is taken to be the one that `op` is compiled for."""
    try:
        name = ethos_u.get_accelerator_name(op)
    except WorkbenchError as error:
        yield refuse(str(error).removesuffix("."), "Compile the original model again.")
        return
    if target and target.npu != name:
        cause = f"it is compiled for {name}, and the target has {target.npu or 'no NPU'}"
        action = (
            f"Compile the original model for {target.npu}"
            if target.npu
            else "Use the original model"
        )
        yield refuse(cause, f"{action}, or name a target with {format_option('npu', name)}.")
